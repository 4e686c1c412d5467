//! The parallel walk behind copying, sizing and deleting.
//!
//! It works from directory descriptors and never recurses. Directories are listed a piece at a
//! time and only as fast as their entries are dealt with, so neither the depth nor the width of a
//! tree costs descriptors, and its files cost no memory.

mod dir_handle;
mod limiter;
mod list;
mod pace;
mod pool;
mod queue;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;

pub use dir_handle::{DirHandle, Missing, Way, open_beneath, retry};
pub use limiter::{RequestLimiter, note_step, steps, while_flushing};
pub use list::FileKind;
pub use pool::Walk;

use sstage_base::message::Result;

/// What a walk does. Any error ends the walk and is its result.
pub trait Visitor: Sync + Sized {
    /// What the visitor keeps about each directory.
    type Note: Send + Sync;
    /// Work that the visitor hands to other threads.
    type Job: Send;

    /// Deals with one entry. The walk goes into it only if this calls [`Walk::descend`].
    fn entry(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<Self::Note>>,
        name: OsString,
        kind: Option<FileKind>,
    ) -> Result<()>;

    fn job(&self, walk: &Walk<Self>, dir: &Arc<WalkDir<Self::Note>>, job: Self::Job) -> Result<()>;

    /// Called once everything in and below a directory is done. Not called for the start.
    fn leave(&self, dir: &WalkDir<Self::Note>) -> Result<()>;

    /// Called when a listing fails. `Ok` goes on without the rest of it.
    fn unlistable(&self, dir: &WalkDir<Self::Note>, errno: Errno) -> Result<()>;
}

/// A directory that the walk has entered.
pub struct WalkDir<N> {
    pub place: Arc<DirHandle>,
    pub note: N,
    parent: Option<Arc<WalkDir<N>>>,
    /// The tasks, holds and subdirectories that must end before it is left.
    pending: AtomicUsize,
}

impl<N> WalkDir<N> {
    /// Where a walk starts. It is not listed: the first jobs name what to visit in it.
    pub fn start(place: Arc<DirHandle>, note: N) -> Arc<Self> {
        Arc::new(Self { place, note, parent: None, pending: AtomicUsize::new(1) })
    }

    pub fn parent(&self) -> Option<&Self> {
        self.parent.as_deref()
    }

    /// This directory, then each one above it.
    pub fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |dir| dir.parent())
    }

    pub fn hold(self: &Arc<Self>) -> Hold<N> {
        self.pending.fetch_add(1, Ordering::Relaxed);
        Hold(self.clone())
    }
}

impl<N> Drop for WalkDir<N> {
    /// Frees a chain of any length without recursion.
    fn drop(&mut self) {
        let mut above = self.parent.take();
        while let Some(mut dir) = above.and_then(Arc::into_inner) {
            above = dir.parent.take();
        }
    }
}

/// Keeps a directory from being left until the hold is given to [`Walk::defer`].
#[must_use]
pub struct Hold<N>(Arc<WalkDir<N>>);

/// How many threads may work on files at once, within the descriptor limit.
pub fn most_threads() -> usize {
    dir_handle::BUDGET.threads
}

/// Grows the process's table of descriptors for walks. That is quick only before a second thread
/// runs: afterwards the kernel waits out an RCU grace period, which takes 10 ms or more.
pub fn prepare_descriptors() {
    std::sync::LazyLock::force(&dir_handle::BUDGET);
}

/// Locks a mutex whose data stays sound even if a thread panicked, which ends the walk anyway.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
