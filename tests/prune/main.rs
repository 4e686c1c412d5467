//! `sstage prune` and `sstage restore`, on real directories. They need root.

mod failures;
mod layouts;
mod live;
mod names;
mod policy;
mod site;
mod trash;
