//! What the copies that run on a node have been promised: room on the disk, and shares of volumes.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::status::CopyDir;
use crate::cache::Key;
use sstage_base::JobId;
use sstage_base::amount::Space;
use sstage_base::message::Result;
use sstage_base::stored::{Bytes, Format};
use sstage_state::{Job, Node, NodeLock};

const LEDGER: &str = "ledger.json";
/// Copies that start this close together rank by job id, as their prologs run in no set order.
const SAME_MOMENT_MS: u64 = 2000;
const FROZEN_AFTER_MS: u64 = 60_000;

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LedgerEntry {
    pub began_ms: u64,
    pub job: JobId,
    pub copy: u32,
    pub ticked_ms: u64,
    /// The cache entry that it makes a version of.
    pub fills: Option<Key>,
    /// It has yet to say how much room it needs.
    pub sizing: bool,
    /// It waits for later copies to give way.
    pub starved: bool,
    /// The job and copy that it waits for. Each is asked in turn, as one may free enough.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<(JobId, u32)>,
    pub promised: Space,
    pub written: Space,
    /// The volume that it reads now, and its shares of that volume's limits.
    pub volume: Option<Bytes>,
    pub requests: u64,
    pub bandwidth: u64,
    /// Its worker sends no heartbeats, as when the user has sent it SIGSTOP.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
}

impl LedgerEntry {
    pub fn precedes(&self, other: &Self) -> bool {
        self.rank() < other.rank()
    }

    fn rank(&self) -> (u64, JobId, u32) {
        (self.began_ms, self.job, self.copy)
    }

    fn holds_room(&self) -> bool {
        self.promised != Space::default()
    }

    /// Its worker or its supervisor is stopped, as with a suspended job. Nobody waits for it then.
    pub fn is_frozen(&self) -> bool {
        self.stopped || now_ms() > self.ticked_ms.saturating_add(FROZEN_AFTER_MS)
    }

    /// Promised, but still counted as free by the disk.
    pub fn outstanding(&self) -> Space {
        self.promised - self.written
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct LedgerFile {
    claims: Vec<LedgerEntry>,
}

impl Format for LedgerFile {
    const NAME: &str = "ledger";
    const VERSION: u32 = 1;
}

/// The other live copies' entries, under the node's lock.
pub struct Ledger<'a> {
    node: &'a Node,
    pub others: Vec<LedgerEntry>,
    lock: NodeLock,
}

impl<'a> Ledger<'a> {
    pub fn read(node: &'a Node, mine: &LedgerEntry, lock: NodeLock) -> Self {
        // Every copy posts its entry again and again, so a damaged ledger mends itself.
        let LedgerFile { claims: mut others } =
            node.state.read(LEDGER).ok().flatten().unwrap_or_default();
        others.retain(|entry| {
            let copy = node
                .job(entry.job)
                .ok()
                .flatten()
                .and_then(|job| CopyDir::open(&job, entry.copy).ok());
            (entry.job, entry.copy) != (mine.job, mine.copy)
                && copy.is_some_and(|copy| copy.is_alive())
        });
        Self { node, others, lock }
    }

    pub fn lock(&self) -> &NodeLock {
        &self.lock
    }

    /// Gives a new copy its place in the order.
    pub fn join(node: &Node, job: &Job, copy: u32) -> Result<LedgerEntry> {
        let now = now_ms();
        let mut mine = LedgerEntry { job: job.id, copy, sizing: true, ..LedgerEntry::default() };
        let ledger = Ledger::read(node, &mine, node.lock_for(job)?);
        let latest = ledger.others.iter().map(|entry| entry.began_ms).max();
        mine.began_ms = latest.filter(|&latest| now < latest + SAME_MOMENT_MS).unwrap_or(now);
        ledger.post(Some(&mine)).map(|()| mine)
    }

    pub fn post(self, mine: Option<&LedgerEntry>) -> Result<()> {
        let mine = mine.map(|mine| LedgerEntry { ticked_ms: now_ms(), ..mine.clone() });
        let claims = self.others.into_iter().chain(mine).collect();
        self.node.state.write(LEDGER, &LedgerFile { claims })
    }
}

/// Of the copies after `mine` that hold room, the one that must give way first.
pub fn latest_after(mine: &LedgerEntry, others: &[LedgerEntry]) -> Option<(JobId, u32)> {
    let later = others.iter().filter(|other| mine.precedes(other) && other.holds_room());
    later.max_by_key(|other| other.rank()).map(|latest| (latest.job, latest.copy))
}

/// Whether `mine` must stop so that an earlier copy can have its room. The latest goes first.
pub fn must_give_way_to<'c>(
    mine: &LedgerEntry,
    others: &'c [LedgerEntry],
) -> Option<&'c LedgerEntry> {
    let is_latest = mine.holds_room() && latest_after(mine, others).is_none();
    // A copy that an older release began asks nobody by name.
    let asks_me = |other: &LedgerEntry| {
        other.starved && other.asked.is_none_or(|asked| asked == (mine.job, mine.copy))
    };
    others.iter().find(|other| is_latest && asks_me(other) && other.precedes(mine))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_copy_gives_way_and_only_to_an_earlier_one() {
        let claim = |job, starved| LedgerEntry {
            job,
            starved,
            promised: Space { bytes: 1, inodes: 1 },
            ..LedgerEntry::default()
        };
        let others = [claim(JobId(2), true), claim(JobId(4), false)];
        let gives_way =
            |job| must_give_way_to(&claim(JobId(job), false), &others).map(|to| to.job.0);
        assert_eq!([1, 3, 5].map(gives_way), [None, None, Some(2)]);

        // Job 4 has given way, and job 2 has yet to see whether that is enough.
        let asked = latest_after(&others[0], &others);
        let starved = [LedgerEntry { asked, ..claim(JobId(2), true) }];
        assert!(must_give_way_to(&claim(JobId(4), false), &starved).is_some());
        assert!(must_give_way_to(&claim(JobId(3), false), &starved).is_none());
    }
}
