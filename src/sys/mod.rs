//! The operating system, behind safe functions. The library's only `unsafe` is here.
#![allow(unsafe_code)]

pub mod channel;
pub mod command;
mod owner;
pub mod process;
#[cfg(feature = "slurm")]
pub mod slurm;

use std::ffi::OsStr;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, RenameFlags, renameat, renameat2};
use nix::sys::stat::fstatat;

pub use owner::{Owner, Unprivileged};
pub use process::detach;

/// Renames, but fails with `EEXIST` instead of replacing anything.
pub fn rename_new(
    from_dir: impl AsFd,
    from: impl AsRef<OsStr>,
    to_dir: impl AsFd,
    to: impl AsRef<OsStr>,
) -> nix::Result<()> {
    let (from, to) = (from.as_ref(), to.as_ref());
    match renameat2(&from_dir, from, &to_dir, to, RenameFlags::RENAME_NOREPLACE) {
        // ZFS before 2.2 lacks the flag.
        Err(Errno::EINVAL | Errno::ENOSYS) => {
            match fstatat(&to_dir, to, AtFlags::AT_SYMLINK_NOFOLLOW) {
                Err(Errno::ENOENT) => renameat(from_dir, from, to_dir, to),
                found => found.and(Err(Errno::EEXIST)),
            }
        }
        renamed => renamed,
    }
}
