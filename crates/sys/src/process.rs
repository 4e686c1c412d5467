//! This process itself: how it starts, what it inherits, and how it ends.

use std::ffi::{CStr, CString};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::unistd;

/// Before 26.05, slurmd lets its children inherit the descriptors from this one up.
pub const FIRST_LEAKED: RawFd = 256;
const WAITING_TASK: &CStr = c"sstage-wait";

/// The first call of a helper: sheds the descriptors, blocked signals and umask that Slurm left it.
pub fn start_clean() {
    let _ = SigSet::empty().thread_set_mask();
    // Slurm's own descriptors may stay open, since it waits for this process anyway. Another job's
    // must not, and executing anew closes them with no risk of closing one that a value here owns.
    // That is done only once, as a preloaded library may open another at every start.
    let has_leaked = close_all_on_exec().is_some_and(|highest| highest >= FIRST_LEAKED);
    if has_leaked && !prctl::get_name().is_ok_and(|name| *name == *c"exe") {
        let _ = this_program().args(std::env::args_os().skip(1)).exec();
    }
    restore_name();
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    set_handler(Signal::SIGCHLD, SigHandler::SigDfl);
}

/// Keeps what this process inherited from its children. Returns the highest such descriptor.
pub(crate) fn close_all_on_exec() -> Option<RawFd> {
    let open = open_descriptors().unwrap_or_default().into_iter();
    open.filter(|&fd| fd > libc::STDERR_FILENO && close_on_exec(fd)).max()
}

fn close_on_exec(fd: RawFd) -> bool {
    // SAFETY: the flag changes nothing for whatever owns `fd`, and a closed one only fails.
    unsafe {
        libc::fcntl(fd, libc::F_GETFD) == 0 && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    }
}

pub fn open_descriptors() -> std::io::Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// The very file that is running, even if an upgrade has replaced it since.
pub(crate) fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_default());
    command
}

/// The kernel calls a process "exe" that was started by [`this_program`].
pub(crate) fn restore_name() {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = CString::new(path.file_name().unwrap_or_default().as_encoded_bytes());
    let _ = name.map(|name| prctl::set_name(&name));
}

/// Has malloc keep freed buffers of a few megabytes, as faulting new ones in costs as much as filling them.
pub fn keep_freed_buffers() {
    for (parameter, value) in [
        (libc::M_MMAP_THRESHOLD, 16 << 20),
        (libc::M_TRIM_THRESHOLD, 64 << 20),
        (libc::M_ARENA_MAX, 2),
    ] {
        // SAFETY: these only tune the allocator.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Makes this process, but not its children, exit with success after `limit` if it still runs.
pub fn succeed_after(limit: Duration) {
    extern "C" fn give_up(_: libc::c_int) {
        exit_now(0)
    }
    set_handler(Signal::SIGALRM, SigHandler::Handler(give_up));
    unistd::alarm::set((limit.as_secs_f64().round() as u32).max(1));
}

/// Lets scancel and Ctrl-C end a task that has not yet become its program.
pub fn become_cancellable() {
    // proctrack/linuxproc spares processes that still have slurmstepd's name.
    let _ = prctl::set_name(WAITING_TASK);
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT] {
        set_handler(signal, SigHandler::SigDfl);
    }
}

/// Whether the task has called [`become_cancellable`]. Slurm has put it in its cgroup by then.
pub fn is_cancellable(task: u32) -> bool {
    let name = std::fs::read(format!("/proc/{task}/comm"));
    name.is_ok_and(|name| name.trim_ascii_end() == WAITING_TASK.to_bytes())
}

/// Has the kernel kill this process when `parent` ends. False if that has ended already.
pub fn end_with(parent: u32) -> bool {
    prctl::set_pdeathsig(Signal::SIGKILL).is_ok() && std::os::unix::process::parent_id() == parent
}

fn set_handler(signal: Signal, handler: SigHandler) {
    // SAFETY: our handlers are the default and one that only calls `_exit`.
    let _ = unsafe { signal::signal(signal, handler) };
}

/// Ends the process without running its parent's exit handlers or waiting for its threads.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no requirements.
    unsafe { libc::_exit(code) }
}
