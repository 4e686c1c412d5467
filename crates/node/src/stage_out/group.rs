//! Entries whose DESTs lie in one that the nodes merge into, so that their files may want the same
//! names. Any other entry is a group by itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::entry::{Entry, require_lasting};
use super::peers::Peers;
use super::{Caller, CopyOut};
use sstage_base::message::Result;

pub struct Group<'a> {
    pub members: Vec<usize>,
    pub top: PathBuf,
    /// In a job on several nodes.
    pub peers: Option<Result<Peers<'a>>>,
    /// For a fetch: those that fetch any run of the job at this moment.
    pub fetchers: Option<Peers<'a>>,
    /// Other nodes may write the same names.
    pub is_merged: bool,
    /// Only some nodes know of it, so another may write there and leave no claim.
    pub is_partial: bool,
}

impl<'a> Group<'a> {
    /// Also tells the other nodes which SRCs this one has.
    pub fn all(all: &CopyOut<'a>, entries: &[Entry]) -> Vec<Self> {
        let mut groups: BTreeMap<&Path, Vec<usize>> = BTreeMap::new();
        for (index, entry) in entries.iter().enumerate() {
            groups.entry(outermost(entry, entries)).or_default().push(index);
        }
        let (job, is_fetch) = (&all.run.job, all.caller == Caller::Fetch);
        let group = |(top, members): (&Path, Vec<usize>)| {
            let entries = || members.iter().map(|&index| &entries[index]);
            let merged = || entries().filter(|entry| entry.output.is_merged());
            let is_merged = merged().next().is_some();
            let is_partial =
                job.het_job.is_some() || merged().all(|entry| entry.output.step_nodes.is_some());
            let peers = (is_merged || (job.several_nodes && !is_fetch)).then(|| {
                require_lasting(top, all)?;
                let count = entries().map(|entry| job.nodes_with(entry.output).len()).max();
                let peers = Peers::join(job, all.caller, top, count.unwrap_or(0))?;
                entries().for_each(|entry| peers.announce(entry.output, entry.has_source()));
                Ok(peers)
            });
            let may_fetch = is_fetch && require_lasting(top, all).is_ok();
            let fetchers = may_fetch.then(|| Peers::join_fetchers(job, top).ok()).flatten();
            Self { top: top.into(), peers, fetchers, is_merged, is_partial, members }
        };
        groups.into_iter().map(group).collect()
    }

    pub fn leave(self) {
        self.peers.into_iter().flatten().chain(self.fetchers).for_each(Peers::leave);
    }
}

/// Every node that knows of `entry` must choose the same, so only entries that they all know count.
fn outermost<'e>(entry: &'e Entry, entries: &'e [Entry]) -> &'e Path {
    let outermost_of = |nodes: &Option<String>| {
        let around = entries.iter().filter(|other| {
            other.output.is_merged()
                && other.output.step_nodes == *nodes
                && entry.top.starts_with(&other.top)
        });
        around.map(|other| &other.top).min()
    };
    outermost_of(&None).or_else(|| outermost_of(&entry.output.step_nodes)).unwrap_or(&entry.top)
}
