//! Reads archive files from shared storage, many ranges at a time and ahead of their use.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};

use super::stream::{ALIGNMENT, CHUNK, Chunks, Stream};
use crate::copy::control::Meter;
use crate::copy::{FileStat, problems, read, size};
use sstage_base::message::{Problem, Result, shown};

/// Chunks asked for but not yet used, shared out among all streams. Also the number of readers.
pub const READ_AHEAD: usize = 24;

/// What the readers of all archives share.
pub struct ReadContext<'a> {
    pub meter: &'a Meter<'a>,
    pub buffers: Chunks,
    streams: AtomicUsize,
}

impl<'a> ReadContext<'a> {
    pub fn new(meter: &'a Meter<'a>) -> Self {
        Self { meter, buffers: Chunks::new(), streams: AtomicUsize::new(0) }
    }
}

/// Local copies of the archives, which are still being written, and are read in their place.
pub trait Arriving: Sync {
    fn path(&self, archive: usize) -> PathBuf;
    /// Returns once the bytes from `first` to `last` are there.
    fn wait_for(&self, archive: usize, first: u64, last: u64) -> Result<()>;
}

pub struct ReadRequest<'a> {
    file: Arc<File<'a>>,
    offset: u64,
    reply: Sender<io::Result<Bytes>>,
}

/// The loop of a reader thread.
pub fn serve(requests: Receiver<ReadRequest>) {
    for ReadRequest { file, offset, reply } in requests {
        let _ = reply.send(file.read(offset, CHUNK));
    }
}

struct File<'a> {
    path: &'a Path,
    opened: read::SourceFile,
    arriving: Option<(&'a dyn Arriving, usize)>,
    context: &'a ReadContext<'a>,
    /// The bytes counted as progress.
    used: AtomicU64,
}

impl File<'_> {
    /// `length` bytes from `offset`, or up to the end. Both must be aligned.
    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let wanted = size(&self.opened.stat).saturating_sub(offset).min(length as u64) as usize;
        let control = self.context.meter.control;
        match self.arriving {
            Some((arriving, archive)) => {
                let last = offset + (wanted as u64).saturating_sub(1);
                arriving.wait_for(archive, offset, last).map_err(io::Error::other)?;
            }
            None => control.throttle(wanted as u64),
        }
        self.context.buffers.chunk(|buffer| {
            let buffer = &mut buffer[..wanted.next_multiple_of(ALIGNMENT)];
            let mut read = || self.opened.read(buffer, offset, wanted);
            match if self.arriving.is_some() { read() } else { control.request(read) } {
                Ok(read) if read >= wanted => Ok(wanted),
                Ok(_) => Err(io::Error::other(changed())),
                Err(errno) => Err(io::Error::other(problems::reading(self.path, errno))),
            }
        })
    }

    /// Progress is the part of the archive that has been used, as only its size is known ahead.
    fn count_used(&self, bytes: u64) {
        let size = size(&self.opened.stat);
        let left = size.saturating_sub(self.used.fetch_add(bytes, Relaxed));
        self.context.meter.count_bytes(bytes.min(left));
    }
}

fn changed() -> Problem {
    Problem::new("it changed while it was read").hint("wait until whatever writes it has finished")
}

pub fn require_file(path: &Path, stat: &FileStat) -> Result<()> {
    if stat.st_mode & libc::S_IFMT == libc::S_IFREG {
        return Ok(());
    }
    Err(Problem::new(format!("{} is not a file", shown(path)))
        .hint("to unpack the archives in a directory, write DIR/*.tar"))
}

/// An open archive.
#[derive(Clone)]
pub struct ArchiveFile<'a> {
    file: Arc<File<'a>>,
    readers: Sender<ReadRequest<'a>>,
}

impl<'a> ArchiveFile<'a> {
    pub fn open(
        path: &'a Path,
        arriving: Option<(&'a dyn Arriving, usize)>,
        context: &'a ReadContext,
        readers: Sender<ReadRequest<'a>>,
    ) -> Result<Self> {
        let opened = match arriving {
            Some((arriving, archive)) => {
                arriving.wait_for(archive, 0, 0)?;
                read::SourceFile::open(&arriving.path(archive))
            }
            None => context.meter.control.request(|| read::SourceFile::open(path)),
        };
        let opened = opened.map_err(|errno| problems::reading(path, errno))?;
        require_file(path, &opened.stat)?;
        Ok(Self {
            file: Arc::new(File { path, opened, arriving, context, used: 0.into() }),
            readers,
        })
    }

    pub fn size(&self) -> u64 {
        size(self.stat())
    }

    pub fn stat(&self) -> &FileStat {
        &self.file.opened.stat
    }

    pub fn context(&self) -> &'a ReadContext<'a> {
        self.file.context
    }

    pub fn stream_from(&self, offset: u64) -> Stream<'a> {
        self.context().streams.fetch_add(1, Relaxed);
        let unwanted = (offset % ALIGNMENT as u64) as usize;
        let next = if offset < self.size() { offset - unwanted as u64 } else { self.size() };
        let input = self.clone();
        Stream::new(ReadAhead { input, next, unwanted, window: 1, asked: VecDeque::new() })
    }

    pub fn require_unchanged(&self) -> Result<()> {
        // Whoever brings its pieces checks the source.
        if self.file.arriving.is_some() {
            return Ok(());
        }
        match self.context().meter.control.request(|| self.file.opened.unchanged()) {
            Ok(true) => Ok(()),
            Ok(false) => Err(changed()),
            Err(errno) => Err(problems::reading(self.file.path, errno)),
        }
    }

    pub fn count_as_done(&self) {
        self.file.count_used(self.size());
        self.context().meter.count_file();
    }
}

impl rawzip::ReaderAt for ArchiveFile<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let unwanted = (offset % ALIGNMENT as u64) as usize;
        let length = (unwanted + buffer.len()).next_multiple_of(ALIGNMENT).min(CHUNK);
        let chunk = self.file.read(offset - unwanted as u64, length)?;
        io::Read::read(&mut chunk.get(unwanted..).unwrap_or_default(), buffer)
    }
}

struct ReadAhead<'a> {
    input: ArchiveFile<'a>,
    next: u64,
    /// What the first chunk holds before the stream's start.
    unwanted: usize,
    /// Starts small, since a stream may be wanted for a few bytes only.
    window: usize,
    asked: VecDeque<Receiver<io::Result<Bytes>>>,
}

impl Iterator for ReadAhead<'_> {
    type Item = io::Result<Bytes>;

    fn next(&mut self) -> Option<Self::Item> {
        let ArchiveFile { file, readers } = &self.input;
        while self.asked.len() < self.window && self.next < self.input.size() {
            let (reply, answer) = crossbeam_channel::bounded(1);
            let request = ReadRequest { file: file.clone(), offset: self.next, reply };
            readers.send(request).expect("the readers outlive the streams");
            self.asked.push_back(answer);
            self.next += CHUNK as u64;
        }
        let share = READ_AHEAD / file.context.streams.load(Relaxed);
        self.window = (self.window * 2).min(share.max(2));
        let chunk = self.asked.pop_front()?.recv().expect("a reader answers each request");
        let chunk = chunk.map(|chunk| chunk.slice(std::mem::take(&mut self.unwanted)..));
        Some(chunk.inspect(|chunk| file.count_used(chunk.len() as u64)))
    }
}

impl Drop for ReadAhead<'_> {
    fn drop(&mut self) {
        self.input.context().streams.fetch_sub(1, Relaxed);
    }
}
