//! The end of a run. The last node to finish publishes what is whole, and sets the rest aside.

use std::time::{Duration, Instant};

use super::run_dir::{LAST_EPOCH, RunDir, TURN, Turn, behind};
use super::send::Sender;
use super::{Target, resume, takeover};
use crate::stage_out::peers;
use sstage_base::JobId;
use sstage_base::message::Result;
use sstage_slurm::{controller, host_list};

/// Slurm is asked about nodes that have been silent for this long, and then less and less often.
const FIRST_QUESTION: Duration = Duration::from_secs(2);

/// Tells which nodes are still in their epilogs, and spares the controller.
struct Completing<'a> {
    target: &'a Target<'a>,
    job: JobId,
    began: Instant,
    next_question: Duration,
}

impl Completing<'_> {
    /// Whether none of `nodes` will be heard from again. That needs an answer from the controller.
    fn are_gone<'n>(&mut self, mut nodes: impl Iterator<Item = &'n str>) -> bool {
        if self.began.elapsed() < self.next_question {
            return false;
        }
        self.next_question = self.began.elapsed() * 3 / 2;
        let Ok(job) = controller::look_up(self.target.config, self.job, Duration::from_secs(20))
        else {
            return false;
        };
        let job = job.filter(|job| job.state == "COMPLETING");
        let completing = job.map(|job| host_list::distinct_nodes(&job.nodes)).unwrap_or_default();
        !nodes.any(|node| completing.iter().any(|other| other == node))
    }
}

/// If a save waits for other nodes, one node stays for up to `patience`, to tell of it if they fail.
pub fn end(target: &Target, dir: &RunDir, sender: &mut Sender, patience: Duration) -> Result<()> {
    let looked = sender.look();
    // The node that finished last has removed the directory, maybe while this one looked.
    if sender.has_finished && dir.is_gone() {
        return Ok(());
    }
    looked?;
    let began = Instant::now();
    let mut completing =
        Completing { target, job: dir.about.job, began, next_question: FIRST_QUESTION };
    let mut stays = false;
    let mut step = || -> Result<bool> {
        let (progress, epochs) = (dir.progress()?, dir.epochs()?);
        let missing = behind(&epochs, LAST_EPOCH);
        let has_parts = dir.own_parts()?.values().any(|is_whole| *is_whole);
        let mut gives_up = progress.is_set_aside || target.has_failed();
        if !missing.is_empty() && !has_parts && !gives_up {
            stays = stays
                || (progress.has_waiting() && dir.volume.put_new(&dir.path.join("watched"), "")?);
            gives_up = stays
                && (began.elapsed() >= patience || completing.are_gone(missing.iter().copied()));
            if !gives_up {
                return Ok(!stays);
            }
        }
        let turn = match dir.try_turn()? {
            Ok(turn) => Some(turn),
            Err(holder) if is_left_over(dir, &holder, &mut completing) => {
                dir.take_turn_of(&holder)?
            }
            Err(_) => None,
        };
        let Some(turn) = turn else { return Ok(false) };
        let is_closed = close(target, dir, turn, gives_up && !target.has_failed())?;
        Ok(is_closed || gives_up || target.has_failed())
    };
    while !step().or_else(|problem| if dir.is_gone() { Ok(true) } else { Err(problem) })? {
        if dir.is_gone() {
            break;
        }
        peers::pause(began);
    }
    Ok(())
}

/// Whether the turn is held by a node that died. Those that fetch are in no epilog, but keep writing.
fn is_left_over(dir: &RunDir, holder: &str, completing: &mut Completing) -> bool {
    const FETCHING: Duration = Duration::from_secs(60);
    let is_still = || {
        let sign = if dir.volume.bucket().is_some() { TURN } else { "names" };
        let sign = dir.volume.look_at(&dir.path.join(sign)).ok().flatten();
        sign.is_some_and(|sign| sign.modified.elapsed().is_ok_and(|age| age > FETCHING))
    };
    completing.are_gone([holder].into_iter()) && ((completing.target.is_current)() || is_still())
}

/// Says whether the run is over on all its nodes.
fn close(target: &Target, dir: &RunDir, turn: Turn, gives_up: bool) -> Result<bool> {
    let mut publisher = takeover::before(target, dir, turn)?;
    publisher.publish(gives_up)?;
    let is_over = publisher.are_all_done() && !target.has_failed();
    let is_empty = (is_over || gives_up) && publisher.set_aside()?;
    if is_over && is_empty {
        dir.remove()?;
        resume::release(target, dir);
    }
    Ok(is_over)
}
