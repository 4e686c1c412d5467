//! One srun whose tasks are `sstage` commands, and what they answer.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use sstage_base::message::{Context, Result, shown};
use sstage_sys::command;

/// srun gets this long to take its job or step back.
const TIME_TO_CANCEL: Duration = Duration::from_secs(3);
/// A node's answer is its user's word, and root may be the one who reads it.
const MOST_OUTPUT: u64 = 64 << 20;
/// The same for standard error, each line of which is kept by itself.
const MOST_SAID: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub struct Patience {
    /// Time in the queue does not count against `limit`.
    pub waits_in_queue: bool,
    pub limit: Duration,
}

impl Patience {
    pub const ENDLESS: Self = Self { waits_in_queue: true, limit: Duration::MAX };

    /// Slurm's own limit, for a job whose srun is killed before it can cancel it.
    pub fn time_option(self) -> Option<String> {
        (self.limit != Duration::MAX).then(|| format!("--time={}", self.limit.as_secs() / 60 + 2))
    }
}

pub struct Ran<T> {
    pub answers: Vec<T>,
    /// Its standard error, without what it says of the queue.
    pub said: Vec<String>,
    pub was_queued: bool,
    pub is_queued: bool,
    pub is_late: bool,
}

/// `nodes` is for messages. `echo` gets each line of standard error as it comes.
pub fn run<T: DeserializeOwned>(
    mut srun: Command,
    arguments: &[OsString],
    nodes: &str,
    patience: Patience,
    echo: impl Fn(&str),
) -> Result<Ran<T>> {
    srun.args(["--job-name=sstage", "--chdir=/", "--quit-on-interrupt", "--mpi=none"]);
    srun.arg(env::current_exe().doing("find this program")?).args(arguments);
    let mut ran = Ran {
        answers: Vec::new(),
        said: Vec::new(),
        was_queued: false,
        is_queued: false,
        is_late: false,
    };
    let mut follow = || -> std::io::Result<Vec<u8>> {
        let (stdout, stderr) = (command::memory_file()?, command::memory_file()?);
        srun.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let (mut child, mut began, mut heard) = (srun.spawn()?, Instant::now(), 0);
        loop {
            let has_ended = child.try_wait()?.is_some();
            for line in new_lines(&stderr, &mut heard)? {
                ran.hear(&line, nodes, patience, &echo);
            }
            if has_ended {
                return read_from(&stdout, 0, MOST_OUTPUT);
            }
            if ran.is_queued && patience.waits_in_queue {
                began = Instant::now();
            }
            let size = stdout.metadata()?.len().max(stderr.metadata()?.len());
            if began.elapsed() > patience.limit || size > MOST_OUTPUT {
                ran.is_late = true;
                return cancel(&mut child).and_then(|()| read_from(&stdout, 0, MOST_OUTPUT));
            }
            std::thread::sleep(command::poll_interval(began).max(Duration::from_millis(20)));
        }
    };
    let printed = follow().on("run", srun.get_program())?;
    // A site's task prolog may print lines of its own.
    let lines = printed.split(|&byte| byte == b'\n');
    Ok(Ran { answers: lines.filter_map(|line| serde_json::from_slice(line).ok()).collect(), ..ran })
}

impl<T> Ran<T> {
    fn hear(&mut self, whole: &str, nodes: &str, patience: Patience, echo: impl Fn(&str)) {
        let line = whole.trim_start_matches("srun: ").trim_start_matches("error: ");
        if let Some(job) = line.strip_suffix(" queued and waiting for resources") {
            let why = self.said.pop().map(|why| format!(" ({why})")).unwrap_or_default();
            if patience.waits_in_queue {
                eprintln!(
                    "sstage: {}",
                    shown(&format!("{job} is queued for {nodes}{why}; waiting for it"))
                );
            }
            (self.was_queued, self.is_queued) = (true, true);
        } else if line.ends_with("has been allocated resources") {
            self.is_queued = false;
        } else {
            echo(whole);
            self.said.push(line.to_owned());
        }
    }

    /// Another partition may take it.
    pub fn is_refused(&self) -> bool {
        !self.was_queued
            && self.said.iter().any(|line| line.contains("Unable to allocate resources"))
    }
}

fn read_from(file: &File, start: u64, end: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().min(end).saturating_sub(start) as usize];
    file.read_exact_at(&mut bytes, start).map(|()| bytes)
}

fn new_lines(file: &File, heard: &mut u64) -> std::io::Result<Vec<String>> {
    let bytes = read_from(file, *heard, MOST_SAID)?;
    let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
    *heard += whole as u64;
    Ok(String::from_utf8_lossy(&bytes[..whole]).lines().map(Into::into).collect())
}

fn cancel(srun: &mut Child) -> std::io::Result<()> {
    kill(Pid::from_raw(srun.id() as i32), Signal::SIGTERM)?;
    command::wait_or_kill(srun, TIME_TO_CANCEL).map(drop)
}
