//! Stages a Slurm job's data on node-local disks, checks storage at submission, and cleans up.

pub mod cache;
pub mod check;
pub mod clean;
pub mod cli;
pub mod config;
pub mod container;
pub mod copy;
mod doctor;
pub mod hooks;
pub mod installed;
pub mod logging;
pub mod message;
pub mod node;
pub mod prune;
#[cfg(test)]
mod released_formats;
pub mod remove;
pub mod request;
pub mod stage;
pub mod stored;
pub mod sys;
pub mod volume;
pub mod walk;
