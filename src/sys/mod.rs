//! The operating system, behind safe functions. The library's only `unsafe` is here.
#![allow(unsafe_code)]

pub mod channel;
pub mod command;
mod owner;
pub mod process;
#[cfg(feature = "slurm")]
pub mod slurm;

pub use owner::{Owner, Unprivileged};
pub use process::detach;
