//! Forked children: detached ones that outlive a hook, and workers that act as a user.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{Channel, Received};
use super::command::poll_interval;
use super::{Owner, Unprivileged};
use sstage_base::message::{Context, Problem, Result};

/// Runs `work` in a process and session of its own, and returns at once.
/// Only the descriptors in `keep` stay open there: `work` must use no other that exists now.
pub fn detach(keep: &[BorrowedFd], work: impl FnOnce()) -> Result<()> {
    let go_between = fork(keep, || {
        let _ = unistd::setsid();
        if let Err(problem) = fork(keep, work) {
            log::error!("{problem}");
        }
    })?;
    waitpid(go_between, None).doing("wait for a child").map(drop)
}

/// A child that acts as a user. It dies with its parent, and when it is dropped.
pub struct Worker {
    pid: Pid,
    pub channel: Channel,
}

impl Worker {
    /// Only the descriptors in `keep` stay open for `work`.
    pub fn start(
        owner: &Owner,
        keep: &[BorrowedFd],
        work: impl FnOnce(Unprivileged, Channel),
    ) -> Result<Self> {
        let (channel, far) = Channel::pair()?;
        let parent = unistd::getpid();
        let pid = fork(&[keep, &[far.as_fd()]].concat(), || {
            // A change of uid clears the death signal, so that comes second.
            let ready = owner.assume().and_then(|proof| {
                prctl::set_pdeathsig(Signal::SIGKILL).doing("follow the parent")?;
                Ok((proof, far.try_clone().doing("use the socket")?))
            });
            match ready {
                Ok((proof, socket)) if unistd::getppid() == parent => work(proof, socket.into()),
                Ok(_) => {}
                Err(problem) => log::error!("{problem}"),
            }
        })?;
        Ok(Self { pid, channel })
    }
}

/// Runs `work` as `owner` and returns its result. Past `limit` the error is `ETIMEDOUT`.
pub fn as_user<T: Serialize + DeserializeOwned>(
    owner: &Owner,
    limit: Duration,
    work: impl FnOnce(Unprivileged) -> T,
) -> Result<T> {
    let mut worker =
        Worker::start(owner, &[], |as_user, channel| _ = channel.send(&work(as_user)))?;
    let began = Instant::now();
    while began.elapsed() < limit {
        match worker.channel.receive(Duration::from_millis(100)) {
            Received::Message(result) => return Ok(result),
            Received::Nothing => {}
            Received::Closed => return Err(Problem::new("the process that did it was killed")),
        }
    }
    Err(Problem::new(format!("it took longer than {}", humantime::format_duration(limit)))
        .errno(Errno::ETIMEDOUT))
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = signal::kill(self.pid, Signal::SIGKILL);
        // A hung volume can hold even a killed process, so the wait has an end.
        let began = Instant::now();
        while waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
            && began.elapsed() < Duration::from_millis(300)
        {
            std::thread::sleep(poll_interval(began));
        }
    }
}

fn fork(keep: &[BorrowedFd], work: impl FnOnce()) -> Result<Pid> {
    if has_threads()? {
        return Err(Problem::new("cannot fork a process that has threads"));
    }
    // SAFETY: with no other thread, no lock is held that the child could wait for.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }.doing("start a process")? {
        return Ok(child);
    }
    // The child never returns or unwinds into its parent's frames, whose descriptors it has closed.
    let _ = catch_unwind(AssertUnwindSafe(|| match silence().and_then(|()| close_all_but(keep)) {
        Ok(()) => work(),
        Err(error) => log::error!("{}", Problem::io("close inherited descriptors", error)),
    }));
    exit_now(0)
}

/// A joined thread stays listed for a moment, so it gets that long to go.
fn has_threads() -> Result<bool> {
    let began = Instant::now();
    while std::fs::read_dir("/proc/self/task").doing("count threads")?.count() > 1 {
        if began.elapsed() > Duration::from_secs(1) {
            return Ok(true);
        }
        std::thread::sleep(poll_interval(began));
    }
    Ok(false)
}

fn silence() -> std::io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    Ok(unistd::chdir("/")?)
}

fn open_descriptors() -> std::io::Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

fn close_all_but(keep: &[BorrowedFd]) -> std::io::Result<()> {
    for fd in open_descriptors()? {
        if fd > libc::STDERR_FILENO && keep.iter().all(|kept| kept.as_raw_fd() != fd) {
            // SAFETY: whatever owns `fd` is never used or dropped again in this process.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

/// For a slurmstepd that has just started. Before 26.05, slurmd lets it inherit descriptors from
/// 256 up. If one is the pipe from another job's prolog, that job is not launched until this ends.
pub fn close_pipes_leaked_by_slurmd() -> Result<()> {
    const FIRST_LEAKED: RawFd = 256;
    let is_pipe = |fd: &RawFd| {
        std::fs::read_link(format!("/proc/self/fd/{fd}"))
            .is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"pipe:"))
    };
    let open = open_descriptors().doing("list descriptors")?;
    for fd in open.into_iter().filter(|&fd| fd >= FIRST_LEAKED).filter(is_pipe) {
        // SAFETY: nothing here owns it. slurmstepd's own descriptors are the lowest free ones, and
        // it has yet to make its tasks' pipes.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// The first call of a helper: sheds the descriptors, blocked signals and umask that Slurm left it.
pub fn start_clean() {
    let _ = close_all_but(&[]);
    let _ = SigSet::empty().thread_set_mask();
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    set_handler(Signal::SIGCHLD, SigHandler::SigDfl);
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
    let _ = prctl::set_name(c"sstage-wait");
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT] {
        set_handler(signal, SigHandler::SigDfl);
    }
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
