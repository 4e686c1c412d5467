//! The entries of `--stage-out` with `live` or `resume`, whose saves reach DEST whole or not at all.
//!
//! Each node makes a `scan` of its SRC, and will `send` what is `finished` as a `part` into a hidden
//! `run_dir` beside DEST. Its `journal` remembers what it sent. Nodes then take turns to `publish`:
//! they put parts together, and move a save to DEST once every node has looked again and has
//! nothing to add, and it is `whole`. Only `growing` files are written at DEST itself.
//!
//! A later run makes a `takeover` of the directory by renaming it. All of the earlier run's writes
//! go by paths in there, so from then on they fail.
//!
//! A bucket cannot rename, so there an `upload` puts most files under their own names at once.
//! Plain entries for a bucket come here too, with no file counting as part of a save.

mod ending;
mod finished;
mod growing;
mod journal;
mod keys;
mod messages;
mod names;
mod part;
mod pruning;
mod publish;
pub mod resume;
mod run_dir;
mod scan;
mod send;
mod shadow;
mod takeover;
#[cfg(test)]
mod tests;
mod unfinished;
mod upload;
mod whole;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::entry::{Entry, require_lasting};
use super::mounted::require_mounted;
use super::paths::{is_whole_bucket, real_path};
use super::unswept::Unswept;
use super::volume::Volume;
use super::{Caller, CopyOut, Start, peers, tree};
use crate::transfer::limits_of;
use run_dir::RunDir;
use send::Sender;
use sstage_base::amount::Amount;
use sstage_base::message::{Problem, Result};
use sstage_files::walk::lock;
use sstage_site::config::{Config, SavePattern};
use sstage_site::request::Output;
use sstage_site::volume::MountTable;
use sstage_worker::{Work, WorkerContext};

/// Renames wait for the volume, so several are made at a time.
const RENAMES_AT_ONCE: usize = 16;

/// One entry's DEST, as this node works on it.
struct Target<'a> {
    config: &'a Config,
    context: &'a WorkerContext,
    output: &'a Output,
    /// With its links resolved.
    dest: PathBuf,
    patterns: Vec<SavePattern>,
    volume: Volume,
    /// A mounted bucket cannot rename a directory either.
    is_bucket: bool,
    max_requests: usize,
    /// Whether Slurm still counts this run. If not, it replaces nothing that came after it began.
    is_current: &'a (dyn Fn() -> bool + Sync),
    report: Mutex<Report>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub warnings: Vec<Problem>,
    /// For the job's log.
    pub lines: Vec<String>,
    /// Why something is not home. The next look tries again.
    pub failures: Vec<Problem>,
    /// When something that is still changing may have come to rest.
    pub look_again_in: Option<Duration>,
    /// Something moved, so the other nodes may soon have news.
    pub was_busy: bool,
}

impl Report {
    fn absorb(&mut self, other: Self) {
        self.warnings.extend(other.warnings);
        self.lines.extend(other.lines);
        self.failures.extend(other.failures);
        self.look_again_in = self.look_again_in.into_iter().chain(other.look_again_in).min();
        self.was_busy |= other.was_busy;
    }
}

impl<'a> Target<'a> {
    fn new(
        all: &'a CopyOut,
        context: &'a WorkerContext,
        output: &'a Output,
        is_current: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let (config, volume, mounts) = (&all.config, Volume::of(output, all)?, MountTable::read()?);
        let dest = real_path(&output.dest);
        require_mounted(output, &dest, config)?;
        let limits = config.volume_of(&dest, &mounts).and_then(limits_of);
        context.use_volume(limits.as_ref());
        let requests = limits.and_then(|limits| limits.requests).unwrap_or(u64::MAX);
        Ok(Self {
            patterns: output.pruned.iter().filter_map(|prune| prune.pattern.clone()).collect(),
            is_bucket: volume.bucket().is_some() || config.is_in_bucket(&dest, &mounts),
            volume,
            max_requests: requests.max(1) as usize,
            report: Mutex::default(),
            config,
            context,
            output,
            dest,
            is_current,
        })
    }

    fn threads(&self) -> usize {
        self.max_requests.min(RENAMES_AT_ONCE)
    }

    fn at_dest(&self, path: &Path) -> PathBuf {
        tree::below(&self.dest, path)
    }

    /// Whether a SRC that is a file lands inside DEST.
    fn is_directory(&self) -> bool {
        match self.volume {
            Volume::Files => self.output.inside || self.dest.is_dir(),
            Volume::Bucket(_) => self.output.inside || is_whole_bucket(&self.dest),
        }
    }

    fn has_at_dest(&self, path: &Path) -> bool {
        self.volume.has(&self.at_dest(path)).unwrap_or(false)
    }

    fn warn(&self, warning: Problem) {
        lock(&self.report).warnings.push(warning);
    }

    /// For a failure that must not hold up the other files.
    fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|problem| lock(&self.report).failures.push(problem)).ok()
    }

    fn has_failed(&self) -> bool {
        !lock(&self.report).failures.is_empty()
    }

    fn look_again_in(&self, wait: Duration) {
        let soonest = &mut lock(&self.report).look_again_in;
        *soonest = Some(soonest.map_or(wait, |soonest| soonest.min(wait)));
    }

    fn take_report(&self) -> Report {
        std::mem::take(&mut lock(&self.report))
    }
}

/// One look at the job's entries, while it runs.
#[derive(Serialize, Deserialize)]
pub struct Look {
    pub all: CopyOut,
    /// If not, it looks only if another node waits for this one's word on a save.
    pub is_due: bool,
}

impl Work for Look {
    type Output = Report;

    fn doing(&self) -> String {
        "writing to DEST".into()
    }

    fn run(self, context: &WorkerContext) -> Result<Report> {
        // The job's own program goes first.
        let _ = rustix::process::nice(10);
        Ok(self.all.with_setting(|is_current| self.at_all_entries(context, is_current)))
    }
}

impl Look {
    fn at_all_entries(
        &self,
        context: &WorkerContext,
        is_current: &(dyn Fn() -> bool + Sync),
    ) -> Report {
        let (Self { all, is_due }, mut report) = (self, Report::default());
        let is_staged = |output: &Output| {
            all.run.start == Start::Started
                || all.run.staged.iter().any(|staged| staged.place == output.source)
        };
        for (index, output) in all.outputs.iter().enumerate() {
            if !output.has_saves() || (output.resume && !is_staged(output)) {
                continue;
            }
            let looked = Target::new(all, context, output, is_current).map(|target| {
                let look = |dir: &RunDir| {
                    // Without `live`, only another node's `sstage sync` is answered.
                    let is_asked = || -> Result<bool> {
                        Ok((output.live || !dir.progress()?.saves.is_empty())
                            && dir.awaits_word()?)
                    };
                    if !(*is_due && output.live || is_asked()?) {
                        return Ok(());
                    }
                    Sender::new(&target, dir, all, index)?.look().map(drop)
                };
                if let Some(dir) = target.note(join(&target, all)) {
                    target.note(look(&dir));
                    // A takeover in the middle of a look shows only as files that are missing.
                    if target.has_failed() && dir.is_gone() && !is_current() {
                        lock(&target.report).failures = vec![run_dir::not_current(&target.dest)];
                    }
                }
                target.take_report()
            });
            match looked {
                Ok(own) => report.absorb(own),
                Err(problem) => report.failures.push(problem),
            }
        }
        report
    }
}

fn join(target: &Target, all: &CopyOut) -> Result<RunDir> {
    require_lasting(&target.dest, all)?;
    RunDir::join(target, &all.run, all.caller)
}

/// Brings this node's part of `entry` home now: for `sstage sync`, the epilog and `sstage fetch`.
pub(super) fn finish(
    entry: &Entry,
    all: &CopyOut,
    context: &WorkerContext,
    is_current: &(dyn Fn() -> bool + Sync),
    warnings: &mut Vec<Problem>,
) -> Result<Amount> {
    let target = Target::new(all, context, entry.output, is_current)?;
    let finish = || {
        let dir = join(&target, all)?;
        // A node that has spoken before and has no record has lost its files, and cannot vouch for a save.
        if all.caller == Caller::EpilogWithoutProlog
            && dir.epochs()?.get(&dir.node).is_some_and(Option::is_some)
        {
            return Ok(Amount::default());
        }
        let unswept = Unswept::new(&all.config);
        for path in [&target.dest, &dir.path, &dir.unfinished(), &dir.conflicts(target.output)] {
            unswept.add(path)?;
        }
        let mut sender = Sender::new(&target, &dir, all, entry.index)?;
        match all.caller {
            Caller::Sync => sync(&target, &mut sender)?,
            Caller::Epilog(patience) => ending::end(&target, &dir, &mut sender, patience)?,
            _ => ending::end(&target, &dir, &mut sender, Duration::ZERO)?,
        }
        Ok(sender.sent)
    };
    let sent = target.note(finish());
    let report = target.take_report();
    warnings.extend(report.warnings);
    if !report.lines.is_empty() {
        all.run.log().tell_as_owner(&report.lines.join("\n"), context.as_user);
    }
    report.failures.into_iter().next().map_or(Ok(sent.unwrap_or_default()), Err)
}

/// Returns once all that this node has is at DEST, or is known to be unfinished.
fn sync(target: &Target, sender: &mut Sender) -> Result<()> {
    let (began, patience) = (Instant::now(), target.config.scratch.stall_timeout.0);
    let mut last_news = (None, began);
    loop {
        let left = sender.look()?;
        let Some(awaited) = left.awaited.filter(|_| !target.has_failed()) else {
            left.unfinished.into_iter().for_each(|warning| target.warn(warning));
            return left.refused.map_or(Ok(()), Err);
        };
        if last_news.0 != Some(left.epoch) {
            last_news = (Some(left.epoch), Instant::now());
        } else if last_news.1.elapsed() > patience {
            return Err(awaited);
        }
        peers::pause(began);
    }
}
