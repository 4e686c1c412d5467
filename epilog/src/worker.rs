//! The worker epilog: ends the job on this node, and leaves the deleting to a detached process.

use std::time::{Duration, Instant};

use sstage_base::message::Result;
use sstage_node::clean::{self, End, Holding, Sweep};
use sstage_node::stage_out::RunInfo;
use sstage_node::{hook, metrics};
use sstage_site::request::Request;
use sstage_slurm::JobInfo;
use sstage_slurm::controller;
use sstage_slurm::deadline::{EPILOG_MARGIN, epilog_limit};
use sstage_state::{AskedBy, Node, Record, Relation};

const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(4);

fn main() {
    hook::never_fail(run);
}

fn run() -> Result<()> {
    let slurms_deadline = epilog_limit().map(|limit| Instant::now() + limit);
    // What is cut short is left to the collector, which keeps results.
    let give_up_after = |ours: Duration| {
        let theirs = slurms_deadline.map(|end| end.saturating_duration_since(Instant::now()));
        sstage_sys::process::succeed_after(theirs.map_or(ours, |theirs| theirs.min(ours)));
    };
    give_up_after(EPILOG_MARGIN);
    let info = hook::job_info()?;
    let node = Node::for_hook()?;
    let Some(job) = node.job(info.id)? else { return answer_other_nodes(&node, &info) };
    let mut record = node.record_or_rebuild(&job, Some(&info))?;
    let end = match record.relation_to(&info, AskedBy::Epilog)? {
        Relation::EarlierRun => End::Late,
        Relation::ThisRun => End::OnTime,
        Relation::LaterRun => return Ok(()),
    };
    if end == End::OnTime {
        // A prolog that a step started had that step's request. This is the job's.
        let request = named_request(&node, &record);
        let noted = job.seize().note(&mut record, &info, &request, "");
        noted.unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    if !record.outputs.is_empty() {
        give_up_after(node.config.scratch.stage_out_timeout.0 + EPILOG_MARGIN);
    }
    let ended = clean::end_job(&node, &job, &record, end);
    metrics::keep_textfile_current(&node);

    let sweep = Sweep::after(&node, &record).and_then(|sweep| {
        let more = sweep.gather(&node).inspect_err(|problem| log::warn!("{problem}")).ok()?;
        Some((sweep, more))
    });
    clean::collect_later(&node, &record.scratch_root, sweep).and(ended.map(drop))
}

/// Only tasks know the job's names. A node that ran none needs them to find the other nodes' DEST.
fn named_request(node: &Node, record: &Record) -> Request {
    let request = hook::request();
    let ask = || {
        let job = controller::look_up(&node.config, record.job.id, CONTROLLER_TIMEOUT);
        job.inspect_err(|problem| log::warn!("{problem}")).ok()?.map(|job| job.names)
    };
    let is_needed = record.job.several_nodes && request.results_need_names();
    let names = request.names.clone().or(record.names.clone());
    Request { names: names.or_else(|| is_needed.then(ask).flatten()), ..request }
}

/// Without `PrologFlags=Alloc`, a node that ran no step had no prolog. The others may wait for it.
fn answer_other_nodes(node: &Node, info: &JobInfo) -> Result<()> {
    if node.config.enabled && info.several_nodes {
        let mut record = node.new_record(info.clone())?;
        let request = named_request(node, &record);
        record.add(info, &request, "")?;
        // Such a job came to every node, so this one has lost what it had. If it said that it has
        // nothing, a save would pass for whole without its shard.
        if request.has_task && request.out.iter().any(|entry| entry.live || entry.resume) {
            return Ok(());
        }
        clean::report_no_results(node, &RunInfo::of(&record, None), &record, Holding::NoProlog);
    }
    Ok(())
}
