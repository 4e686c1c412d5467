//! Decompresses a stream on threads of its own: on several, where it can be cut between frames
//! that do not depend on each other.
//!
//! Each run of frames is decoded as it arrives. So a stream of one huge frame is no special case.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, Scope};

use bytes::Bytes;

use super::compression::{Budget, Compression, ZstdFrame};
use super::member::unreadable;
use super::spawn;
use super::stream::{CHUNK, Chunks, Stream, little_endian, read_fully};
use sstage_base::message::Result;

/// Enough to see any header.
const HEADER_BYTES: usize = ZstdFrame::START_BYTES;
/// Fewer compressed bytes are not worth a thread.
const LEAST_RUN: u64 = 256 << 10;
/// How many chunks may wait before a decoder, and after it.
const MAX_DEPTH: usize = 32;
/// The distance to the next header, once no more can be found.
const NEVER: u64 = u64::MAX / 2;

type Chunk = io::Result<Bytes>;

/// Calls `read` with what `packed` holds.
pub fn decompressed(
    compression: Compression,
    mut packed: Stream,
    (budget, buffers): (Budget, &Chunks),
    read: impl FnOnce(Stream) -> Result<()>,
) -> Result<()> {
    let framing = Framing::of(compression, packed.peek(HEADER_BYTES).map_err(unreadable)?, budget);
    // These channels drop what they hold with their receiver, which ends every thread in turn.
    let (outputs, in_order) = sync_channel(budget.threads);
    thread::scope(|scope| {
        let decoders = Decoders { scope, compression, budget, buffers, outputs };
        match framing {
            Some(framing) => spawn(scope, move || decoders.feed(packed, framing))?,
            None => {
                decoders.start(packed, 2);
                drop(decoders);
            }
        }
        read(Stream::new(in_order.into_iter().flatten()))
    })
}

struct Decoders<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    compression: Compression,
    budget: Budget,
    buffers: &'scope Chunks,
    outputs: SyncSender<Receiver<Chunk>>,
}

impl<'scope> Decoders<'scope, '_> {
    /// Waits for a turn, and starts a decoder that may get `depth` chunks ahead of its reader.
    fn start(&self, packed: Stream<'scope>, depth: usize) {
        let Self { compression, budget, buffers, .. } = *self;
        let (chunks, output) = sync_channel(depth);
        if self.outputs.send(output).is_err() {
            return;
        }
        let failures = chunks.clone();
        let decode = move || {
            let send_all = || {
                let mut decoder = compression.decoder(packed, budget)?;
                loop {
                    let chunk = buffers.chunk(|buffer| read_fully(&mut decoder, buffer))?;
                    if chunk.is_empty() || chunks.send(Ok(chunk)).is_err() {
                        return Ok(());
                    }
                }
            };
            if let Err(error) = send_all() {
                let _ = chunks.send(Err(error));
            }
        };
        if let Err(problem) = spawn(self.scope, decode) {
            let _ = failures.send(Err(io::Error::other(problem)));
        }
    }

    /// Starts a decoder, and returns the way to its input.
    fn start_run(&self, depth: usize) -> SyncSender<Chunk> {
        let (input, chunks) = sync_channel(depth);
        self.start(Stream::new(chunks.into_iter()), depth);
        input
    }

    /// Hands out `packed` in runs of frames, until it ends or a decoder has stopped.
    fn feed(self, mut packed: Stream, mut framing: Framing) {
        let for_each = self.budget.memory as usize / (self.budget.threads + 1);
        let depth = (for_each / CHUNK / 3).clamp(2, MAX_DEPTH);
        // The first run is read at once, and is often the only one.
        let mut input = self.start_run(2);
        let (mut run_start, mut header) = (packed.position(), packed.position());
        loop {
            let position = packed.position();
            let ahead = match packed.peek(HEADER_BYTES) {
                Ok([]) => return,
                Ok(ahead) => ahead,
                Err(error) => return drop(input.send(Err(error))),
            };
            let end = position + ahead.len() as u64;
            if ahead.len() < HEADER_BYTES {
                header = NEVER;
            }
            let mut cut = None;
            while cut.is_none() && header + HEADER_BYTES as u64 <= end {
                let (begins_frame, length) = framing.step(&ahead[(header - position) as usize..]);
                cut = Some(header).filter(|_| begins_frame && header - run_start >= LEAST_RUN);
                header += length;
            }
            let length = cut.unwrap_or(header.min(end)) - position;
            if length > 0 && input.send(packed.piece(length)).is_err() {
                return;
            }
            if let Some(cut) = cut {
                // The decoder that has all its input must be able to end, and make room.
                drop(input);
                (input, run_start) = (self.start_run(depth), cut);
            }
        }
    }
}

/// Finds frames without decoding them. What it cannot follow is left for a decoder to judge.
enum Framing {
    BetweenZstdFrames,
    InZstdFrame {
        has_checksum: bool,
    },
    /// bgzip gives each gzip member's length.
    Bgzip,
    /// pbzip2 makes a stream of each block, and a stream starts with ten telling bytes.
    Bzip2,
}

impl Framing {
    fn of(compression: Compression, start: &[u8], budget: Budget) -> Option<Self> {
        let has_room = |window| window <= budget.memory / (budget.threads as u64 + 1) / 3;
        match compression {
            _ if budget.threads == 1 => None,
            Compression::Zstd if has_room(ZstdFrame::first_window(start)) => {
                Some(Self::BetweenZstdFrames)
            }
            Compression::Gzip => bgzip_length(start).map(|_| Self::Bgzip),
            Compression::Bzip2 => Some(Self::Bzip2),
            _ => None,
        }
    }

    /// Whether a frame begins with the header at `start`, and how far the next header is.
    fn step(&mut self, start: &[u8]) -> (bool, u64) {
        match *self {
            Self::BetweenZstdFrames => match ZstdFrame::at(start) {
                Some(ZstdFrame { header_bytes, has_checksum, .. }) => {
                    *self = Self::InZstdFrame { has_checksum };
                    (true, header_bytes as u64)
                }
                None => (false, ZstdFrame::skippable(start).unwrap_or(NEVER)),
            },
            Self::InZstdFrame { has_checksum } => {
                let header = little_endian(&start[..3]);
                let (is_last, is_one_byte) = (header & 1 != 0, header >> 1 & 3 == 1);
                if is_last {
                    *self = Self::BetweenZstdFrames;
                }
                let content = if is_one_byte { 1 } else { header >> 3 };
                (false, 3 + content + 4 * u64::from(is_last && has_checksum))
            }
            Self::Bgzip => bgzip_length(start).map_or((false, NEVER), |length| (true, length)),
            Self::Bzip2 => {
                let next = start[1..].iter().take_while(|byte| **byte != b'B').count() + 1;
                (start.starts_with(b"BZh") && start[4..].starts_with(b"1AY&SY"), next as u64)
            }
        }
    }
}

fn bgzip_length(start: &[u8]) -> Option<u64> {
    let is_member = start.starts_with(b"\x1f\x8b\x08\x04") && start.get(12..16)? == b"BC\x02\0";
    is_member.then_some(little_endian(start.get(16..18)?) + 1)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    const BUDGET: Budget = Budget { threads: 3, memory: 1 << 30 };

    /// Bytes that do not compress, between some that do.
    fn content(frame: u64) -> Vec<u8> {
        let noise = (0..12_000u64)
            .map(|at| xxhash_rust::xxh3::xxh3_64(&[at, frame].map(u64::to_le_bytes).concat()));
        noise.flat_map(u64::to_le_bytes).chain(vec![7; 300_000]).collect()
    }

    fn frame(compression: Compression, content: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        match compression {
            Compression::Zstd => {
                packed.extend(b"\x50\x2a\x4d\x18\x02\0\0\0hi");
                let mut encoder = zstd::Encoder::new(&mut packed, 1).unwrap().auto_finish();
                encoder.write_all(content).unwrap();
            }
            Compression::Bzip2 => {
                let mut encoder = bzip2::read::BzEncoder::new(content, bzip2::Compression::fast());
                encoder.read_to_end(&mut packed).unwrap();
            }
            _ => {
                for block in content.chunks(60_000) {
                    let (start, gzip) =
                        (packed.len(), flate2::GzBuilder::new().extra(*b"BC\x02\0\0\0"));
                    gzip.read(block, flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
                    let length = (packed.len() - start - 1) as u16;
                    packed[start + 16..start + 18].copy_from_slice(&length.to_le_bytes());
                }
            }
        }
        packed
    }

    /// In chunks so small that some end inside a header.
    fn stream(packed: &[u8]) -> Stream<'_> {
        Stream::new(packed.chunks(101).map(|chunk| Ok(Bytes::copy_from_slice(chunk))))
    }

    #[test]
    fn frames_go_to_several_decoders_and_come_back_in_order() {
        for compression in [Compression::Zstd, Compression::Bzip2, Compression::Gzip] {
            let contents: Vec<_> = (0..9).map(content).collect();
            let packed: Vec<_> = contents.iter().flat_map(|it| frame(compression, it)).collect();
            let (buffers, (outputs, in_order)) = (Chunks::new(), sync_channel(BUDGET.threads));
            let runs: Vec<Vec<u8>> = thread::scope(|scope| {
                let decoders =
                    Decoders { scope, compression, budget: BUDGET, buffers: &buffers, outputs };
                let (packed, framing) =
                    (stream(&packed), Framing::of(compression, &packed, BUDGET));
                scope.spawn(|| decoders.feed(packed, framing.unwrap()));
                let whole =
                    |run: Receiver<Chunk>| run.into_iter().flat_map(|it| it.unwrap()).collect();
                in_order.into_iter().map(whole).collect()
            });
            assert!(runs.len() >= 3, "{compression:?} made {} runs", runs.len());
            assert!(runs.concat() == contents.concat(), "{compression:?}");
        }
    }

    #[test]
    fn a_cut_in_a_late_frame_is_an_error_and_a_reader_may_leave_early() {
        let packed: Vec<_> = (0..30).flat_map(|n| frame(Compression::Zstd, &content(n))).collect();
        let read = |packed, wanted| {
            decompressed(Compression::Zstd, stream(packed), (BUDGET, &Chunks::new()), |stream| {
                io::copy(&mut stream.take(wanted), &mut io::sink()).map(drop).map_err(unreadable)
            })
        };
        assert_eq!(read(&packed, 1), Ok(()));
        let problem = read(&packed[..packed.len() - 1], u64::MAX).unwrap_err();
        assert_eq!(problem.cause, "it is cut short");
    }
}
