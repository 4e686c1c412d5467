//! What a node has of a listed copy so far, and so can hand to others.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{Mode, fstat};

use super::pieces::{self, LONGEST, Mark, Part, Pieces};
use crate::copy::listing::{Entry, Listing, PAGE_ENTRIES, Stat};
use crate::copy::looks_sparse;
use crate::walk::lock;
use sstage_base::message::{Context, Problem, Result};
use sstage_sys::path_of;

/// What became of a file that is not as it was listed.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum Change {
    /// This node has no version of it yet.
    Unread,
    Now(Stat),
    Gone,
}

pub struct Stock {
    pub listing: Arc<Listing>,
    pub pieces: Pieces,
    /// The copy is `name` in `dir`, or with no name `dir` itself.
    dir: OwnedFd,
    name: PathBuf,
    /// It was whole before the listing was made, so a file may differ from that.
    is_earlier: bool,
    held: Vec<AtomicBool>,
    /// The pages whose changes are all known.
    settled: Vec<AtomicBool>,
    pub(super) changes: Mutex<BTreeMap<usize, Change>>,
}

impl Stock {
    pub(super) fn empty(
        listing: Arc<Listing>,
        pieces: Pieces,
        dir: OwnedFd,
        name: PathBuf,
    ) -> Self {
        let flags = |count| std::iter::repeat_with(AtomicBool::default).take(count).collect();
        let (held, settled) = (flags(pieces.count()), flags(listing.pages()));
        Self {
            listing,
            pieces,
            dir,
            name,
            is_earlier: false,
            held,
            settled,
            changes: Mutex::default(),
        }
    }

    /// Of a whole copy at `top`, such as one in the cache.
    pub fn whole(listing: Arc<Listing>, pieces: Pieces, top: OwnedFd) -> Self {
        let stock = Self { is_earlier: true, ..Self::empty(listing, pieces, top, PathBuf::new()) };
        (0..stock.pieces.count()).for_each(|piece| stock.hold(piece));
        stock
    }

    /// Whether it was made by [`Stock::whole`].
    pub fn is_earlier(&self) -> bool {
        self.is_earlier
    }

    pub fn has(&self, piece: usize) -> bool {
        self.held.get(piece).is_some_and(|held| held.load(Ordering::Acquire))
    }

    pub(super) fn hold(&self, piece: usize) {
        self.held[piece].store(true, Ordering::Release);
    }

    /// `None` if that page never will be, since this node does not look at the source.
    pub fn is_settled(&self, page: usize) -> Option<bool> {
        self.settled
            .get(page)
            .filter(|_| !self.is_earlier)
            .map(|settled| settled.load(Ordering::Acquire))
    }

    pub(super) fn settle(&self, page: usize) {
        self.settled[page].store(true, Ordering::Release);
    }

    /// The bytes of a piece that it has.
    pub fn piece(&self, piece: usize) -> Result<Vec<u8>> {
        let parts = self.pieces.parts(&self.listing, piece)?;
        pieces::encode(&parts, 1, |part, content| {
            let read = self.read(part, content);
            // This comes second, as the file may be replaced while it is read.
            if lock(&self.changes).contains_key(&part.number) { Ok(Mark::Changed) } else { read }
        })
    }

    pub(super) fn read(&self, part: &Part, content: &mut [u8]) -> Result<Mark> {
        let (file, listed) = (self.open(&part.entry)?, part.entry.stat);
        let version = |stat: Stat| stat.version(Path::new(""));
        if self.is_earlier
            && version((&fstat(&file).doing("read scratch")?).into()) != version(listed)
        {
            return Err(Problem::new("the cache has another version of a file"));
        }
        file.read_exact_at(content, part.range.start).doing("read scratch")?;
        Ok(mark_of(&part.entry, content))
    }

    /// The changes in a settled page.
    pub fn changes(&self, page: usize) -> Vec<u8> {
        postcard::to_stdvec(&self.changes_in(page)).unwrap_or_default()
    }

    pub(super) fn changes_in(&self, page: usize) -> BTreeMap<usize, Change> {
        let changes = lock(&self.changes);
        changes
            .range(page * PAGE_ENTRIES..(page + 1) * PAGE_ENTRIES)
            .map(|(number, change)| (*number, *change))
            .collect()
    }

    /// The bytes from `offset` on of a file in a settled page, as far as one answer goes.
    pub fn file(&self, number: usize, offset: u64) -> Result<Vec<u8>> {
        let page = self.listing.page(number / PAGE_ENTRIES)?;
        let entry =
            page.get(number % PAGE_ENTRIES).ok_or_else(|| Problem::new("there is no such file"))?;
        let file = self.open(entry)?;
        let left = file.metadata().doing("read scratch")?.len().saturating_sub(offset);
        let mut bytes = vec![0; left.min(LONGEST) as usize];
        file.read_exact_at(&mut bytes, offset).doing("read scratch").map(|()| bytes)
    }

    /// Where the entry's copy is, for as long as this lives.
    pub(super) fn path_of(&self, entry: &Entry) -> PathBuf {
        path_of(&self.dir).iter().chain(&self.name).chain(entry.path()).collect()
    }

    fn open(&self, entry: &Entry) -> Result<File> {
        let below: PathBuf = self.name.iter().chain(entry.path()).collect();
        let path = if below.as_os_str().is_empty() { path_of(&self.dir) } else { below };
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        openat(self.dir.as_fd(), &path, flags, Mode::empty()).map(File::from).doing("read scratch")
    }
}

/// The holes of a sparse file need not travel.
pub(super) fn mark_of(entry: &Entry, content: &[u8]) -> Mark {
    let is_hole = looks_sparse(&entry.stat.full()) && content.iter().all(|byte| *byte == 0);
    if is_hole { Mark::Zeros } else { Mark::Sent }
}
