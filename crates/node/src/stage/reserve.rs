//! Space for a copy: within the job's own limits, and beside what other copies were promised.

use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::ledger::{Claim, Ledger};
use super::watch::Watch;
use crate::cache::Cache;
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result, bytes, shown};

/// How long a big copy lets earlier ones finish sizing before it takes room that they may need.
const COURTESY: Duration = Duration::from_secs(30);
/// The disk shows what a copy has written sooner than its claim does.
const CLAIM_LAG: Duration = Duration::from_secs(3);
/// An archive's size shows only as it is unpacked, so its room grows by about this much at a time.
const HEADROOM: Space = Space { bytes: 256 << 20, inodes: 20_000 };

/// What one job may hold on this node, and what it holds beside the running copy's promise.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_files: u64,
    /// The job's memory, where scratch is RAM.
    pub memory: Option<u64>,
    pub held: Space,
}

impl Limits {
    pub fn check(&self, more: Space) -> Result<()> {
        let total = self.held + more;
        if total.inodes > self.max_files {
            return Err(Problem::new(format!(
                "the job stages more than {} files, the limit for one node",
                self.max_files
            ))
            .hint("pack them into archives, and stage and read those without `extract`"));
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

fn judge(claim: &Claim, free: Space, others: &[Claim]) -> Verdict {
    let earlier = || others.iter().filter(|other| other.precedes(claim));
    let wanted = claim.outstanding();
    if !(wanted + others.iter().map(Claim::outstanding).sum()).fits_in(free) {
        let later =
            others.iter().filter(|other| claim.precedes(other)).map(|other| other.written).sum();
        return Verdict::Short { mine: free - earlier().map(Claim::outstanding).sum(), later };
    }
    let is_big = !wanted.fits_in(free.divided_by(10));
    if is_big && earlier().any(|other| other.sizing) { Verdict::FitsForNow } else { Verdict::Fits }
}

impl Watch<'_> {
    /// Grows the promise to what the running worker has asked for, and further if that is free.
    pub(super) fn extend_reservation(&mut self) -> Result<()> {
        self.reserve(self.used - self.claim.promised)?;
        let ledger = Ledger::open(self.node, &self.claim)?;
        let free = self.scratch.free(self.node.config.scratch.reserve)?;
        for halvings in 0..12 {
            let promised = self.claim.promised + HEADROOM.divided_by(1 << halvings);
            let roomier = Claim { promised, ..self.claim.clone() };
            // Never more than half of what is left, since it may not be needed.
            if self.limits.check(promised).is_ok()
                && !matches!(
                    judge(&roomier, free.divided_by(2), &ledger.others),
                    Verdict::Short { .. }
                )
            {
                self.claim = roomier;
                break;
            }
        }
        ledger.post(Some(&self.claim))
    }

    /// Adds `more` to the promise. To find it, it waits for deletes, evicts from the cache, and
    /// makes later copies give way, in that order.
    pub fn reserve(&mut self, more: Space) -> Result<()> {
        let promised = self.claim.promised + more;
        self.limits.check(promised)?;
        let (began, mut emptied_trash) = (Instant::now(), false);
        let stall_timeout = self.node.config.scratch.stall_timeout.0;
        let (mut last_free, mut last_change) = (Space::default(), began);
        loop {
            let ledger = Ledger::open(self.node, &self.claim)?;
            // Asked before the disk is measured, so that a delete cannot end unseen in between.
            let deleting =
                self.scratch.is_emptying_trash() || (!emptied_trash && self.scratch.has_trash());
            let free = self.scratch.free(self.node.config.scratch.reserve)?;
            if std::mem::replace(&mut last_free, free) != free {
                last_change = Instant::now();
            }
            // Whoever deletes may be frozen with a suspended job.
            let deleting = deleting && last_change.elapsed() < stall_timeout;
            let wish = Claim { promised, sizing: false, starved: false, ..self.claim.clone() };
            let awaited = match judge(&wish, free, &ledger.others) {
                Verdict::FitsForNow if self.claim.sizing && began.elapsed() < COURTESY => {
                    "earlier jobs to size their data"
                }
                Verdict::Fits | Verdict::FitsForNow => {
                    self.claim = wish;
                    return ledger.post(Some(&self.claim));
                }
                Verdict::Short { .. }
                    if deleting && wish.outstanding().bytes <= self.scratch.capacity()? =>
                {
                    emptied_trash = emptied_trash || self.scratch.start_emptying_trash()?;
                    "old data to be deleted"
                }
                Verdict::Short { mine, later } => {
                    let cache = Cache::open(self.node, self.scratch)?;
                    let idle = cache.idle(ledger.lock())?;
                    let attainable = mine + later + idle.iter().map(|version| version.room()).sum();
                    let is_attainable = wish.outstanding().fits_in(attainable);
                    let may_free_more = began.elapsed() < CLAIM_LAG
                        && ledger.others.iter().any(|other| {
                            wish.precedes(other) && other.outstanding() != Space::default()
                        });
                    if !(is_attainable || may_free_more) || began.elapsed() > stall_timeout {
                        return Err(self.too_little(promised, attainable + self.claim.written));
                    }
                    emptied_trash = false;
                    if !is_attainable {
                        "later jobs to report their room"
                    } else if let Some(oldest) = idle.first() {
                        cache.evict(oldest, "a job needs the room", ledger.lock())?;
                        "old data to be deleted"
                    } else {
                        self.claim = Claim { starved: true, ..wish };
                        "later jobs to give way"
                    }
                }
            };
            ledger.post(Some(&self.claim))?;
            self.pause(awaited)?;
        }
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
            .hint("stage fewer files, or pack them into archives and read those")
        };
        problem.errno(Errno::ENOSPC)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(bytes: u64) -> Space {
        Space { bytes, inodes: 0 }
    }

    fn claim(job: u32, promised: u64, written: u64) -> Claim {
        Claim { job, promised: room(promised), written: room(written), ..Claim::default() }
    }

    #[test]
    fn room_promised_to_an_earlier_copy_is_not_free() {
        let verdict = judge(&claim(2, 60, 0), room(90), &[claim(1, 60, 10)]);
        assert_eq!(verdict, Verdict::Short { mine: room(40), later: room(0) });
        assert_eq!(judge(&claim(2, 40, 0), room(90), &[claim(1, 60, 10)]), Verdict::Fits);
    }

    #[test]
    fn an_earlier_copy_can_have_what_a_later_one_holds() {
        let verdict = judge(&claim(1, 60, 0), room(90), &[claim(2, 60, 10)]);
        assert_eq!(verdict, Verdict::Short { mine: room(90), later: room(10) });
    }

    #[test]
    fn only_a_big_copy_waits_for_an_earlier_one_to_be_sized() {
        let sizing = [Claim { sizing: true, ..claim(1, 0, 0) }];
        assert_eq!(judge(&claim(2, 60, 0), room(100), &sizing), Verdict::FitsForNow);
        assert_eq!(judge(&claim(2, 5, 0), room(100), &sizing), Verdict::Fits);
    }
}
