//! The copy engine and the delete, on real mounts.

mod faults;
mod hooks;
mod lab;
mod links;
mod merging;
mod patterns;
mod property;
mod removing;
mod trees;
