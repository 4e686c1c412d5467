//! Where pruned saves wait. A trash is a private directory above the series, with one directory
//! for each save: its record, and its members renamed `0`, `1` and so on.

mod grace;
mod item;
mod listing;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::{Mode, fstat};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

use super::layouts::Quirk;
use super::name;
pub use grace::Grace;
pub use item::{TrashItem, TrashRecord};
pub use listing::{Trashed, list};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::walk::{Missing, note_step, open_beneath};
use sstage_site::config::prune::PruneConfig;
use sstage_sys::Unprivileged;

const PREFIX: &str = ".sstage.trash-";

/// The name of this user's trashes.
pub fn name() -> OsString {
    format!("{PREFIX}{}", geteuid()).into()
}

pub fn is_trash(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

/// The trashes in the directories above `top`.
pub fn above(top: &Path) -> impl Iterator<Item = PathBuf> {
    let trashes = top.ancestors().skip(1).map(|ancestor| ancestor.join(name()));
    trashes.filter(|trash| trash.symlink_metadata().is_ok_and(|t| t.uid() == geteuid().as_raw()))
}

/// Deletes the saves whose grace has passed, and repairs what a killed sstage left. Returns warnings.
pub fn sweep(trashes: &[PathBuf], config: &PruneConfig, _: Unprivileged) -> Vec<Problem> {
    let (grace, mut warnings) = (Grace::of(config), Vec::new());
    for path in trashes {
        let Some((trash, ids)) = open_and_list(path, &mut warnings) else { continue };
        for id in ids {
            let item = TrashItem::claim(&trash, &id);
            warnings
                .extend(item.and_then(|item| item.map_or(Ok(()), |item| item.sweep(grace))).err());
        }
        trash.remove_if_empty();
    }
    warnings
}

/// A trash that is gone deserves no warning, as another process may just have emptied it.
fn open_and_list(path: &Path, warnings: &mut Vec<Problem>) -> Option<(Trash, Vec<OsString>)> {
    let opened = Trash::open(path).and_then(|trash| trash.ids().map(|ids| (trash, ids)));
    opened.map_err(|problem| warnings.extend((!problem.is(Errno::ENOENT)).then_some(problem))).ok()
}

pub struct Trash {
    /// The directory that holds the trash. Records give their origins from here.
    parent_dir: OwnedFd,
    pub parent_path: PathBuf,
    dir: OwnedFd,
}

/// Remembers which directories hold saves, as thousands of runs may share a parent.
#[derive(Default)]
pub struct TrashFinder(HashMap<PathBuf, bool>);

impl TrashFinder {
    /// The nearest trash above `run` on its file system, outside any series: some frameworks
    /// stumble over every strange name in theirs.
    pub fn trash_for(&mut self, run: BorrowedFd, path: &Path) -> Result<Trash> {
        let device = fstat(run).on("read", path)?.st_dev;
        let mut why = Problem::new(format!("{} is the top of its file system", shown(path)));
        for (level, parent_dir) in path.ancestors().skip(1).enumerate() {
            if parent_dir.metadata().on("read", parent_dir)?.dev() != device {
                break;
            }
            if !*self.0.entry(parent_dir.into()).or_insert_with(|| holds_saves(parent_dir)) {
                match Trash::open_in(parent_dir, Missing::Create(0o700)) {
                    Ok(trash) => return Ok(trash),
                    Err(problem) if level == 0 || problem.is(Errno::ENOSPC) => why = problem,
                    Err(_) => {}
                }
            }
        }
        Err(why
            .within(format_args!("there is no place for a trash above {}", shown(path)))
            .hint("keep the saves one directory further down, or free some space"))
    }
}

/// Only a framework's saves count, as only frameworks stumble over a trash.
fn holds_saves(directory: &Path) -> bool {
    directory.read_dir().into_iter().flatten().flatten().any(|entry| {
        note_step();
        let (name, is_directory) = (entry.file_name(), entry.file_type().is_ok_and(|t| t.is_dir()));
        name::parse(name.as_bytes(), is_directory, &[]).is_some_and(|name| {
            name.layout.needs.is_none() && name.layout.quirk != Some(Quirk::Everyday)
        })
    })
}

impl Trash {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_in(path.parent().unwrap_or(path), Missing::Fail)
    }

    fn open_in(parent_path: &Path, missing: Missing) -> Result<Self> {
        let (parent_dir, dir) = open_private(&parent_path.join(name()), missing)?;
        Ok(Self { parent_dir, parent_path: parent_path.into(), dir })
    }

    pub fn path(&self) -> PathBuf {
        self.parent_path.join(name())
    }

    fn ids(&self) -> Result<Vec<OsString>> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let mut listing = (openat(&self.dir, ".", flags, Mode::empty())
            .and_then(nix::dir::Dir::from_fd))
        .on("list", self.path())?;
        let names = listing
            .iter()
            .flatten()
            .inspect(|_| note_step())
            .map(|entry| entry.file_name().to_bytes().to_vec());
        let names = names.filter(|name| item::is_id(name));
        Ok(names.map(|name| OsStr::from_bytes(&name).into()).collect())
    }

    pub fn remove_if_empty(&self) {
        let _ = unlinkat(&self.parent_dir, &*name(), UnlinkatFlags::RemoveDir);
    }
}

/// Opens a small file that only its owner may read, without following a link or waiting on a pipe.
pub fn open_file(dir: impl AsFd, name: &str, how: OFlag) -> nix::Result<File> {
    note_step();
    let flags = how | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    openat(dir, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
}

/// Opens the parent of `path`, which may be shared, and then `path`, which must be a directory that
/// only this user can change.
pub fn open_private(path: &Path, missing: Missing) -> Result<(OwnedFd, OwnedFd)> {
    note_step();
    let above = path.parent().unwrap_or(path);
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let parent = open(above, flags, Mode::empty()).on("open", above)?;
    let name = path.file_name().unwrap_or_default();
    let dir = open_beneath(parent.as_fd(), name.as_ref(), missing).on("open", path)?;
    let about = fstat(&dir).on("open", path)?;
    if about.st_uid != geteuid().as_raw() || about.st_mode & 0o022 != 0 {
        let cause = format!("{} belongs to another user, or others can write to it", shown(path));
        return Err(Problem::new(cause).hint("have it moved aside"));
    }
    Ok((parent, dir))
}
