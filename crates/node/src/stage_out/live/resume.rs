//! Before a job resumes a DEST: it makes sure that no other does, and learns what to leave there.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::run_dir::{self, RunDir};
use super::{Target, join, shadow, takeover};
use crate::stage_out::tree;
use crate::stage_out::volume::Volume;
use crate::stage_out::{CopyOut, peers};
use sstage_base::JobId;
use sstage_base::message::{Problem, Result, counted, listed, shown};
use sstage_base::stored::{Bytes, Format};
use sstage_files::walk::RequestLimiter;
use sstage_prune::saves;
use sstage_slurm::controller;

use sstage_worker::{Work, WorkerContext};

/// Numbered files with this name each hold a job's id. The highest says who resumes DEST.
const RESUMED_BY: &str = "resumed-by.";
const RESUMED: &str = "resumed";
/// Such a file is empty only for a moment, unless its node died just then.
const WAIT_FOR_ID: Duration = Duration::from_secs(10);

/// It has the one entry that is resumed.
#[derive(Serialize, Deserialize)]
pub struct Resume(pub CopyOut);

/// One node finds this out for all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Resumed {
    /// Paths below DEST that are not staged.
    pub left_out: Vec<Bytes>,
    pub line: String,
    pub warnings: Vec<Problem>,
}

impl Format for Resumed {
    const NAME: &str = "note on what is resumed";
    const VERSION: u32 = 1;
}

impl Work for Resume {
    type Output = Resumed;

    fn doing(&self) -> String {
        format!("looking at {}", shown(&self.0.outputs[0].dest))
    }

    fn run(self, context: &WorkerContext) -> Result<Resumed> {
        // Its tasks have yet to start, so there is no later run.
        let all = &self.0;
        all.with_setting(|_| resume(&Target::new(all, context, &all.outputs[0], &|| true)?, all))
    }
}

fn resume(target: &Target, all: &CopyOut) -> Result<Resumed> {
    let volume = &target.volume;
    if volume.look_at(&target.dest)?.is_some()
        && (volume.bucket().is_some() || !target.dest.is_dir())
    {
        let cause = format!("cannot resume from {}: it is no directory", shown(&target.dest));
        return Err(Problem::new(cause).hint("name the directory that holds the saves"));
    }
    crate::stage_out::entry::require_lasting(&target.dest, all)?;
    claim(target, all.run.job.id)?;
    let (dir, began) = (join(target, all)?, Instant::now());
    let file = dir.path.join(RESUMED);
    loop {
        let turn = match volume.read(&file)? {
            Some(resumed) => return Ok(resumed),
            None => dir.try_turn()?,
        };
        if let (Ok(turn), None) = (&turn, volume.look_at(&file)?) {
            takeover::once(target, &dir, turn)?;
            volume.write(&file, &look_at_dest(target, all)?, &dir.node)?;
        } else {
            peers::pause(began);
        }
    }
}

fn look_at_dest(target: &Target, all: &CopyOut) -> Result<Resumed> {
    let report = target.take_report();
    if let Some(problem) = report.failures.into_iter().next() {
        return Err(problem.within("cannot finish an earlier run's stage-out"));
    }
    target.volume.make_dirs(&target.dest)?;
    let limiter = RequestLimiter::default();
    limiter.set_max_requests(target.threads());
    let saves::Resumed { newest, older, unfinished, mut left_out } =
        match target.volume.bucket().zip(all.scratch()) {
            Some((bucket, scratch)) => shadow::resumed(target, bucket, scratch)?,
            None => saves::resumed(&target.dest, &target.patterns, &limiter)?,
        };
    let (own, names): (Vec<_>, Vec<_>) = (target.volume.names(&target.dest)?.into_iter())
        .partition(|name| name.as_os_str().as_encoded_bytes().starts_with(b".sstage-"));
    left_out.extend(own.iter().map(Bytes::from));
    let list = |paths: &[Bytes]| {
        let paths: Vec<String> = paths.iter().map(|path| shown(&**path).to_string()).collect();
        listed(paths.iter().map(String::as_str).collect())
    };
    let (source, dest) = (&target.output.source, shown(&target.output.dest));
    let mut line = match &newest[..] {
        _ if names.is_empty() => format!("`{source}` starts empty, as {dest} holds nothing yet"),
        [] => format!("resumed `{source}` from {dest}"),
        newest => format!("resumed `{source}` from {dest}, with {}", list(newest)),
    };
    if older > 0 {
        line += &format!("; {} stayed behind", counted(older, "older save"));
    }
    let mut warnings = report.warnings;
    warnings.extend((!unfinished.is_empty()).then(|| {
        Problem::new(format!("unfinished saves in {dest} were not brought: {}", list(&unfinished)))
    }));
    Ok(Resumed { left_out, line, warnings })
}

fn claims(volume: &Volume, base: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let number = |name: &PathBuf| name.to_str()?.strip_prefix(RESUMED_BY)?.parse().ok();
    let names = volume.names(base)?;
    let mut claims: Vec<_> =
        names.iter().filter_map(|name| Some((number(name)?, base.join(name)))).collect();
    claims.sort();
    Ok(claims)
}

fn job_in(volume: &Volume, claim: &Path) -> Option<JobId> {
    volume.text(claim)?.parse().ok()
}

/// Only one job can make each number, so of two that start at once exactly one goes on.
fn claim(target: &Target, own: JobId) -> Result<()> {
    let (volume, began) = (&target.volume, Instant::now());
    loop {
        let earlier = claims(volume, &run_dir::base(volume, &target.dest))?;
        match earlier.last().map(|(_, claim)| job_in(volume, claim)) {
            Some(Some(job)) if job == own => return Ok(()),
            Some(Some(job)) if takeover::is_alive(target, job)? => {
                let cause = format!(
                    "job {job} resumes {} too, and has not ended",
                    shown(&target.output.dest)
                );
                return Err(Problem::new(cause).hint(format!(
                    "give this job a DEST of its own, or let it wait with --dependency=afterany:{job}"
                )));
            }
            Some(None) if began.elapsed() < WAIT_FOR_ID => {
                peers::pause(began);
                continue;
            }
            _ => {}
        }
        let next = earlier.last().map_or(0, |(number, _)| number + 1);
        let file = run_dir::make_base(volume, &target.dest)?.join(format!("{RESUMED_BY}{next}"));
        match volume.put_new(&file, &own.to_string()) {
            // Another job has just removed the directory.
            Err(problem) if volume.bucket().is_none() && problem.is(Errno::ENOENT) => {}
            made => drop(made?),
        }
    }
}

/// A job that was requeued keeps its claim while it waits.
pub(super) fn release(target: &Target, dir: &RunDir) {
    let (base, about) = (tree::parent(&dir.path), &dir.about);
    let claims = claims(&dir.volume, base).unwrap_or_default();
    let is_over = || {
        let job = controller::look_up(target.config, about.job, Duration::from_secs(5));
        job.is_ok_and(|job| job.is_none_or(|job| job.restarts <= about.restarts))
    };
    if claims.last().is_some_and(|(_, claim)| job_in(&dir.volume, claim) == Some(about.job))
        && is_over()
    {
        claims.iter().for_each(|(_, claim)| drop(dir.volume.remove_file(claim)));
        dir.volume.remove_if_empty(base);
    }
}
