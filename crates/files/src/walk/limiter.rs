//! Limits the requests that are in flight, and counts the steps that are done.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

static STEPS: AtomicU64 = AtomicU64::new(0);
static HAS_MOVED: AtomicBool = AtomicBool::new(false);
static FLUSHES: AtomicU64 = AtomicU64::new(0);

/// A count that has risen if any walk, removal or copy in this process moved. If it stands still
/// for long, the process is stuck on a file system.
pub fn steps() -> u64 {
    if HAS_MOVED.swap(false, Relaxed) || FLUSHES.load(Relaxed) > 0 {
        STEPS.fetch_add(1, Relaxed);
    }
    STEPS.load(Relaxed)
}

/// Raises [`steps`], for work on files that is done outside a walk.
pub fn note_step() {
    // It mostly only reads, as threads that all wrote for each file would slow each other down.
    if !HAS_MOVED.load(Relaxed) {
        HAS_MOVED.store(true, Relaxed);
    }
}

/// Counts all the time that `flush` takes as movement. A volume may send a whole file in that one
/// call, and nothing shows how far it has got.
pub fn while_flushing<T>(flush: impl FnOnce() -> T) -> T {
    FLUSHES.fetch_add(1, Relaxed);
    let result = flush();
    FLUSHES.fetch_sub(1, Relaxed);
    result
}

/// Walks that share one of these share its limit. Another thread may watch it and change the limit.
#[derive(Default)]
pub struct RequestLimiter {
    /// Zero for no limit.
    max_requests: AtomicUsize,
    in_flight: AtomicUsize,
    activity: AtomicU64,
}

impl RequestLimiter {
    pub fn set_max_requests(&self, count: usize) {
        self.max_requests.store(count.max(1), Relaxed);
    }

    pub fn max_requests(&self) -> usize {
        self.max_requests.load(Relaxed).wrapping_sub(1).saturating_add(1)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    pub fn activity(&self) -> u64 {
        self.activity.load(Relaxed)
    }

    /// Notes that something moved.
    pub fn tick(&self) {
        self.activity.fetch_add(1, Relaxed);
        note_step();
    }

    /// Counts one more request in flight, if the limit allows it.
    pub fn try_begin(&self) -> bool {
        let limit = self.max_requests();
        self.in_flight.fetch_update(Relaxed, Relaxed, |n| (n < limit).then_some(n + 1)).is_ok()
    }

    pub fn end(&self) {
        self.in_flight.fetch_sub(1, Relaxed);
    }
}
