//! Follows links as a task on a node would.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use super::path_cache::PathCache;
use sstage_site::volume::follow_links;

#[derive(Default)]
pub struct LinkCache {
    targets: PathCache<Option<PathBuf>>,
    real_paths: PathCache<PathBuf>,
}

impl LinkCache {
    /// `path` with its links followed, as far as it exists.
    pub fn real_path(&self, path: &Path) -> PathBuf {
        self.real_paths.or_else(path, || self.follow(path, |path| Some(path.into())))
    }

    /// As [`LinkCache::real_path`], in a container whose files lie at `on_host(path)`.
    pub fn follow(&self, path: &Path, on_host: impl Fn(&Path) -> Option<Cow<Path>>) -> PathBuf {
        let read = |link: Cow<Path>| self.targets.or_else(&link, || link.read_link().ok());
        follow_links(path, |name| {
            on_host(name).filter(|_| !is_per_process(name)).and_then(read).into()
        })
    }
}

/// Links such as `/dev/stdout` lead somewhere else in each process.
fn is_per_process(link: &Path) -> bool {
    let link = link.as_os_str().as_encoded_bytes();
    link.starts_with(b"/proc/")
        || link.strip_prefix(b"/dev/").is_some_and(|name| !name.contains(&b'/'))
}
