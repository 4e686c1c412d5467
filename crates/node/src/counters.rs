//! What a node has done in all, for `sstage metrics`. It lies with the node's state.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::transfer::Summary;
use sstage_base::message::{Context, Problem, ProblemKind, Result};
use sstage_base::stored::Format;
use sstage_state::Node;

pub const FILE: &str = "counters.json";
const LOCK: &str = "counters.lock";

/// No user's text becomes a cause, so that the series stay few.
pub const CAUSES: [&str; 6] = ["missing", "denied", "no_space", "stalled", "killed", "other"];

#[derive(Clone, Copy)]
pub enum Phase {
    StageIn,
    StageOut,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::StageIn => "stage_in",
            Self::StageOut => "stage_out",
        }
    }

    fn key(self, cause: &str) -> String {
        format!("{}/{cause}", self.name())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub from_source: u64,
    pub from_peers: u64,
    pub from_cache: u64,
    /// The copies that held a job back, and for how long in all.
    pub waits: u64,
    pub wait_seconds: f64,
    failures: BTreeMap<String, u64>,
}

impl Format for Counters {
    const NAME: &str = "node's counters";
    const VERSION: u32 = 1;
}

impl Counters {
    /// Those that cannot be read start again from zero, which Prometheus allows for.
    pub fn of(node: &Node) -> Self {
        let read = node.state.read(FILE).inspect_err(|problem| log::warn!("{problem}"));
        read.ok().flatten().unwrap_or_default()
    }

    pub fn failures(&self, phase: Phase, cause: &str) -> u64 {
        self.failures.get(&phase.key(cause)).copied().unwrap_or(0)
    }

    fn add_failure(&mut self, phase: Phase, problem: &Problem) {
        *self.failures.entry(phase.key(cause_of(problem))).or_default() += 1;
    }
}

/// `waited` is `None` for a copy in the background. One that its job's end cut off has not failed.
pub fn count_copy(node: &Node, outcome: &Result<Summary>, waited: Option<Duration>) {
    change(node, |counters| {
        counters.waits += u64::from(waited.is_some());
        counters.wait_seconds += waited.unwrap_or_default().as_secs_f64();
        match outcome {
            Ok(summary) => {
                counters.from_source = counters.from_source.saturating_add(summary.from_source);
                counters.from_peers = counters.from_peers.saturating_add(summary.from_others);
                counters.from_cache = counters.from_cache.saturating_add(summary.reused_bytes);
            }
            Err(problem) if problem.has_kind(ProblemKind::Interrupted) => {}
            Err(problem) => counters.add_failure(Phase::StageIn, problem),
        }
    });
}

pub fn count_failure(node: &Node, phase: Phase, problem: &Problem) {
    change(node, |counters| counters.add_failure(phase, problem));
}

fn cause_of(problem: &Problem) -> &'static str {
    match (problem.kind, problem.errno.map(Errno::from_raw)) {
        (Some(ProblemKind::Stalled | ProblemKind::TimedOut), _) => "stalled",
        (Some(ProblemKind::Interrupted), _) => "killed",
        (_, Some(Errno::ENOENT | Errno::ENOTDIR)) => "missing",
        (_, Some(Errno::ENOSPC | Errno::EDQUOT | Errno::EFBIG)) => "no_space",
        (_, Some(Errno::EROFS | Errno::EPERM)) => "denied",
        _ if problem.is_denial() => "denied",
        _ => "other",
    }
}

/// A failure is only logged, as no job depends on the figures.
fn change(node: &Node, add: impl FnOnce(&mut Counters)) {
    let write = || {
        let lock = node.state.lock(LOCK)?;
        let mut counters = Counters::of(node);
        add(&mut counters);
        node.state.write(FILE, &counters)?;
        drop(lock);
        File::open(node.state.entry(FILE))
            .and_then(|file| file.sync_all())
            .doing("flush the counters")
    };
    write().unwrap_or_else(|problem| log::warn!("{problem}"));
}
