//! Works through a list on several threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use sstage_base::message::{Context, Result};

/// Calls `work` with each item and its index, on up to `threads` threads, until one call fails.
pub fn side_by_side<T: Sync>(
    items: &[T],
    threads: usize,
    work: impl Fn(usize, &T) -> Result<()> + Sync,
) -> Result<()> {
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let take_turns = || {
        while failure.get().is_none() {
            let index = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(index) else { break };
            if let Err(problem) = work(index, item) {
                failure.get_or_init(|| problem);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            thread::Builder::new().spawn_scoped(scope, take_turns).doing("start a thread")?;
        }
        take_turns();
        Ok(())
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}
