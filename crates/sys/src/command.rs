//! Other programs, run with a clean environment and a deadline, and without threads.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use sstage_base::message::{Context, Problem, ProblemKind, Result, shown};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Whether [`clean`] would find `program`.
pub fn exists(program: &str) -> bool {
    std::env::split_paths(PATH).any(|dir| dir.join(program).is_file())
}

/// A path to `file` for the programs that this process goes on to run. The descriptor stays open.
pub fn inherited(file: &File) -> Result<String> {
    let copy = nix::unistd::dup(file).doing("pass a file on")?;
    Ok(format!("/dev/fd/{}", copy.into_raw_fd()))
}

/// Has the kernel kill the command when the thread that starts it ends.
pub fn dependent(command: &mut Command) -> &mut Command {
    // SAFETY: prctl is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) }
}

/// Runs the command as another user, who thereby gets no hold on this process's terminal.
pub fn as_user(command: &mut Command, uid: u32, gid: u32) -> &mut Command {
    command.uid(uid).gid(gid).current_dir("/");
    // SAFETY: setsid is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) }
}

/// A command whose environment holds only the way to slurm.conf.
pub fn clean(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH);
    for name in ["SLURM_CONF", "SLURM_CONF_SERVER"] {
        command.envs(std::env::var_os(name).map(|value| (name, value)));
    }
    command
}

/// Runs `command` on `input`. Past `limit` it is killed, and it has timed out.
pub fn run(command: &mut Command, input: &[u8], limit: Duration) -> Result<Output> {
    let program = command.get_program().to_owned();
    let finish = |command: &mut Command| -> std::io::Result<Option<Output>> {
        // Files in memory never fill up or block, as pipes would.
        let [stdin, stdout, stderr] = [memory_file_with(input)?, memory_file()?, memory_file()?];
        command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let Some(status) = wait_or_kill(&mut command.spawn()?, limit)? else { return Ok(None) };
        Ok(Some(Output { status, stdout: contents(stdout)?, stderr: contents(stderr)? }))
    };
    finish(command).on("run", &program)?.ok_or_else(|| {
        let limit = humantime::format_duration(limit);
        Problem::new(format!("{} did not finish in {limit}", shown(&program)))
            .of_kind(ProblemKind::TimedOut)
    })
}

/// `None` if it had to be killed. It is not waited for then: a hung volume may hold it for ever.
pub fn wait_or_kill(child: &mut Child, limit: Duration) -> std::io::Result<Option<ExitStatus>> {
    let began = Instant::now();
    while began.elapsed() < limit {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(poll_interval(began));
    }
    child.kill().map(|()| None)
}

/// How long to sleep between looks, so that a wait of any length is stretched by little.
pub fn poll_interval(began: Instant) -> Duration {
    (began.elapsed() / 20).clamp(Duration::from_micros(200), Duration::from_millis(100))
}

pub fn memory_file() -> std::io::Result<File> {
    Ok(memfd_create(c"sstage", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Ready to be read from its start.
pub fn memory_file_with(bytes: &[u8]) -> std::io::Result<File> {
    let mut file = memory_file()?;
    file.write_all(bytes)?;
    file.rewind().map(|()| file)
}

pub fn contents(mut file: File) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes).map(|_| bytes)
}

/// For a child that must hold none of its parent's pipes open.
pub fn silenced(command: &mut Command) -> &mut Command {
    command.stdout(Stdio::null()).stderr(Stdio::null())
}
