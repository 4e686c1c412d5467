//! Bytes that arrive in chunks and are handed on as slices of those chunks, without copying.

use std::io::{self, BufRead, Read};

use bytes::{Buf, Bytes};
use crossbeam_channel::{Receiver, Sender};

use crate::copy::{BLOCK, read};

pub const CHUNK: usize = read::CHUNK as usize;
/// What `O_DIRECT` asks of addresses, offsets and lengths.
pub const ALIGNMENT: usize = BLOCK as usize;

/// Chunk-sized buffers that come back for reuse, as fresh memory costs a page fault every 4 KiB.
pub struct Chunks {
    free: Receiver<Vec<u8>>,
    home: Sender<Vec<u8>>,
}

impl Chunks {
    pub fn new() -> Self {
        let (home, free) = crossbeam_channel::unbounded();
        Self { free, home }
    }

    /// A chunk written by `fill`, which returns its length.
    pub fn chunk(&self, fill: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<Bytes> {
        let mut memory = self.free.try_recv().unwrap_or_else(|_| vec![0; CHUNK + ALIGNMENT]);
        let start = memory.as_ptr().align_offset(ALIGNMENT);
        let length = fill(&mut memory[start..start + CHUNK])?;
        let lent = Bytes::from_owner(Lent { memory, home: self.home.clone() });
        let chunk = lent.slice(start..start + length);
        // Memory is bounded by counting bytes, so a few of them must not keep a whole buffer.
        Ok(if length < CHUNK / 4 { Bytes::copy_from_slice(&chunk) } else { chunk })
    }
}

struct Lent {
    memory: Vec<u8>,
    home: Sender<Vec<u8>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let _ = self.home.send(std::mem::take(&mut self.memory));
    }
}

pub struct Stream<'a> {
    chunks: Box<dyn Iterator<Item = io::Result<Bytes>> + Send + 'a>,
    current: Bytes,
    position: u64,
}

impl<'a> Stream<'a> {
    /// No chunk may be empty.
    pub fn new(chunks: impl Iterator<Item = io::Result<Bytes>> + Send + 'a) -> Self {
        Self { chunks: Box::new(chunks), current: Bytes::new(), position: 0 }
    }

    /// How many bytes have been taken.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// What comes next, without taking it: at least `least` bytes, unless the stream has fewer.
    pub fn peek(&mut self, least: usize) -> io::Result<&[u8]> {
        self.fill_buf()?;
        while (1..least).contains(&self.current.len()) {
            let Some(more) = self.chunks.next().transpose()? else { break };
            self.current = [&self.current[..], &more].concat().into();
        }
        Ok(&self.current)
    }

    /// The next `length` bytes, as a stream of their own.
    pub fn next_bytes(&mut self, mut length: u64) -> Stream<'_> {
        Stream::new(std::iter::from_fn(move || {
            (length > 0).then(|| self.piece(length).inspect(|piece| length -= piece.len() as u64))
        }))
    }

    /// At least one byte and at most `most`.
    pub fn piece(&mut self, most: u64) -> io::Result<Bytes> {
        let available = self.fill_buf()?.len() as u64;
        if available == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.position += available.min(most);
        Ok(self.current.split_to(available.min(most) as usize))
    }

    pub fn pieces(&mut self, length: u64) -> io::Result<Vec<Bytes>> {
        let (end, mut pieces) = (self.position + length, Vec::with_capacity(1));
        while self.position < end {
            pieces.push(self.piece(end - self.position)?);
        }
        Ok(pieces)
    }

    pub fn skip(&mut self, mut length: u64) -> io::Result<()> {
        while length > 0 {
            length -= self.piece(length)?.len() as u64;
        }
        Ok(())
    }

    /// Passes over zero bytes, and says whether anything follows them.
    pub fn skip_zeros(&mut self) -> io::Result<bool> {
        loop {
            let ahead = self.fill_buf()?;
            let (zeros, all) = (ahead.iter().take_while(|byte| **byte == 0).count(), ahead.len());
            self.consume(zeros);
            if zeros < all || all == 0 {
                return Ok(all > 0);
            }
        }
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.is_empty() {
            self.current = self.chunks.next().transpose()?.unwrap_or_default();
        }
        Ok(&self.current)
    }

    fn consume(&mut self, length: usize) {
        self.current.advance(length);
        self.position += length as u64;
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// Reads until `buffer` is full or `reader` ends.
pub fn read_fully(reader: &mut dyn Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match reader.read(&mut buffer[filled..])? {
            0 => break,
            length => filled += length,
        }
    }
    Ok(filled)
}

/// The number in up to eight bytes.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
