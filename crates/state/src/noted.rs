//! Processes that run outside Slurm's reach, and must end with their job.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::job::Job;
use crate::processes::live_uid;
use crate::run::boot_id;
use sstage_base::message::Result;
use sstage_sys::command::poll_interval;

const NOTED: &str = "process-";
const DYING: Duration = Duration::from_millis(200);

/// Has [`kill_all`] end this process, whatever program it goes on to run.
pub fn add_this_process(job: &Job) -> Result<()> {
    let pid = std::process::id().to_string();
    job.dir.mark(&format!("{NOTED}{pid}-{}", birth(&pid).unwrap_or_default()))
}

/// It waits a moment for each to be gone.
pub fn kill_all(job: &Job) {
    for name in job.dir.names().unwrap_or_default() {
        if let Some((pid, born)) = name.strip_prefix(NOTED).and_then(|noted| noted.split_once('-'))
            && birth(pid).as_deref() == Some(born)
            && let Ok(number @ 1..) = pid.parse()
        {
            let (_, began) = (kill(Pid::from_raw(number), Signal::SIGKILL), Instant::now());
            while live_uid(&Path::new("/proc").join(pid)).is_some() && began.elapsed() < DYING {
                std::thread::sleep(poll_interval(began));
            }
        }
    }
}

/// It tells a process from a later one with its id.
fn birth(pid: &str) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let ticks = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(19)?.to_owned();
    Some(format!("{ticks}-{}", boot_id().ok()?))
}
