//! What the prolog stages. Nodes find each other only in a step, so a copy that they make together
//! is left to the job's first.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::transfer::CopyDir;
use sstage_base::message::Result;
use sstage_base::url::is_url;
use sstage_site::request::{Item, Request};
use sstage_site::volume::MountTable;
use sstage_state::{Job, LockedJob, Node, Record};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

/// An allocation may never get a step, and its user may look for the data by ssh.
const WAIT_FOR_STEP: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

pub fn begin_in_prolog(
    node: &Node,
    job: &LockedJob,
    record: &Record,
    request: &Request,
) -> Result<()> {
    let (mut items, nodes) = (record.items(request, None)?, record.job.all_nodes().len());
    // Under job_container, only what a task begins is in the job's mount namespace.
    if request.has_mounts() && request.has_task {
        return Ok(());
    }
    // Only a task has the variables that may hold the keys to a URL.
    items.retain(|item| !item.background && !item.mount && !is_url(&*item.source));
    // A heterogeneous job has no barrier.
    if items.is_empty() || nodes < 2 || record.job.het_job.is_some() {
        return super::begin(node, job, &items, None, None).map(drop);
    }
    let (mounts, by_node) = (MountTable::read()?, request.sources_by_node(&record.fields(request)));
    let is_for_all = |item: &Item| {
        let source = mounts.resolve_local_links(Path::new(&*item.source));
        item.split.is_some()
            || (!by_node.contains(&item.source) && node.config.exchanges(&source, nodes, &mounts))
    };
    match (items.iter().any(is_for_all), request.has_task) {
        (false, _) => super::begin(node, job, &items, None, None).map(drop),
        (true, true) => Ok(()),
        (true, false) => {
            spawn::detach(&AwaitStep { node: node.clone(), job: Job::clone(job), items }).map(drop)
        }
    }
}

/// Begins the copy on this node alone, unless a step comes soon.
#[derive(Serialize, Deserialize)]
pub struct AwaitStep {
    node: Node,
    job: Job,
    items: Vec<Item>,
}

impl Program for AwaitStep {
    fn main(self, _: Channel) -> Result<()> {
        let (Self { node, job, items }, began) = (self, Instant::now());
        while !job.is_ending() && CopyDir::all(&job)?.is_empty() && began.elapsed() < WAIT_FOR_STEP
        {
            std::thread::sleep(POLL);
        }
        if job.is_ending() {
            return Ok(());
        }
        super::begin(&node, &job.lock()?, &items, None, None).map(drop)
    }
}
