//! Lists, moves and removes trees by their paths. A path, unlike a descriptor, stops leading
//! anywhere once a later run has renamed the directory.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::paths::open_parent;
use sstage_base::message::{Context, Result};
use sstage_files::walk::{note_step, while_flushing};
use sstage_prune::saves;
use sstage_state::absent_is_none;

/// What both a file system and a bucket tell of a file.
#[derive(Clone, Copy)]
pub struct FileInfo {
    pub bytes: u64,
    pub modified: SystemTime,
}

impl FileInfo {
    pub fn of(file: &Metadata) -> Self {
        Self { bytes: file.len(), modified: file.modified().unwrap_or(SystemTime::UNIX_EPOCH) }
    }
}

/// An empty `path` is `top` itself, which may be a file.
pub fn below(top: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { top.into() } else { top.join(path) }
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// `None` if nothing has that name.
pub fn look_at(path: &Path) -> Result<Option<Metadata>> {
    note_step();
    match path.symlink_metadata() {
        Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
            Ok(None)
        }
        found => found.map(Some).on("read", path),
    }
}

/// Sorted. A directory that is gone has none.
pub fn names(dir: &Path) -> Result<Vec<PathBuf>> {
    note_step();
    let list = || fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().into())).collect();
    let listed: std::io::Result<Vec<PathBuf>> = list();
    let mut names = absent_is_none(listed.on("list", dir))?.unwrap_or_default();
    names.sort();
    Ok(names)
}

/// `path` and all beneath it, as paths below `top`. A directory comes before what it holds.
pub fn walk(top: &Path, path: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let (mut found, mut waiting) = (Vec::new(), vec![path.to_owned()]);
    while let Some(path) = waiting.pop() {
        let Some(about) = look_at(&below(top, &path))? else { continue };
        if about.is_dir() {
            waiting
                .extend(names(&below(top, &path))?.into_iter().rev().map(|name| path.join(name)));
        }
        found.push((path, about));
    }
    Ok(found)
}

/// Makes a directory like `model`, unless it is there. Its owner can always fill it.
pub fn make_dir_like(dir: &Path, model: &Metadata) -> Result<()> {
    match DirBuilder::new().mode(model.mode() & 0o7777 | 0o700).create(dir) {
        // Looking at it also makes an NFS client forget which names it believed to be missing.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let _ = File::open(dir);
            Ok(())
        }
        made => made.on("make", dir),
    }
}

/// Taking a file out of a directory needs leave to write there.
pub fn make_writable(dir: &Path, about: &Metadata) -> Result<()> {
    if about.mode() & 0o700 == 0o700 {
        return Ok(());
    }
    fs::set_permissions(dir, Permissions::from_mode(about.mode() | 0o700)).on("write in", dir)
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    note_step();
    fs::rename(from, to).on("write", to)
}

pub fn remove(path: &Path) -> Result<()> {
    let (Some(dir), Some(name)) = (absent_is_none(open_parent(parent(path)))?, path.file_name())
    else {
        return Ok(());
    };
    sstage_files::remove::tree(dir.as_fd(), name).map(drop)
}

/// Makes the names in `dir` outlast a crash. Not every file system can be asked to.
pub fn flush(dir: &Path) {
    let _ = File::open(dir).and_then(|dir| while_flushing(|| dir.sync_all()));
}

/// Moves `members` of `from` into `to`, file by file. A marker that will be replaced goes first,
/// and the new ones come last, so that a save that is on its way never looks whole.
pub fn merge(from: &Path, to: &Path, members: &[PathBuf]) -> Result<()> {
    let mut files = Vec::new();
    for member in members {
        for (path, about) in walk(from, member)? {
            match about.is_dir() {
                true => make_dir_like(&below(to, &path), &about)?,
                false => files.push(path),
            }
        }
    }
    let is_marker = |path: &PathBuf| path.file_name().is_some_and(saves::is_marker);
    files.iter().filter(|path| is_marker(path)).try_for_each(|path| remove(&below(to, path)))?;
    files.sort_by_key(is_marker);
    files.iter().try_for_each(|path| rename(&below(from, path), &below(to, path)))?;
    members.iter().try_for_each(|member| remove(&below(from, member)))
}
