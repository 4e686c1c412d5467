//! What every part of sstage shares. Nothing here knows of Slurm or touches a disk.

pub mod amount;
mod job_id;
pub mod message;
pub mod ranges;
pub mod stored;
pub mod url;
pub mod wildcards;

pub use job_id::JobId;
