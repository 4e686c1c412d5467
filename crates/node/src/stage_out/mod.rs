//! `--stage-out` on one node, as the job's owner. The epilog and `sstage fetch` both come here.
//!
//! Each `entry` is copied with a `placer`, which gives a name that several files want to one of
//! them and moves the others to `conflicts`. Nodes cannot talk once a job is over, so they leave
//! `claims` on names, and say whether they have a SRC, in a directory of `peers` beside DEST.
//! An entry with `resume` or `live`, or whose DEST is in a `bucket`, takes the way of the module `live`.

mod bucket;
mod claims;
mod compare;
pub mod conflicts;
mod entry;
mod group;
pub mod job_log;
pub mod live;
mod mounted;
mod moved_links;
mod paths;
mod peers;
mod placer;
mod private;
mod staged;
#[cfg(test)]
mod tests;
mod tree;
pub mod unswept;
mod volume;

use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::transfer::CopyDir;
use claims::ClaimsByPath;
use entry::Entry;
use group::Group;
pub use moved_links::mend_links;
pub use paths::real_path;
use sstage_base::amount::Amount;
use sstage_base::message::{Problem, Result};
use sstage_base::stored::Bytes;
use sstage_base::url::is_url;
use sstage_site::config::{self, Config};
use sstage_site::request::Output;
use sstage_slurm::JobInfo;
use sstage_slurm::{controller, host_list};
use sstage_state::{Job, Mark, Record};
use sstage_worker::{Work, WorkerContext};
pub use staged::Staged;

/// How long `sstage sync` on a node that lacks a SRC waits to hear that another has it.
const WAIT_FOR_OTHER_SYNCS: Duration = Duration::from_secs(5);

/// One run of a job on one node: what copying its results out must know, now or days later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub job: JobInfo,
    pub began: SystemTime,
    pub umask: Option<u32>,
    pub log: Option<Bytes>,
    pub staged: Vec<Staged>,
    #[serde(default, skip_serializing_if = "Start::has_started")]
    pub start: Start,
    /// When a task on this node last failed or was killed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task_failed: Option<SystemTime>,
    /// When the last `sstage sync` began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub synced: Option<SystemTime>,
}

/// Whether the job's own program has run on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    #[default]
    Started,
    NoTask,
    /// None has run, and staging failed.
    Failed,
}

impl Start {
    fn has_started(&self) -> bool {
        *self == Self::Started
    }
}

impl RunInfo {
    /// With nothing known but the job.
    pub fn new(job: JobInfo, began: SystemTime) -> Self {
        let (umask, log, staged, start, task_failed, synced) = Default::default();
        Self { job, began, umask, log, staged, start, task_failed, synced }
    }

    /// `state` is `None` if the job never came to this node.
    pub fn of(record: &Record, state: Option<&Job>) -> Self {
        let Record { job, began, umask, log, .. } = record.clone();
        let copies = state.and_then(|job| CopyDir::all(job).ok()).unwrap_or_default();
        let time_of = |mark| state.and_then(|job| job.time_of(mark));
        let start = match (time_of(Mark::Started), time_of(Mark::StagingFailed)) {
            (Some(_), _) => Start::Started,
            (None, Some(_)) => Start::Failed,
            (None, None) => Start::NoTask,
        };
        let (task_failed, synced) = (time_of(Mark::TaskFailed), time_of(Mark::Synced));
        Self {
            job,
            began,
            umask,
            log,
            staged: Staged::all(&copies, record),
            start,
            task_failed,
            synced,
        }
    }

    pub fn log(&self) -> job_log::JobLog {
        job_log::JobLog { job: self.job.clone(), path: self.log.clone() }
    }
}

/// Whether the job's directory `scratch` holds the SRC of `output`.
pub fn has_source(output: &Output, scratch: &Path) -> bool {
    Entry::find(0, output, Some(scratch)).has_source()
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Caller {
    /// It waits up to this long to learn whether another node has a SRC that this one lacks.
    Epilog(Duration),
    /// The job never came to this node, which only lets the others know that it has nothing.
    EpilogWithoutProlog,
    Fetch,
    /// The worker has root's variables then, which are not for the owner's use.
    FetchByRoot,
    /// `sstage sync`, while the job runs.
    Sync,
    /// The look that `live` takes now and then.
    Live,
}

impl Caller {
    fn is_fetch(self) -> bool {
        matches!(self, Self::Fetch | Self::FetchByRoot)
    }
}

#[derive(Serialize, Deserialize)]
pub struct CopyOut {
    #[serde(with = "config::as_text")]
    pub config: Config,
    pub run: RunInfo,
    pub outputs: Vec<Output>,
    /// The job's directory, if it has one here.
    pub scratch: Option<Bytes>,
    pub caller: Caller,
}

/// What became of one entry.
#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Copied(Amount),
    Failed(Problem),
    /// This node has no such SRC, and another has.
    Elsewhere,
    /// No node has.
    Nowhere,
    /// This node has no such SRC, and has not heard from all the others.
    Unheard,
    /// There is no such SRC because the job failed in staging.
    NeverStarted,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcomes {
    /// One for each of the outputs.
    pub outcomes: Vec<Outcome>,
    pub warnings: Vec<Problem>,
}

impl Work for CopyOut {
    type Output = Outcomes;

    fn doing(&self) -> String {
        "writing to DEST".into()
    }

    fn run(self, context: &WorkerContext) -> Result<Outcomes> {
        Ok(self.with_setting(|is_current| self.copy_all(context, is_current)))
    }
}

impl CopyOut {
    fn scratch(&self) -> Option<&Path> {
        self.scratch.as_deref().map(Path::new)
    }

    /// Does `work` with the job's umask. That can ask whether Slurm still counts this run, and so
    /// whether it may replace what reached DEST after it began.
    fn with_setting<T>(&self, work: impl FnOnce(&(dyn Fn() -> bool + Sync)) -> T) -> T {
        let umask = self.run.umask.unwrap_or(0o022) & 0o077;
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(umask));
        let is_current = LazyLock::new(|| !self.caller.is_fetch() && self.is_current());
        work(&|| *is_current)
    }

    fn copy_all(
        &self,
        context: &WorkerContext,
        is_current: &(dyn Fn() -> bool + Sync),
    ) -> Outcomes {
        let find = |(index, output)| Entry::find(index, output, self.scratch());
        let entries: Vec<Entry> = self.outputs.iter().enumerate().map(find).collect();
        let groups = Group::all(self, &entries);
        let group_of = |index| groups.iter().find(|group| group.members.contains(&index));
        let merged = groups.iter().filter_map(|group| group.merged_dest().ok()?).collect();
        let (claims, mut warnings) = (ClaimsByPath::new(merged), Vec::new());
        let copy = |entry: &Entry| {
            // The others wait for this node's word, also if it has nothing.
            if entry.output.has_saves() || is_url(&entry.output.dest) {
                let sent = live::finish(entry, self, context, is_current, &mut warnings);
                return entry
                    .has_source()
                    .then(|| sent.map_or_else(Outcome::Failed, Outcome::Copied));
            }
            let group = group_of(entry.index).filter(|_| entry.has_source())?;
            // What a `live` entry has brought there bears no claim.
            let shares_dest = entries.iter().any(|other| {
                other.output.has_saves()
                    && (other.top.starts_with(&entry.top) || entry.top.starts_with(&other.top))
            });
            let may_replace_newer = || !shares_dest && is_current();
            let copied = group.merged_dest().and_then(|_| {
                entry.copy(
                    self,
                    context,
                    &claims,
                    group.fetchers(),
                    &may_replace_newer,
                    &mut warnings,
                )
            });
            Some(copied.map_or_else(Outcome::Failed, Outcome::Copied))
        };
        let copied: Vec<Option<Outcome>> = entries.iter().map(copy).collect();

        let timeout = match self.caller {
            Caller::Epilog(timeout) => timeout,
            Caller::Sync => WAIT_FOR_OTHER_SYNCS,
            _ => Duration::ZERO,
        };
        let deadline = Instant::now() + timeout;
        let ask_peers = |index| match group_of(index).and_then(|group| group.peers.as_ref()) {
            _ if self.run.start == Start::Failed && !self.caller.is_fetch() => {
                Outcome::NeverStarted
            }
            _ if !self.run.job.several_nodes || self.caller.is_fetch() => Outcome::Nowhere,
            Some(Ok(peers)) => {
                peers.who_has(&self.outputs[index], self.run.start == Start::NoTask, deadline)
            }
            _ => Outcome::Unheard,
        };
        let outcomes = copied.into_iter().enumerate();
        let outcomes = outcomes.map(|(index, copied)| copied.unwrap_or_else(|| ask_peers(index)));
        let outcomes = outcomes.collect();
        groups.into_iter().for_each(Group::leave);
        Outcomes { outcomes, warnings }
    }

    /// False on a node that was cut off, and has come back after Slurm gave it up. Its epilog's
    /// variables are those of any requeue, so only the controller can tell.
    fn is_current(&self) -> bool {
        let asked = || -> Result<bool> {
            let job = controller::look_up(&self.config, self.run.job.id, Duration::from_secs(20))?;
            let is_this_run = |job: &controller::QueuedJob| match &*job.state {
                "COMPLETING" => true,
                "RUNNING" | "SUSPENDED" | "CONFIGURING" => {
                    job.restarts == self.run.job.restarts
                        && matches!(self.caller, Caller::Live | Caller::Sync)
                }
                _ => false,
            };
            let Some(job) = job.filter(is_this_run) else { return Ok(false) };
            Ok(host_list::expand(&job.nodes)?.iter().any(|node| **node == *self.run.job.node))
        };
        asked().inspect_err(|problem| log::warn!("{problem}")).unwrap_or(false)
    }
}
