//! Counting and throttling a copy.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::buffers::Buffers;
use super::{Hooks, Report};
use crate::walk::{RequestLimiter, lock};
use sstage_base::amount::Space;
use sstage_base::message::{Problem, counted};

const MAX_WARNINGS: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
    /// About how much the destination has been given. Of an archive, `bytes` counts its own size.
    pub filled_bytes: u64,
    /// Rises whenever anything moves, in a survey too.
    pub activity: u64,
}

/// Lets another thread watch and limit copies while they run. Counts add up over all of them.
#[derive(Default)]
pub struct Control {
    pub(super) limiter: RequestLimiter,
    files: AtomicU64,
    bytes: AtomicU64,
    filled_bytes: AtomicU64,
    /// Bytes a second; zero for no limit.
    bandwidth: AtomicU64,
    /// Bytes read ahead of the limit, and when that was so.
    debt: Mutex<Option<(f64, Instant)>>,
    buffers: Mutex<Weak<Buffers>>,
}

impl Control {
    /// For a copy that shares its limits with no other.
    #[doc(hidden)]
    pub fn limited(requests: Option<std::num::NonZeroU32>, bytes_a_second: Option<u64>) -> Self {
        let control = Self::default();
        requests.inspect(|requests| control.set_max_requests(requests.get() as usize));
        control.set_bandwidth(bytes_a_second);
        control
    }

    pub fn progress(&self) -> Progress {
        let (files, bytes) = (self.files.load(Relaxed), self.bytes.load(Relaxed));
        let filled_bytes = self.filled_bytes.load(Relaxed);
        Progress { files, bytes, filled_bytes, activity: self.limiter.activity() }
    }

    pub fn set_max_requests(&self, count: usize) {
        self.limiter.set_max_requests(count);
    }

    pub fn set_bandwidth(&self, bytes_a_second: Option<u64>) {
        self.bandwidth.store(bytes_a_second.map_or(0, |rate| rate.max(1)), Relaxed);
    }

    /// The threads at work, each of which has at most one request in flight.
    pub fn in_flight(&self) -> usize {
        self.limiter.in_flight()
    }

    /// Copies that run side by side share these, so that memory does not grow with their number.
    pub(super) fn buffers(&self) -> Arc<Buffers> {
        let mut shared = lock(&self.buffers);
        let buffers = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&buffers);
        buffers
    }

    /// Makes one request to the source from outside a walk, once the limit allows it.
    #[doc(hidden)]
    pub fn request<T>(&self, call: impl FnOnce() -> T) -> T {
        while !self.limiter.try_begin() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let result = call();
        self.limiter.end();
        self.limiter.tick();
        result
    }

    /// Waits until `bytes` more may be read from the source.
    #[doc(hidden)]
    pub fn throttle(&self, bytes: u64) {
        self.throttle_unless(bytes, || false);
    }

    pub(super) fn throttle_unless(&self, bytes: u64, abandoned: impl Fn() -> bool) {
        const SLICE_SECONDS: f64 = 0.05;
        if self.bandwidth.load(Relaxed) == 0 {
            return;
        }
        // Held while sleeping, so that only the thread that is next keeps waking.
        let mut debt = lock(&self.debt);
        while let (rate @ 1.., false) = (self.bandwidth.load(Relaxed), abandoned()) {
            let (rate, now) = (rate as f64, Instant::now());
            let owed = debt.map_or(0.0, |(owed, then)| owed - (now - then).as_secs_f64() * rate);
            if owed <= 0.0 {
                // A little credit makes up for sleeps that ran over.
                *debt = Some((owed.max(-SLICE_SECONDS * rate) + bytes as f64, now));
                return;
            }
            *debt = Some((owed, now));
            std::thread::sleep(Duration::from_secs_f64((owed / rate).min(SLICE_SECONDS)));
            self.limiter.tick();
        }
    }
}

/// The counts and warnings of one copy.
pub(super) struct Meter<'a> {
    pub control: &'a Control,
    pub hooks: &'a dyn Hooks,
    files: AtomicU64,
    bytes: AtomicU64,
    reused_files: AtomicU64,
    reused_bytes: AtomicU64,
    linked_bytes: AtomicU64,
    repeated_bytes: AtomicU64,
    /// The first warnings, and how many more there were.
    warnings: Mutex<(Vec<Problem>, u64)>,
}

impl<'a> Meter<'a> {
    pub fn new(control: &'a Control, hooks: &'a dyn Hooks) -> Self {
        let (files, bytes, reused_files, reused_bytes, linked_bytes, warnings) = Default::default();
        let repeated_bytes = AtomicU64::default();
        Self {
            control,
            hooks,
            files,
            bytes,
            reused_files,
            reused_bytes,
            linked_bytes,
            repeated_bytes,
            warnings,
        }
    }

    pub fn count_file(&self) {
        self.files.fetch_add(1, Relaxed);
        self.control.files.fetch_add(1, Relaxed);
        self.control.limiter.tick();
    }

    pub fn count_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.control.bytes.fetch_add(bytes, Relaxed);
        self.control.limiter.tick();
    }

    pub fn count_filled(&self, bytes: u64) {
        self.control.filled_bytes.fetch_add(bytes, Relaxed);
    }

    /// Takes back bytes that must be read again.
    pub fn discount_bytes(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
        self.control.bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn count_reused(&self, bytes: u64) {
        self.reused_files.fetch_add(1, Relaxed);
        self.reused_bytes.fetch_add(bytes, Relaxed);
    }

    /// For files that came whole with their directory.
    pub fn count_moved(&self, files: u64, bytes: u64) {
        for count in [&self.files, &self.control.files, &self.reused_files] {
            count.fetch_add(files, Relaxed);
        }
        self.reused_bytes.fetch_add(bytes, Relaxed);
        self.count_bytes(bytes);
    }

    pub fn count_repeated(&self, bytes: u64) {
        self.repeated_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn count_linked(&self, disk_bytes: u64) {
        self.linked_bytes.fetch_add(disk_bytes, Relaxed);
    }

    pub fn warn(&self, warning: Problem) {
        let (first, more) = &mut *lock(&self.warnings);
        if first.len() < MAX_WARNINGS { first.push(warning) } else { *more += 1 }
    }

    pub fn into_report(self) -> Report {
        let (mut warnings, more) = std::mem::take(&mut *lock(&self.warnings));
        if more > 0 {
            warnings.push(Problem::new(format!("{} not shown", counted(more, "more warning"))));
        }
        Report {
            packed: Space::default(),
            repeated_bytes: self.repeated_bytes.into_inner(),
            linked: Space {
                bytes: self.linked_bytes.into_inner(),
                inodes: self.reused_files.load(Relaxed),
            },
            files: self.files.into_inner(),
            bytes: self.bytes.into_inner(),
            reused_files: self.reused_files.into_inner(),
            reused_bytes: self.reused_bytes.into_inner(),
            warnings,
        }
    }
}
