//! Lists that tell the sweep of `/tmp` which entries there hold results.
//!
//! A list lies in the swept directory and is the user's, so that `sstage fetch` can write one too.
//! It stays until a sweep of later jobs, which spares those entries for being older than they are.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use sstage_base::message::{Context, Result};
use sstage_files::walk::lock;
use sstage_site::config::Config;

const PREFIX: &str = ".sstage-results-";

/// Writes the lists of one copy.
pub struct Unswept {
    swept: Vec<PathBuf>,
    list: String,
    listed: Mutex<HashSet<PathBuf>>,
}

impl Unswept {
    pub fn new(config: &Config) -> Self {
        let list = format!("{PREFIX}{:016x}", RandomState::new().hash_one(()));
        Self { swept: swept_dirs(config), list, listed: Mutex::default() }
    }

    /// Spares the entry of a swept directory that holds `path`, whose links are resolved.
    pub fn add(&self, path: &Path) -> Result<()> {
        for dir in &self.swept {
            let Some(name) = path.strip_prefix(dir).ok().and_then(|below| below.iter().next())
            else {
                continue;
            };
            let mut listed = lock(&self.listed);
            if !listed.contains(&dir.join(name)) {
                let list = File::options()
                    .append(true)
                    .create(true)
                    .mode(0o600)
                    .open(dir.join(&self.list));
                list.and_then(|mut list| list.write_all(&[name.as_bytes(), b"\0"].concat()))
                    .on("write in", dir)?;
                listed.insert(dir.join(name));
            }
        }
        Ok(())
    }
}

pub fn swept_dirs(config: &Config) -> Vec<PathBuf> {
    config.tmp.sweep.iter().filter_map(|dir| dir.canonicalize().ok()).collect()
}

fn is_list(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

/// The names in `dir` that a sweep of what was made `since` must spare. It removes older lists.
pub fn spared(dir: &Path, uid: u32, since: SystemTime) -> io::Result<HashSet<OsString>> {
    let mut names = HashSet::new();
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| is_list(&entry.file_name())) {
        let about = entry.metadata().ok().filter(|about| about.is_file() && about.uid() == uid);
        match about.map(|about| about.modified()).transpose()? {
            None => {}
            Some(written) if written < since => drop(fs::remove_file(entry.path())),
            Some(_) => {
                let text = fs::read(entry.path())?;
                names.extend(
                    text.split(|&byte| byte == 0).map(|name| OsStr::from_bytes(name).into()),
                );
                names.insert(entry.file_name());
            }
        }
    }
    Ok(names)
}
