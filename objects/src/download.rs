//! Passes an object's bytes to the caller, and goes on from where a connection broke.

use std::cell::{Cell, RefCell};
use std::io::{IoSlice, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use futures_util::StreamExt;

use crate::content::{Content, Wanted};
use crate::failure::{Attempt, Failure};
use crate::retry::retried;
use crate::source::Source;
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored;
use sstage_files::objects::messages::{Chunk, MAX_CHUNK};

/// Smaller pieces are gathered, as each message costs both ends system calls.
const WORTH_SENDING: usize = 96 << 10;
/// The caller takes a long pause for a stall.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

struct Output<'a> {
    socket: &'a UnixStream,
    gathered: Vec<u8>,
    last_sent: Instant,
}

impl Output<'_> {
    fn add(&mut self, piece: &[u8]) -> Result<()> {
        for piece in piece.chunks(MAX_CHUNK - WORTH_SENDING) {
            if self.gathered.len() + piece.len() >= WORTH_SENDING
                || self.last_sent.elapsed() > LONGEST_HOLD
            {
                self.send(piece, None)?;
            } else {
                self.gathered.extend_from_slice(piece);
            }
        }
        Ok(())
    }

    /// Sends what is gathered, `piece` and `last` in one call.
    fn send(&mut self, piece: &[u8], last: Option<Chunk>) -> Result<()> {
        let line = |chunk: Option<Chunk>| {
            chunk.map_or(String::new(), |chunk| stored::json(&Result::<_>::Ok(chunk)) + "\n")
        };
        let length = self.gathered.len() + piece.len();
        let (before, after) = (line((length > 0).then_some(Chunk::Bytes(length))), line(last));
        let mut parts =
            [before.as_bytes(), &self.gathered, piece, after.as_bytes()].map(IoSlice::new);
        let mut left = &mut parts[..];
        while !left.is_empty() {
            let sent = self.socket.write_vectored(left).doing("answer the caller")?;
            IoSlice::advance_slices(&mut left, sent);
        }
        self.gathered.clear();
        self.last_sent = Instant::now();
        Ok(())
    }
}

struct Download<'a> {
    source: &'a Source,
    key: &'a str,
    version: RefCell<String>,
    /// The next byte that the caller needs.
    next: Cell<u64>,
    end: Option<u64>,
    output: RefCell<Output<'a>>,
}

/// Sends every message but that of a failure.
pub async fn download(
    source: &Source,
    (key, version): (&str, String),
    range: Option<Range<u64>>,
    socket: &UnixStream,
) -> Attempt<()> {
    let mut output = Output { socket, gathered: Vec::new(), last_sent: Instant::now() };
    if range.as_ref().is_some_and(Range::is_empty) {
        // HTTP has no empty range.
        let found = source.head(key).await?;
        let is_same = found.is_some_and(|found| version.is_empty() || found.version == version);
        return Ok(output.send(&[], Some(if is_same { Chunk::End } else { Chunk::Changed }))?);
    }
    let (start, end) = range.map_or((0, None), |range| (range.start, Some(range.end)));
    let (version, next, output) = (version.into(), start.into(), output.into());
    let download = Download { source, key, version, next, end, output };
    loop {
        if let Some(last) = retried(|| download.attempt()).await? {
            return Ok(download.output.borrow_mut().send(&[], Some(last))?);
        }
    }
}

impl Download<'_> {
    /// `None` if it got further but not to the end, so that the retries are counted afresh.
    async fn attempt(&self) -> Attempt<Option<Chunk>> {
        let (version, start) = (self.version.borrow().clone(), self.next.get());
        let wanted = Wanted { key: self.key, version: &version, start, end: self.end };
        let is_wanted = |content: &Content| {
            (version.is_empty() || content.version == version)
                && content.size.is_none_or(|size| self.end.unwrap_or(start) <= size)
        };
        let Some(content) = self.source.get(wanted).await?.filter(is_wanted) else {
            return Ok(Some(Chunk::Changed));
        };
        let has_version = !content.version.is_empty();
        self.version.replace(content.version.clone());
        match self.pass_on(content).await {
            Ok(()) => Ok(Some(Chunk::End)),
            Err(Failure::Broken { why }) if self.next.get() > start && !has_version => {
                let cause =
                    format!("the connection broke ({why}), and the server tells no version");
                Err(Problem::new(cause).hint("try again; to resume, it must send an ETag").into())
            }
            Err(Failure::Broken { .. }) if self.next.get() > start => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    async fn pass_on(&self, content: Content) -> Attempt<()> {
        let Content { start: mut at, size, mut body, .. } = content;
        if at > self.next.get() {
            let problem = Problem::new("the server sent another range than was asked for");
            return Err(problem.hint("check the server, and any proxy before it").into());
        }
        let end = self.end.or(size);
        // The body is read to its end where that is due, so that the connection can be used again.
        while at <= end.unwrap_or(u64::MAX) {
            let piece = match body.next().await {
                Some(Err(_)) if Some(at) == end => break,
                Some(piece) => piece?,
                None => break,
            };
            let within = |place: u64| place.saturating_sub(at).min(piece.len() as u64) as usize;
            let needed = &piece[within(self.next.get())..within(end.unwrap_or(u64::MAX))];
            self.output.borrow_mut().add(needed)?;
            self.next.set(self.next.get() + needed.len() as u64);
            at += piece.len() as u64;
        }
        match end {
            Some(end) if at < end => Err(Failure::Broken { why: "the answer ended early".into() }),
            _ => Ok(()),
        }
    }
}
