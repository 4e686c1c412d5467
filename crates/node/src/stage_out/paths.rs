//! Paths at DEST, which may not exist yet.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use sstage_base::JobId;
use sstage_base::message::{Context, Result};
use sstage_base::url::{Url, is_url};
use sstage_site::volume::follow_links;

/// Resolves the links in as much of `path` as exists.
pub fn real_path(path: &Path) -> PathBuf {
    if is_url(path) {
        return path.into();
    }
    follow_links(path, |name| name.read_link().ok().filter(|_| name.exists()).into())
}

/// With `O_PATH`, as a drop box may be written but not listed.
pub fn open_parent(path: &Path) -> Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_DIRECTORY)
        .open(path)
        .on("open", path)
}

/// Where the saves go that a run did not finish.
pub fn unfinished_of_run(dest: &Path, job: JobId, restarts: u32) -> PathBuf {
    beside(dest, ".unfinished").join(format!("{job}.{restarts}"))
}

/// `dest` with an ending. Nothing lies beside a whole bucket, so there that is a name inside it.
pub fn beside(dest: &Path, ending: &str) -> PathBuf {
    match is_whole_bucket(dest) {
        true => dest.join(ending),
        false => [dest.as_os_str(), ending.as_ref()].into_iter().collect::<OsString>().into(),
    }
}

pub fn is_whole_bucket(path: &Path) -> bool {
    Url::of(path).is_ok_and(|url| url.is_some_and(|url| url.key.is_empty()))
}
