//! Makes idle cache give way to what running jobs write.
//!
//! A copy asks for its room, but a job just writes. So one process watches the disk, for as long as
//! the node has both a job and idle cache.

use std::time::{Duration, Instant};

use crate::Scratch;
use crate::cache::Cache;
use crate::transfer::CopyDir;
use sstage_base::amount::Space;
use sstage_base::message::Result;
use sstage_state::Node;

const WATCHER: &str = "cache-watcher";
/// The next look comes before a writer of this speed could fill the disk.
const FASTEST_WRITER: f64 = 16e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Deleting takes time, so it begins this long before the disk would be full.
const LEAD: Duration = Duration::from_secs(2);

/// Returns at once if another process is watching.
pub fn evict_while_jobs_write(node: &Node, scratch: &Scratch) -> Result<()> {
    let Some(watching) = node.state.try_lock(WATCHER)? else { return Ok(()) };
    let (cache, reserve) = (Cache::open(node, scratch)?, node.config.scratch.reserve);
    let most = scratch.capacity()? / 2;
    let (mut before, mut looked) = (scratch.free(reserve)?, Instant::now());
    loop {
        let lock = node.lock()?;
        if node.jobs()?.is_empty() || cache.idle(&lock)?.is_empty() {
            // Under the node's lock, so that the hook which changes either finds no watcher.
            drop(watching);
            return Ok(());
        }
        drop(lock);
        let began = Instant::now();
        while began.elapsed() < LONGEST_PAUSE {
            let pause = Duration::from_secs_f64(before.bytes as f64 / FASTEST_WRITER);
            std::thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            let (free, factor) = (scratch.free(reserve)?, LEAD.div_duration_f64(looked.elapsed()));
            let taken = before - free;
            let soon = |taken: u64| (taken as f64 * factor) as u64;
            let wanted = Space { bytes: soon(taken.bytes).min(most), inodes: soon(taken.inodes) };
            if is_short(free, wanted) {
                // A copy makes room for itself, and evicts no more than it needs.
                let wanted = if is_staging(node)? { Space::default() } else { wanted };
                make_room(node, scratch, &cache, wanted)?;
            }
            (before, looked) = (scratch.free(reserve)?, Instant::now());
        }
    }
}

fn is_short(free: Space, wanted: Space) -> bool {
    free.bytes <= wanted.bytes || free.inodes <= wanted.inodes
}

fn is_staging(node: &Node) -> Result<bool> {
    let jobs = node.jobs()?;
    Ok(jobs.iter().flat_map(CopyDir::all).flatten().any(|copy| copy.is_alive()))
}

fn make_room(node: &Node, scratch: &Scratch, cache: &Cache, wanted: Space) -> Result<()> {
    loop {
        scratch.empty_trash()?;
        if !is_short(scratch.free(node.config.scratch.reserve)?, wanted) {
            return Ok(());
        }
        let lock = node.lock()?;
        let Some(oldest) = cache.idle(&lock)?.into_iter().next() else { return Ok(()) };
        cache.evict(&oldest, "running jobs need the room", &lock)?;
    }
}
