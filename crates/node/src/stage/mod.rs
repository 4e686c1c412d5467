//! Staging on a node. Each set of entries that a job or step brings becomes one numbered *copy*.
//!
//! A copy has a detached `supervisor`, which is root and touches no path of the user's. It starts
//! `worker`s as the user, `watch`es them, and keeps the copy's `status`, on which tasks `wait`.

mod cached;
mod ledger;
mod plan;
mod publish;
mod reserve;
mod status;
mod supervisor;
mod wait;
mod watch;
mod worker;

use std::os::fd::AsFd;

pub use ledger::Claims;
use sstage_base::message::Result;
use sstage_site::request::{Item, refuse_collisions};
use sstage_state::{Job, Node};
pub use status::{CopyDir, State, Status, Summary};
pub use wait::wait;

/// What only a step can tell of its job.
#[derive(Clone, Copy)]
pub struct Step {
    pub id: u32,
    /// The job's memory on this node, where Slurm limits it.
    pub memory: Option<u64>,
}

/// Starts a copy of the `items` that no copy has yet, and returns the copies that hold them all.
/// The caller holds the job's lock.
pub fn begin(node: &Node, job: &Job, items: &[Item], step: Option<Step>) -> Result<Vec<CopyDir>> {
    let mut copies: Vec<(CopyDir, Vec<Item>)> = Vec::new();
    for copy in CopyDir::all(job)? {
        // Once a step has been told of a failure, a later step may try again.
        let was_told =
            copy.first_listener().is_some_and(|first| step.is_some_and(|step| step.id != first));
        match copy.status() {
            Ok(Status { state: State::Failed { .. }, .. }) if was_told => {}
            Ok(status) => copies.push((copy, status.items)),
            Err(problem) => log::warn!("{problem}"),
        }
    }
    let mut known: Vec<Item> = copies.iter().flat_map(|(_, items)| items.clone()).collect();
    let known_before = known.len();
    items.iter().for_each(|item| sstage_site::request::add_once(&mut known, item.clone()));
    copies.retain(|(_, held)| held.iter().any(|item| items.contains(item)));
    let mut copies: Vec<CopyDir> = copies.into_iter().map(|(copy, _)| copy).collect();

    if let new @ [_, ..] = &known[known_before..] {
        if let Some(fault) = &node.config_fault {
            return Err(fault.clone());
        }
        refuse_collisions(&known)?;
        let copy = CopyDir::add(job)?;
        start(node, job, &copy, Status::new(new.to_vec()), step)?;
        copies.push(copy);
    }
    Ok(copies)
}

/// The supervisor inherits the lock, so the copy counts as alive from here on.
fn start(node: &Node, job: &Job, copy: &CopyDir, status: Status, step: Option<Step>) -> Result<()> {
    let alive = copy.lock()?;
    copy.save(&status)?;
    let keep = [node.state.as_fd(), job.dir.as_fd(), copy.dir.as_fd(), alive.as_fd()];
    let charge = supervisor::Charge { node, job, copy, memory: step.and_then(|step| step.memory) };
    sstage_sys::detach(&keep, || charge.supervise(status))
}
