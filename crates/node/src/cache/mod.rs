//! The node's cache: whole copies that jobs share, read-only.
//!
//! An *entry* is one source for one owner. It holds numbered *versions*, which never change while
//! they can be served. A job's use of a version is a file in the job's state, so it ends with the job.

mod fingerprint;
mod journal;
mod overlap;
mod reuse;
mod spare;
mod version;
mod view;

use std::collections::HashSet;
use std::os::fd::AsFd;

use crate::Scratch;
pub use fingerprint::{Fingerprint, Inspection, Key, Stable};
pub use journal::JOURNAL;
pub use overlap::{Overlap, Overlaps};
pub use reuse::Reuse;
pub use spare::{DirSums, Spare};
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, bytes, shown};
use sstage_state::{Dir, Job, Lock, Node, NodeLock, absent_is_none, boot_id};
use sstage_sys::Owner;
pub use version::{About, Contents, TREE, Version, VersionId};
pub use view::{MakeMountPoints, MountPoints, View, handle, hide, is_of_cache, show, try_mounting};

const FILL_LOCK: &str = "turn";
const PINNED: &str = "pinned";
const USES: &str = "uses-";
/// An update looks for unchanged files in this many earlier versions.
pub const MAX_REUSED_VERSIONS: usize = 8;

pub struct Cache<'a> {
    node: &'a Node,
    scratch: &'a Scratch,
    dir: Dir,
    boot: String,
}

impl<'a> Cache<'a> {
    pub fn open(node: &'a Node, scratch: &'a Scratch) -> Result<Self> {
        Ok(Self { node, scratch, dir: scratch.cache()?, boot: boot_id()? })
    }

    /// The versions that the caller may see: for root, all.
    pub fn versions(&self) -> Result<Vec<Version>> {
        let each = self.dir.names()?.into_iter().map(|key| self.versions_of(&Key(key)));
        Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Oldest first.
    fn versions_of(&self, key: &Key) -> Result<Vec<Version>> {
        let Some(entry) = absent_is_none(self.dir.child(&key.0))? else { return Ok(Vec::new()) };
        let open = |number| Version::open(&self.dir, VersionId { key: key.clone(), number }).ok();
        Ok(entry.numbers()?.into_iter().filter_map(open).collect())
    }

    /// Those of the entry's whole versions, which may go at any time.
    pub fn fingerprints(&self, key: &Key) -> Vec<Fingerprint> {
        let versions = self.versions_of(key).unwrap_or_default();
        versions
            .iter()
            .filter_map(|version| Some(version.contents(&self.boot)?.fingerprint))
            .collect()
    }

    /// A whole version with this fingerprint, which stays until `job` ends.
    pub fn take(
        &self,
        key: &Key,
        fingerprint: Fingerprint,
        job: &Job,
    ) -> Result<Option<(Version, Contents)>> {
        let _lock = self.node.lock_for(job)?;
        for version in self.versions_of(key)?.into_iter().rev() {
            if let Some(contents) = version
                .contents(&self.boot)
                .filter(|contents| contents.fingerprint == fingerprint)
                .cloned()
            {
                job.dir.mark(&format!("{USES}{}", version.id))?;
                version.touch();
                return Ok(Some((version, contents)));
            }
        }
        Ok(None)
    }

    /// The right to make the entry's next version, unless another job has it.
    pub fn try_fill_lock(&self, key: &Key, job: &Job) -> Result<Option<Lock>> {
        let _lock = self.node.lock_for(job)?;
        self.dir.ensure(&key.0, 0o755)?.try_lock(FILL_LOCK)
    }

    /// The versions, whole or not, whose files can be trusted. For the holder of the fill lock.
    pub fn reusable(&self, key: &Key) -> Result<Vec<Version>> {
        let trusted = self
            .versions_of(key)?
            .into_iter()
            .rev()
            .filter(|version| version.is_intact(&self.boot));
        Ok(trusted.take(MAX_REUSED_VERSIONS).collect())
    }

    /// Withdraws the newest whole version that no job uses and no pin holds, so that an update may
    /// take it apart. It returns the version's data. For the holder of the fill lock.
    pub fn withdraw(&self, key: &Key) -> Result<Option<Dir>> {
        let lock = self.node.lock()?;
        let can_go = |version: &Version| {
            version.contents(&self.boot).is_some()
                && !self.is_pinned(version)
                && version.data().is_ok_and(|data| data.has(spare::DIRECTORIES))
        };
        let Some(mut version) = self.unused(self.versions_of(key)?)?.into_iter().rfind(can_go)
        else {
            return Ok(None);
        };
        version.unfinish(&self.boot)?;
        drop(lock);
        // After a crash it must not pass for whole with directories missing.
        version.flush_about()?;
        version.data().map(Some)
    }

    pub fn begin(&self, key: &Key, about: About, owner: &Owner) -> Result<Version> {
        Version::create(&self.dir, key, about, owner)
    }

    pub fn finish(&self, version: &mut Version, contents: Contents, job: &Job) -> Result<()> {
        let _lock = self.node.lock_for(job)?;
        job.dir.mark(&format!("{USES}{}", version.id))?;
        version.update(|about| about.contents = Some(contents))
    }

    /// The jobs that use each version.
    pub fn uses(&self) -> Result<Vec<(String, JobId)>> {
        let mut uses = Vec::new();
        for job in self.node.jobs()? {
            let names = absent_is_none(job.dir.names())?.unwrap_or_default();
            uses.extend(
                names.iter().filter_map(|name| Some((name.strip_prefix(USES)?.to_owned(), job.id))),
            );
        }
        Ok(uses)
    }

    /// The versions whose files can be trusted, whole or not, and the most recently used first.
    pub fn intact(&self) -> Result<Vec<Version>> {
        let mut versions = self.versions()?;
        versions.retain(|version| version.is_intact(&self.boot));
        versions.sort_by_cached_key(|version| std::cmp::Reverse(version.last_used()));
        Ok(versions)
    }

    /// A pin is the entry's, so it passes on to each new version.
    pub fn is_pinned(&self, version: &Version) -> bool {
        let key = &version.id.key;
        let is_newest = || {
            let mut all = self.versions_of(key).unwrap_or_default().into_iter();
            all.rfind(|other| other.contents(&self.boot).is_some())
                .is_some_and(|newest| newest.id == version.id)
        };
        self.dir.child(&key.0).is_ok_and(|entry| entry.has(PINNED)) && is_newest()
    }

    /// Fails unless `versions` can stay in the cache together, beside what is pinned.
    pub fn require_room_for(&self, versions: &[Version]) -> Result<()> {
        let stays = |other: &Version| {
            versions.iter().any(|version| version.id == other.id) || self.is_pinned(other)
        };
        let sizes = self.versions()?.into_iter().filter(stays).map(|version| version.space().bytes);
        self.require_room("the sources and what is pinned take", sizes.sum())
    }

    pub fn pin(&self, version: &Version, _: &NodeLock) -> Result<()> {
        self.dir.child(&version.id.key.0)?.mark(PINNED)
    }

    pub fn unpin(&self, version: &Version, _: &NodeLock) -> Result<()> {
        let entry = self.dir.child(&version.id.key.0)?;
        std::fs::remove_file(entry.entry(PINNED)).on("write in", &entry.path)
    }

    pub fn max_size(&self) -> Result<u64> {
        Ok(self.node.config.cache.max_size.of(self.scratch.capacity()?))
    }

    /// `what` comes before the size in the message.
    pub fn require_room(&self, what: &str, needed: u64) -> Result<()> {
        let most = self.max_size()?;
        if needed <= most {
            return Ok(());
        }
        Err(Problem::new(format!("{what} {}, and the cache holds {}", bytes(needed), bytes(most)))
            .hint("keep less in the cache, or have an admin raise max_size under [cache]"))
    }

    /// The versions that no job uses or builds on, and that are not pinned: the useless first, then the least recently used.
    pub fn idle(&self, _: &NodeLock) -> Result<Vec<Version>> {
        let mut idle = self.unused(self.versions()?)?;
        idle.retain(|version| {
            self.dir.child(&version.id.key.0).is_ok_and(|entry| !entry.is_locked(FILL_LOCK))
                && !self.is_pinned(version)
        });
        idle.sort_by_cached_key(|version| {
            (version.contents(&self.boot).is_some(), version.last_used())
        });
        Ok(idle)
    }

    fn unused(&self, mut versions: Vec<Version>) -> Result<Vec<Version>> {
        let used: HashSet<String> = self.uses()?.into_iter().map(|(version, _)| version).collect();
        versions.retain(|version| !used.contains(&version.id.to_string()));
        Ok(versions)
    }

    pub fn evict(&self, version: &Version, why: &str, _: &NodeLock) -> Result<()> {
        let entry = self.dir.child(&version.id.key.0)?;
        self.scratch.discard(&entry, version.id.number.to_string())?;
        log::info!(
            "evicted {} ({}) from the cache: {why}",
            shown(version.source()),
            bytes(version.space().bytes)
        );
        if entry.numbers()?.is_empty() && !entry.is_locked(FILL_LOCK) {
            self.scratch.discard(&self.dir, &version.id.key.0)?;
        }
        Ok(())
    }

    /// Evicts the entry's unused versions but `spared`. For the holder of the fill lock.
    pub fn drop_unused(&self, key: &Key, spared: Option<&VersionId>, job: &Job) -> Result<()> {
        let lock = self.node.lock_for(job)?;
        self.drop_where(key, "its source has changed", |version| Some(&version.id) != spared, &lock)
    }

    /// The `earlier` versions stay, as the next copy can take files from them.
    pub fn drop_unfinished(&self, key: &Key, earlier: &[Version]) -> Result<()> {
        let goes = |version: &Version| {
            version.contents(&self.boot).is_none() && earlier.iter().all(|old| old.id != version.id)
        };
        self.drop_where(key, "its copy failed", goes, &self.node.lock()?)
    }

    fn drop_where(
        &self,
        key: &Key,
        why: &str,
        goes: impl Fn(&Version) -> bool,
        lock: &NodeLock,
    ) -> Result<()> {
        let unused = self.unused(self.versions_of(key)?)?;
        unused
            .iter()
            .filter(|version| goes(version) && !self.is_pinned(version))
            .try_for_each(|version| self.evict(version, why, lock))
    }

    /// The idle versions that should go, each with the reason.
    pub fn surplus(&self, lock: &NodeLock) -> Result<Vec<(Version, &'static str)>> {
        let all = self.versions()?;
        let limit = self.max_size()?;
        let mut size: u64 = all.iter().map(|version| counted_bytes(version, &all)).sum();
        let is_replaced = |old: &Version| {
            all.iter().any(|new| {
                new.id.key == old.id.key
                    && new.id.number > old.id.number
                    && new.contents(&self.boot).is_some()
            })
        };
        let (useless, useful): (Vec<_>, Vec<_>) = self
            .idle(lock)?
            .into_iter()
            .partition(|version| !version.is_intact(&self.boot) || is_replaced(version));
        let mut surplus = Vec::new();
        for (version, is_useless) in
            useless.into_iter().map(|v| (v, true)).chain(useful.into_iter().map(|v| (v, false)))
        {
            if is_useless || size > limit {
                size = size.saturating_sub(counted_bytes(&version, &all));
                surplus.push((
                    version,
                    if is_useless {
                        "it can no longer be served"
                    } else {
                        "the cache is above max_size"
                    },
                ));
            }
        }
        Ok(surplus)
    }

    pub fn trim(&self) -> Result<()> {
        let lock = self.node.lock()?;
        self.surplus(&lock)?.iter().try_for_each(|(version, why)| self.evict(version, why, &lock))
    }

    /// Lets new versions be served after a reboot too. It cannot be killed, so it must never run
    /// among a step's processes, where that would drain the node.
    pub fn flush(&self) -> Result<()> {
        let mut fresh = self.versions()?;
        fresh.retain(|version| version.contents(&self.boot).is_some() && !version.is_flushed());
        if !fresh.is_empty() {
            nix::unistd::syncfs(self.dir.as_fd()).on("flush", &self.dir.path)?;
        }
        for version in &mut fresh {
            // Without the lock, this could write back as whole what was withdrawn a moment ago.
            let _lock = self.node.lock()?;
            absent_is_none(version.update(|about| about.flushed = true))?;
        }
        Ok(())
    }
}

/// An entry's unfinished versions take their files from each other, so only the largest counts.
fn counted_bytes(version: &Version, all: &[Version]) -> u64 {
    let is_unfinished =
        |version: &Version| version.about.as_ref().is_some_and(|about| about.contents.is_none());
    let rank = |version: &Version| (version.space().bytes, version.id.number);
    let is_larger = |other: &Version| {
        other.id.key == version.id.key && is_unfinished(other) && rank(other) > rank(version)
    };
    if is_unfinished(version) && all.iter().any(is_larger) { 0 } else { version.space().bytes }
}
