//! Reads a source file in the way that suits its file system.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::FileStat;
use nix::sys::statfs::fstatfs;
use nix::sys::uio::pread;
use nix::unistd::{Whence, lseek};
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::{BLOCK, size};
use crate::walk::{Visitor, Walk, lock, retry};

/// The most that one request reads.
pub const CHUNK: u64 = 1 << 20;

/// Whether each request to this file system is a round trip.
pub fn is_remote(fd: BorrowedFd) -> bool {
    const MAGIC: [(&str, u32); 12] = [
        ("9p", 0x0102_1997),
        ("afs", 0x6b41_4653),
        ("beegfs", 0x1983_0326),
        ("ceph", 0x00c3_6400),
        ("cifs", 0xff53_4d42),
        ("fuse", 0x6573_5546),
        ("gpfs", 0x4750_4653),
        ("lustre", 0x0bd0_0bd0),
        ("nfs", 0x6969),
        ("panfs", 0xaad7_aaea),
        ("smb2", 0xfe53_4d42),
        ("wekafs", 0x1803_1977),
    ];
    fstatfs(fd)
        .is_ok_and(|fs| MAGIC.iter().any(|(_, magic)| *magic == fs.filesystem_type().0 as u32))
}

/// What has been learnt about one of the source's file systems.
pub struct Device {
    number: u64,
    /// Read past the page cache, which would only add a copy of data that is read once.
    direct: AtomicBool,
    /// The kernel may be able to copy from it, or to share its blocks.
    pub kernel_copies: AtomicBool,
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
            let remote = is_remote(fd);
            if remote {
                walk.expect_latency();
            }
            let (direct, kernel_copies) = (remote.into(), (!remote).into());
            let device = Arc::new(Device { number: stat.st_dev, direct, kernel_copies });
            lock(&self.0).push(device.clone());
            device
        })
    }
}

/// An open source file.
pub struct Input {
    pub fd: OwnedFd,
    pub stat: FileStat,
    pub device: Arc<Device>,
    direct: bool,
}

impl Input {
    pub fn new(fd: OwnedFd, stat: FileStat, device: Arc<Device>) -> Self {
        let direct = size(&stat) > 0
            && device.direct.load(Relaxed)
            && fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok();
        Self { fd, stat, device, direct }
    }

    /// Opens a file outside a walk. It does not wait if that is a pipe.
    pub fn open(path: &std::path::Path) -> nix::Result<Self> {
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let fd = retry(|| nix::fcntl::open(path, flags, nix::sys::stat::Mode::empty()))?;
        let stat = retry(|| nix::sys::stat::fstat(&fd))?;
        let direct = is_remote(fd.as_fd()).into();
        let device = Device { number: stat.st_dev, direct, kernel_copies: false.into() };
        Ok(Self::new(fd, stat, Arc::new(device)))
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

    /// The start of the first block from `offset` on that may hold data, or the file's size.
    pub fn next_data(&self, offset: u64) -> u64 {
        match lseek(&self.fd, offset as i64, Whence::SeekData) {
            Ok(data) => (data as u64 / BLOCK * BLOCK).max(offset).min(size(&self.stat)),
            Err(Errno::ENXIO) => size(&self.stat),
            Err(_) => offset,
        }
    }

    /// Whether the file is still as it was when opened. Only for a file that took several reads
    /// is the server asked: one read is not a mix, and asking would add a third to its cost.
    pub fn unchanged(&self) -> nix::Result<bool> {
        let then = &self.stat;
        let now = attributes(self.fd.as_fd(), size(then) > CHUNK)?;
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

/// Buffers aligned for direct reads, in two sizes that each have a bounded total.
pub struct Buffers([Shelf; 2]);

struct Shelf {
    size: usize,
    /// A stack, so that the buffer used next is the likeliest to be in the processor's cache.
    /// Each is empty until it is first used.
    free: Mutex<Vec<Vec<u8>>>,
    returned: Condvar,
}

impl Default for Buffers {
    fn default() -> Self {
        Self([(128 << 10, 256), (CHUNK as usize, 48)].map(|(size, count)| Shelf {
            size,
            free: Mutex::new(vec![Vec::new(); count]),
            returned: Condvar::new(),
        }))
    }
}

impl Buffers {
    /// Lends `length` bytes, at most a chunk.
    pub fn lend<T>(&self, length: usize, borrower: impl FnOnce(&mut [u8]) -> T) -> T {
        let shelf = &self.0[usize::from(length > self.0[0].size)];
        let stocked = shelf.returned.wait_while(lock(&shelf.free), |free| free.is_empty());
        let bytes = stocked.unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default();
        let mut loan = Loan(shelf, bytes);
        if loan.1.is_empty() {
            loan.1 = vec![0; shelf.size + BLOCK as usize];
        }
        let start = loan.1.as_ptr().addr().wrapping_neg() % BLOCK as usize;
        borrower(&mut loan.1[start..start + length])
    }
}

struct Loan<'a>(&'a Shelf, Vec<u8>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        lock(&self.0.free).push(std::mem::take(&mut self.1));
        self.0.returned.notify_one();
    }
}
