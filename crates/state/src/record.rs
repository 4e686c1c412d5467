//! What a node remembers of one run of a job, for its later steps and its epilog.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::run::{AskedBy, Relation, RunId};
use sstage_base::message::{Problem, Result};
use sstage_base::stored::{self, Bytes, Format};
use sstage_site::request::{Fields, Item, JobNames, Output, Request, Split};
use sstage_slurm::JobInfo;
use sstage_slurm::host_list::distinct_nodes;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub job: JobInfo,
    pub boot: String,
    pub began: SystemTime,
    /// When the first of the user's jobs that overlap on this node began.
    pub user_busy_since: SystemTime,
    #[serde(with = "stored::path")]
    pub scratch_root: PathBuf,
    /// Of the directory that was made for the job. No other is ever deleted.
    pub scratch_inode: Option<u64>,
    /// The job's own, for steps that do not bring it.
    pub request: Option<Request>,
    pub outputs: Vec<Output>,
    pub log: Option<Bytes>,
    /// The record was damaged and made again, so `outputs` may lack some.
    pub rebuilt: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub umask: Option<u32>,
    /// Once a task has told them, and only if the results need them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names: Option<JobNames>,
    /// Scratch was nearly full when the job came, so its `TMPDIR` is left alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_tmp: bool,
    /// The project whose quota holds the job to `scratch.job_limit`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<u32>,
}

impl Format for Record {
    const NAME: &str = "job record";
    const VERSION: u32 = 1;
}

impl Record {
    pub fn scratch_path(&self) -> PathBuf {
        self.scratch_root.join(self.job.id.to_string())
    }

    pub fn fields(&self, request: &Request) -> Fields {
        let JobInfo { id, user, node, .. } = self.job.clone();
        Fields { job: id, user: user.0, node: node.0, names: request.names.clone() }
    }

    /// What this node stages of `request`. `step_nodes` is a host list, and `None` in the prolog,
    /// which leaves what it cannot divide to a task.
    pub fn items(&self, request: &Request, step_nodes: Option<&str>) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for item in request.items(&self.fields(request))? {
            match (item.split.map(|split| self.share(split, step_nodes)).transpose(), step_nodes) {
                (Ok(split), _) => items.push(Item { split, ..item }),
                (Err(problem), Some(_)) => return Err(problem),
                (Err(_), None) => {}
            }
        }
        Ok(items)
    }

    fn share(&self, split: Split, step_nodes: Option<&str>) -> Result<Split> {
        if self.job.het_job.is_some() {
            return Err(Problem::new(
                "`split` cannot divide a source among the nodes of a heterogeneous job",
            )
            .hint("give each component a glob of its own"));
        }
        let mut nodes = self.job.all_nodes();
        if split == Split::Step {
            let of_step: HashSet<String> =
                distinct_nodes(step_nodes.unwrap_or_default()).into_iter().collect();
            nodes.retain(|node| of_step.contains(node));
        }
        let rank = nodes.iter().position(|node| **node == *self.job.node).ok_or_else(|| {
            Problem::new("`split` needs this node's rank, and Slurm did not tell it")
                .hint("submit the job again")
        })?;
        Ok(Split::Share { rank, nodes: nodes.len() })
    }

    pub fn relation_to(&self, job: &JobInfo, asked_by: AskedBy) -> Result<Relation> {
        let recorded = RunId { boot: self.boot.clone(), ..RunId::current(&self.job)? };
        Ok(recorded.relation_to(&RunId::current(job)?, asked_by))
    }

    /// `step_nodes` is the host list of the step that brings `request`, or empty.
    pub fn add(&mut self, info: &JobInfo, request: &Request, step_nodes: &str) -> Result<()> {
        self.job.learn_from(info);
        if self.request.is_none() && !request.of_step && request.needs_scratch() {
            self.request = Some(request.clone());
        }
        if self.names.is_none() && !request.of_step && request.results_need_names() {
            self.names.clone_from(&request.names);
        }
        self.umask = self.umask.or(request.umask);
        let mut fields = self.fields(request);
        let outputs = request.outputs(&fields, self.job.several_nodes)?;
        outputs.iter().for_each(|output| self.add_output(output, step_nodes));
        // The first entry wins a clash, and those that need the job's names come late.
        if outputs.len() == request.out.len() {
            let of_job = || outputs.iter().filter(|output| output.step_nodes.is_none());
            let place = |known: &Output| of_job().position(|output| output.is_repeat_of(known));
            self.outputs.sort_by_cached_key(|known| place(known).unwrap_or(usize::MAX));
        }
        let has_names = fields.names.is_some();
        if let Some(log) = request.log.as_ref().filter(|log| has_names || !log.needs_names_as_log())
        {
            // The log is that of the node which runs the batch script.
            fields.node = self.job.all_nodes().first().map_or(fields.node, Into::into);
            let log = log.for_batch_step(&fields, self.job.restarts, self.job.sluid.as_deref());
            self.log = Some(Bytes(log.absolute(&fields)?.into()));
        }
        Ok(())
    }

    fn add_output(&mut self, output: &Output, step_nodes: &str) {
        let Some(known) = self.outputs.iter_mut().find(|known| known.is_repeat_of(output)) else {
            let step_nodes = output.step_nodes.as_ref().map(|_| step_nodes.into());
            return self.outputs.push(Output { step_nodes, ..output.clone() });
        };
        if output.step_nodes.is_none() {
            known.clone_from(output);
        } else if let Some(nodes) = &mut known.step_nodes {
            let joined = format!("{nodes},{step_nodes}");
            if distinct_nodes(&joined).len() > distinct_nodes(nodes).len() {
                *nodes = joined;
            }
        }
    }
}
