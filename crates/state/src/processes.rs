//! Who is still running on this node, going by `/proc`.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use sstage_base::JobId;
use sstage_base::message::{Context, Result};

/// The jobs that have a step here, running or suspended.
pub fn jobs_with_steps() -> Result<HashSet<JobId>> {
    let job_of = |process: PathBuf| {
        let title = fs::read_to_string(process.join("cmdline")).ok()?;
        title.strip_prefix("slurmstepd: [")?.split_once('.')?.0.parse().ok()
    };
    // Reading a user's command line can block on their memory, and they can forge it.
    Ok(processes()?.filter(|process| live_uid(process) == Some(0)).filter_map(job_of).collect())
}

/// Whether the user has any process here but the workers of this program.
pub fn user_has_process(uid: u32) -> Result<bool> {
    let this_program = fs::read_link("/proc/self/exe").on("read", "/proc/self/exe")?;
    let is_ours =
        |process: &PathBuf| fs::read_link(process.join("exe")).is_ok_and(|exe| exe == this_program);
    Ok(processes()?.any(|process| live_uid(&process) == Some(uid) && !is_ours(&process)))
}

/// Continues the process of root's that locks this file, in case it was stopped.
pub(super) fn wake_lock_holder(file: &fs::Metadata) {
    let (device, inode) = (file.dev(), file.ino());
    let place = format!("{:02x}:{:02x}:{inode}", libc::major(device), libc::minor(device));
    for line in fs::read_to_string("/proc/locks").unwrap_or_default().lines() {
        if let [_, "FLOCK", _, _, pid, locked, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
            && let Ok(pid @ 1..) = pid.parse()
            && locked == place
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
        }
    }
}

fn processes() -> Result<impl Iterator<Item = PathBuf>> {
    let entries = fs::read_dir("/proc").on("list", "/proc")?.flatten();
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    Ok(entries.filter(is_process).map(|entry| entry.path()))
}

/// The real uid, unless the process is dead.
pub(crate) fn live_uid(process: &Path) -> Option<u32> {
    let status = fs::read(process.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
    };
    let is_dead = field("State:")? == "Z" && field("Threads:")? == "1";
    field("Uid:")?.parse().ok().filter(|_| !is_dead)
}
