//! The operating system, behind safe functions. The only `unsafe` outside the plugin is here.
#![allow(unsafe_code)]

mod anchor;
pub mod cgroup;
pub mod channel;
pub mod command;
mod descriptor;
pub mod installed;
pub mod logging;
pub mod loop_device;
pub mod network;
mod owner;
pub mod process;
pub mod project;
pub mod spawn;

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, RenameFlags, renameat, renameat2};
use nix::sys::stat::fstatat;

pub use anchor::Anchor;
pub use descriptor::Descriptor;
pub use owner::{Owner, Unprivileged};

/// A path to what `fd` is open on, which no rename can redirect.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// This process's umask. The system call tells it only by changing it, under other threads' feet.
pub fn umask() -> Option<u32> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u32::from_str_radix(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8).ok()
}

/// All zeros, for metadata that came from another machine.
pub fn blank_stat() -> nix::sys::stat::FileStat {
    // SAFETY: it holds only numbers.
    unsafe { std::mem::zeroed() }
}

/// Only advice. `memory` starts at a page.
pub fn prefer_huge_pages(memory: &mut [u8]) {
    // SAFETY: the memory is ours, and this advice changes none of its content.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), libc::MADV_HUGEPAGE) };
}

/// Whether any process has `file` open for writing, or mapped so. `file` is open for reading only.
/// Where the kernel does not tell, as of another user's file, none has.
pub fn is_open_for_writing(file: &std::fs::File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // A lease is refused while there is a writer. One that comes in the moment for which the lease
    // is held causes a signal, so that is made one which is ignored.
    let set = |command, value: libc::c_int| {
        // SAFETY: the descriptor is open, and these commands take a number.
        Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, value) })
    };
    let leased = set(F_SETSIG, libc::SIGURG).and_then(|_| set(libc::F_SETLEASE, libc::F_RDLCK));
    leased.and_then(|_| set(libc::F_SETLEASE, libc::F_UNLCK)) == Err(Errno::EAGAIN)
}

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
