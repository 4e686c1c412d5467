//! Space for a copy: within the job's own limits, and beside what other copies were promised.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::ledger::{Ledger, LedgerEntry, latest_after};
use crate::Scratch;
use crate::cache::Cache;
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result, bytes, shown};
use sstage_state::Node;

/// How long a big copy lets earlier ones finish sizing before it takes space that they may need.
const WAIT_FOR_SIZING: Duration = Duration::from_secs(30);
/// The disk shows what a copy has written sooner than its entry does.
const LEDGER_LAG: Duration = Duration::from_secs(3);
/// An archive's size shows only as it is unpacked, so its space grows by about this much at a time.
const HEADROOM: Space = Space { bytes: 256 << 20, inodes: 20_000 };

/// What one job may hold on this node, and what it holds beside the running copy's promise.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JobLimits {
    pub max_files: u64,
    /// The job's memory, where scratch is RAM.
    pub memory: Option<u64>,
    pub held: Space,
}

impl JobLimits {
    pub fn check(&self, more: Space) -> Result<()> {
        let total = self.held + more;
        if total.inodes > self.max_files {
            return Err(Problem::new(format!(
                "the job stages more than {} files, the limit for one node",
                self.max_files
            ))
            .hint("pack them once with `sstage pack DIR data.sqsh`, and stage that with `--stage-to-scratch=data.sqsh::mount`"));
        }
        match self.memory {
            Some(memory) if total.bytes > memory => Err(Problem::new(format!(
                "scratch is RAM here, so staged data counts as the job's memory: it needs {}, and the job has {}",
                bytes(total.bytes),
                bytes(memory)
            ))
            .hint("raise --mem to hold the data and the program, or stage less")),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Fits,
    /// It fits, but an earlier copy has yet to say what it needs.
    FitsForNow,
    /// `mine` is what earlier copies leave, and `later` what later ones would free by giving way.
    Short {
        mine: Space,
        later: Space,
    },
}

fn judge(entry: &LedgerEntry, free: Space, others: &[LedgerEntry]) -> Verdict {
    let earlier = || others.iter().filter(|other| other.precedes(entry));
    let wanted = entry.outstanding();
    if !(wanted + others.iter().map(LedgerEntry::outstanding).sum()).fits_in(free) {
        let later =
            others.iter().filter(|other| entry.precedes(other)).map(|other| other.written).sum();
        return Verdict::Short {
            mine: free - earlier().map(LedgerEntry::outstanding).sum(),
            later,
        };
    }
    let is_big = !wanted.fits_in(free.divided_by(10));
    if is_big && earlier().any(|other| other.sizing) { Verdict::FitsForNow } else { Verdict::Fits }
}

pub struct Reservation<'a> {
    node: &'a Node,
    scratch: &'a Scratch,
    limits: JobLimits,
    /// The copy's place in the order, and its space.
    entry: LedgerEntry,
    /// What workers have taken of the promised space.
    used: Space,
}

/// One wait for more space.
pub struct Growth {
    promised: Space,
    began: Instant,
    has_emptied_trash: bool,
    /// The free space, and since when it has been that.
    free: (Space, Instant),
}

/// What [`Reservation::roll_back`] returns to.
pub struct Snapshot {
    promised: Space,
    used: Space,
}

impl<'a> Reservation<'a> {
    pub fn new(
        node: &'a Node,
        scratch: &'a Scratch,
        limits: JobLimits,
        entry: LedgerEntry,
    ) -> Self {
        Self { node, scratch, limits, entry, used: Space::default() }
    }

    pub fn entry(&self) -> &LedgerEntry {
        &self.entry
    }

    pub fn limits(&self) -> JobLimits {
        self.limits
    }

    pub fn used(&self) -> Space {
        self.used
    }

    pub fn note_use(&mut self, used: Space, written: Space) {
        (self.used, self.entry.written) = (used, written);
    }

    /// Later copies need not wait any longer to learn what this one needs.
    pub fn end_sizing(&mut self) {
        self.entry.sizing = false;
    }

    /// Counts data that is in the cache already against the job's limits.
    pub fn add_cached(&mut self, space: Space) -> Result<()> {
        self.limits.check(self.entry.promised + space)?;
        self.limits.held = self.limits.held + space;
        Ok(())
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { promised: self.entry.promised, used: self.used }
    }

    pub fn roll_back(&mut self, Snapshot { promised, used }: Snapshot) {
        self.entry.promised = promised;
        self.note_use(used, used);
    }

    /// Promises more than was asked for if that is free, so that the worker need not ask again soon.
    pub fn add_headroom(&mut self, others: &[LedgerEntry]) -> Result<()> {
        // It takes at most half of what is left, since it may not be needed.
        let free = self.free()?.divided_by(2);
        let with = |halvings: u32| LedgerEntry {
            promised: self.entry.promised + HEADROOM.divided_by(1 << halvings),
            ..self.entry.clone()
        };
        let fits = |larger: &LedgerEntry| {
            self.limits.check(larger.promised).is_ok()
                && !matches!(judge(larger, free, others), Verdict::Short { .. })
        };
        if let Some(larger) = (0..12).map(with).find(fits) {
            self.entry = larger;
        }
        Ok(())
    }

    pub fn begin_growth(&self, more: Space) -> Result<Growth> {
        let (promised, began) = (self.entry.promised + more, Instant::now());
        self.limits.check(promised)?;
        Ok(Growth { promised, began, has_emptied_trash: false, free: (Space::default(), began) })
    }

    /// Gets the space, or says what to wait for before the next try. To find it, it waits for
    /// deletes, evicts from the cache, and makes later copies give way, in that order.
    pub fn try_to_grow(
        &mut self,
        growth: &mut Growth,
        ledger: &Ledger,
    ) -> Result<Option<&'static str>> {
        // This is asked before the disk is measured, so that a delete cannot end unseen in between.
        let is_deleting = self.scratch.is_emptying_trash()
            || (!growth.has_emptied_trash && self.scratch.has_trash());
        let (free, waited) = (self.free()?, growth.began.elapsed());
        if growth.free.0 != free {
            growth.free = (free, Instant::now());
        }
        // Whoever deletes may be frozen with a suspended job.
        let stall_timeout = self.node.config.scratch.stall_timeout.0;
        let is_deleting = is_deleting && growth.free.1.elapsed() < stall_timeout;
        let wish = LedgerEntry {
            promised: growth.promised,
            sizing: false,
            starved: false,
            asked: None,
            ..self.entry.clone()
        };
        let (mine, later) = match judge(&wish, free, &ledger.others) {
            Verdict::FitsForNow if self.entry.sizing && waited < WAIT_FOR_SIZING => {
                return Ok(Some("earlier jobs to size their data"));
            }
            Verdict::Fits | Verdict::FitsForNow => {
                self.entry = wish;
                return Ok(None);
            }
            Verdict::Short { mine, later } => (mine, later),
        };
        if is_deleting && wish.outstanding().bytes <= self.scratch.capacity()? {
            growth.has_emptied_trash =
                growth.has_emptied_trash || self.scratch.start_emptying_trash()?;
            return Ok(Some("old data to be deleted"));
        }
        let cache = Cache::open(self.node, self.scratch)?;
        let idle = cache.idle(ledger.lock())?;
        let attainable = mine + later + idle.iter().map(|version| version.space()).sum();
        let is_attainable = wish.outstanding().fits_in(attainable);
        let is_writing =
            |other: &LedgerEntry| wish.precedes(other) && other.outstanding() != Space::default();
        let may_free_more = waited < LEDGER_LAG && ledger.others.iter().any(is_writing);
        if !(is_attainable || may_free_more) || waited > stall_timeout {
            return Err(self.too_little(wish.promised, attainable + self.entry.written));
        }
        growth.has_emptied_trash = false;
        Ok(Some(if !is_attainable {
            "later jobs to report how much scratch they use"
        } else if let Some(oldest) = idle.first() {
            cache.evict(oldest, "a job needs the room", ledger.lock())?;
            "old data to be deleted"
        } else {
            let asked = latest_after(&wish, &ledger.others);
            self.entry = LedgerEntry { starved: true, asked, ..wish };
            "later jobs to give up their room in scratch"
        }))
    }

    fn free(&self) -> Result<Space> {
        self.scratch.free(self.node.config.scratch.reserve)
    }

    fn too_little(&self, needed: Space, free: Space) -> Problem {
        let root = shown(&self.scratch.root.path);
        let problem = if needed.bytes > free.bytes {
            let (needed, free) = (bytes(needed.bytes), bytes(free.bytes));
            Problem::new(format!("too little space in {root}: needed {needed}, free {free}"))
                .hint("stage less, or ask for a node with more scratch by --tmp (`sstage plan SRC` gives the figure)")
        } else {
            Problem::new(format!(
                "too few inodes in {root}: needed {}, free {}",
                needed.inodes, free.inodes
            ))
            .hint("stage fewer files, or pack them with `sstage pack` and stage the image with the flag `mount`")
        };
        problem.errno(Errno::ENOSPC)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn space(bytes: u64) -> Space {
        Space { bytes, inodes: 0 }
    }

    fn entry(job: u32, promised: u64, written: u64) -> LedgerEntry {
        LedgerEntry {
            job: sstage_base::JobId(job),
            promised: space(promised),
            written: space(written),
            ..LedgerEntry::default()
        }
    }

    #[test]
    fn room_promised_to_an_earlier_copy_is_not_free() {
        let verdict = judge(&entry(2, 60, 0), space(90), &[entry(1, 60, 10)]);
        assert_eq!(verdict, Verdict::Short { mine: space(40), later: space(0) });
        assert_eq!(judge(&entry(2, 40, 0), space(90), &[entry(1, 60, 10)]), Verdict::Fits);
    }

    #[test]
    fn an_earlier_copy_can_have_what_a_later_one_holds() {
        let verdict = judge(&entry(1, 60, 0), space(90), &[entry(2, 60, 10)]);
        assert_eq!(verdict, Verdict::Short { mine: space(90), later: space(10) });
    }

    #[test]
    fn only_a_big_copy_waits_for_an_earlier_one_to_be_sized() {
        let sizing = [LedgerEntry { sizing: true, ..entry(1, 0, 0) }];
        assert_eq!(judge(&entry(2, 60, 0), space(100), &sizing), Verdict::FitsForNow);
        assert_eq!(judge(&entry(2, 5, 0), space(100), &sizing), Verdict::Fits);
    }
}
