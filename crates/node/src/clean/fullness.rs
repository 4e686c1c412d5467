//! A scratch disk that is filling up: what holds the room, and which jobs feel it.

use nix::errno::Errno;
use nix::sys::statvfs::statvfs;

use super::kept::Kept;
use crate::cache::Cache;
use crate::{Scratch, disk_usage, job_limit};
use sstage_base::message::{Problem, Result, bytes};
use sstage_site::config::units::Share;
use sstage_state::{Node, Record};

/// With less than this to be had, scratch is no place for a job's temporary files.
const ROOM_FOR_TMP: Share = Share::Percent(10.0);
const MAX_COMMANDS_SHOWN: usize = 3;

/// Refuses a job that could add to kept results which are past the limit already.
pub fn require_within_max_kept(node: &Node, record: &Record) -> Result<()> {
    let scratch = Scratch::open(&record.scratch_root, &node.config)?;
    let limit = node.config.scratch.max_kept.of(scratch.capacity()?);
    let measure = || -> Result<(u64, Vec<(u64, Kept)>)> {
        let mut own = sized(Kept::waiting_for(record.job.uid, node, &scratch)?, &scratch)?;
        own.retain(|(_, kept)| kept.uid == record.job.uid);
        Ok((own.iter().map(|(size, _)| size).sum(), own))
    };
    if measure()?.0 <= limit {
        return Ok(());
    }
    // Staged data beside the newest results may still be on its way out.
    scratch.empty_trash()?;
    let (size, mut own) = measure()?;
    if size <= limit {
        return Ok(());
    }
    own.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
    let largest = own.iter().take(MAX_COMMANDS_SHOWN);
    let commands: Vec<String> =
        largest.map(|(_, kept)| kept.fetch_command(kept.needs_dest())).collect();
    let cause = format!(
        "results of your earlier jobs are kept here and take {}, and max_kept allows {}",
        bytes(size),
        bytes(limit)
    );
    Err(Problem::new(cause)
        .hint(format!("bring them home, then submit the job again: {}", commands.join("; "))))
}

fn sized(kept: Vec<Kept>, scratch: &Scratch) -> Result<Vec<(u64, Kept)>> {
    let parent = scratch.kept()?;
    kept.into_iter().map(|kept| Ok((disk_usage(&parent, &kept.name)?, kept))).collect()
}

/// Whether `/tmp` would serve a job better. Idle cache and trash count as room, as they give way.
pub fn is_too_full_for_tmp(node: &Node, scratch: &Scratch) -> Result<bool> {
    let (capacity, free) = (scratch.capacity()?, scratch.free(Share::Bytes(0))?);
    let needed = ROOM_FOR_TMP.of(capacity).max(node.config.scratch.reserve.of(capacity));
    let lacks_inodes = scratch.free(node.config.scratch.reserve)?.inodes == 0;
    if (free.bytes >= needed && !lacks_inodes) || scratch.has_trash() {
        return Ok(false);
    }
    let idle = Cache::open(node, scratch)?.idle(&node.lock()?)?;
    let attainable =
        free.bytes.saturating_add(idle.iter().map(|version| version.space().bytes).sum());
    let in_tmp = statvfs("/tmp").map_or(0, |tmp| tmp.blocks_available() * tmp.fragment_size());
    Ok((lacks_inodes && idle.is_empty()) || attainable < needed.min(in_tmp))
}

/// A sentence on what takes the disk's room. Only root can tell.
pub fn what_fills(node: &Node) -> Option<String> {
    let scratch = Scratch::existing(&node.config.scratch.root, &node.config).ok()??;
    let kept: u64 =
        sized(Kept::all(node, &scratch).ok()?, &scratch).ok()?.iter().map(|(size, _)| size).sum();
    let versions = Cache::open(node, &scratch).and_then(|cache| cache.versions()).ok()?;
    let cached: u64 = versions.iter().map(|version| version.space().bytes).sum();
    let capacity = scratch.capacity().ok()?;
    let used = capacity.saturating_sub(scratch.free(Share::Bytes(0)).ok()?.bytes);
    let parts = [
        (kept, "is kept results"),
        (cached, "is cache"),
        (used.saturating_sub(kept).saturating_sub(cached), "is running jobs' or other files"),
        (node.config.scratch.reserve.of(capacity), "is the reserve"),
    ];
    let parts = parts.iter().filter(|(size, _)| *size > 0);
    let parts: Vec<String> =
        parts.map(|(size, holder)| format!("{} {holder}", bytes(*size))).collect();
    let limit = job_limit::of(&scratch.root, &node.config.scratch).ok()?;
    let limit = limit.map(|most| format!("; job_limit allows one job {}", bytes(most.bytes)));
    Some(format!(
        "of the disk's {}, {}{}",
        bytes(capacity),
        parts.join(", "),
        limit.unwrap_or_default()
    ))
}

/// Adds that sentence to a problem which is about a full disk.
pub fn say_what_fills(node: &Node, problem: Problem) -> Problem {
    let is_full = problem.is(Errno::ENOSPC) || problem.is(Errno::EDQUOT);
    match is_full.then(|| what_fills(node)).flatten() {
        Some(holders) => problem.clone().reworded(format!("{}; {holders}", problem.cause)),
        None => problem,
    }
}
