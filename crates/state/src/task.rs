//! What the plugin and a task's helper tell each other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::node::{Node, usable_config};
use crate::record::Record;
use sstage_base::JobId;
use sstage_base::message::Problem;
use sstage_base::stored::Bytes;
use sstage_site::request::Request;
use sstage_site::url_access::Variables;
use sstage_slurm::JobInfo;

/// The argument with which the plugin runs the prolog helper for a task.
pub const FOR_TASK: &str = "task";

/// Slurm keeps the lines of different tasks apart only up to 1,024 bytes.
pub const LONGEST_VALUE: usize = 1000;

/// What the plugin tells the helper.
#[derive(Serialize, Deserialize)]
pub struct Task {
    pub job: JobInfo,
    pub step: u32,
    /// A host list. A plugin that was loaded before an upgrade sends none.
    #[serde(default)]
    pub step_nodes: String,
    #[serde(default)]
    pub is_batch: bool,
    pub pid: u32,
    pub memory: Option<u64>,
    /// As it came with the job.
    pub request: Option<Bytes>,
    /// Where its variables point. They were set earlier, perhaps under another config.
    pub scratch: Option<Bytes>,
    /// Another step reports on the copy in this one's stead.
    pub defers: bool,
    /// The task has a mount namespace of its own, for read-only datasets.
    pub is_isolated: bool,
    /// The plugin sends an empty message once the barrier is passed, whose tasks begin the copy.
    #[serde(default)]
    pub awaits_barrier: bool,
    /// It is a task of a barrier that answers [`Event::Gather`].
    #[serde(default)]
    pub gathers: bool,
    /// They may hold the user's keys.
    #[serde(default)]
    pub url_variables: Variables,
}

/// The barrier's answer to a node that has sent a value: those of all nodes that did.
#[derive(Default, Serialize, Deserialize)]
pub struct Gathered {
    pub values: Vec<serde_json::Value>,
    /// How many nodes neither sent one nor left, in time.
    pub silent: usize,
    /// Each node's address in Slurm. Only the first answer has them.
    pub addresses: BTreeMap<String, IpAddr>,
}

/// What the helper tells the plugin.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// It has hold of the task's mount namespace. Until then the task must stay root's, or root
    /// could be led into one that the user made.
    Arrived,
    Progress {
        text: String,
        part: Option<f64>,
    },
    Line(String),
    /// The plugin answers with a [`Gathered`], or with nothing if the barrier has gone.
    Gather(serde_json::Value),
    /// No further value will come from this node.
    Leave,
    /// A digest of a `split` source, and one of how this node divided it.
    Divided(String, u64),
    Go,
    Fail(Problem),
}

/// What this node knows of the job, for a step's environment.
pub struct KnownJob {
    record: Option<Record>,
    planned: Option<PathBuf>,
}

impl KnownJob {
    pub fn of(job: JobId, uid: u32) -> Self {
        let config = usable_config();
        let planned = config.enabled.then(|| config.scratch.of_job(job));
        let node = Node::existing(config).ok().flatten();
        let record = node.and_then(|node| node.record_or_rebuild(&node.job(job).ok()??, None).ok());
        Self { record: record.filter(|record| record.job.uid == uid), planned }
    }

    pub fn request(&self) -> Option<Request> {
        self.record.as_ref()?.request.clone()
    }

    pub fn has_room_for_tmp(&self) -> bool {
        !self.record.as_ref().is_some_and(|record| record.no_tmp)
    }

    /// Where the job's scratch is, or if it `is_needed`, where the helper will make it.
    pub fn scratch(self, is_needed: bool) -> Option<PathBuf> {
        match self.record {
            Some(record) if record.scratch_inode.is_some() || is_needed => {
                Some(record.scratch_path())
            }
            _ => self.planned.filter(|_| is_needed),
        }
    }
}
