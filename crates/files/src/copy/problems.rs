//! Failures in the user's words: which side failed, and what to do about it.

use std::path::Path;

use nix::errno::Errno;

use sstage_base::message::{Problem, shown};

const FREE_SPACE: &str = "free space or inodes at the destination, or copy less";

pub fn reading(path: &Path, errno: Errno) -> Problem {
    Problem::io(format_args!("read {}", shown(path)), errno).hint(match errno {
        Errno::EACCES | Errno::EPERM => "ask its owner for read access, or exclude it",
        Errno::ENOENT | Errno::ENOTDIR => {
            "check the path, and that nothing moves or deletes it during the copy"
        }
        Errno::ELOOP => "its links form a loop: repair them",
        _ => other_hint(errno, "the source's file system is failing: try again, or tell its admin"),
    })
}

pub fn writing(path: &Path, errno: Errno) -> Problem {
    Problem::io(format_args!("write {}", shown(path)), errno).hint(match errno {
        Errno::ENOSPC | Errno::EDQUOT => FREE_SPACE,
        Errno::EACCES | Errno::EPERM | Errno::EROFS => "choose a destination that you may write to",
        Errno::EEXIST | Errno::EISDIR | Errno::ENOTDIR | Errno::ENOTEMPTY => {
            "something else has that name: move it away, or choose another destination"
        }
        Errno::ENOENT => "check that nothing moves or deletes the destination during the copy",
        Errno::EFBIG => "the destination, or ulimit -f, does not allow a file this large",
        Errno::ENAMETOOLONG | Errno::EINVAL | Errno::EILSEQ => {
            "the destination does not allow this name: rename it, or exclude it"
        }
        _ => other_hint(
            errno,
            "the destination's file system is failing: try again, or tell its admin",
        ),
    })
}

/// Some file systems report that they are full by writing no bytes, without an error.
pub fn nothing_written(path: &Path) -> Problem {
    Problem::new(format!("cannot write {}: No space left on device", shown(path))).hint(FREE_SPACE)
}

fn other_hint(errno: Errno, otherwise: &str) -> &str {
    match errno {
        Errno::EMFILE => "raise the limit on open files (ulimit -n) to 32 or more",
        _ => otherwise,
    }
}

pub fn changing(path: &Path) -> Problem {
    Problem::new(format!("cannot read {}: it keeps changing while it is read", shown(path)))
        .hint("wait until whatever writes it has finished, or exclude it")
}
