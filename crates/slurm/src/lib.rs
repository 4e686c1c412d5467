//! What Slurm tells of a job: in variables, through its commands and in slurm.conf.

pub mod controller;
pub mod deadline;
pub mod host_list;
mod job_info;

pub use job_info::{JobInfo, short_host_name};
