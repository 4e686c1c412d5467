//! One source's copy on this node, and what all its stages need.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::Instant;

use crate::offer::{Answer, Content, Offer, Offers, Supply, Wanted};
use crate::peers::Peers;
use sstage_base::amount::{Amount, Space};
use sstage_base::message::Result;
use sstage_files::copy::Hooks;
use sstage_files::copy::listed::{self, Assembled, Assembly, Pieces};
use sstage_files::walk::lock;
use sstage_node::stage::exchange::{Copied, CopyIn};
use sstage_worker::WorkerContext;

pub struct Copy<'a> {
    pub source: usize,
    pub work: &'a CopyIn,
    /// The nodes whose cache may have this version.
    pub holders: &'a [usize],
    pub offer: &'a Offer,
    pub offers: &'a Offers,
    pub peers: &'a Peers,
    pub context: &'a WorkerContext,
    pub began: Instant,
    /// How many threads are reading the source.
    pub reading: Mutex<usize>,
}

pub fn pieces(offer: &Offer, peers: &Peers) -> Result<Pieces> {
    Pieces::cut(&offer.listing, offer.head.measured.amount.bytes, peers.count())
}

impl Copy<'_> {
    /// `fill` is as for [`listed::assemble`].
    pub fn assemble(
        &self,
        place: (BorrowedFd, &OsStr),
        hooks: &dyn Hooks,
        fill: impl FnOnce(&Assembly) -> Result<()>,
    ) -> Result<Assembled> {
        let (input, listed) =
            (&self.work.input, (self.offer.listing.clone(), pieces(self.offer, self.peers)?));
        listed::assemble(
            listed,
            place,
            input.item.extract,
            &input.options()?,
            &self.context.control,
            hooks,
            |assembly| {
                self.offers.supply(self.offer, Supply::Stock(assembly.stock.clone()));
                fill(assembly)
            },
        )
    }

    pub fn place(&self) -> (BorrowedFd<'_>, &OsStr) {
        (self.work.dir.as_fd(), self.work.name.as_ref())
    }

    pub fn copied(&self, assembled: Assembled) -> Copied {
        let Assembled {
            files, bytes, version, reused_bytes, linked, from_source, from_others, ..
        } = assembled;
        let (amount, warnings) = (Amount { files, bytes }, self.offer.head.warnings.clone());
        Copied {
            amount,
            reused_bytes,
            linked,
            from_source,
            from_others,
            packed: Space::default(),
            version,
            warnings,
        }
    }

    /// The volume's share is held only meanwhile. A node that kept it while it waited for the
    /// others could block another job whose nodes do the same.
    pub fn read_source<T>(&self, read: impl FnOnce() -> T) -> T {
        let count = |change: isize| {
            let mut reading = lock(&self.reading);
            *reading = reading.saturating_add_signed(change);
            if *reading == usize::from(change > 0) {
                self.context.use_volume(self.work.input.limits.as_ref().filter(|_| change > 0));
            }
        };
        count(1);
        let result = read();
        count(-1);
        result
    }

    pub fn ask(&self, rank: usize, wanted: Wanted) -> Answer {
        self.peers.ask(rank, &wanted.path(self.source, self.offer.head.digest))
    }

    pub fn wait_for(&self, rank: usize, wanted: Wanted) -> Option<Content> {
        self.peers
            .wait_for(rank, &wanted.path(self.source, self.offer.head.digest), || self.note_wait())
    }

    /// Waiting for a live node is no stall, but it must not hide that this node's own read hangs.
    pub fn note_wait(&self) {
        if self.context.control.in_flight() == 0 {
            self.context.note_wait();
        }
    }
}
