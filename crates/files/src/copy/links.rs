//! Decides whether a symbolic link is copied as a link or as what it points to.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, fstat};

use super::{Identity, identity};
use sstage_sys::path_of;

/// Whether `target`, in `dir` at `depth` levels below the top, is a relative link that may not
/// lead to the same content from a copy of the tree.
pub fn leaves_tree(dir: BorrowedFd, mut depth: usize, target: &OsStr) -> bool {
    let mut so_far = PathBuf::new();
    let mut after_name = false;
    for component in Path::new(target).components() {
        match component {
            Component::RootDir | Component::Prefix(_) => return false,
            Component::CurDir => continue,
            Component::Normal(_) => (depth, after_name) = (depth + 1, true),
            // Going up from where another link leads can end anywhere.
            Component::ParentDir if depth == 0 || (after_name && is_link(dir, &so_far)) => {
                return true;
            }
            Component::ParentDir => depth -= 1,
        }
        so_far.push(component);
    }
    false
}

/// Whether the link at `path` below the top, which stays in the tree, passes a path that `is_it`.
/// That is also told whether the path is the last of `target`.
pub fn passes(path: &Path, target: &Path, is_it: impl Fn(&Path, bool) -> bool) -> bool {
    let (mut here, mut steps) = (path.with_file_name(""), target.components().peekable());
    while let Some(step) = steps.next() {
        match step {
            Component::RootDir | Component::Prefix(_) => return false,
            Component::CurDir => {}
            Component::ParentDir => drop(here.pop()),
            Component::Normal(name) => {
                here.push(name);
                if is_it(&here, steps.peek().is_none()) {
                    return true;
                }
            }
        }
    }
    false
}

/// Looks through the tree at `top` for a link that leaves it, for no longer than `limit`.
/// It goes down as well as across, since a large level would take all the time.
pub fn first_that_leaves(top: &Path, limit: Duration) -> Option<PathBuf> {
    const ENTRIES_OF_A_DIRECTORY: usize = 200;
    let (began, mut waiting) = (Instant::now(), VecDeque::from([PathBuf::new()]));
    for turn in 0.. {
        let below = if turn % 2 == 0 { waiting.pop_front() } else { waiting.pop_back() }?;
        let Ok(dir) = File::open(top.join(&below)) else { continue };
        for entry in
            path_of(&dir).read_dir().into_iter().flatten().flatten().take(ENTRIES_OF_A_DIRECTORY)
        {
            let (name, depth) = (entry.file_name(), below.iter().count());
            match entry.file_type() {
                _ if began.elapsed() > limit => return None,
                Ok(kind) if kind.is_dir() => waiting.push_back(below.join(name)),
                Ok(kind)
                    if kind.is_symlink()
                        && readlinkat(&dir, &*name)
                            .is_ok_and(|to| leaves_tree(dir.as_fd(), depth, &to)) =>
                {
                    return Some(below.join(name));
                }
                _ => {}
            }
        }
    }
    None
}

/// What becomes of a link that would dangle once a directory around the source is deleted.
pub enum LinkRepair {
    Relative(PathBuf),
    Content,
}

/// `None` if the link `name`, in `dir` at `depth` levels below the top, leads outside `doomed`.
pub fn repair(dir: BorrowedFd, depth: usize, name: &OsStr, doomed: &Path) -> Option<LinkRepair> {
    let here = path_of(dir).read_link().ok()?;
    let real = here.join(name).canonicalize().ok().filter(|real| real.starts_with(doomed))?;
    Some(match real.strip_prefix(here.ancestors().nth(depth)?) {
        Ok(below) => {
            let up = std::iter::repeat_n(Component::ParentDir, depth);
            let way: PathBuf = up.chain(below.components()).collect();
            LinkRepair::Relative(if way.as_os_str().is_empty() { ".".into() } else { way })
        }
        Err(_) => LinkRepair::Content,
    })
}

fn is_link(dir: BorrowedFd, path: &Path) -> bool {
    readlinkat(dir, path).is_ok()
}

/// Whether `candidate` is a directory above `dir`, as far up as can be seen.
pub fn lies_above(candidate: Identity, dir: BorrowedFd) -> bool {
    let up = |dir: BorrowedFd| -> Option<(OwnedFd, Identity)> {
        let parent = openat(dir, "..", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let found = identity(&fstat(&parent).ok()?);
        Some((parent, found))
    };
    std::iter::successors(up(dir), |(dir, here)| up(dir.as_fd()).filter(|(_, above)| above != here))
        .any(|(_, found)| found == candidate)
}
