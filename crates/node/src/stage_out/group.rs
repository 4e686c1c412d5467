//! Entries whose DESTs lie in one that the nodes merge into, so that their files may want the same
//! names. Any other entry is a group by itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::claims::{Claims, MergedDest};
use super::entry::{Entry, require_lasting};
use super::mounted::require_mounted;
use super::peers::Peers;
use super::volume::Volume;
use super::{CopyOut, Start};
use sstage_base::message::{Problem, Result};
use sstage_base::url::is_url;

pub struct Group<'a> {
    pub members: Vec<usize>,
    top: PathBuf,
    /// In a job on several nodes.
    pub peers: Option<Result<Peers<'a>>>,
    /// For a fetch: those that fetch any run of the job at this moment.
    fetchers: Option<Peers<'a>>,
    /// Other nodes may write the same names.
    is_merged: bool,
    is_partial: bool,
}

impl<'a> Group<'a> {
    /// Also tells the other nodes which SRCs this one has.
    pub fn all(all: &'a CopyOut, entries: &[Entry]) -> Vec<Self> {
        let mut groups: BTreeMap<&Path, Vec<usize>> = BTreeMap::new();
        for (index, entry) in entries.iter().enumerate() {
            groups.entry(outermost(entry, entries)).or_default().push(index);
        }
        let (job, is_fetch) = (&all.run.job, all.caller.is_fetch());
        let group = |(top, members): (&Path, Vec<usize>)| {
            let entries = || members.iter().map(|&index| &entries[index]);
            let merged = || entries().filter(|entry| entry.output.is_merged());
            let is_merged = merged().next().is_some();
            let is_partial =
                job.het_job.is_some() || merged().all(|entry| entry.output.step_nodes.is_some());
            let peers = (is_merged || (job.several_nodes && !is_fetch)).then(|| {
                require_lasting(top, all)?;
                entries().try_for_each(|entry| require_mounted(entry.output, top, &all.config))?;
                let count = entries().map(|entry| job.nodes_with(entry.output).len()).max();
                let outermost =
                    entries().min_by_key(|entry| entry.top != top).map(|entry| entry.output);
                let volume =
                    outermost.map_or(Ok(Volume::Files), |output| Volume::of(output, all))?;
                let peers = Peers::join(job, all.caller, (volume, top), count.unwrap_or(0))?;
                if all.run.start == Start::Failed {
                    peers.announce_failed_staging();
                }
                entries().for_each(|entry| peers.announce(entry.output, entry.has_source()));
                Ok(peers)
            });
            let may_fetch = is_fetch && !is_url(top) && require_lasting(top, all).is_ok();
            let fetchers = may_fetch.then(|| Peers::join_fetchers(job, top).ok()).flatten();
            Self { top: top.into(), peers, fetchers, is_merged, is_partial, members }
        };
        groups.into_iter().map(group).collect()
    }

    /// An error if nodes merge here and cannot leave word for each other.
    pub fn merged_dest(&self) -> Result<Option<MergedDest<'_>>> {
        let peers = self.peers.as_ref().filter(|_| self.is_merged).map(Result::as_ref);
        let dest = |peers| MergedDest { top: &self.top, peers, is_partial: self.is_partial };
        Ok(peers.transpose().map_err(Problem::clone)?.map(dest))
    }

    pub fn fetchers(&self) -> Option<Claims<'_>> {
        self.fetchers.as_ref().map(|peers| Claims::Shared(peers, &self.top))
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
