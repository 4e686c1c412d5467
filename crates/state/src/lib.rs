//! What one worker node knows of its jobs: small files in a directory of root's. There is no daemon.
//!
//! A job is registered with the [`Node`], changed through a [`LockedJob`], ended through an
//! [`EndingJob`] and then forgotten. [`Record::relation_to`] tells its runs apart.

mod dir;
mod job;
mod node;
pub mod noted;
pub mod processes;
mod record;
mod run;
pub mod task;
#[cfg(test)]
mod tests;

pub use dir::{Dir, Lock, absent_is_none};
pub use job::{EndingJob, Job, LockedJob, Mark};
pub use node::{Node, NodeLock, usable_config};
pub use record::Record;
pub use run::{AskedBy, Relation, RunId, boot_id};
