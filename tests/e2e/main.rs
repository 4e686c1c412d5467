//! Stories about jobs, each on a real Slurm cluster of its own. They need root.

pub mod cluster;

mod checks;
mod containers;
mod docs;
mod doctor;
mod harness;
mod prune;
mod volumes;
