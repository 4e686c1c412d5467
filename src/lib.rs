//! Stages a Slurm job's data on node-local disks, checks storage at submission, and cleans up.
//!
//! The library's API is the [`copy`] engine and its error, [`Problem`]. The hidden modules serve
//! sstage's own plugin, helpers and tests, and may change in any release.

// File work, which knows nothing of Slurm.
pub mod copy;
#[doc(hidden)]
pub mod remove;
#[doc(hidden)]
pub mod walk;

// What the site has, and what a job asks.
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod request;
#[doc(hidden)]
pub mod volume;

// At submission.
#[doc(hidden)]
pub mod check;

// On a node. `hooks` is the way in, from the prolog to the epilog.
mod cache;
mod clean;
#[doc(hidden)]
pub mod container;
#[doc(hidden)]
pub mod hooks;
#[doc(hidden)]
pub mod node;
mod stage;
mod stage_out;

// On the controller, when the job has ended.
#[doc(hidden)]
pub mod prune;

// The command.
#[doc(hidden)]
pub mod cli;
mod doctor;

// Plumbing.
mod amount;
mod controller;
#[doc(hidden)]
pub mod deadline;
mod host_list;
#[doc(hidden)]
pub mod installed;
#[doc(hidden)]
pub mod logging;
#[doc(hidden)]
pub mod message;
#[cfg(test)]
mod released_formats;
#[doc(hidden)]
pub mod stored;
#[doc(hidden)]
pub mod sys;
mod volume_survey;
mod wildcards;

#[doc(inline)]
pub use message::{Problem, Result};

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
