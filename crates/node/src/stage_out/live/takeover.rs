//! A new run ends the earlier ones that a dead node or a killed epilog left open.

use super::Target;
use super::publish::Publisher;
use super::run_dir::{ABOUT, RunDir, Turn};
use crate::stage_out::tree;
use sstage_base::JobId;
use sstage_base::message::Result;
use sstage_slurm::controller::{self, JobPhase};

const DONE: &str = "took-over";
/// Where `about` goes, so that the earlier run's nodes find it gone, also in a bucket.
const TAKEN: &str = "taken";

pub fn is_alive(target: &Target, job: JobId) -> Result<bool> {
    Ok(controller::phase(target.config, job)? != JobPhase::Ended)
}

/// It is done once, before the run publishes or resumes anything.
pub fn once(target: &Target, own: &RunDir, _: &Turn) -> Result<()> {
    let volume = &target.volume;
    if volume.look_at(&own.path.join(DONE))?.is_some() {
        return Ok(());
    }
    let base = tree::parent(&own.path);
    for name in volume.names(base)? {
        let (path, name) = (base.join(&name), name.to_string_lossy());
        let mut numbers = name.split('.').map(|number| number.parse().ok());
        let (Some(Some(job)), Some(Some(restarts))) = (numbers.next(), numbers.next()) else {
            continue;
        };
        let is_over = match JobId(job) == own.about.job {
            true => restarts < own.about.restarts,
            false => !is_alive(target, JobId(job))?,
        };
        if !is_over || !(target.is_current)() {
            continue;
        }
        let _ = volume.rename(&path.join(ABOUT), &path.join(TAKEN));
        let renamed = base.join(format!("{name}.{}-{}", own.about.job, own.about.restarts));
        let path = if volume.bucket().is_none() && tree::rename(&path, &renamed).is_ok() {
            renamed
        } else {
            path
        };
        let Some(about) = volume.read(&path.join(TAKEN))? else {
            // An earlier run that woke up may have begun to make it again.
            let _ = volume.remove(&path);
            continue;
        };
        let earlier = RunDir {
            path,
            dest: own.dest.clone(),
            volume: volume.clone(),
            about,
            node: own.node.clone(),
        };
        let mut publisher = Publisher::new(target, &earlier, earlier.seize_turn()?, &|| false)?;
        publisher.publish(true)?;
        if !target.has_failed() && publisher.set_aside()? {
            earlier.remove()?;
        }
    }
    volume.put(&own.path.join(DONE), "")
}

/// Begins a turn of the run's own.
pub fn before<'a>(
    target: &'a Target<'a>,
    own: &'a RunDir,
    turn: Turn<'a>,
) -> Result<Publisher<'a>> {
    once(target, own, &turn)?;
    Publisher::new(target, own, turn, target.is_current)
}
