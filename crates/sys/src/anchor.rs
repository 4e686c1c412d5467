//! Keeps a task's mount namespace alive from its step's slurmstepd.
//!
//! A namespace ends when its last process leaves, as a container runtime does. `/proc/self/exe`
//! then loses its start, and an Apptainer that finds its files by that path fails.

use std::fs::File;
use std::os::unix::net::UnixStream;

use sstage_base::message::{Context, Result};

/// A socket that nobody reads, so that descriptors sent into it stay open as long as it does.
pub struct Anchor {
    sender: UnixStream,
    _unread: UnixStream,
}

impl Anchor {
    pub fn new() -> Result<Self> {
        let (sender, _unread) = UnixStream::pair().doing("make a socket")?;
        Ok(Self { sender, _unread })
    }

    /// For a forked child of the process that made the anchor.
    pub fn hold_mount_namespace(&self) -> Result<()> {
        let doing = "keep the mount namespace";
        let namespace = File::open("/proc/self/ns/mnt").doing(doing)?;
        crate::descriptor::send(&self.sender, &[namespace.into()]).doing(doing)
    }
}
