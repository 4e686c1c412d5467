//! The copy of the config that a worker keeps, for when the site's file is broken or being replaced.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::file::{DEFAULT_PATH, read_file};
use sstage_base::message::{Context, Result};

const STATE_ROOT: &str = "/var/lib/sstage";
pub const LAST_GOOD_CONFIG: &str = "last-good.toml";
/// A file that stays empty or missing for this long is meant to be so.
const REPLACING: Duration = Duration::from_secs(3600);

/// The node's state. It goes by host name, since diskless nodes may share one `/var`.
pub fn state_path() -> Result<PathBuf> {
    Ok(Path::new(STATE_ROOT).join(nix::unistd::gethostname().doing("read the host name")?))
}

/// What to obey while the site's file is empty or missing. The defaults would sweep what the site
/// keeps, and leave its datasets writable.
pub(super) fn replacement() -> Option<String> {
    let text = read_file(&state_path().ok()?.join(LAST_GOOD_CONFIG), true).ok()?;
    let is_meant = empty_for(DEFAULT_PATH.as_ref()).is_some_and(|time| time > REPLACING);
    (!text.trim().is_empty() && !is_meant).then_some(text)
}

/// `None` where a volume may be away: behind a dangling link, or below an empty mount point.
fn empty_for(path: &Path) -> Option<Duration> {
    let changed = match path.symlink_metadata() {
        Ok(own) => own.ctime().max(path.metadata().ok()?.ctime()),
        Err(_) => {
            let dir = path.parent()?;
            dir.read_dir().ok()?.next()?.and(dir.metadata()).ok()?.ctime()
        }
    };
    (SystemTime::UNIX_EPOCH + Duration::from_secs(changed.try_into().ok()?)).elapsed().ok()
}
