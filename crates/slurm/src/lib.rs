//! What Slurm tells of a job: in variables, through its commands and in slurm.conf.

mod arrival;
pub mod controller;
pub mod deadline;
pub mod host_list;

pub use arrival::{Arrival, short_host_name};
