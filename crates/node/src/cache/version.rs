//! One version on disk: `KEY/NUMBER/about.json`, and the copy in `KEY/NUMBER/sealed/data/tree`.
//!
//! `data` is the owner's, but `sealed` is root's alone, so no path of any user's leads there.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::fingerprint::{Fingerprint, Key};
use sstage_base::amount::Amount;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored::{Bytes, Format};
use sstage_state::{Dir, boot_id};
use sstage_sys::Owner;

pub const TREE: &str = "tree";
const ABOUT: &str = "about.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionId {
    pub key: Key,
    pub number: u32,
}

impl fmt::Display for VersionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.key.0, self.number)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct About {
    pub source: Bytes,
    pub uid: u32,
    pub shared: bool,
    /// Until it is flushed, a version is trusted only in the boot that wrote it.
    pub boot: String,
    pub flushed: bool,
    pub expected: Space,
    /// `None` until the copy is whole.
    pub contents: Option<Contents>,
}

impl Format for About {
    const NAME: &str = "cache entry";
    const VERSION: u32 = 1;
}

impl About {
    pub fn unfinished(source: &Path, owner: &Owner, shared: bool, expected: Space) -> Result<Self> {
        let uid = owner.uid;
        Ok(Self {
            source: source.into(),
            uid,
            shared,
            boot: boot_id()?,
            flushed: false,
            expected,
            contents: None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub fingerprint: Fingerprint,
    pub amount: Amount,
    #[serde(rename = "room")]
    pub space: Space,
    pub warnings: Vec<Problem>,
}

/// It holds no descriptor, as a cache may have more versions than a process may have of those.
pub struct Version {
    pub id: VersionId,
    /// `None` if it cannot be read. Such a version is never served.
    pub about: Option<About>,
    pub path: std::path::PathBuf,
}

impl Version {
    pub(super) fn open(cache: &Dir, id: VersionId) -> Result<Self> {
        let dir = cache.child(&id.key.0)?.child(id.number.to_string())?;
        Ok(Self { id, about: dir.read(ABOUT).ok().flatten(), path: dir.path })
    }

    pub(super) fn create(cache: &Dir, key: &Key, about: About, owner: &Owner) -> Result<Self> {
        let entry = cache.child(&key.0)?;
        let id = VersionId {
            key: key.clone(),
            number: entry.numbers()?.last().map_or(1, |last| last + 1),
        };
        let (uid, gid) = (owner.uid, owner.gid);
        let dir = match about.shared {
            true => entry.make(&id.number.to_string(), None, gid, 0o755)?,
            false => entry.make_for(&id.number.to_string(), uid, gid)?,
        };
        dir.make("sealed", None, gid, 0o700)?.make("data", Some(uid), gid, 0o700)?;
        dir.write(ABOUT, &about)?;
        Ok(Self { id, about: Some(about), path: dir.path })
    }

    pub(super) fn update(&mut self, change: impl FnOnce(&mut About)) -> Result<()> {
        let dir = Dir::open(&self.path)?;
        // The number may have gone to a new version since this one was opened.
        match &mut self.about {
            Some(about) if dir.read(ABOUT)?.as_ref() == Some(&*about) => {
                change(about);
                dir.write(ABOUT, about)
            }
            _ => Err(nix::errno::Errno::ENOENT).on("update", &self.path),
        }
    }

    /// Makes it count as unfinished, and as trusted only in this boot.
    pub(super) fn unfinish(&mut self, boot: &str) -> Result<()> {
        let space = self.space();
        self.update(|about| {
            (about.contents, about.expected) = (None, space);
            (about.flushed, about.boot) = (false, boot.into());
        })
    }

    /// Makes what `about.json` says now outlast a crash.
    pub(super) fn flush_about(&self) -> Result<()> {
        [self.path.join(ABOUT), self.path.clone()].iter().try_for_each(|path| {
            File::open(path).and_then(|file| file.sync_all()).on("flush", path)
        })
    }

    pub fn data(&self) -> Result<Dir> {
        Dir::open(&self.path)?.child("sealed")?.child("data")
    }

    /// A handle on the copy, which is a directory or a file.
    pub fn tree(&self) -> Result<File> {
        let data = self.data()?;
        let tree = File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
            .open(data.entry(TREE));
        tree.on("open", data.path.join(TREE))
    }

    pub fn is_intact(&self, boot: &str) -> bool {
        self.about.as_ref().is_some_and(|about| about.flushed || about.boot == boot)
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.about.as_ref().is_some_and(|about| about.flushed)
    }

    /// `Some` if it may be served.
    pub fn contents(&self, boot: &str) -> Option<&Contents> {
        self.about.as_ref()?.contents.as_ref().filter(|_| self.is_intact(boot))
    }

    pub fn source(&self) -> &OsStr {
        self.about.as_ref().map_or("an unknown source".as_ref(), |about| &about.source)
    }

    pub fn space(&self) -> Space {
        let about = self.about.as_ref();
        about.map_or(Space::default(), |about| {
            about.contents.as_ref().map_or(about.expected, |contents| contents.space)
        })
    }

    /// The time is the directory's own, so that noting a use needs no room on a full disk.
    pub fn touch(&self) {
        let _ = File::open(&self.path).and_then(|dir| dir.set_modified(SystemTime::now()));
    }

    pub fn last_used(&self) -> SystemTime {
        self.path.metadata().and_then(|about| about.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    }
}
