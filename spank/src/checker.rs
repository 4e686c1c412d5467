//! The child process that makes the checks, so that no volume can hang the client.

use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use sstage_base::message::{Context, Result};
use sstage_base::stored::Format;
use sstage_site::submission::{DEADLINE, Finding, Report, Submission};
use sstage_sys::channel::{Channel, Received};
use sstage_sys::command;

use crate::slurm;

/// The child keeps its own deadline, unless the kernel will not let it end.
const PATIENCE: Duration = DEADLINE.saturating_add(Duration::from_secs(1));

pub struct Checker {
    child: Child,
    reports: Channel,
    /// Only our own waiting uses it up. Slurm may take long between two waits.
    patience: Duration,
}

impl Checker {
    pub fn start(submission: &Submission) -> Result<Self> {
        let program = slurm::installed().command();
        let (near, far) = Channel::pair()?;
        // A copy is never descriptor 1 or 2, where a client without those would print into it.
        let reports = near.as_fd().try_clone_to_owned().on("run", &program)?.into();
        let input =
            command::memory_file_with(submission.encode().as_bytes()).on("run", &program)?;
        let mut command = command::clean(&program);
        // A heap of its own for the checking thread would grow by one system call a page.
        command.arg("check-submission").env("MALLOC_ARENA_MAX", "1");
        command.stdin(input).stdout(far).stderr(Stdio::null());
        Ok(Self { child: command.spawn().on("run", &program)?, reports, patience: PATIENCE })
    }

    /// The findings up to the last that could refuse the job.
    pub fn verdict(&mut self) -> Vec<Finding> {
        std::iter::from_fn(|| self.next_report()?.finding()).collect()
    }

    /// The other findings, which are warnings.
    pub fn finish(mut self) -> Vec<Finding> {
        let reports = std::iter::from_fn(|| self.next_report());
        let mut findings: Vec<_> = reports.filter_map(Report::finding).collect();
        match command::wait_or_kill(&mut self.child, self.patience) {
            Ok(Some(status)) if !status.success() => {
                findings.push(Finding::gave_up(format_args!("they ended with {status}")))
            }
            Ok(None) => findings.push(Finding::too_slow()),
            // A client that ignores SIGCHLD gets no status.
            Ok(Some(_)) | Err(_) => {}
        }
        findings
    }

    fn next_report(&mut self) -> Option<Report> {
        let began = Instant::now();
        let received = (!self.patience.is_zero()).then(|| self.reports.receive(self.patience));
        self.patience = self.patience.saturating_sub(began.elapsed());
        match received? {
            Received::Message(report) => Some(report),
            Received::Nothing | Received::Closed => None,
        }
    }
}
