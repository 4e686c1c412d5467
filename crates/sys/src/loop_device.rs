//! Shows a file as a block device, for the kernel to mount.
//!
//! losetup would open the file again by its path, as root, and so might get another.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::errno::Errno;

use sstage_base::message::{Context, Result};

const SET_FD: libc::Ioctl = 0x4c00;
const CLEAR_FD: libc::Ioctl = 0x4c01;
const SET_STATUS: libc::Ioctl = 0x4c04;
const GET_FREE: libc::Ioctl = 0x4c82;
const AUTOCLEAR: u32 = 4;
/// Another process may take the free device first.
const TRIES: usize = 50;

/// The kernel's `loop_info64`.
#[repr(C)]
struct Status {
    before: [u32; 13],
    flags: u32,
    after: [u64; 22],
}

/// It lets go of its file once this is dropped and nothing is mounted from it.
pub struct LoopDevice {
    pub path: PathBuf,
    _open: File,
}

impl LoopDevice {
    /// `file` is open for reading only, and so is the device.
    pub fn of(file: &File) -> Result<Self> {
        let control = File::open("/dev/loop-control").on("open", "/dev/loop-control")?;
        let call = |device: &File, request, argument: usize| {
            // SAFETY: these requests take nothing, a descriptor, or the address of a live `Status`.
            Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request, argument) })
        };
        for _ in 0..TRIES {
            let path = PathBuf::from(format!(
                "/dev/loop{}",
                call(&control, GET_FREE, 0).doing("find a loop device")?
            ));
            let device = File::open(&path).on("open", &path)?;
            match call(&device, SET_FD, file.as_raw_fd() as usize) {
                Err(Errno::EBUSY) => continue,
                set => set.on("set up", &path)?,
            };
            let status = Status { before: [0; 13], flags: AUTOCLEAR, after: [0; 22] };
            let set = call(&device, SET_STATUS, &raw const status as usize);
            set.inspect_err(|_| _ = call(&device, CLEAR_FD, 0)).on("set up", &path)?;
            return Ok(Self { path, _open: device });
        }
        Err(Errno::EBUSY).doing("find a loop device")
    }
}
