//! Stages a Slurm job's data on node-local disks, checks storage at submission, and cleans up.

pub mod cli;
pub mod message;
pub mod stored;
