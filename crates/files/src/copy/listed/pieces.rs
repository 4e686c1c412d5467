//! Cuts a listing into pieces, and says how a piece's bytes are laid out.
//!
//! A piece is a run of small files, or a range of a big one. Its bytes are a [`Mark`] for each
//! file, and then the content of those that are marked as sent.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::copy::BLOCK;
use crate::copy::listing::{Entry, EntryKind, Listing, PAGE_ENTRIES};
use crate::copy::read::CHUNK;
use crate::copy::share::Loads;
use sstage_base::message::{Problem, Result};

/// Enough that reading, sending and writing overlap for most of the time.
const PIECES_FOR_EACH_NODE: u64 = 32;
const SHORTEST_RUN: u64 = 256 << 10;
pub const LONGEST: u64 = 4 * CHUNK;
/// It bounds memory, and allows 128 TiB.
const MAX_PIECES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct Piece {
    /// The number of its first entry, where each page counts as full.
    pub first: usize,
    pub entries: u16,
    pub offset: u64,
    pub owner: u32,
}

pub struct Pieces {
    all: Vec<Piece>,
    /// A larger file is big, and cut into ranges of this length.
    range_bytes: u64,
    pages_with_big_files: BTreeSet<usize>,
}

/// What a piece holds of one file.
pub struct Part {
    pub number: usize,
    pub entry: Entry,
    pub range: Range<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Sent,
    Zeros,
    /// The file is no longer as it was listed.
    Changed,
}

impl Pieces {
    /// The listing has `bytes` in its files. Each of `nodes` comes to own about as much.
    pub fn cut(listing: &Listing, bytes: u64, nodes: usize) -> Result<Self> {
        let run_bytes = (bytes / PIECES_FOR_EACH_NODE / nodes as u64).clamp(SHORTEST_RUN, LONGEST);
        // Shorter ranges would mean more requests to the source than one node makes.
        let range_bytes = run_bytes.next_multiple_of(CHUNK);
        let (mut all, mut loads) = (Vec::new(), Loads::new(nodes));
        // Of many small sources, not all fall to the first node.
        let turn = (listing.digest() % nodes as u64) as usize;
        let mut add = |entries: Range<usize>, offset, weight| {
            let owner = ((loads.add(weight) + turn) % nodes) as u32;
            all.push(Piece { first: entries.start, entries: entries.len() as u16, offset, owner });
            let cause = || Problem::new("the source is too large to be passed between nodes");
            if all.len() > MAX_PIECES { Err(cause()) } else { Ok(()) }
        };
        let mut pages_with_big_files = BTreeSet::new();
        for page in 0..listing.pages() {
            let (mut run, mut weight) = (0..0, 0);
            for (number, entry) in
                numbered(listing, page)?.filter(|(_, entry)| entry.kind == EntryKind::File)
            {
                let size = entry.stat.size;
                if weight > 0 && weight + size > run_bytes {
                    add(run.clone(), 0, std::mem::take(&mut weight))?;
                }
                if size > range_bytes {
                    pages_with_big_files.insert(page);
                    for offset in (0..size).step_by(range_bytes as usize) {
                        add(number..number + 1, offset, range_bytes.min(size - offset))?;
                    }
                } else {
                    run = if weight == 0 { number } else { run.start }..number + 1;
                    weight += size + BLOCK;
                }
            }
            if weight > 0 {
                add(run, 0, weight)?;
            }
        }
        Ok(Self { all, range_bytes, pages_with_big_files })
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The node that is first to be asked for it, and reads it from the source.
    pub fn owner(&self, piece: usize) -> Option<usize> {
        self.all.get(piece).map(|piece| piece.owner as usize)
    }

    pub(super) fn entries(&self, piece: usize) -> Range<usize> {
        let Piece { first, entries, .. } = self.all[piece];
        first..first + usize::from(entries)
    }

    /// How many pieces hold a part of this file.
    pub(super) fn ranges_of(&self, entry: &Entry) -> u64 {
        entry.stat.size.div_ceil(self.range_bytes).max(1)
    }

    pub(super) fn is_big(&self, entry: &Entry) -> bool {
        self.ranges_of(entry) > 1
    }

    pub(super) fn has_big_files(&self, page: usize) -> bool {
        self.pages_with_big_files.contains(&page)
    }

    /// The piece that holds this byte of this entry.
    pub(super) fn holding(&self, number: usize, offset: u64) -> usize {
        self.all
            .partition_point(|piece| (piece.first, piece.offset) <= (number, offset))
            .saturating_sub(1)
    }

    pub(super) fn parts(&self, listing: &Listing, piece: usize) -> Result<Vec<Part>> {
        let (wanted, offset) = (self.entries(piece), self.all[piece].offset);
        let page = listing.shared_page(wanted.start / PAGE_ENTRIES)?;
        let entries =
            wanted.filter_map(|number| Some((number, page.get(number % PAGE_ENTRIES)?.clone())));
        let files = entries.filter(|(_, entry)| entry.kind == EntryKind::File);
        let part = |(number, entry): (usize, Entry)| {
            let range = offset..entry.stat.size.min(offset + self.range_bytes);
            Part { number, entry, range }
        };
        Ok(files.map(part).collect())
    }
}

pub fn numbered(
    listing: &Listing,
    page: usize,
) -> Result<impl Iterator<Item = (usize, Entry)> + use<>> {
    Ok((page * PAGE_ENTRIES..).zip(listing.page(page)?))
}

impl Part {
    pub fn length(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

/// Has `fill` put each part into its place, on up to `threads` threads, and returns the piece.
pub fn encode(
    parts: &[Part],
    threads: usize,
    fill: impl Fn(&Part, &mut [u8]) -> Result<Mark> + Sync,
) -> Result<Vec<u8>> {
    let mut bytes = vec![0; parts.len() + parts.iter().map(Part::length).sum::<usize>()];
    let (marks, mut content) = bytes.split_at_mut(parts.len());
    let places: Vec<_> = (marks.iter_mut().zip(parts))
        .map(|(mark, part)| {
            std::sync::Mutex::new((
                mark,
                content.split_off_mut(..part.length()).unwrap_or_default(),
            ))
        })
        .collect();
    crate::copy::side_by_side(&places, threads, |index, place| {
        let (mark, content) = &mut *crate::walk::lock(place);
        fill(&parts[index], content).map(|found| **mark = found as u8)
    })?;
    let (mut from, mut to) = (parts.len(), parts.len());
    for (index, part) in parts.iter().enumerate() {
        if bytes[index] == Mark::Sent as u8 {
            if from != to {
                bytes.copy_within(from..from + part.length(), to);
            }
            to += part.length();
        }
        from += part.length();
    }
    bytes.truncate(to);
    Ok(bytes)
}

/// Each part's mark and content. `None` if `bytes` are not those of this piece.
pub fn decode<'a>(parts: &[Part], bytes: &'a [u8]) -> Option<Vec<(Mark, &'a [u8])>> {
    let (marks, mut content) = bytes.split_at_checked(parts.len())?;
    let next = |(&mark, part): (&u8, &Part)| {
        let mark = *[Mark::Sent, Mark::Zeros, Mark::Changed].get(usize::from(mark))?;
        Some((mark, content.split_off(..if mark == Mark::Sent { part.length() } else { 0 })?))
    };
    let decoded = marks.iter().zip(parts).map(next).collect::<Option<_>>()?;
    content.is_empty().then_some(decoded)
}
