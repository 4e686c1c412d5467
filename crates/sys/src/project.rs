//! Project quotas, as XFS and ext4 have them: a limit on all that is below some directories.

use std::os::fd::{AsFd, AsRawFd};

use nix::NixPath;
use nix::errno::Errno;

use sstage_base::amount::Space;

const PRJQUOTA: libc::c_int = 2;
const INHERITED: u32 = 0x200;
const QUOTA_BLOCK: u64 = 1024;

/// The kernel's `struct fsxattr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    flags: u32,
    extents: [u32; 2],
    project: u32,
    rest: [u32; 3],
}

fn attributes(dir: impl AsFd) -> nix::Result<Attributes> {
    let (mut found, request) = (Attributes::default(), libc::_IOR::<Attributes>(b'X'.into(), 31));
    // SAFETY: the request fills in this very struct.
    Errno::result(unsafe { libc::ioctl(dir.as_fd().as_raw_fd(), request, &raw mut found) })?;
    Ok(found)
}

/// The project that all which is made in `dir` belongs to, if there is one.
pub fn inherited(dir: impl AsFd) -> nix::Result<Option<u32>> {
    attributes(dir).map(|found| (found.flags & INHERITED != 0).then_some(found.project))
}

/// Counts `dir`, and all that is made in it from now on, against `project`.
pub fn join(dir: impl AsFd, project: u32) -> nix::Result<()> {
    let (old, request) = (attributes(&dir)?, libc::_IOW::<Attributes>(b'X'.into(), 32));
    let new = Attributes { flags: old.flags | INHERITED, project, ..old };
    // SAFETY: the request reads this very struct.
    Errno::result(unsafe { libc::ioctl(dir.as_fd().as_raw_fd(), request, &raw const new) })
        .map(drop)
}

/// Whether no file on the block device `disk` belongs to `project`.
pub fn is_unused(disk: &str, project: u32) -> nix::Result<bool> {
    match quotactl(libc::Q_GETQUOTA, disk, project, |_| ()) {
        Err(Errno::ENOENT) => Ok(true),
        quota => Ok(quota?.dqb_curinodes == 0),
    }
}

/// Zero is no limit.
pub fn limit(disk: &str, project: u32, most: Space) -> nix::Result<()> {
    let fill = |quota: &mut libc::dqblk| {
        quota.dqb_bhardlimit = most.bytes.div_ceil(QUOTA_BLOCK);
        (quota.dqb_ihardlimit, quota.dqb_valid) = (most.inodes, libc::QIF_LIMITS);
    };
    quotactl(libc::Q_SETQUOTA, disk, project, fill).map(drop)
}

fn quotactl(
    command: libc::c_int,
    disk: &str,
    project: u32,
    fill: impl FnOnce(&mut libc::dqblk),
) -> nix::Result<libc::dqblk> {
    // SAFETY: it holds only numbers.
    let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
    fill(&mut quota);
    let (command, data) = (libc::QCMD(command, PRJQUOTA), (&raw mut quota).cast());
    // SAFETY: the path is a C string, and both commands take a `dqblk`.
    let call = |disk: &std::ffi::CStr| unsafe {
        libc::quotactl(command, disk.as_ptr(), project as i32, data)
    };
    Errno::result(disk.with_nix_path(call)?).map(|_| quota)
}
