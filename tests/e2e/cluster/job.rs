//! A batch job, from the queue to its end.

use std::fmt;

use super::{Shell, eventually, quoted};

const FINAL_STATES: [&str; 6] =
    ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"];

pub struct Job<'c> {
    pub id: u32,
    shell: Shell<'c>,
}

impl<'c> Job<'c> {
    pub(super) fn new(shell: &Shell<'c>, id: u32) -> Self {
        Self { id, shell: shell.clone() }
    }

    /// One value of `scontrol show job`, such as `BatchHost`. Of an array or a heterogeneous job,
    /// the record that has this job's own id.
    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        let records = self.shell.run(&format!("scontrol show job {}", self.id)).ok().stdout;
        let own = records.find(&format!("JobId={} ", self.id)).unwrap_or(0);
        let (_, rest) = records[own..].split_once(&format!(" {name}=")).expect("a known field");
        rest.split([' ', '\n']).next().unwrap().into()
    }

    pub fn state(&self) -> String {
        self.field("JobState")
    }

    /// What the job's output file holds so far.
    pub fn output(&self) -> String {
        let file = self.field("StdOut").replace("%j", &self.id.to_string());
        self.shell.run(&format!("cat {}", quoted(&file))).stdout
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> &Self {
        eventually(&format!("job {} says {text:?}", self.id), || self.output().contains(text));
        self
    }

    #[track_caller]
    pub fn wait_until_running(&self) -> &Self {
        eventually(&format!("job {} runs", self.id), || self.state() == "RUNNING");
        self
    }

    #[track_caller]
    pub fn cancel(&self) -> &Self {
        self.shell.run(&format!("scancel {}", self.id)).ok();
        self
    }

    #[track_caller]
    pub fn requeue(&self) -> &Self {
        self.shell.run(&format!("scontrol requeue {}", self.id)).ok();
        self.start_again()
    }

    /// Ends a requeued job's wait in seconds. Any sooner, slurmd would refuse its credential.
    #[track_caller]
    pub fn start_again(&self) -> &Self {
        eventually(&format!("job {} is queued again", self.id), || self.state() == "PENDING");
        self.shell.run(&format!("scontrol update JobId={} StartTime=now+3", self.id)).ok();
        self
    }

    /// Puts it past its time limit. The controller looks every 30 s.
    #[track_caller]
    pub fn time_out(&self) -> &Self {
        self.shell.eventually(&format!("scontrol update JobId={} EndTime=now+2", self.id));
        self
    }

    /// Waits until the job has ended and its epilogs have run.
    #[track_caller]
    pub fn wait(&self) -> Ended {
        let unfinished = format!("grep -v -x -E '{}'", FINAL_STATES.join("|"));
        let states = format!("squeue -h -t all -j {} -o %T", self.id);
        self.shell.eventually(&format!(r#"states=$({states}); ! {unfinished} <<<"$states""#));
        let code = self.field("ExitCode").split(':').next().unwrap().parse().unwrap();
        Ended { id: self.id, state: self.state(), code, output: self.output() }
    }
}

/// A job that is over. The assertions chain, and show everything when they fail.
pub struct Ended {
    pub id: u32,
    pub state: String,
    pub code: i32,
    pub output: String,
}

impl Ended {
    #[track_caller]
    pub fn is(self, state: &str) -> Self {
        assert!(self.state == state, "expected {state}\n{self}");
        self
    }

    #[track_caller]
    pub fn completed(self) -> Self {
        self.is("COMPLETED")
    }

    #[track_caller]
    pub fn failed(self) -> Self {
        self.is("FAILED")
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.output.contains(text), "expected {text:?}\n{self}");
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.output.contains(text), "did not expect {text:?}\n{self}");
        self
    }
}

impl fmt::Display for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, state, code, output } = self;
        write!(f, "job {id} is {state} with exit code {code}\n-- output:\n{output}")
    }
}
