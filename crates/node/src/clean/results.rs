//! The epilog's part of `--stage-out`: it runs the copy as the user, and judges what came of it.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::Scratch;
use crate::stage_out::{Caller, CopyOut, Outcome, Outcomes, RunInfo, conflicts};
use crate::transfer::Transfer;
use sstage_base::message::{Problem, ProblemKind, shown};
use sstage_site::request::Output;
use sstage_site::volume::blame_kerberos;
use sstage_state::{Job, Node};
use sstage_worker::{Timeouts, Unshared};

/// How long a node that lacks a SRC waits to hear from the others. Their epilogs start only when
/// their tasks have ended, which Slurm allows 30 s for by default.
const WAIT_FOR_OTHER_NODES: Duration = Duration::from_secs(60);
/// A node with nothing to copy is not held for long by a DEST that hangs.
const WITH_NOTHING_TO_COPY: Duration = Duration::from_secs(15);

/// Why scratch may hold results that are nowhere else.
pub struct Unfinished {
    pub reason: Problem,
    /// The entries that are still to do.
    pub outputs: Vec<Output>,
    /// One of them names nothing in scratch.
    pub lacks_source: bool,
}

impl Unfinished {
    pub fn all(outputs: &[Output], reason: Problem) -> Self {
        Self { reason, outputs: outputs.into(), lacks_source: false }
    }
}

/// What this node has of the job's results.
#[derive(Clone, Copy)]
pub enum Holding<'a> {
    /// The job's directory holds something.
    Files {
        job: &'a Job,
        scratch: &'a Scratch,
        dir: &'a Path,
        /// The time since counts towards the limit.
        began: Instant,
    },
    Nothing,
    /// The job never came to this node.
    NoProlog,
}

pub fn copy_out(
    node: &Node,
    run: &RunInfo,
    outputs: &[Output],
    holding: Holding,
) -> Option<Unfinished> {
    if outputs.is_empty() {
        return None;
    }
    let limit = sstage_slurm::deadline::stage_out_limit(&node.config);
    let (caller, scratch) = match holding {
        Holding::Files { dir, .. } => {
            (Caller::Epilog(WAIT_FOR_OTHER_NODES.min(limit.0 / 2)), Some(dir))
        }
        Holding::Nothing => (Caller::Epilog(Duration::ZERO), None),
        Holding::NoProlog => (Caller::EpilogWithoutProlog, None),
    };
    let (config, stall) = (node.config.clone(), node.config.scratch.stall_timeout.0);
    let work = CopyOut {
        config,
        run: run.clone(),
        outputs: outputs.into(),
        scratch: scratch.map(Into::into),
        caller,
    };
    let report = run.job.owner().and_then(|owner| match holding {
        Holding::Files { job, scratch, began, .. } => Transfer::stage_out(
            node,
            job,
            scratch,
            &owner,
            work,
            Timeouts { total: limit.0.saturating_sub(began.elapsed()), stall },
        ),
        _ => sstage_worker::run(
            &owner,
            work,
            Timeouts::total(WITH_NOTHING_TO_COPY.min(limit.0)),
            &mut Unshared,
        ),
    });
    let Outcomes { outcomes, warnings } = match report {
        Ok(report) => report,
        Err(problem) if scratch.is_none() => {
            log::info!("with no results here, DEST was not reached: {problem}");
            return None;
        }
        Err(problem) if problem.has_kind(ProblemKind::TimedOut) => {
            let cause = format!("copying results out took longer than stage_out_timeout, {limit}");
            return Some(cut_short(
                run,
                outputs,
                Problem::new(cause).of_kind(ProblemKind::TimedOut),
            ));
        }
        Err(problem) => {
            return Some(cut_short(run, outputs, problem.within("copying results out")));
        }
    };
    if !warnings.is_empty() {
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        let lines: Vec<String> = warnings.iter().map(Problem::as_warning).collect();
        run.log().tell(&lines.join("\n"));
    }
    // A node that holds nothing has no reason to be unsure.
    let matters =
        |(_, outcome): &(_, Outcome)| scratch.is_some() || !matches!(outcome, Outcome::Unheard);
    judge(run, outputs.iter().zip(outcomes).filter(matters))
}

/// The copy's warnings are lost with it, and it may have moved other nodes' files.
fn cut_short(run: &RunInfo, outputs: &[Output], mut reason: Problem) -> Unfinished {
    let merged = outputs.iter().filter(|output| output.is_merged());
    let places = merged.map(|output| conflicts::of_job(output, &output.dest, run.job.id));
    let places: Vec<String> = places.map(|place| shown(&place).to_string()).collect();
    if !places.is_empty() {
        reason.cause += &format!(
            " (where two files had the same name, one of them is in {})",
            places.join(" or ")
        );
    }
    Unfinished::all(outputs, reason)
}

pub fn judge<'a>(
    run: &RunInfo,
    outcomes: impl Iterator<Item = (&'a Output, Outcome)>,
) -> Option<Unfinished> {
    let (mut reasons, mut outputs, mut lacks_source) = (Vec::new(), Vec::new(), false);
    for (output, outcome) in outcomes {
        let Output { source, dest, .. } = output;
        lacks_source |= matches!(outcome, Outcome::Nowhere | Outcome::Unheard);
        let reason = match outcome {
            Outcome::Copied(amount) => {
                log::info!("copied {source} out to {}: {amount}", shown(dest));
                continue;
            }
            Outcome::Elsewhere | Outcome::NeverStarted => continue,
            Outcome::Failed(problem) => blame_kerberos(problem, [&**dest]),
            Outcome::Nowhere => {
                Problem::new(format!("the job left no `{source}` in scratch to copy out"))
            }
            Outcome::Unheard => Problem::new(format!(
                "the job left no `{source}` in scratch on {}, and no other node said that it has one",
                shown(&*run.job.node)
            )),
        };
        reasons.push(reason);
        outputs.push(output.clone());
    }
    let reason = match reasons.len() {
        0 => return None,
        1 => reasons.remove(0),
        count => {
            let first = reasons.remove(0);
            let cause =
                format!("{} (and {} more of the entries did not get home)", first.cause, count - 1);
            first.reworded(cause)
        }
    };
    Some(Unfinished { reason, outputs, lacks_source })
}
