//! Stages a Slurm job's data on node-local disks, checks storage at submission, and cleans up.
//!
//! The library's API is the [`copy`] engine and its error, [`Problem`]. The hidden modules serve
//! sstage's own plugin, helpers and tests, and may change in any release.

#[doc(hidden)]
pub mod cli;
mod doctor;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod released_formats;
mod volume_survey;

#[doc(inline)]
pub use sstage_base::message::{Problem, Result};
#[doc(inline)]
pub use sstage_files::copy;
