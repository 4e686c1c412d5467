//! What this node can hand to the others, and the paths by which they ask for it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use sstage_base::message::{Problem, Result};
use sstage_base::stored;
use sstage_files::copy::listed::{Listing, Stock};
use sstage_files::walk::lock;
use sstage_node::stage::exchange::Measurement;

/// Each piece is asked for by every node at about the same time, so the latest stay in memory.
const RECENT_BYTES: usize = 32 << 20;

/// It follows the source's number and the digest of its listing in a request's path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wanted {
    /// The [`Head`], whatever its digest is.
    Head,
    Page(usize),
    /// Nothing, from a node whose cache has the version.
    Cached,
    Piece(usize),
    /// The same, from a node that is not its owner and must read it now.
    StandIn(usize),
    /// A byte for [`Offer::is_direct`], and then the changes in a page.
    Changes(usize),
    File {
        entry: usize,
        offset: u64,
    },
    /// Nothing, from a node that will ask for nothing more of any source.
    Done,
}

impl Wanted {
    pub fn path(self, source: usize, digest: u64) -> String {
        let rest = match self {
            Self::Head => "head".into(),
            Self::Page(page) => format!("page/{page}"),
            Self::Cached => "cached".into(),
            Self::Done => "done".into(),
            Self::Piece(piece) => format!("piece/{piece}"),
            Self::StandIn(piece) => format!("stand-in/{piece}"),
            Self::Changes(page) => format!("changes/{page}"),
            Self::File { entry, offset } => format!("file/{entry}/{offset}"),
        };
        format!("/{source}/{digest}/{rest}")
    }

    pub fn parse(path: &str) -> Option<(usize, u64, Self)> {
        let ["", source, digest, ref rest @ ..] = path.split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        let wanted = match *rest {
            ["head"] => Self::Head,
            ["page", page] => Self::Page(page.parse().ok()?),
            ["cached"] => Self::Cached,
            ["done"] => Self::Done,
            ["piece", piece] => Self::Piece(piece.parse().ok()?),
            ["stand-in", piece] => Self::StandIn(piece.parse().ok()?),
            ["changes", page] => Self::Changes(page.parse().ok()?),
            ["file", entry, offset] => {
                Self::File { entry: entry.parse().ok()?, offset: offset.parse().ok()? }
            }
            _ => return None,
        };
        Some((source.parse().ok()?, digest.parse().ok()?, wanted))
    }
}

/// What the node that listed a source found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    pub pages: usize,
    pub digest: u64,
    pub measured: Measurement,
    pub warnings: Vec<Problem>,
}

#[derive(Clone)]
pub struct Content {
    pub bytes: Bytes,
    pub checksum: u64,
}

impl From<Bytes> for Content {
    fn from(bytes: Bytes) -> Self {
        Self { checksum: xxh3_64(&bytes), bytes }
    }
}

pub enum Answer<T = Content> {
    Is(T),
    NotYet,
    /// Another node must be asked, or the source.
    Never,
}

#[derive(Clone)]
pub enum Supply {
    Coming,
    Stock(Arc<Stock>),
    None,
}

/// One source.
pub struct Offer {
    pub head: Head,
    pub listing: Arc<Listing>,
    pub supply: Mutex<Supply>,
    /// Every piece here came by its owner, so every node that says the same has the same bytes.
    pub is_direct: AtomicBool,
    /// The pieces that this node is still to read as a stand-in, and all that it was asked to.
    asked: Mutex<(VecDeque<usize>, HashSet<usize>)>,
}

impl Offer {
    pub fn new(head: Head, listing: Listing) -> Self {
        Self {
            head,
            listing: listing.into(),
            supply: Supply::Coming.into(),
            is_direct: true.into(),
            asked: Mutex::default(),
        }
    }

    pub fn next_as_stand_in(&self) -> Option<usize> {
        lock(&self.asked).0.pop_front()
    }
}

#[derive(Default)]
pub struct Offers {
    by_source: Mutex<HashMap<usize, Arc<Offer>>>,
    recent: Mutex<VecDeque<((usize, usize), Content)>>,
    /// It wakes the requests that wait for something.
    pub changed: Notify,
    pub is_done: AtomicBool,
}

/// What is left of an answer when it has to come from the disk.
pub type Load = Box<dyn FnOnce() -> Result<Content> + Send>;

pub enum Found {
    InMemory(Content),
    OnDisk(Load),
}

impl Offers {
    pub fn add(&self, source: usize, offer: Offer) {
        lock(&self.by_source).insert(source, offer.into());
        self.changed.notify_waiters();
    }

    pub fn get(&self, source: usize) -> Option<Arc<Offer>> {
        lock(&self.by_source).get(&source).cloned()
    }

    pub fn supply(&self, offer: &Offer, supply: Supply) {
        *lock(&offer.supply) = supply;
        self.changed.notify_waiters();
    }

    /// The piece is on offer from now on, even before it is written.
    pub fn remember(&self, source: usize, piece: usize, content: Content) {
        let mut recent = lock(&self.recent);
        recent.push_front(((source, piece), content));
        let mut total = 0;
        recent.retain(|(_, content)| {
            total += content.bytes.len().max(64 << 10);
            total <= RECENT_BYTES
        });
        drop(recent);
        self.changed.notify_waiters();
    }

    pub fn find(self: &Arc<Self>, source: usize, digest: u64, wanted: Wanted) -> Answer<Found> {
        let in_memory = |bytes: Vec<u8>| Answer::Is(Found::InMemory(Bytes::from(bytes).into()));
        if wanted == Wanted::Done && self.is_done.load(SeqCst) {
            return in_memory(Vec::new());
        }
        let Some(offer) = self.get(source) else { return Answer::NotYet };
        let supply = lock(&offer.supply).clone();
        match (wanted, supply) {
            (Wanted::Done, _) => Answer::NotYet,
            (Wanted::Head, _) => in_memory(stored::json(&offer.head).into()),
            _ if digest != offer.head.digest => Answer::Never,
            (Wanted::Page(page), _) => {
                on_disk(move || Ok(Bytes::from(offer.listing.bytes(page)?).into()))
            }
            (_, Supply::Coming) => Answer::NotYet,
            (_, Supply::None) => Answer::Never,
            (Wanted::Cached, Supply::Stock(stock)) if stock.is_earlier() => in_memory(Vec::new()),
            (Wanted::Cached, _) => Answer::Never,
            (Wanted::Piece(piece), Supply::Stock(stock)) => self.piece(source, piece, stock),
            (Wanted::StandIn(piece), Supply::Stock(stock)) => {
                let (found, (queue, ever)) =
                    (self.piece(source, piece, stock), &mut *lock(&offer.asked));
                if matches!(found, Answer::NotYet) && ever.insert(piece) {
                    queue.push_back(piece);
                }
                found
            }
            (Wanted::Changes(page), Supply::Stock(stock)) => match stock.is_settled(page) {
                Some(true) => in_memory(
                    [vec![offer.is_direct.load(SeqCst).into()], stock.changes(page)].concat(),
                ),
                Some(false) => Answer::NotYet,
                None => Answer::Never,
            },
            (Wanted::File { entry, offset }, Supply::Stock(stock)) => {
                on_disk(move || Ok(Bytes::from(stock.file(entry, offset)?).into()))
            }
        }
    }

    fn piece(self: &Arc<Self>, source: usize, piece: usize, stock: Arc<Stock>) -> Answer<Found> {
        if let Some((_, content)) =
            lock(&self.recent).iter().find(|(which, _)| *which == (source, piece))
        {
            return Answer::Is(Found::InMemory(content.clone()));
        }
        if !stock.has(piece) {
            return if piece < stock.pieces.count() { Answer::NotYet } else { Answer::Never };
        }
        let offers = self.clone();
        on_disk(move || {
            let content = Content::from(Bytes::from(stock.piece(piece)?));
            offers.remember(source, piece, content.clone());
            Ok(content)
        })
    }
}

fn on_disk(load: impl FnOnce() -> Result<Content> + Send + 'static) -> Answer<Found> {
    Answer::Is(Found::OnDisk(Box::new(load)))
}
