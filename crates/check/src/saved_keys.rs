//! Whether the user's files hold keys for the store that their variables have keys for.

use std::path::{Path, PathBuf};

use ini::{Ini, ParseOption};

use sstage_base::url::Scheme;
use sstage_site::submission::Submission;
use sstage_site::url_access;

struct Settings<'a>(&'a Submission);

/// The variable with a secret that no file can stand in for, and the fix.
pub fn only_in_variable(scheme: Scheme, submission: &Submission) -> Option<(&str, &'static str)> {
    let settings = Settings(submission);
    let name = url_access::secrets_of(scheme).iter().find(|name| settings.get(name).is_some())?;
    let (is_saved, fix) = match scheme {
        Scheme::S3 => {
            (settings.has_aws(), "put the keys in ~/.aws/credentials, as `aws configure` does")
        }
        Scheme::Google => (settings.has_google(), "run `gcloud auth application-default login`"),
        _ => (
            settings.has_azure(),
            "put the account and its key in ~/.azure/config, as `az config set storage.account=NAME storage.key=KEY` does",
        ),
    };
    (!is_saved).then_some((name, fix))
}

fn read(file: PathBuf) -> Ini {
    let options = ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    Ini::load_from_file_opt(file, options).unwrap_or_default()
}

fn account_in(connection_string: &str) -> Option<&str> {
    let mut fields = connection_string.split(';').filter_map(|field| field.split_once('='));
    Some(fields.find(|(name, _)| name.trim().eq_ignore_ascii_case("AccountName"))?.1.trim())
}

impl Settings<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.variable(name).filter(|value| !value.is_empty())
    }

    fn place(&self, name: &str, usual: &str) -> PathBuf {
        let home = Path::new(self.get("HOME").unwrap_or_default());
        match self.get(name) {
            Some(path) => path.strip_prefix("~/").map_or(path.into(), |rest| home.join(rest)),
            None => home.join(usual),
        }
    }

    fn has_aws(&self) -> bool {
        let name = self.get("AWS_PROFILE").or(self.get("AWS_DEFAULT_PROFILE")).unwrap_or("default");
        let is_of_keys = |key: &str| {
            let key = key.to_lowercase();
            key == "aws_secret_access_key" || key == "role_arn" || key.starts_with("sso_")
        };
        let files = [
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
            ("AWS_CONFIG_FILE", ".aws/config"),
        ];
        files.into_iter().map(|(name, usual)| read(self.place(name, usual))).any(|file| {
            let sections =
                [file.section(Some(name)), file.section(Some(format!("profile {name}")))];
            sections.into_iter().flatten().flat_map(|it| it.iter()).any(|(key, _)| is_of_keys(key))
        })
    }

    fn has_google(&self) -> bool {
        let own = self.place("CLOUDSDK_CONFIG", ".config/gcloud");
        self.get("GOOGLE_APPLICATION_CREDENTIALS").is_some()
            || own.join("application_default_credentials.json").exists()
    }

    /// A container's name says nothing of its account, so another account's keys would send the results there.
    fn has_azure(&self) -> bool {
        let file = read(self.place("AZURE_CONFIG_DIR", ".azure").join("config"));
        let saved = |name| file.get_from(Some("storage"), name);
        let given = match self.get("AZURE_STORAGE_CONNECTION_STRING") {
            Some(text) => account_in(text),
            None => self.get("AZURE_STORAGE_ACCOUNT").or(self.get("AZURE_STORAGE_ACCOUNT_NAME")),
        };
        ["key", "sas_token", "connection_string"].into_iter().any(|name| saved(name).is_some())
            && (given.is_none()
                || given == saved("connection_string").map_or(saved("account"), account_in))
    }
}
