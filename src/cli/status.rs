//! `sstage status`

use std::process::ExitCode;

use serde::Serialize;

use super::Global;
use sstage_base::JobId;
use sstage_base::amount::Amount;
use sstage_base::message::{Problem, Result, shown};
use sstage_node::Scratch;
use sstage_node::clean::Kept;
use sstage_node::transfer::{CopyDir, State, Status};
use sstage_state::{Job, Node};

/// Show what each job holds on this node, and how its copy stands
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Listing {
    jobs: Vec<JobRow>,
    kept: Vec<KeptRow>,
}

#[derive(Serialize)]
struct JobRow {
    job: JobId,
    uid: u32,
    user: String,
    scratch: Option<String>,
    ending: bool,
    copies: Vec<CopyRow>,
    /// How much of its results is home, while they are being copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    stage_out: Option<Amount>,
}

#[derive(Serialize)]
struct CopyRow {
    sources: Vec<String>,
    state: &'static str,
    #[serde(flatten)]
    done: Amount,
    detail: String,
}

#[derive(Serialize)]
struct KeptRow {
    job: Option<JobId>,
    uid: u32,
    path: String,
    until: String,
    reason: String,
    hint: Option<String>,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let listing = Node::existing(global.config()?)?
        .map(|node| gather(&node))
        .transpose()?
        .unwrap_or_default();
    if args.json {
        super::print(&sstage_base::stored::json(&listing));
    } else {
        super::print(&render(&listing));
    }
    Ok(ExitCode::SUCCESS)
}

fn gather(node: &Node) -> Result<Listing> {
    let jobs = node
        .jobs()?
        .iter()
        .filter_map(|job| {
            job_row(job).inspect_err(|problem| eprintln!("{}", problem.as_warning())).ok()
        })
        .collect();
    let scratch = Scratch::existing(&node.config.scratch.root, &node.config).ok().flatten();
    let caller = nix::unistd::geteuid().as_raw();
    let kept = scratch.map(|scratch| Kept::waiting_for(caller, node, &scratch));
    let kept = kept.transpose()?.unwrap_or_default();
    Ok(Listing { jobs, kept: kept.iter().map(kept_row).collect() })
}

fn job_row(job: &Job) -> Result<JobRow> {
    let record = job.record()?;
    Ok(JobRow {
        job: job.id,
        uid: record.job.uid,
        user: shown(&*record.job.user).to_string(),
        scratch: record.scratch_inode.map(|_| shown(&record.scratch_path()).to_string()),
        ending: job.is_ending(),
        stage_out: CopyDir::stage_out_progress(job),
        copies: CopyDir::all(job)?
            .iter()
            .map(|copy| copy.status().map(copy_row))
            .collect::<Result<_>>()?,
    })
}

fn copy_row(Status { items, state, .. }: Status) -> CopyRow {
    let (name, done) = match &state {
        State::Sizing { .. } => ("sizing", Amount::default()),
        State::Waiting { .. } => ("waiting", Amount::default()),
        State::Copying { done, .. } => ("copying", *done),
        State::Publishing => ("publishing", Amount::default()),
        State::Ready { summary } => ("ready", summary.staged),
        State::Failed { .. } => ("failed", Amount::default()),
    };
    let sources = items.iter().map(|item| shown(&*item.source).to_string()).collect();
    CopyRow { sources, state: name, done, detail: state.to_string() }
}

fn kept_row(kept: &Kept) -> KeptRow {
    let Problem { hint, .. } = kept.problem();
    KeptRow {
        job: kept.job(),
        uid: kept.uid,
        path: shown(&kept.path).to_string(),
        until: humantime::format_rfc3339_seconds(kept.note.until).to_string(),
        reason: kept.note.reason.to_string(),
        hint,
    }
}

fn render(Listing { jobs, kept }: &Listing) -> String {
    let mut lines = Vec::new();
    for JobRow { job, user, scratch, ending, copies, stage_out, .. } in jobs {
        let ending = if *ending { ", ending" } else { "" };
        lines.push(format!(
            "job {job} ({user}{ending}): {}",
            scratch.as_deref().unwrap_or("no scratch")
        ));
        lines.extend(
            copies.iter().map(|copy| format!("  {}: {}", copy.sources.join(", "), copy.detail)),
        );
        lines.extend(stage_out.map(|done| format!("  copying results out: {done} so far")));
    }
    for KeptRow { path, until, reason, hint, .. } in kept {
        lines.push(format!("kept results: {path}, until {until}\n  {reason}"));
        lines.extend(hint.iter().map(|hint| format!("  hint: {hint}")));
    }
    if lines.is_empty() { "No job holds anything on this node.".into() } else { lines.join("\n") }
}
