//! Reads a source file in the way that suits its file system.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, copy_file_range, fcntl};
use nix::sys::sendfile::sendfile;
use nix::sys::stat::FileStat;
use nix::sys::statfs::fstatfs;
use nix::sys::uio::pread;
use nix::unistd::{Whence, lseek};
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::{BLOCK, size};
use crate::walk::{Visitor, Walk, lock, retry};

/// The most that one request reads.
pub const CHUNK: u64 = 1 << 20;

/// Whether each request to this file system is a round trip. One that is not known is taken to be.
pub fn is_remote(fd: BorrowedFd) -> bool {
    const LOCAL: [(&str, u32); 11] = [
        ("bcachefs", 0xca45_1a4e),
        ("btrfs", 0x9123_683e),
        ("erofs", 0xe0f5_e1e2),
        ("ext4", 0xef53),
        ("f2fs", 0xf2f5_2010),
        ("overlay", 0x794c_7630),
        ("ramfs", 0x8584_58f6),
        ("squashfs", 0x7371_7368),
        ("tmpfs", 0x0102_1994),
        ("xfs", 0x5846_5342),
        ("zfs", 0x2fc1_2fc1),
    ];
    let magic = fstatfs(fd).ok().map(|found| found.filesystem_type().0 as u32);
    !LOCAL.iter().any(|(_, local)| Some(*local) == magic)
}

/// One of the source's file systems, and the ways to read it that have not been refused yet.
pub struct Device {
    number: u64,
    pub remote: bool,
    /// Past the page cache, which would only add a copy of data that is read once.
    direct: AtomicBool,
    /// With `copy_file_range`, which may share blocks, but only within one file system.
    shares: AtomicBool,
    /// With `sendfile`, straight from the page cache.
    sends: AtomicBool,
}

impl Device {
    fn holding(fd: BorrowedFd, stat: &FileStat) -> Arc<Self> {
        let remote = is_remote(fd);
        let (direct, shares, sends) = (remote.into(), (!remote).into(), (!remote).into());
        Arc::new(Self { number: stat.st_dev, remote, direct, shares, sends })
    }
}

#[derive(Default)]
pub struct Devices(Mutex<Vec<Arc<Device>>>);

impl Devices {
    fn find(&self, stat: &FileStat) -> Option<Arc<Device>> {
        lock(&self.0).iter().find(|device| device.number == stat.st_dev).cloned()
    }

    pub fn knows(&self, stat: &FileStat) -> bool {
        self.find(stat).is_some()
    }

    pub fn of(&self, walk: &Walk<impl Visitor>, fd: BorrowedFd, stat: &FileStat) -> Arc<Device> {
        self.find(stat).unwrap_or_else(|| {
            let device = Device::holding(fd, stat);
            if device.remote {
                walk.expect_latency();
            }
            lock(&self.0).push(device.clone());
            device
        })
    }
}

/// An open source file.
pub struct SourceFile {
    pub fd: OwnedFd,
    pub stat: FileStat,
    pub device: Arc<Device>,
    direct: bool,
}

impl SourceFile {
    pub fn new(fd: OwnedFd, stat: FileStat, device: Arc<Device>) -> Self {
        let direct = size(&stat) > 0
            && device.direct.load(Relaxed)
            && fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok();
        Self { fd, stat, device, direct }
    }

    /// Opens a file outside a walk. It does not wait if that is a pipe.
    pub fn open(path: &std::path::Path) -> nix::Result<Self> {
        Self::open_like(path, None)
    }

    /// `known` saves a request if the file lies on that device.
    pub fn open_like(path: &std::path::Path, known: Option<&Arc<Device>>) -> nix::Result<Self> {
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let fd = retry(|| nix::fcntl::open(path, flags, nix::sys::stat::Mode::empty()))?;
        let stat = retry(|| nix::sys::stat::fstat(&fd))?;
        let known = known.filter(|device| device.number == stat.st_dev).cloned();
        let device = known.unwrap_or_else(|| Device::holding(fd.as_fd(), &stat));
        Ok(Self::new(fd, stat, device))
    }

    /// Reads until `buffer` holds `wanted` bytes or the file ends, and returns how many it holds.
    pub fn read(&self, buffer: &mut [u8], offset: u64, wanted: usize) -> nix::Result<usize> {
        let mut filled = 0;
        while filled < wanted {
            let mut read = || pread(&self.fd, &mut buffer[filled..], offset as i64 + filled as i64);
            filled += match retry(&mut read) {
                Err(Errno::EINVAL | Errno::EOPNOTSUPP) if self.direct => {
                    self.device.direct.store(false, Relaxed);
                    fcntl(&self.fd, FcntlArg::F_SETFL(OFlag::empty()))?;
                    retry(read)?
                }
                Ok(0) => break,
                result => result?,
            };
        }
        Ok(filled)
    }

    /// Has the kernel copy a piece to the same place in `output`. False if it must be read and
    /// written after all, which also shows on which side any fault lies. One thread at a time.
    pub fn send(&self, output: BorrowedFd, offset: u64, length: usize) -> bool {
        let tried = |way: &AtomicBool, call: &dyn Fn(&mut i64) -> nix::Result<usize>| {
            let usable = way.load(Relaxed);
            let sent = usable.then(|| call(&mut (offset as i64)));
            if let Some(Err(_)) = sent {
                way.store(false, Relaxed);
            }
            sent == Some(Ok(length))
        };
        tried(&self.device.shares, &|from| {
            copy_file_range(&self.fd, Some(from), output, Some(&mut (offset as i64)), length)
        }) || tried(&self.device.sends, &|from| {
            lseek(output, *from, Whence::SeekSet)?;
            sendfile(output, &self.fd, Some(from), length)
        })
    }

    /// The start of the first block from `offset` on that may hold data, or the file's size.
    pub fn next_data(&self, offset: u64) -> u64 {
        match lseek(&self.fd, offset as i64, Whence::SeekData) {
            Ok(data) => (data as u64 / BLOCK * BLOCK).max(offset).min(size(&self.stat)),
            Err(Errno::ENXIO) => size(&self.stat),
            Err(_) => offset,
        }
    }

    /// Whether the file is still as it was when opened. The server is not asked about one that a
    /// single read passed the end of: that is no mix, and asking would add a third to its cost.
    pub fn unchanged(&self) -> nix::Result<bool> {
        let then = &self.stat;
        let now = attributes(self.fd.as_fd(), !(1..CHUNK).contains(&size(then)))?;
        let time = |time: rustix::fs::StatxTimestamp| (time.tv_sec, i64::from(time.tv_nsec));
        Ok(now.stx_size == size(then)
            && time(now.stx_mtime) == (then.st_mtime, then.st_mtime_nsec)
            && time(now.stx_ctime) == (then.st_ctime, then.st_ctime_nsec))
    }
}

/// Size and times. The access time is left out, because after a read NFS would have to ask for it.
pub fn attributes(fd: BorrowedFd, from_server: bool) -> nix::Result<rustix::fs::Statx> {
    let mut flags = AtFlags::EMPTY_PATH;
    flags.set(AtFlags::STATX_FORCE_SYNC, from_server);
    let wanted = StatxFlags::SIZE | StatxFlags::MTIME | StatxFlags::CTIME;
    retry(|| statx(fd, c"", flags, wanted).map_err(|errno| Errno::from_raw(errno.raw_os_error())))
}
