//! Staging on a node. Each set of entries that a job or step brings becomes one numbered *copy*.
//!
//! A copy has a detached `supervisor`, which is root and touches no path of the user's. Workers
//! that are the user read each `input` and `publish` the whole, while tasks `wait`.
//!
//! A job's nodes form a `group` in the barrier step. The `reader` of each then gets the sources
//! by `exchange` with the others.
//!
//! Where DEST is a mount, the user has to `open` the source for root's `mounter`. That shows an
//! `image`, or the source itself while a second copy runs in the background.

mod cached;
pub mod exchange;
mod group;
mod image;
mod input;
mod locate;
mod mounter;
mod open;
mod prolog;
mod publish;
mod reader;
mod share;
mod staging;
mod supervisor;
mod verdict;

use serde::{Deserialize, Serialize};

use crate::transfer::{CopyDir, State, Status};
pub use group::Barrier;
pub use prolog::begin_in_prolog;
use sstage_base::message::Result;
use sstage_site::request::{Item, refuse_collisions};
use sstage_site::url_access::Variables;
use sstage_state::{LockedJob, Node};
use sstage_sys::cgroup::TaskCgroup;
use sstage_sys::spawn::{self, Registered};
use sstage_worker::batch::Batch;
use supervisor::Supervisor;
pub use supervisor::wait;

pub const PROGRAMS: &[Registered] = &[
    spawn::register::<Supervisor>(),
    spawn::register::<supervisor::Watch>(),
    spawn::register::<mounter::Mount>(),
    spawn::register::<image::KeepServing>(),
    spawn::register::<image::ServeByFuse>(),
    sstage_worker::register::<image::Look>(),
    sstage_worker::register::<image::Unpack>(),
    sstage_worker::register::<open::Open>(),
    spawn::register::<prolog::AwaitStep>(),
    sstage_worker::register::<crate::stage_out::live::resume::Resume>(),
    sstage_worker::register::<locate::Locate>(),
    sstage_worker::register::<Batch<input::Measure>>(),
    sstage_worker::register::<Batch<input::CopyIn>>(),
    sstage_worker::register::<share::Divide>(),
    sstage_worker::register::<crate::cache::MakeMountPoints>(),
    sstage_worker::register::<publish::Publish>(),
];

/// What only a step can tell of its job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub id: u32,
    /// The job's memory on this node, where Slurm limits it.
    pub memory: Option<u64>,
    /// Of the task that waits, where scratch is RAM.
    pub cgroup: Option<TaskCgroup>,
    /// They may hold the user's keys.
    pub url_variables: Variables,
}

/// Starts a copy of the `items` that no copy has yet, and returns the copies that hold them all.
pub fn begin(
    node: &Node,
    job: &LockedJob,
    items: &[Item],
    step: Option<&Step>,
    barrier: Option<Barrier>,
) -> Result<Vec<CopyDir>> {
    let mut copies: Vec<(CopyDir, Vec<Item>)> = Vec::new();
    let mut unreadable = None;
    for copy in CopyDir::all(job)? {
        // Once a step has been told of a failure, a later step may try again.
        let was_told =
            copy.first_listener().is_some_and(|first| step.is_some_and(|step| step.id != first));
        match copy.status() {
            Ok(Status { state: State::Failed { .. }, .. }) if was_told => {}
            Ok(Status { in_background: true, .. }) => {}
            Ok(status) => copies.push((copy, status.items)),
            Err(problem) if copy.has_status() => unreadable = Some(problem),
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
        // That copy may hold these very items, and a second one would collide with it.
        if let Some(problem) = unreadable {
            return Err(problem.hint("submit the job again"));
        }
        refuse_collisions(&known)?;
        let copy = CopyDir::add(job)?;
        Supervisor::start(node, job, &copy, Status::new(new.to_vec()), step, barrier)?;
        copies.push(copy);
    }
    Ok(copies)
}
