//! The worker prolog: makes the job's scratch, starts its copy, and returns.

use std::time::{Duration, Instant};

use sstage_base::message::Result;
use sstage_node::Scratch;
use sstage_node::clean::{self, End};
use sstage_node::hook;
use sstage_node::{metrics, stage, sync};
use sstage_site::request::{Output, Request};
use sstage_slurm::JobInfo;
use sstage_state::{AskedBy, Node, Relation};

/// What a prolog leaves undone, the job's first task does.
const DEADLINE: Duration = Duration::from_secs(9);

pub fn run() -> Result<()> {
    sstage_sys::process::succeed_after(DEADLINE);
    let info = hook::job_info()?;
    let node = Node::for_hook()?;
    if let Some(fault) = &node.config_fault {
        log::error!("{fault}");
    }
    if !node.config.enabled {
        return Ok(());
    }
    let prepared =
        end_earlier_run(&node, &info).and_then(|()| prepare(&node, &info, &hook::request()));
    metrics::keep_textfile_current(&node);
    // Starting a process for nothing would delay the job's first task.
    if !clean::holds_more_than(info.id, &node) {
        return prepared;
    }
    clean::collect_later(&node, &node.config.scratch.root, None).and(prepared)
}

fn end_earlier_run(node: &Node, info: &JobInfo) -> Result<()> {
    if let Ok(Some(scratch)) = Scratch::existing(&node.config.scratch.root, &node.config) {
        scratch.restore_records(node).unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    let began = Instant::now();
    while let Some(job) = node.job(info.id)? {
        let record = node.record_or_rebuild(&job, None)?;
        let is_this_run = record.relation_to(info, AskedBy::Prolog)? == Relation::ThisRun;
        if is_this_run && !job.is_ending() {
            break;
        }
        // A collector may be ending it. This run must not adopt what that is about to free.
        if !clean::end_job(node, &job, &record, End::Late)? {
            std::thread::sleep(sstage_sys::command::poll_interval(began));
        }
    }
    Ok(())
}

fn prepare(node: &Node, info: &JobInfo, request: &Request) -> Result<()> {
    let (job, mut record) = node.register(info)?;
    let job = job.lock()?;
    let noted = job.note(&mut record, info, request, "");
    let is_first = record.scratch_inode.is_none();
    let scratch = Scratch::provide(node, &job, &mut record)?;
    noted?;
    let needs_tmp = record.outputs.iter().any(Output::reaches_tmp);
    if is_first && !needs_tmp && clean::is_too_full_for_tmp(node, &scratch).unwrap_or(false) {
        log::warn!("scratch is nearly full, so the job's TMPDIR is left alone");
        record.no_tmp = true;
        job.save(&record)?;
    }
    // On RAM the copy starts with the first task, which knows the job's memory.
    if !scratch.is_ram {
        stage::begin_in_prolog(node, &job, &record, request)?;
    }
    if !request.out.is_empty() {
        sync::begin(node, &job, &record);
    }
    Ok(())
}
