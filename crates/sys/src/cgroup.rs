//! Which cgroup sstage's processes are in.
//!
//! What a hook starts is born in Slurm's. There it keeps a cancelled step from ending, which drains
//! the node, or keeps slurmd from starting again. So detached work moves to a scope of systemd's.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Descriptor, command};
use sstage_base::message::{Context, Problem, ProblemKind, Result};

/// Holds all of sstage's scopes, so that an admin can see and limit them together.
pub const SLICE: &str = "sstage.slice";
/// Well within what a prolog may take. systemd still moves the process if it answers later.
const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(5);

/// In a container, process 1 is another, and the host's systemd would mistake our process ids.
pub fn has_systemd() -> bool {
    fs::read("/proc/1/comm").is_ok_and(|name| name == b"systemd\n")
}

/// Whether this process is in a cgroup of Slurm's, and may ask systemd for another.
pub(crate) fn can_leave_slurms() -> bool {
    nix::unistd::geteuid().is_root() && has_systemd() && membership("self").contains("slurm")
}

/// Moves `pid` to a new scope, which ends with its last process.
pub fn move_to_own_scope(pid: u32) -> Result<()> {
    let (began, pid) = (Instant::now(), pid.to_string());
    // A process id may return while an earlier scope still holds that process's children.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    let scope = format!("sstage-{pid}-{now}.scope");
    let mut call = command::clean("busctl");
    call.args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        .args([&scope, "fail", "3", "PIDs", "au", "1", &pid, "Slice", "s", SLICE])
        .args(["CollectMode", "s", "inactive-or-failed", "0"]);
    let ran = command::run(&mut call, b"", SYSTEMD_TIMEOUT)?;
    if !ran.status.success() {
        let why = String::from_utf8_lossy(&ran.stderr);
        return Err(Problem::new(format!("systemd made no scope: {}", why.trim())));
    }
    // The answer says only that systemd has queued the move.
    while !membership(&pid).contains(&scope) {
        if began.elapsed() > SYSTEMD_TIMEOUT {
            return Err(Problem::new(format!("systemd did not start {scope} in time")));
        }
        std::thread::sleep(command::poll_interval(began));
    }
    Ok(())
}

fn membership(process: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default()
}

/// The cgroup that a task's memory is charged to, for another process to join.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskCgroup(Descriptor);

impl TaskCgroup {
    /// `None` where Slurm gives its steps no cgroups.
    pub fn of(task: u32) -> Result<Option<Self>> {
        let Some(dir) = memory_directory(&membership(&task.to_string())) else { return Ok(None) };
        let members = File::options().append(true).open(format!("{dir}/cgroup.procs"));
        Ok(Some(Self(members.on("open the cgroup", &dir)?.into())))
    }

    /// It is an interruption if the step has ended meanwhile.
    pub fn join(self) -> Result<()> {
        (&*self.0).write_all(b"0").doing("join the task's cgroup").map_err(|problem| match problem
            .errno
        {
            Some(libc::ENODEV | libc::ENOENT) => problem.of_kind(ProblemKind::Interrupted),
            _ => problem,
        })
    }
}

fn memory_directory(membership: &str) -> Option<String> {
    any_memory_directory(membership).filter(|dir| dir.contains("/step_"))
}

fn any_memory_directory(membership: &str) -> Option<String> {
    let path_in =
        |hierarchy| membership.lines().find_map(|line| Some(line.split_once(hierarchy)?.1));
    let version_1 = path_in(":memory:").map(|path| format!("/sys/fs/cgroup/memory{path}"));
    version_1.or_else(|| path_in("0::").map(|path| format!("/sys/fs/cgroup{path}")))
}

/// The most memory that this process's cgroup may use before the kernel kills something in it.
pub fn memory_limit() -> Option<u64> {
    lowest_memory_limit(any_memory_directory(&membership("self"))?.as_ref())
}

fn lowest_memory_limit(dir: &Path) -> Option<u64> {
    let files = dir
        .ancestors()
        .flat_map(|dir| ["memory.max", "memory.limit_in_bytes"].map(|it| dir.join(it)));
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_steps_memory_cgroup_is_joined() {
        let task = "/system.slice/slurmstepd.scope/job_7/step_0/user/task_0";
        assert_eq!(
            memory_directory(&format!("0::{task}\n")),
            Some(format!("/sys/fs/cgroup{task}"))
        );
        let both = "9:memory:/slurm/uid_5/job_7/step_0/task_0\n0::/system.slice/slurmd.service\n";
        let expected = "/sys/fs/cgroup/memory/slurm/uid_5/job_7/step_0/task_0";
        assert_eq!(memory_directory(both).as_deref(), Some(expected));
        assert_eq!(memory_directory("0::/system.slice/slurmd.service\n"), None);
    }

    #[test]
    fn a_limit_further_up_counts_too() {
        let job = tempfile::tempdir().unwrap();
        let task = job.path().join("step/task");
        fs::create_dir_all(&task).unwrap();
        fs::write(task.join("memory.max"), "max\n").unwrap();
        assert_eq!(lowest_memory_limit(&task), None);
        fs::write(job.path().join("memory.max"), "1000\n").unwrap();
        fs::write(job.path().join("step/memory.max"), "2000\n").unwrap();
        assert_eq!(lowest_memory_limit(&task), Some(1000));
    }
}
