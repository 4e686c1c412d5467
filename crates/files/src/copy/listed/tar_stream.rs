//! Writes a listed source as one tar, while many threads read its pieces ahead.

use std::io::{self, Read, Write};
use std::path::Path;

use bytes::{Buf, Bytes};
use crossbeam_channel::{Receiver, Sender, bounded};
use tar::{Builder, EntryType, Header};

use super::pieces::{self, Mark, Part, Pieces};
use super::source::SourceReader;
use crate::copy::control::Meter;
use crate::copy::listing::{Entry, EntryKind, Listing};
use crate::copy::{Control, Options, Report, problems};
use sstage_base::message::{Context, Problem, Result};

const PIECES_AT_ONCE: usize = 8;
const READS_IN_A_PIECE: usize = 16;

type Parts = Result<Vec<(Part, Bytes)>>;

/// The listing has `bytes` in its files. All entries are root's, and anyone may read them.
pub fn write_tar(
    listing: &Listing,
    bytes: u64,
    (options, control): (&Options, &Control),
    out: impl Write,
) -> Result<Report> {
    let (pieces, source) =
        (Pieces::cut(listing, bytes, 1)?, SourceReader::new(control, options.store.as_ref()));
    let (meter, mut tar) = (Meter::new(control, &()), Builder::new(out));
    let each_entry = |write: &mut dyn FnMut(&Entry) -> io::Result<()>| {
        let mut pages = (0..listing.pages()).map(|page| listing.page(page));
        pages.try_for_each(|page| page?.iter().try_for_each(&mut *write).map_err(failure))
    };
    each_entry(&mut |entry| match entry.kind {
        EntryKind::Directory if !entry.path.is_empty() => {
            tar.append_data(&mut header(entry, EntryType::Directory), entry.path(), io::empty())
        }
        _ => Ok(()),
    })?;
    std::thread::scope(|threads| {
        // The queue of answers bounds how far the readers get ahead.
        let ((ask, asked), (queue, queued)) =
            (bounded::<(usize, Sender<Parts>)>(0), bounded(PIECES_AT_ONCE));
        let (pieces, source) = (&pieces, &source);
        for asked in std::iter::repeat_n(asked, PIECES_AT_ONCE) {
            let read_all = move || {
                asked.iter().for_each(|(piece, answer)| {
                    _ = answer.send(read(listing, pieces, source, piece))
                })
            };
            std::thread::Builder::new().spawn_scoped(threads, read_all).doing("start a thread")?;
        }
        threads.spawn(move || {
            (0..pieces.count()).all(|piece| {
                let (answer, answered) = bounded(1);
                queue.send(answered).is_ok() && ask.send((piece, answer)).is_ok()
            })
        });
        let mut parts = InOrder { queued, parts: Vec::new().into_iter(), meter: &meter };
        while let Some((Part { entry, .. }, first)) = parts.next()? {
            let mut header = header(&entry, EntryType::Regular);
            header.set_size(entry.stat.size);
            let content = Content { left: first, parts: &mut parts }.take(entry.stat.size);
            tar.append_data(&mut header, entry.path(), content).map_err(failure)?;
            if pieces.is_big(&entry) && !source.is_as_listed(&entry) {
                return Err(problems::changing(entry.source.as_ref()));
            }
            meter.count_file();
        }
        Ok(())
    })?;
    each_entry(&mut |entry| match &entry.kind {
        EntryKind::Link(target) => {
            tar.append_link(&mut header(entry, EntryType::Symlink), entry.path(), target)
        }
        EntryKind::HardLink(first) => {
            meter.count_file();
            meter.count_bytes(entry.stat.size);
            tar.append_link(&mut header(entry, EntryType::Link), entry.path(), first)
        }
        _ => Ok(()),
    })?;
    tar.into_inner().and_then(|mut out| out.flush()).map_err(failure)?;
    Ok(meter.into_report())
}

fn failure(error: io::Error) -> Problem {
    error.downcast().unwrap_or_else(|error| Problem::io("write the image", error))
}

fn header(entry: &Entry, kind: EntryType) -> Header {
    let (mut header, stat) = (Header::new_gnu(), entry.stat.full());
    let is_entered_or_run = kind == EntryType::Directory || stat.st_mode & 0o100 != 0;
    header.set_entry_type(kind);
    header.set_mode(stat.st_mode & 0o777 | if is_entered_or_run { 0o555 } else { 0o444 });
    header.set_mtime(stat.st_mtime.max(0) as u64);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn read(listing: &Listing, pieces: &Pieces, source: &SourceReader, piece: usize) -> Parts {
    let parts = pieces.parts(listing, piece)?;
    // Holes count as sent, so every part lies at its full length.
    let mut bytes = Bytes::from(pieces::encode(&parts, READS_IN_A_PIECE, |part, content| {
        match source.read(part, pieces.is_big(&part.entry), content)? {
            Mark::Changed => Err(problems::changing(Path::new(&part.entry.source))),
            Mark::Sent | Mark::Zeros => Ok(Mark::Sent),
        }
    })?);
    bytes.advance(parts.len());
    Ok(parts
        .into_iter()
        .map(|part| (bytes.split_to(part.length()), part))
        .map(|(content, part)| (part, content))
        .collect())
}

struct InOrder<'a> {
    queued: Receiver<Receiver<Parts>>,
    parts: std::vec::IntoIter<(Part, Bytes)>,
    meter: &'a Meter<'a>,
}

impl InOrder<'_> {
    fn next(&mut self) -> Result<Option<(Part, Bytes)>> {
        if self.parts.len() == 0
            && let Ok(answered) = self.queued.recv()
        {
            self.parts = answered
                .recv()
                .map_err(|_| Problem::new("internal error: a reader is gone"))??
                .into_iter();
        }
        Ok(self.parts.next().inspect(|(_, content)| self.meter.count_bytes(content.len() as u64)))
    }
}

/// One file's bytes, which for a big one go on in the next pieces.
struct Content<'p, 'a> {
    left: Bytes,
    parts: &'p mut InOrder<'a>,
}

impl Read for Content<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.is_empty() {
            self.left =
                self.parts.next().map_err(io::Error::other)?.ok_or(io::ErrorKind::UnexpectedEof)?.1;
        }
        (&mut self.left).reader().read(buffer)
    }
}
