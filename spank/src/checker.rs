//! The child process that makes the checks, so that no volume can hang the client.

use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use sstage_base::message::{Context, Result};
use sstage_base::stored::Format;
use sstage_site::submission::{CheckFinding, CheckMessage, DEADLINE, Submission};
use sstage_sys::channel::{Channel, Received};
use sstage_sys::command;

use crate::slurm;

/// The child ends at its own deadline, unless a hung volume keeps it in the kernel.
const TIMEOUT: Duration = DEADLINE.saturating_add(Duration::from_secs(1));

pub struct Checker {
    child: Child,
    reports: Channel,
    /// Only time spent waiting for the child counts, since Slurm may be slow between two waits.
    time_left: Duration,
}

impl Checker {
    pub fn start(submission: &Submission) -> Result<Self> {
        let program = slurm::installed().command();
        let (near, far) = Channel::pair()?;
        // A client that was started with stdout or stderr closed would print into descriptor 1
        // or 2. A duplicate is never one of those.
        let reports = near.as_fd().try_clone_to_owned().on("run", &program)?.into();
        let input =
            command::memory_file_with(submission.encode().as_bytes()).on("run", &program)?;
        let mut command = command::clean(&program);
        // glibc grows a second thread's arena with one system call for each page.
        command.arg("check-submission").env("MALLOC_ARENA_MAX", "1");
        command.stdin(input).stdout(far).stderr(Stdio::null());
        Ok(Self { child: command.spawn().on("run", &program)?, reports, time_left: TIMEOUT })
    }

    /// The findings up to the last that could refuse the job.
    pub fn verdict(&mut self) -> Vec<CheckFinding> {
        std::iter::from_fn(|| self.next_report()?.finding()).collect()
    }

    /// The other findings, which are warnings.
    pub fn finish(mut self) -> Vec<CheckFinding> {
        let reports = std::iter::from_fn(|| self.next_report());
        let mut findings: Vec<_> = reports.filter_map(CheckMessage::finding).collect();
        match command::wait_or_kill(&mut self.child, self.time_left) {
            Ok(Some(status)) if !status.success() => {
                findings.push(CheckFinding::gave_up(format_args!("they ended with {status}")))
            }
            Ok(None) => findings.push(CheckFinding::too_slow()),
            // A client that ignores SIGCHLD gets no status.
            Ok(Some(_)) | Err(_) => {}
        }
        findings
    }

    fn next_report(&mut self) -> Option<CheckMessage> {
        let began = Instant::now();
        let received = (!self.time_left.is_zero()).then(|| self.reports.receive(self.time_left));
        self.time_left = self.time_left.saturating_sub(began.elapsed());
        match received? {
            Received::Message(report) => Some(report),
            Received::Nothing | Received::Closed => None,
        }
    }
}
