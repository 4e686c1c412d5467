//! Once a node has every piece, it settles each page of the listing. One node asks the source
//! what has changed in that page, and the others take its versions.

use std::sync::atomic::Ordering::SeqCst;

use crate::copy::Copy;
use crate::offer::Wanted;
use crate::queues::{Queues, readers};
use sstage_base::message::Result;
use sstage_files::copy::listed::Assembly;
use sstage_files::copy::side_by_side;

const PAGES_AT_ONCE: usize = 4;

pub fn settle(copy: &Copy, assembly: &Assembly, queues: &Queues) -> Result<()> {
    let (rank, nodes) = (copy.peers.rank, copy.peers.count());
    // A node waits only for those before it in a page's order, and all go through the pages in order.
    let before_this_node = |page: usize| {
        let first = (page + (copy.offer.head.digest % nodes as u64) as usize) % nodes;
        readers(first, page, nodes)
            .take_while(move |node| *node != rank)
            .filter(|node| !queues.is_skipped(*node))
    };
    let (mut own, mut others) = (Vec::new(), Vec::new());
    for page in 0..assembly.stock.listing.pages() {
        match assembly.may_have_changes(page) {
            false => assembly.read_changes(page)?,
            true if before_this_node(page).next().is_none() => own.push(page),
            true => others.push(page),
        }
    }
    copy.offers.changed.notify_waiters();
    side_by_side(&[own, others].concat(), PAGES_AT_ONCE, |_, &page| {
        let mut asked = before_this_node(page).map(|node| take(copy, assembly, node, page));
        if asked.find(|taken| *taken != Ok(false)).transpose()?.is_none() {
            copy.read_source(|| assembly.read_changes(page))?;
        }
        copy.offers.changed.notify_waiters();
        Ok(())
    })
}

fn take(copy: &Copy, assembly: &Assembly, node: usize, page: usize) -> Result<bool> {
    let answer = copy.wait_for(node, Wanted::Changes(page));
    let Some((is_direct, changes)) =
        answer.as_ref().and_then(|content| content.bytes.split_first())
    else {
        return Ok(false);
    };
    // Unless both nodes got every range from its owner, one may have been read for this node after the other looked.
    if *is_direct != 1 || !copy.offer.is_direct.load(SeqCst) {
        copy.read_source(|| assembly.check_big_files(page, false))?;
    }
    assembly.take_changes(page, changes, |entry, offset| {
        Some(copy.wait_for(node, Wanted::File { entry, offset })?.bytes)
    })
}
