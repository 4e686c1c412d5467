//! A job's data on a worker node: its scratch, staging in, the cache, staging out and clean-up.

mod access;
pub mod cache;
pub mod clean;
pub mod counters;
pub mod hook;
pub mod job_limit;
pub mod metrics;
mod scratch;
pub mod stage;
pub mod stage_out;
pub mod sync;
pub mod transfer;
mod usage;

pub use scratch::Scratch;
pub use usage::{disk_usage, disk_usage_within};
