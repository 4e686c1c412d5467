//! Threads that work on what another is still finding.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::copy::Control;
use crate::walk::most_threads;
use sstage_base::message::{Context, Result};

/// `feed` gets the function that hands an item to `work`. Threads are started as they are needed,
/// and the first failure ends all.
pub fn run<T: Send>(
    control: &Control,
    threads: usize,
    work: impl Fn(T) -> Result<()> + Sync,
    feed: impl FnOnce(&(dyn Fn(T) -> Result<()> + Sync)) -> Result<()>,
) -> Result<()> {
    let (failure, started, unfinished) =
        (OnceLock::new(), AtomicUsize::new(0), AtomicUsize::new(0));
    let (items, waiting) = crossbeam_channel::bounded(threads);
    let serve = || {
        for item in &waiting {
            if failure.get().is_none() {
                work(item).unwrap_or_else(|problem| drop(failure.set(problem)));
            }
            unfinished.fetch_sub(1, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        let items = items;
        let hand_over = |item: T| {
            failure.get().cloned().map_or(Ok(()), Err)?;
            let most = threads.min(most_threads()).min(control.limiter.max_requests());
            let wanted = most.min(unfinished.fetch_add(1, Relaxed) + 1);
            if started
                .fetch_update(Relaxed, Relaxed, |count| (count < wanted).then_some(count + 1))
                .is_ok()
            {
                std::thread::Builder::new().spawn_scoped(scope, serve).doing("start a thread")?;
            }
            drop(items.send(item));
            Ok(())
        };
        feed(&hand_over).unwrap_or_else(|problem| drop(failure.set(problem)));
    });
    failure.into_inner().map_or(Ok(()), Err)
}
