//! Reads archive files from shared storage, many ranges at a time and ahead of their use. The
//! parts of a split archive are read as one file.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};

use super::member::unreadable;
use super::stream::{ALIGNMENT, CHUNK, Chunks, Stream};
use crate::copy::control::Meter;
use crate::copy::listing::Stat;
use crate::copy::read::SourceFile;
use crate::copy::{FileStat, problems, size};
use crate::walk::{lock, most_threads, retry};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_sys::path_of;

/// Chunks asked for but not yet used, shared out among all streams. Also the number of readers.
pub const READ_AHEAD: usize = 24;
/// An archive may have more parts than a process may have descriptors.
const PARTS_KEPT_OPEN: usize = 2;

/// What the readers of all archives share.
pub struct ReadContext<'a> {
    /// Each file is known by its place in here.
    pub paths: &'a [PathBuf],
    arriving: Option<&'a dyn Arriving>,
    pub meter: &'a Meter<'a>,
    pub buffers: Chunks,
    streams: AtomicUsize,
}

impl<'a> ReadContext<'a> {
    pub fn new(
        paths: &'a [PathBuf],
        arriving: Option<&'a dyn Arriving>,
        meter: &'a Meter<'a>,
    ) -> Self {
        Self { paths, arriving, meter, buffers: Chunks::new(), streams: AtomicUsize::new(0) }
    }
}

/// Local copies of the archives, which are still being written, and are read in their place.
pub trait Arriving: Sync {
    fn path(&self, archive: usize) -> PathBuf;
    /// That of its source. It is known before any byte is there.
    fn stat(&self, archive: usize) -> Result<FileStat>;
    /// Returns once the bytes from `first` to `last` are there.
    fn wait_for(&self, archive: usize, first: u64, last: u64) -> Result<()>;
}

/// The way to the reader threads, which end with its last clone.
#[derive(Clone)]
pub struct Readers<'a> {
    pub context: &'a ReadContext<'a>,
    pub requests: Sender<ReadRequest<'a>>,
}

impl<'a> Readers<'a> {
    /// For files of which only ranges are read, and no stream.
    pub fn without_threads(context: &'a ReadContext<'a>) -> Self {
        Self { context, requests: crossbeam_channel::unbounded().0 }
    }
}

pub struct ReadRequest<'a> {
    file: Arc<File<'a>>,
    offset: u64,
    reply: Sender<io::Result<Bytes>>,
}

/// The loop of a reader thread.
pub fn serve(requests: Receiver<ReadRequest>) {
    for ReadRequest { file, offset, reply } in requests {
        let read = file.read(offset, u64::MAX);
        // Its descriptors must not outlast the archive.
        drop(file);
        let _ = reply.send(read);
    }
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    Source,
    Arriving(&'a dyn Arriving),
    /// A member of another archive, which has been counted and throttled as part of that.
    SetAside,
}

pub struct Part<'a> {
    pub path: &'a Path,
    pub stat: FileStat,
    /// Where it begins in the whole.
    pub start: u64,
    number: usize,
}

impl Part<'_> {
    fn end(&self) -> u64 {
        self.start.saturating_add(size(&self.stat))
    }
}

struct File<'a> {
    /// There is at least one.
    parts: Vec<Part<'a>>,
    /// The parts that were opened last, by their numbers.
    opened: Mutex<VecDeque<(usize, Arc<SourceFile>)>>,
    origin: Origin<'a>,
    context: &'a ReadContext<'a>,
    /// The bytes counted as progress.
    used: AtomicU64,
}

impl<'a> File<'a> {
    fn size(&self) -> u64 {
        self.parts.last().map_or(0, Part::end)
    }

    /// The part that holds `offset`, and where the chunk that begins there ends.
    fn chunk_at(&self, offset: u64) -> (&Part<'a>, u64) {
        let part = &self.parts[self.parts.partition_point(|part| part.end() <= offset)];
        let aligned = offset - (offset - part.start) % ALIGNMENT as u64;
        (part, part.end().min(aligned + CHUNK as u64))
    }

    fn request<T>(&self, call: impl FnOnce() -> T) -> T {
        match self.origin {
            Origin::Source => self.context.meter.control.request(call),
            _ => call(),
        }
    }

    fn open(&self, part: &Part) -> Result<Arc<SourceFile>> {
        if let Some((_, file)) = lock(&self.opened).iter().find(|(known, _)| *known == part.number)
        {
            return Ok(file.clone());
        }
        let file = self.request(|| match self.origin {
            Origin::Arriving(arriving) => SourceFile::open(&arriving.path(part.number)),
            _ => SourceFile::open(part.path),
        });
        let file = Arc::new(file.map_err(|errno| problems::reading(part.path, errno))?);
        let is_same = Stat::from(&part.stat).is_same_file(&Stat::from(&file.stat));
        if matches!(self.origin, Origin::Source) && !is_same {
            return Err(changed());
        }
        let mut opened = lock(&self.opened);
        opened.push_front((part.number, file.clone()));
        opened.truncate(PARTS_KEPT_OPEN);
        Ok(file)
    }

    /// The chunk at `offset`, which lies within the file, but no more than up to `until`.
    fn read(&self, offset: u64, until: u64) -> io::Result<Bytes> {
        let (part, end) = self.chunk_at(offset);
        let unwanted = ((offset - part.start) % ALIGNMENT as u64) as usize;
        let from = offset - part.start - unwanted as u64;
        let wanted = unwanted + (end.min(until) - offset) as usize;
        match self.origin {
            Origin::Source => self.context.meter.control.throttle(wanted as u64),
            Origin::Arriving(arriving) => {
                let last = from + wanted as u64 - 1;
                arriving.wait_for(part.number, from, last).map_err(io::Error::other)?;
            }
            Origin::SetAside => {}
        }
        let file = self.open(part).map_err(io::Error::other)?;
        let chunk = self.context.buffers.chunk(|buffer| {
            let buffer = &mut buffer[..wanted.next_multiple_of(ALIGNMENT)];
            match self.request(|| file.read(buffer, from, wanted)) {
                Ok(read) if read >= wanted => Ok(wanted),
                Ok(_) => Err(io::Error::other(changed())),
                Err(errno) => Err(io::Error::other(problems::reading(part.path, errno))),
            }
        })?;
        Ok(chunk.slice(unwanted..))
    }

    /// Progress is the part of the archive that has been used, as only its size is known ahead.
    fn count_used(&self, bytes: u64) {
        let left = self.size().saturating_sub(self.used.fetch_add(bytes, Relaxed));
        let is_progress = !matches!(self.origin, Origin::SetAside);
        self.context.meter.count_bytes(if is_progress { bytes.min(left) } else { 0 });
    }
}

fn changed() -> Problem {
    Problem::new("it changed while it was read").hint("wait until whatever writes it has finished")
}

fn require_file(path: &Path, stat: FileStat) -> Result<FileStat> {
    if stat.st_mode & libc::S_IFMT == libc::S_IFREG {
        return Ok(stat);
    }
    Err(Problem::new(format!("{} is not a file", shown(path)))
        .hint("to unpack the archives in a directory, write DIR/*.tar"))
}

/// Looks an archive up without opening it.
pub fn stat(path: &Path) -> Result<FileStat> {
    let stat = retry(|| nix::sys::stat::stat(path));
    require_file(path, stat.map_err(|errno| problems::reading(path, errno))?)
}

/// An open archive.
#[derive(Clone)]
pub struct ArchiveFile<'a> {
    file: Arc<File<'a>>,
    requests: Sender<ReadRequest<'a>>,
}

impl<'a> ArchiveFile<'a> {
    /// Opens the context's files with these numbers as one.
    pub fn open(numbers: &[usize], readers: &Readers<'a>) -> Result<Self> {
        let ReadContext { paths, arriving, meter, .. } = readers.context;
        let (mut parts, mut opened) = (Vec::new(), None);
        for &number in numbers {
            let path = &paths[number];
            let stat = match arriving {
                Some(arriving) => arriving.stat(number)?,
                None if parts.is_empty() => {
                    let file = meter.control.request(|| SourceFile::open(path));
                    let file = file.map_err(|errno| problems::reading(path, errno))?;
                    require_file(path, opened.insert(file).stat)?
                }
                None => meter.control.request(|| stat(path))?,
            };
            parts.push(Part { path, stat, start: parts.last().map_or(0, Part::end), number });
        }
        Ok(Self::new(parts, opened, arriving.map_or(Origin::Source, Origin::Arriving), readers))
    }

    pub fn set_aside(file: &std::fs::File, readers: &Readers<'a>) -> Result<Self> {
        let path = Path::new("the copy of a nested zip");
        let opened = SourceFile::open(&path_of(file)).on("read", path)?;
        let part = Part { path, stat: opened.stat, start: 0, number: 0 };
        Ok(Self::new(vec![part], Some(opened), Origin::SetAside, readers))
    }

    fn new(
        parts: Vec<Part<'a>>,
        first: Option<SourceFile>,
        origin: Origin<'a>,
        readers: &Readers<'a>,
    ) -> Self {
        let opened =
            Mutex::new(first.map(|file| (parts[0].number, file.into())).into_iter().collect());
        let file = File { parts, opened, origin, context: readers.context, used: 0.into() };
        Self { file: Arc::new(file), requests: readers.requests.clone() }
    }

    pub fn size(&self) -> u64 {
        self.file.size()
    }

    pub fn parts(&self) -> &[Part<'a>] {
        &self.file.parts
    }

    /// All from `offset` on, read ahead by the reader threads.
    pub fn stream_from(&self, offset: u64) -> Stream<'a> {
        self.file.context.streams.fetch_add(1, Relaxed);
        Stream::new(ReadAhead {
            input: self.clone(),
            next: offset,
            window: 1,
            asked: VecDeque::new(),
        })
    }

    /// The bytes up to `end` or the file's end, read only as they are needed, and by this thread.
    pub fn range(&self, mut offset: u64, end: u64) -> Stream<'_> {
        let end = end.min(self.size());
        Stream::new(std::iter::from_fn(move || {
            (offset < end)
                .then(|| self.file.read(offset, end).inspect(|it| offset += it.len() as u64))
        }))
    }

    /// Fewer than `length` only at the file's end.
    pub fn bytes_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        let mut range = self.range(offset, offset.saturating_add(length as u64));
        range.read_to_end(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    pub fn require_unchanged(&self) -> Result<()> {
        // Whoever brings its pieces checks the source.
        let Origin::Source = self.file.origin else { return Ok(()) };
        self.parts().iter().rev().try_for_each(|part| {
            let file = self.file.open(part)?;
            match self.file.request(|| file.unchanged()) {
                Ok(true) => Ok(()),
                Ok(false) => Err(changed()),
                Err(errno) => Err(problems::reading(part.path, errno)),
            }
        })
    }

    pub fn count_as_done(&self) {
        self.file.count_used(self.size());
        self.parts().iter().for_each(|_| self.file.context.meter.count_file());
    }
}

struct ReadAhead<'a> {
    input: ArchiveFile<'a>,
    next: u64,
    /// Starts small, since a stream may be wanted for a few bytes only.
    window: usize,
    asked: VecDeque<Receiver<io::Result<Bytes>>>,
}

impl Iterator for ReadAhead<'_> {
    type Item = io::Result<Bytes>;

    fn next(&mut self) -> Option<Self::Item> {
        let ArchiveFile { file, requests } = &self.input;
        while self.asked.len() < self.window && self.next < file.size() {
            let (reply, answer) = crossbeam_channel::bounded(1);
            let request = ReadRequest { file: file.clone(), offset: self.next, reply };
            requests.send(request).expect("the readers outlive the streams");
            self.asked.push_back(answer);
            self.next = file.chunk_at(self.next).1;
        }
        // Each reader may have to open another part.
        let most = if file.parts.len() > 1 { READ_AHEAD.min(most_threads()) } else { READ_AHEAD };
        self.window = (self.window * 2).min((most / file.context.streams.load(Relaxed)).max(2));
        let chunk = self.asked.pop_front()?.recv().expect("a reader answers each request");
        Some(chunk.inspect(|chunk| file.count_used(chunk.len() as u64)))
    }
}

impl Drop for ReadAhead<'_> {
    fn drop(&mut self) {
        self.input.file.context.streams.fetch_sub(1, Relaxed);
    }
}
