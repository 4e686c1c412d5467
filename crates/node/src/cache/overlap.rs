//! Finds a source's files in other entries: those of a directory above it, or of a part of it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::fingerprint::{Fingerprint, Stable};
use super::journal::{JOURNAL, Journal};
use super::version::Version;
use super::view::handle;
use sstage_base::stored::{self, Bytes};
use sstage_base::wildcards::{has_wildcards, is_recursive};
use sstage_files::copy::{Control, FileStat, LocalCopy, Source, glob_matches};
use sstage_sys::{Descriptor, path_of};

/// What a worker gets of another entry's version. Neither descriptor leads out of the copy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Overlap {
    /// The path at the source that the top of its tree stands for.
    #[serde(with = "stored::path")]
    top: PathBuf,
    tree: Descriptor,
    journal: Descriptor,
    /// The new copy is a version too, and of the same owner.
    pub may_link: bool,
}

/// The names of `source` before its first wildcard.
fn plain_part(source: &Path) -> PathBuf {
    source.iter().take_while(|name| !has_wildcards(name)).collect()
}

/// Whether the paths in the copy of a glob are those below its plain part.
fn keeps_paths(pattern: &Path) -> bool {
    is_recursive(pattern) || pattern.parent().is_some_and(|dir| !has_wildcards(dir.as_os_str()))
}

impl Overlap {
    /// `None` if `version` can hold no file of the source at `real`.
    pub fn of(version: &Version, real: &Path, may_link: bool) -> Option<Self> {
        let source = Path::new(version.source());
        // A version does not say whether it is of a glob. A wrong guess only finds no file.
        let is_glob = has_wildcards(source.as_os_str()) && keeps_paths(source);
        let (top, wanted) =
            (if is_glob { plain_part(source) } else { source.into() }, plain_part(real));
        // The journal of unpacked archives has their paths from the root.
        if top.parent().is_none()
            || !(wanted.starts_with(&top) || top.starts_with(&wanted) || top == real)
        {
            return None;
        }
        let (tree, flags) = (version.tree().ok()?, libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let journal = File::options()
            .read(true)
            .custom_flags(flags)
            .open(version.data().ok()?.entry(JOURNAL));
        // A single file may be an image that the kernel trusts, which must get no other name.
        let may_link = may_link && tree.metadata().ok()?.is_dir();
        Some(Self { top, tree: tree.into(), journal: journal.ok()?.into(), may_link })
    }
}

/// A worker's search in the versions that overlap its source.
pub struct Overlaps<'a> {
    versions: Vec<(&'a Overlap, OnceLock<Journal>)>,
    /// What the paths in the new copy start from, at the source.
    top: PathBuf,
    /// The same for each match of a glob whose matches come from several directories.
    matches: HashMap<OsString, Bytes>,
    stable: Stable,
}

impl<'a> Overlaps<'a> {
    /// `source` has its links resolved.
    pub fn new(
        versions: &'a [Overlap],
        source: &Source,
        stable: Stable,
        control: &Control,
    ) -> Self {
        let path = &source.path;
        let is_scattered = source.glob && !keeps_paths(path) && !versions.is_empty();
        let matches =
            is_scattered.then(|| glob_matches(path, control).ok()).flatten().unwrap_or_default();
        let by_name = |path: &PathBuf| Some((path.file_name()?.into(), path.parent()?.into()));
        Self {
            versions: versions.iter().map(|version| (version, OnceLock::new())).collect(),
            top: if source.glob { plain_part(path) } else { path.clone() },
            matches: matches.iter().filter_map(by_name).collect(),
            stable,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.versions.is_empty()
    }

    /// `path` is in the new copy, and `stat` is the source's.
    pub fn find(&self, path: &Path, stat: &FileStat) -> Option<LocalCopy> {
        let of_match = path.iter().next().and_then(|name| self.matches.get(name));
        let top = of_match.map_or(&*self.top, |dir| Path::new(&**dir));
        let at_source: PathBuf = top.iter().chain(path).collect();
        self.versions.iter().find_map(|(version, journal)| {
            let inside = at_source.strip_prefix(&version.top).ok()?;
            let journal = journal.get_or_init(|| Journal::read(&version.journal));
            journal.has(Fingerprint::of_entry(inside, stat, self.stable)).then_some(())?;
            // A version that may be linked is served only after a walk that has asked this.
            if !version.may_link {
                access(&at_source, AccessFlags::R_OK).ok()?;
            }
            let file = match inside.as_os_str().is_empty() {
                true => File::open(path_of(&version.tree)),
                false => handle(&version.tree, inside).and_then(|file| File::open(path_of(&file))),
            };
            let is_whole = |file: &File| {
                file.metadata()
                    .is_ok_and(|about| about.is_file() && about.len() == stat.st_size as u64)
            };
            Some(LocalCopy { file: file.ok().filter(is_whole)?, may_link: version.may_link })
        })
    }
}
