//! What Slurm says of a job that reaches this node.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::host_list::distinct_nodes;
use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_base::stored::Bytes;
use sstage_site::request::Output;
use sstage_sys::Owner;

/// Slurm's own limit.
const MAX_COMPONENTS: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    pub id: JobId,
    pub restarts: u32,
    pub uid: u32,
    pub gid: u32,
    pub user: Bytes,
    pub node: Bytes,
    pub several_nodes: bool,
    /// A host list, of all components if the job is heterogeneous. It is empty if it is not known.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub nodes: String,
    /// The id of a heterogeneous job's first component.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub het_job: Option<JobId>,
    /// The groups that its tasks run with. Slurm tells them to no prolog or epilog.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<u32>,
    /// The run's unique id, where Slurm tells it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sluid: Option<String>,
}

impl JobInfo {
    /// From the variables that Slurm sets for prologs, epilogs and tasks.
    pub fn from_env(get: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let text = |name: &str| get(name)?.into_string().ok();
        let number = |name: &str| text(name)?.parse::<u32>().ok();
        let required = |name| {
            number(name).ok_or_else(|| {
                Problem::new(format!("{name} is not set: this program is for Slurm to run"))
            })
        };
        let of_group = |group| text(&format!("SLURM_JOB_NODELIST_HET_GROUP_{group}"));
        let groups: Vec<String> = (0..MAX_COMPONENTS).map_while(of_group).collect();
        let own = text("SLURM_JOB_NODELIST").or_else(|| text("SLURM_NODELIST")).unwrap_or_default();
        let het_job = number("SLURM_HET_JOB_ID").map(JobId);
        Ok(Self {
            id: JobId(required("SLURM_JOB_ID")?),
            restarts: number("SLURM_JOB_RESTART_COUNT").unwrap_or(0),
            uid: required("SLURM_JOB_UID")?,
            gid: required("SLURM_JOB_GID")?,
            user: Bytes(get("SLURM_JOB_USER").unwrap_or_default()),
            node: Bytes(get("SLURMD_NODENAME").unwrap_or_else(short_host_name)),
            several_nodes: number("SLURM_JOB_NUM_NODES").is_some_and(|count| count > 1)
                || own.contains([',', '['])
                || het_job.is_some(),
            nodes: if groups.is_empty() && het_job.is_none() { own } else { groups.join(",") },
            het_job,
            groups: Vec::new(),
            sluid: text("SLURM_JOB_SLUID"),
        })
    }

    /// Until a task has told the job's groups, the node's directory stands in, and may be slow.
    pub fn owner(&self) -> Result<Owner> {
        match self.groups.is_empty() {
            true => Owner::look_up(self.uid, self.gid),
            false => Ok(Owner::with_groups(self.uid, self.gid, self.groups.clone())),
        }
    }

    /// Takes the longer list of nodes. A step, or the epilog of a node that was given up, may be
    /// told of only some.
    pub fn learn_from(&mut self, later: &Self) {
        self.het_job = self.het_job.or(later.het_job);
        if !later.groups.is_empty() {
            self.groups.clone_from(&later.groups);
        }
        if self.nodes != later.nodes && later.all_nodes().len() > self.all_nodes().len() {
            self.nodes.clone_from(&later.nodes);
        }
    }

    /// In the order of their ranks. There are none if they are not known.
    pub fn all_nodes(&self) -> Vec<String> {
        distinct_nodes(&self.nodes)
    }

    /// The nodes that know of `output`.
    pub fn nodes_with(&self, output: &Output) -> Vec<String> {
        distinct_nodes(output.step_nodes.as_ref().unwrap_or(&self.nodes))
    }

    /// A node whose rank is not known comes last.
    pub fn rank(&self) -> usize {
        self.all_nodes().iter().position(|node| **node == *self.node).unwrap_or(usize::MAX)
    }
}

pub fn short_host_name() -> OsString {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().into()
}
