//! Reads pieces from the source, as long as their files are as they were listed.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use nix::errno::Errno;

use super::pieces::{Mark, Part};
use super::stock::mark_of;
use crate::copy::buffers::Buffers;
use crate::copy::listing::{Entry, unsound};
use crate::copy::read::{CHUNK, SourceFile};
use crate::copy::{BLOCK, Control, file, looks_sparse, problems, side_by_side};
use crate::objects::Store;
use crate::walk::lock;
use sstage_base::message::Result;

/// A big file stays open from one range to the next, as each opening is a request.
const KEPT_OPEN: usize = 16;

type Opened = Arc<OnceLock<Result<Option<SourceFile>>>>;

pub struct SourceReader<'a> {
    control: &'a Control,
    /// Where the source is a URL.
    pub store: Option<&'a Store>,
    buffers: Buffers,
    open: Mutex<VecDeque<(usize, Opened)>>,
    /// That of the first file, since asking for a file's own is a request.
    device: OnceLock<Arc<crate::copy::read::Device>>,
    pub bytes: AtomicU64,
}

impl<'a> SourceReader<'a> {
    pub fn new(control: &'a Control, store: Option<&'a Store>) -> Self {
        let (buffers, open, device, bytes) = Default::default();
        Self { control, store, buffers, open, device, bytes }
    }

    /// A big file is not checked afterwards. One node does that once, when all ranges are read.
    pub fn read(&self, part: &Part, is_big: bool, content: &mut [u8]) -> Result<Mark> {
        if let Some(store) = self.store {
            return self.read_object(store, part, content);
        }
        let opened = if is_big { self.kept_open(part.number) } else { Opened::default() };
        let opened =
            opened.get_or_init(|| self.open(&part.entry)).as_ref().map_err(Clone::clone)?;
        let Some(file) = opened else { return Ok(Mark::Changed) };
        let is_sparse = is_big && looks_sparse(&file.stat);
        if is_sparse && file.next_data(part.range.start) >= part.range.end {
            return Ok(Mark::Zeros);
        }
        let chunks: Vec<_> = content.chunks_mut(CHUNK as usize).map(Mutex::new).collect();
        let read = side_by_side(&chunks, chunks.len(), |index, chunk| {
            self.read_chunk(
                file,
                &part.entry,
                part.range.start + index as u64 * CHUNK,
                &mut lock(chunk),
            )
        });
        match read {
            Err(problem) if problem.errno.is_none() || problem.is(Errno::ESTALE) => {
                Ok(Mark::Changed)
            }
            Err(problem) => Err(problem),
            Ok(()) if !is_big && self.control.request(|| file.unchanged()) != Ok(true) => {
                Ok(Mark::Changed)
            }
            Ok(()) => Ok(mark_of(&part.entry, content)),
        }
    }

    /// The store gives only the version that was listed.
    fn read_object(&self, store: &Store, part: &Part, content: &mut [u8]) -> Result<Mark> {
        let (key, version) = part.entry.object.as_ref().ok_or_else(unsound)?;
        let (is_empty, mut left) = (content.is_empty(), &mut *content);
        let take = |bytes: &[u8]| {
            self.control.throttle(bytes.len() as u64);
            self.bytes.fetch_add(bytes.len() as u64, Relaxed);
            left.split_off_mut(..bytes.len()).ok_or_else(unsound)?.copy_from_slice(bytes);
            Ok(())
        };
        let range = Some(part.range.clone());
        let is_same =
            is_empty || self.control.request(|| store.read((key, version), range, take))?;
        Ok(if is_same && left.is_empty() { Mark::Sent } else { Mark::Changed })
    }

    fn read_chunk(
        &self,
        file: &SourceFile,
        entry: &Entry,
        offset: u64,
        chunk: &mut [u8],
    ) -> Result<()> {
        let (length, source) = (chunk.len(), Path::new(&entry.source));
        // Asking for more than is left shows whether the file has grown.
        let asked = (length + 1).next_multiple_of(BLOCK as usize).min(CHUNK as usize);
        self.control.throttle(length as u64);
        self.buffers.lend(asked, |buffer| {
            let read = self.control.request(|| file.read(buffer, offset, length));
            let read = read.map_err(|errno| problems::reading(source, errno))?;
            self.bytes.fetch_add(read as u64, Relaxed);
            if read < length || offset + read as u64 > entry.stat.size {
                return Err(problems::changing(source));
            }
            chunk.copy_from_slice(&buffer[..length]);
            Ok(())
        })
    }

    fn kept_open(&self, number: usize) -> Opened {
        let mut open = lock(&self.open);
        if let Some((_, opened)) = open.iter().find(|(known, _)| *known == number) {
            return opened.clone();
        }
        open.truncate(KEPT_OPEN - 1);
        open.push_front((number, Opened::default()));
        open[0].1.clone()
    }

    /// `None` if it is gone or has changed.
    fn open(&self, entry: &Entry) -> Result<Option<SourceFile>> {
        let source = Path::new(&entry.source);
        match self.control.request(|| SourceFile::open_like(source, self.device.get())) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ESTALE) => Ok(None),
            Err(errno) => Err(problems::reading(source, errno)),
            Ok(file) => {
                self.device.get_or_init(|| file.device.clone());
                file::await_next_clock_tick(&file.stat);
                Ok(entry.stat.is_same_file(&(&file.stat).into()).then_some(file))
            }
        }
    }

    /// Asks the server, and not the client's cache.
    pub fn is_as_listed(&self, entry: &Entry) -> bool {
        let ask = || {
            let file = SourceFile::open_like(entry.source.as_ref(), self.device.get())?;
            Ok::<_, Errno>(entry.stat.is_same_file(&(&file.stat).into()) && file.unchanged()?)
        };
        self.store.is_some() || self.control.request(ask) == Ok(true)
    }
}
