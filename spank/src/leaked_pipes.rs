//! Pipes that slurmd let a step inherit by mistake.
#![allow(unsafe_code)]

use std::os::fd::RawFd;

use sstage_base::message::{Context, Result};
use sstage_sys::process::{FIRST_LEAKED, open_descriptors};

/// For a slurmstepd that has just started. Before 26.05, slurmd lets it inherit descriptors from
/// 256 up. If one is the pipe from another job's prolog, that job is not launched until this ends.
///
/// # Safety
///
/// No value may own a pipe from 256 up. That holds until slurmstepd has made its tasks' pipes.
pub unsafe fn close() -> Result<()> {
    let is_pipe = |fd: &RawFd| {
        std::fs::read_link(format!("/proc/self/fd/{fd}"))
            .is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"pipe:"))
    };
    let open = open_descriptors().doing("list descriptors")?;
    for fd in open.into_iter().filter(|&fd| fd >= FIRST_LEAKED).filter(is_pipe) {
        // SAFETY: the caller promises that nothing owns it.
        unsafe { libc::close(fd) };
    }
    Ok(())
}
