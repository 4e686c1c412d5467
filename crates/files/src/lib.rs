//! Walks, copies, unpacks and deletes trees of files. Nothing here knows of Slurm.

pub mod copy;
pub mod objects;
pub mod remove;
pub mod walk;
