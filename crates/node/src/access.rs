//! How a worker reaches a URL. It may hold the user's keys, so it is only ever sent, and never stored.

use serde::{Deserialize, Serialize};

use sstage_base::message::Result;
use sstage_base::stored;
use sstage_base::url::Url;
use sstage_files::objects::{Opening, Store};
use sstage_site::config::Config;
use sstage_site::url_access::{self, Variables};

#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    pub opening: Opening,
    variables: Variables,
}

impl Access {
    /// A forged request may name any variable, and only those that bear on URLs are passed on.
    pub fn new(url: Url, config: &Config, variables: &Variables) -> Self {
        let variables =
            url_access::variables(url_access::names(), |name| variables.get(name).map(Into::into));
        Self {
            opening: Opening {
                may_run_programs: false,
                ..Opening::new(url, config.objects.instance_credentials)
            },
            variables,
        }
    }

    /// For a worker.
    pub fn open(&self) -> Result<Store> {
        let mut variables = self.variables.clone();
        if !variables.contains_key("HOME")
            && let Ok(Some(user)) = nix::unistd::User::from_uid(nix::unistd::geteuid())
        {
            variables.insert("HOME".into(), user.dir.to_string_lossy().into());
        }
        Store::open(self.opening.clone(), Some(&variables))
    }
}

/// The file in the job's state that holds the commit which a revision on the Hub stood for when
/// the job first asked.
pub fn revision_file(url: &Url) -> String {
    format!("revision-{:.32}", stored::digest(&url.root))
}
