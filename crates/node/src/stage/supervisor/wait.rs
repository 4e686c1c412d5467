//! A task's wait for a copy, which also stands in for a supervisor that has died.

use std::time::Instant;

use super::Supervisor;
use crate::stage::Step;
use crate::transfer::{CopyDir, State, Status, Summary};
use sstage_base::message::{Problem, Result};
use sstage_state::{Job, Node};
use sstage_sys::command::poll_interval;

const MAX_ATTEMPTS: u32 = 3;

/// Returns when `copy` is whole or has failed. An error from `report` ends the wait.
pub fn wait(
    node: &Node,
    job: &Job,
    copy: &CopyDir,
    step: Option<&Step>,
    mut report: impl FnMut(&State) -> Result<()>,
) -> Result<Summary> {
    let began = Instant::now();
    loop {
        let is_alive = copy.is_alive();
        match copy.status().map(|status| status.state) {
            Ok(State::Ready { summary }) => return Ok(summary),
            Ok(State::Failed { problem }) => return Err(problem),
            Ok(state) if is_alive => report(&state)?,
            Ok(_) => revive(node, job, copy, step)?,
            // The supervisor will write it again.
            Err(_) if is_alive => {}
            Err(problem) => return Err(problem.hint("submit the job again")),
        }
        std::thread::sleep(poll_interval(began));
    }
}

fn revive(node: &Node, job: &Job, copy: &CopyDir, step: Option<&Step>) -> Result<()> {
    if job.is_ending() {
        return Err(Problem::new("the job ended before its data was staged"));
    }
    let job = &job.lock()?;
    if copy.is_alive() {
        return Ok(());
    }
    let Status { items, attempts, state, in_background, .. } = copy.status()?;
    match state {
        State::Ready { .. } | State::Failed { .. } => Ok(()),
        // Part of it may be in the job's directory, where a new copy would collide with it.
        _ if state == State::Publishing || attempts >= MAX_ATTEMPTS => {
            let problem = Problem::new("the copy was killed before it finished").hint(match step.and_then(|step| step.cgroup.as_ref()) {
                Some(_) => "scratch is RAM here, so the job may have run out of memory: raise --mem, or stage less",
                None => "submit the job again; if this repeats, an admin should look for the cause in syslog",
            });
            let state = State::Failed { problem };
            copy.save(&Status { attempts, in_background, state, ..Status::new(items) })
        }
        _ => {
            if attempts > 0 {
                log::warn!("the copy was killed, and starts again");
            }
            Supervisor::start(
                node,
                job,
                copy,
                Status { attempts: attempts + 1, in_background, ..Status::new(items) },
                step,
                None,
            )
        }
    }
}
