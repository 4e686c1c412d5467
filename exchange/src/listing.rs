//! One node lists a source, and the listing spreads from it along a binary tree of ranks.

use std::fs::File;

use crate::offer::{Head, Offer, Wanted};
use crate::peers::Peers;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Result};
use sstage_files::copy::listed::{self, Listing};
use sstage_node::stage::exchange::Measure;
use sstage_state::Dir;
use sstage_worker::WorkerContext;

/// If the first node is lost, the second lists for all, and then the third.
const LISTERS: usize = 3;
/// Root stores its warnings.
const LONGEST_HEAD: usize = 128 << 10;

/// The nodes that `rank` asks, in order. All are before it, so no two wait for each other.
pub fn asked_by(rank: usize) -> Vec<usize> {
    let parent = |rank: &usize| Some(rank.checked_sub(1)? / 2);
    let mut ranks: Vec<usize> = std::iter::successors(parent(&rank), parent).collect();
    let others: Vec<usize> =
        (0..LISTERS.min(rank)).filter(|lister| !ranks.contains(lister)).collect();
    ranks.extend(others);
    ranks
}

pub fn obtain(
    source: usize,
    work: &Measure,
    peers: &Peers,
    work_dir: &Dir,
    context: &WorkerContext,
) -> Result<Offer> {
    let new_file =
        || tempfile::tempfile_in(work_dir.entry(".")).doing("write the list of files to scratch");
    for rank in asked_by(peers.rank) {
        if let Some(offer) = fetch(source, rank, work, peers, new_file()?, context) {
            return Ok(offer);
        }
    }
    let mut made = None;
    let measured = work.by(context, |source, options, visit| {
        let (listing, totals, warnings) =
            listed::list(source, options, &context.control, new_file()?, visit)?;
        made = Some((listing, warnings));
        Ok(totals)
    })?;
    let (listing, warnings) = made.expect("a survey that succeeds has made the listing");
    Ok(Offer::new(
        Head { pages: listing.pages(), digest: listing.digest(), measured, warnings },
        listing,
    ))
}

fn fetch(
    source: usize,
    rank: usize,
    work: &Measure,
    peers: &Peers,
    file: File,
    context: &WorkerContext,
) -> Option<Offer> {
    let get = |wanted: Wanted, digest| {
        peers.wait_for(rank, &wanted.path(source, digest), || context.note_wait())
    };
    let head: Head = serde_json::from_slice(
        &get(Wanted::Head, 0).filter(|head| head.bytes.len() <= LONGEST_HEAD)?.bytes,
    )
    .ok()?;
    // Every page but the last is full, and the node that listed has kept to the same limit.
    let entries = head.pages.saturating_sub(1).saturating_mul(listed::PAGE_ENTRIES);
    work.limits.check(Space { bytes: 0, inodes: entries as u64 }).ok()?;
    let mut listing = Listing::new(file);
    for page in 0..head.pages {
        listing.add_page(&get(Wanted::Page(page), head.digest)?.bytes).ok()?;
        context.note_wait();
    }
    (listing.digest() == head.digest).then(|| Offer::new(head, listing))
}
