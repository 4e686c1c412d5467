//! Stories about jobs, each on a real Slurm cluster of its own. They need root.

pub mod cluster;

mod background;
mod bystanders;
mod cache;
mod checks;
mod clashes;
mod clean_up;
mod containers;
mod datasets;
mod docs;
mod doctor;
mod exchange;
mod faults;
mod fetch;
mod harness;
mod helpers;
mod images;
mod limits;
mod live;
mod loaders;
mod no_loss;
mod objects;
mod prune;
mod resume;
mod sharing;
mod sites;
mod slow;
mod stage_out;
mod staging;
mod staging_failures;
mod sync;
mod tmp;
mod training;
mod upgrade;
mod vm;
mod volumes;
