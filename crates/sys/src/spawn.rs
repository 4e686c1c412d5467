//! Starts this very program again, to do one thing in a process of its own.
//!
//! The child is executed and not merely forked, so it has no descriptor, lock or thread of its
//! parent's but what the [`Program`] holds.

use std::any::type_name;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{self, ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::{cgroup, command, descriptor, logging, process};
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored;

const ARGUMENT: &str = "--child";
/// A hung volume can hold even a killed process, so the wait for one has an end.
const KILL_TIMEOUT: Duration = Duration::from_millis(300);

/// What a child does. Each executable lists those that it starts, for [`run_if_child`].
pub trait Program: Serialize + DeserializeOwned {
    /// An error is logged.
    fn main(self, parent: Channel) -> Result<()>;
}

pub struct Registered {
    name: fn() -> &'static str,
    run: fn() -> Result<()>,
}

pub const fn register<P: Program>() -> Registered {
    Registered { name: type_name::<P>, run: run::<P> }
}

/// The first call of `main`. In a child it does not return.
pub fn run_if_child(programs: &[&[Registered]]) {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).take(3).collect();
    let name = match &arguments[..] {
        [first, name] if first == ARGUMENT => name,
        _ => return,
    };
    process::restore_name();
    logging::init();
    match programs.iter().copied().flatten().find(|program| name == (program.name)()) {
        Some(program) => (program.run)().unwrap_or_else(|problem| log::error!("{problem}")),
        None => log::error!("internal error: {} is not registered", name.display()),
    }
    process::exit_now(0)
}

fn run<P: Program>() -> Result<()> {
    let mut parent = Channel::of(std::io::stdin())?;
    let program: P =
        receive(&mut parent).ok_or_else(|| Problem::new("cannot hear from the parent"))?;
    program.main(parent)
}

/// Waits for what the parent [`send`]s. `None` if the parent is gone.
pub fn receive<T: DeserializeOwned>(parent: &mut Channel) -> Option<T> {
    let descriptors = descriptor::receive(&*parent).ok()?;
    let (subject, message) = descriptor::with(descriptors, || parent.wait::<(String, T)>()).0?;
    logging::set_subject(subject);
    Some(message)
}

/// A child that is killed when it is dropped, with its process group if it has made one.
pub struct Child {
    process: std::process::Child,
    pub channel: Channel,
}

impl Child {
    pub fn start<P: Program>(program: &P) -> Result<Self> {
        Self::start_in(process::this_program(), program)
    }

    /// `executable` is another of sstage's, which lists `program`.
    pub fn start_in<P: Program>(executable: Command, program: &P) -> Result<Self> {
        let (channel, far) = Channel::pair()?;
        let process = command_for::<P>(executable, far).spawn().doing("start a process")?;
        let child = Self { process, channel };
        send(&child.channel, program).map(|()| child)
    }

    /// Returns when it has ended. Until then, it is continued whenever it is stopped.
    pub fn keep_running(self) {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
        loop {
            match waitid(Id::Pid(self.pid()), flags) {
                Ok(WaitStatus::Stopped(..)) => _ = kill(self.pid(), Signal::SIGCONT),
                Ok(_) | Err(_) => return,
            }
        }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        // The child has not been reaped, so no other group can have its id.
        let _ = killpg(self.pid(), Signal::SIGKILL);
        let _ = command::wait_or_kill(&mut self.process, KILL_TIMEOUT);
    }
}

/// Starts `program` in a session of its own and outside Slurm's cgroups, where it outlives this process.
pub fn detach<P: Program>(program: &P) -> Result<Channel> {
    let (channel, far) = Channel::pair()?;
    let mut command = command_for::<P>(process::this_program(), far);
    // SAFETY: between fork and exec this calls only setsid, fork, write and _exit, which are safe
    // there. Standard input is open, as the channel.
    unsafe {
        command.pre_exec(|| match unistd::setsid().and_then(|_| unistd::fork())? {
            ForkResult::Parent { child } => {
                let parent = BorrowedFd::borrow_raw(libc::STDIN_FILENO);
                let _ = unistd::write(parent, &child.as_raw().to_ne_bytes());
                process::exit_now(0)
            }
            ForkResult::Child => Ok(()),
        })
    };
    command.status().doing("start a process")?;
    drop(command);
    let mut pid = [0; 4];
    recv(channel.as_fd().as_raw_fd(), &mut pid, MsgFlags::MSG_DONTWAIT).doing("start a process")?;
    // It waits for its work, so it has no child yet that would be left behind.
    if cgroup::can_leave_slurms()
        && let Err(problem) = cgroup::move_to_own_scope(u32::from_ne_bytes(pid))
    {
        log::warn!("a process stays in Slurm's cgroup: {problem}");
    }
    send(&channel, program).map(|()| channel)
}

fn command_for<P>(mut command: Command, channel: OwnedFd) -> Command {
    process::close_all_on_exec();
    command::silenced(command.args([ARGUMENT, type_name::<P>()]).stdin(channel).current_dir("/"));
    command
}

/// With the descriptors that it holds. The child must have answered all that was sent before.
pub fn send(child: &Channel, message: &impl Serialize) -> Result<()> {
    let (text, descriptors) =
        descriptor::with(Vec::new(), || stored::json(&(logging::subject(), message)));
    descriptor::send(child, &descriptors)
        .and_then(|()| child.send_json(text))
        .doing("instruct a child")
}
