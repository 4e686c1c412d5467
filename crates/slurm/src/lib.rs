//! What Slurm tells of a job: in variables, through its commands and in slurm.conf.

mod job_info;
pub mod controller;
pub mod deadline;
pub mod host_list;

pub use job_info::{JobInfo, short_host_name};
