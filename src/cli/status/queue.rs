//! Finds jobs in the queue, and asks their nodes.

use std::ffi::OsString;
use std::time::Duration;

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::node::{JobRow, KeptRow, Listing};
use crate::cli::on_nodes::{self, Patience, Worker};
use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_slurm::controller::{self, ListedJob};
use sstage_slurm::host_list;

/// Each costs the controller a step.
const MOST_JOBS_ASKED: usize = 20;

/// What one node prints for another host.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub node: String,
    #[serde(flatten)]
    pub listing: Listing,
}

#[derive(Default, Serialize)]
pub struct QueuedJob {
    pub job: JobId,
    /// As squeue shows it.
    pub label: String,
    pub name: String,
    /// Slurm's, or empty if it has forgotten the job.
    pub state: String,
    pub reason: String,
    pub nodes: String,
    pub unanswered: Vec<Unanswered>,
    #[serde(skip)]
    pub is_left_out: bool,
    #[serde(skip)]
    pub has_ended: bool,
    #[serde(skip)]
    pub answers: Vec<Answer>,
}

#[derive(Serialize)]
pub struct Unanswered {
    pub node: String,
    pub error: Problem,
}

/// The JSON of one node, with the rows of all.
#[derive(Serialize)]
pub struct Whole<'a> {
    jobs: Vec<&'a JobRow>,
    kept: Vec<&'a KeptRow>,
    queue: &'a [QueuedJob],
}

impl<'a> Whole<'a> {
    pub fn of(queue: &'a [QueuedJob]) -> Self {
        let listings = || queue.iter().flat_map(|job| &job.answers).map(|answer| &answer.listing);
        let jobs = listings().flat_map(|listing| &listing.jobs).collect();
        Self { jobs, kept: listings().flat_map(|listing| &listing.kept).collect(), queue }
    }
}

pub struct Asking<'a> {
    pub config: &'a Config,
    pub limit: Duration,
}

impl Asking<'_> {
    pub fn own(&self) -> Result<Vec<QueuedJob>> {
        let mut jobs = controller::list(self.config, &format!("--user={}", geteuid()), self.limit)?;
        jobs.retain(|job| !job.has_ended);
        self.ask_running(jobs)
    }

    /// `nodes` stands in for those that Slurm names, once the job has ended.
    pub fn named(&self, label: &str, nodes: Option<&str>) -> Result<Vec<QueuedJob>> {
        let jobs = controller::list(self.config, &format!("--jobs={label}"), self.limit)?;
        if jobs.iter().any(|job| ![0, job.uid].contains(&geteuid().as_raw())) {
            return Err(Problem::new(format!("job {label} is another user's"))
                .hint("check the number; `sstage status` with none shows your jobs"));
        }
        let mut jobs = self.ask_running(jobs)?;
        if jobs.is_empty() {
            let job = label.parse().ok().filter(|_| nodes.is_some()).ok_or_else(|| {
                Problem::new(format!("Slurm does not know job {label}"))
                    .hint("check the number; if the job has ended, name its nodes with --nodes to see its kept results")
            })?;
            jobs.push(QueuedJob {
                job,
                label: label.into(),
                has_ended: true,
                ..QueuedJob::default()
            });
        }
        if let [job @ QueuedJob { has_ended: true, .. }] = &mut jobs[..] {
            job.nodes = nodes.unwrap_or(&job.nodes).into();
            self.ask_ended(job)?;
        }
        Ok(jobs)
    }

    fn ask_running(&self, mut jobs: Vec<ListedJob>) -> Result<Vec<QueuedJob>> {
        jobs.sort_by_key(|job| (job.state != "RUNNING", job.id));
        let last_asked = jobs.iter().take(MOST_JOBS_ASKED).map(|job| job.id).max();
        let ask = |listed: &ListedJob| {
            let ListedJob { id, label, state, has_ended, nodes, reason, name, .. } = listed.clone();
            let mut job = QueuedJob {
                job: id,
                label,
                name,
                state,
                reason,
                nodes,
                has_ended,
                ..QueuedJob::default()
            };
            if job.state == "RUNNING" {
                job.is_left_out = Some(id) > last_asked;
                if !job.is_left_out {
                    self.ask_by_step(listed, &mut job)?;
                }
            }
            Ok(job)
        };
        on_nodes::at_once(&jobs, ask)?.into_iter().collect()
    }

    fn ask_by_step(&self, listed: &ListedJob, job: &mut QueuedJob) -> Result<()> {
        let nodes = host_list::distinct(&job.nodes)?;
        let mut ran = on_nodes::in_job::<Answer>(
            self.config,
            listed,
            nodes.len(),
            &arguments(job.job),
            self.limit,
        )?;
        let error = on_nodes::silence(&ran, self.limit);
        for node in nodes {
            match ran.answers.iter().position(|answer| answer.node == node) {
                Some(index) => job.answers.push(ran.answers.swap_remove(index)),
                None => job.unanswered.push(Unanswered { node, error: error.clone() }),
            }
        }
        Ok(())
    }

    /// No step can enter a job that has ended, so each node gets a job.
    fn ask_ended(&self, job: &mut QueuedJob) -> Result<()> {
        if job.nodes.is_empty() {
            return Ok(());
        }
        let nodes = on_nodes::look_up(self.config, Some(&job.nodes))?;
        let admit = |node: &Worker| {
            node.require_in_service()?;
            let busy = Problem::new("not asked, as other jobs fill it")
                .hint("the job's log says whether any results were kept");
            if node.is_full() { Err(busy) } else { Ok(()) }
        };
        let patience = Patience { waits_in_queue: false, limit: self.limit };
        let answers =
            on_nodes::ask_each(self.config, &nodes, admit, &arguments(job.job), patience)?;
        for (node, answer) in nodes.into_iter().zip(answers) {
            match answer {
                Ok(answer) => job.answers.push(answer),
                Err(error) => job.unanswered.push(Unanswered { node: node.name, error }),
            }
        }
        Ok(())
    }
}

fn arguments(job: JobId) -> [OsString; 2] {
    ["status".into(), format!("--here={job}").into()]
}
