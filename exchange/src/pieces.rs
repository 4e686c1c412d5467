//! Gets every piece of a copy: some threads read this node's own, and others fetch the rest.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::copy::Copy;
use crate::offer::{Answer, Wanted};
use crate::queues::{Piece, Queues};
use sstage_base::message::Result;
use sstage_files::copy::listed::Assembly;
use sstage_files::copy::side_by_side;
use sstage_files::walk::lock;

/// Each makes several requests at once.
const READERS: usize = 4;
const MOST_FETCHERS: usize = 16;
/// Of the nodes that have some version, only so many are asked whether it is this one.
const HOLDERS_ASKED: usize = 4;
/// How soon an idle reader sees that it is wanted as a stand-in.
const POLL: Duration = Duration::from_millis(20);

struct Gathering<'a> {
    copy: &'a Copy<'a>,
    assembly: &'a Assembly<'a>,
    queues: Mutex<Queues>,
    changed: Condvar,
    has_failed: AtomicBool,
    has_stood_in: AtomicBool,
    begun: Mutex<HashSet<usize>>,
    /// The node whose cache stands in for the source.
    holder: OnceLock<Option<usize>>,
}

/// Returns the queues, which tell the nodes that were given up on.
pub fn gather(copy: &Copy, assembly: &Assembly) -> Result<Queues> {
    let (stock, peers) = (&assembly.stock, copy.peers);
    let has_linked = (0..stock.pieces.count()).any(|piece| stock.has(piece));
    let missing = (0..stock.pieces.count()).filter(|piece| !stock.has(*piece));
    let missing =
        missing.filter_map(|number| Some(Piece { number, owner: stock.pieces.owner(number)? }));
    let queues = Queues::new(peers.rank, peers.count(), missing, copy.began).into();
    let (changed, has_failed, has_stood_in, begun, holder) = Default::default();
    let gathering =
        Gathering { copy, assembly, queues, changed, has_failed, has_stood_in, begun, holder };
    let fetchers = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .saturating_mul(2)
        .clamp(4, MOST_FETCHERS);
    let threads = vec![(); READERS + fetchers];
    side_by_side(&threads, threads.len(), |index, ()| {
        let done = if index < READERS { gathering.read_all() } else { gathering.fetch_all() };
        done.inspect_err(|_| gathering.has_failed.store(true, SeqCst))
    })?;
    let queues = gathering.queues.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
    copy.offer
        .is_direct
        .store(queues.is_direct && !has_linked && !gathering.has_stood_in.into_inner(), SeqCst);
    Ok(queues)
}

impl Gathering<'_> {
    /// Waits until `take` gives something. `None` once nothing is left to do.
    fn next<T>(&self, take: impl Fn(&mut Queues) -> Option<T>) -> Option<T> {
        let mut queues = lock(&self.queues);
        while !queues.is_finished() && !self.has_failed.load(SeqCst) {
            if let Some(next) = take(&mut queues) {
                return Some(next);
            }
            queues = self.changed.wait_timeout(queues, POLL).ok()?.0;
        }
        None
    }

    fn finish(&self, node: usize) {
        let mut queues = lock(&self.queues);
        queues.finish(node, Instant::now());
        if queues.is_finished() {
            self.changed.notify_all();
        }
    }

    fn read_all(&self) -> Result<()> {
        let take = |queues: &mut Queues| {
            let own = queues.next_to_read(Instant::now()).map(|piece| (piece.number, true));
            own.or_else(|| Some((self.copy.offer.next_as_stand_in()?, false)))
        };
        while let Some((piece, is_queued)) = self.next(take) {
            // A stand-in may be asked for a piece that it has already begun to read for itself.
            if !self.assembly.stock.has(piece) && lock(&self.begun).insert(piece) {
                self.has_stood_in.fetch_or(!is_queued, SeqCst);
                self.read(piece)?;
            }
            if is_queued {
                self.finish(self.copy.peers.rank);
            }
        }
        Ok(())
    }

    fn read(&self, piece: usize) -> Result<()> {
        let Copy { source, offers, .. } = *self.copy;
        let holder = *self.holder.get_or_init(|| self.find_holder());
        if let Some(content) =
            holder.and_then(|holder| self.copy.wait_for(holder, Wanted::Piece(piece)))
            && self.assembly.take(piece, &content.bytes)?
        {
            offers.remember(source, piece, content);
            return Ok(());
        }
        let offer = |bytes: &Bytes| offers.remember(source, piece, bytes.clone().into());
        self.copy.read_source(|| self.assembly.read(piece, offer))
    }

    /// Each node begins with another, so that all caches serve.
    fn find_holder(&self) -> Option<usize> {
        let (holders, rank) = (self.copy.holders, self.copy.peers.rank);
        let asked = holders
            .iter()
            .cycle()
            .skip(rank % holders.len().max(1))
            .take(holders.len().min(HOLDERS_ASKED));
        asked
            .copied()
            .find(|&holder| holder != rank && self.copy.wait_for(holder, Wanted::Cached).is_some())
    }

    fn fetch_all(&self) -> Result<()> {
        while let Some((node, piece)) = self.next(Queues::next_to_fetch) {
            let wanted = if node == piece.owner { Wanted::Piece } else { Wanted::StandIn };
            if self.assembly.stock.has(piece.number) {
                self.finish(node);
                continue;
            }
            match self.copy.ask(node, wanted(piece.number)) {
                Answer::Is(content) if self.assembly.take(piece.number, &content.bytes)? => {
                    self.finish(node)
                }
                Answer::NotYet => {
                    self.copy.note_wait();
                    if lock(&self.queues).put_back(node, piece, Instant::now()) {
                        self.copy.peers.note_slow(node);
                    }
                }
                answer => {
                    if matches!(answer, Answer::Is(_)) {
                        self.copy.peers.lose(node);
                    }
                    lock(&self.queues).give_up_on(node, piece, Instant::now());
                }
            }
        }
        Ok(())
    }
}
