//! The decoders, and the cores and memory that they may use.

use std::io::{self, Read};
use std::sync::LazyLock;

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{MtStreamBuilder, Stream as LzmaState};
use lz4_flex::frame::FrameDecoder;
use nix::sys::resource::{Resource, getrlimit};

use super::input::READ_AHEAD;
use super::member::short_of_memory;
use super::stream::{Stream, little_endian};
use crate::walk::most_threads;
use sstage_base::message::bytes;

/// What `zstd --long=31` needs. A frame takes only as much memory as its own window.
const MAX_WINDOW_LOG: u32 = 31;
/// An xz decoder needs a little more than its dictionary.
pub const MAX_LZMA_MEMORY: u64 = (1 << MAX_WINDOW_LOG) + (1 << 20);
const MAX_DECODERS: usize = 16;
/// What decoding on several cores may add, over all archives.
const MAX_MEMORY: u64 = 1 << 30;
const LEAST_FOR_A_THREAD: u64 = 16 << 20;

/// The lower of the cgroup's limit and `ulimit -v`.
static MEMORY_LIMIT: LazyLock<u64> = LazyLock::new(|| {
    let addresses = getrlimit(Resource::RLIMIT_AS).map_or(u64::MAX, |(soft, _)| soft);
    sstage_sys::cgroup::memory_limit().unwrap_or(u64::MAX).min(addresses)
});

pub type Decoder<'a> = Box<dyn Read + Send + 'a>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Lzma,
    Bzip2,
    Lz4,
}

/// What the decoders of one archive may use.
#[derive(Clone, Copy)]
pub struct Budget {
    pub threads: usize,
    pub memory: u64,
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Budget {
    pub const ONE_THREAD: Self = Self { threads: 1, memory: 0 };

    /// Even on few cores, several archives hide each other's waits for the source.
    pub fn archives_at_once(archives: usize) -> usize {
        cores().clamp(4, READ_AHEAD / 2).min(most_threads()).min(archives).max(1)
    }

    pub fn for_each_of(archives: usize) -> Self {
        let at_once = Self::archives_at_once(archives);
        let memory = MAX_MEMORY.min(*MEMORY_LIMIT / 4) / at_once as u64;
        let threads = cores().min(MAX_DECODERS) / at_once;
        Self { threads: threads.min((memory / LEAST_FOR_A_THREAD) as usize).max(1), memory }
    }
}

impl Compression {
    /// The program that makes it.
    pub fn tool(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
            Self::Lzma => "lzma",
            Self::Bzip2 => "bzip2",
            Self::Lz4 => "lz4",
        }
    }

    /// Reads what all of `packed` holds. Only xz uses more than one of the budget's threads.
    pub fn decoder<'a>(self, packed: Stream<'a>, budget: Budget) -> io::Result<Decoder<'a>> {
        let xz = move |packed| {
            let state = match (self, budget.threads) {
                (Self::Lzma, _) => LzmaState::new_lzma_decoder(MAX_LZMA_MEMORY),
                (_, 1) => LzmaState::new_stream_decoder(MAX_LZMA_MEMORY, 0),
                (_, threads) => MtStreamBuilder::new()
                    .threads(threads as u32)
                    .memlimit_threading(budget.memory)
                    .memlimit_stop(MAX_LZMA_MEMORY)
                    .decoder(),
            };
            Ok(XzDecoder::new_stream(packed, state?))
        };
        match self {
            Self::Zstd => Ok(Box::new(Zstd::new(packed, *MEMORY_LIMIT)?)),
            Self::Xz | Self::Lzma => in_a_row(packed, xz, XzDecoder::into_inner),
            Self::Gzip => in_a_row(packed, |it| Ok(GzDecoder::new(it)), GzDecoder::into_inner),
            Self::Bzip2 => in_a_row(packed, |it| Ok(BzDecoder::new(it)), BzDecoder::into_inner),
            Self::Lz4 => in_a_row(packed, |it| Ok(FrameDecoder::new(it)), FrameDecoder::into_inner),
        }
    }
}

/// Several compressed streams may follow one another, and bsdtar and xz pad them with zeros.
fn in_a_row<'a, D: Read + Send + 'a>(
    packed: Stream<'a>,
    open: impl Fn(Stream<'a>) -> io::Result<D> + Send + 'a,
    close: fn(D) -> Stream<'a>,
) -> io::Result<Decoder<'a>> {
    Ok(Box::new(InARow { decoder: Some(open(packed)?), open, close }))
}

struct InARow<'a, D, F> {
    decoder: Option<D>,
    open: F,
    close: fn(D) -> Stream<'a>,
}

impl<'a, D: Read, F: Fn(Stream<'a>) -> io::Result<D>> Read for InARow<'a, D, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder {
            let length = decoder.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            if let Some(mut rest) = self.decoder.take().map(self.close)
                && rest.skip_zeros()?
            {
                self.decoder = Some((self.open)(rest)?);
            }
        }
        Ok(0)
    }
}

/// What the header of a zstd frame says.
pub struct ZstdFrame {
    pub header_bytes: usize,
    pub window: u64,
    pub has_checksum: bool,
}

impl ZstdFrame {
    /// Enough for a header, also after the small frame that pzstd puts before each.
    pub const START_BYTES: usize = 32;

    pub fn at(start: &[u8]) -> Option<Self> {
        let [0x28, 0xb5, 0x2f, 0xfd, flags, window, ..] = *start else { return None };
        let is_all_window = flags & 0x20 != 0;
        let size_at = 5 + usize::from(!is_all_window) + [0, 1, 2, 4][usize::from(flags & 3)];
        let header_bytes = size_at + [is_all_window.into(), 2, 4, 8][usize::from(flags >> 6)];
        let window = match is_all_window {
            true => little_endian(start.get(size_at..header_bytes)?),
            false => u64::from(8 + (window & 7)) << (7 + (window >> 3)),
        };
        Some(Self { header_bytes, window, has_checksum: flags & 4 != 0 })
    }

    /// The length of the frame at `start`, if it is one that decoders pass over.
    pub fn skippable(start: &[u8]) -> Option<u64> {
        let [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] = start else { return None };
        Some(8 + little_endian(start.get(4..8)?))
    }

    pub fn first_window(start: &[u8]) -> u64 {
        let frame = start.get(Self::skippable(start).unwrap_or(0) as usize..).and_then(Self::at);
        frame.map_or(0, |frame| frame.window)
    }
}

/// A window takes memory as it fills. A cgroup would kill the process without a word, so this
/// stops just before.
struct Zstd<'a> {
    decoder: zstd::Decoder<'a, Stream<'a>>,
    window: u64,
    made: u64,
    most: u64,
}

impl<'a> Zstd<'a> {
    fn new(mut packed: Stream<'a>, memory_limit: u64) -> io::Result<Self> {
        let window = ZstdFrame::first_window(packed.peek(ZstdFrame::START_BYTES)?);
        let mut decoder = zstd::Decoder::with_buffer(packed)?;
        decoder.window_log_max(MAX_WINDOW_LOG)?;
        let for_the_rest = (memory_limit / 4).min(96 << 20);
        Ok(Self { decoder, window, made: 0, most: memory_limit - for_the_rest })
    }

    fn short_of_memory(&self) -> io::Error {
        let problem = short_of_memory();
        let cause = format!("{problem}: its zstd window takes {}", bytes(self.window));
        io::Error::other(problem.reworded(cause))
    }
}

impl Read for Zstd<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.made.min(self.window) > self.most {
            return Err(self.short_of_memory());
        }
        match self.decoder.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(self.short_of_memory()),
            read => read.inspect(|length| self.made += *length as u64),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_window_is_refused_only_as_it_outgrows_the_memory_limit() {
        let decoded = |size: usize, window_log| {
            let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
            encoder.window_log(window_log).unwrap();
            encoder.write_all(&vec![0; size]).unwrap();
            let packed = Stream::new(std::iter::once(Ok(encoder.finish().unwrap().into())));
            io::copy(&mut Zstd::new(packed, 4 << 20).unwrap(), &mut io::sink())
        };
        assert_eq!(decoded(8 << 20, 20).unwrap(), 8 << 20);
        assert_eq!(decoded(1 << 20, 24).unwrap(), 1 << 20);
        let refusal = decoded(8 << 20, 24).unwrap_err().to_string();
        assert!(refusal.contains("memory") && refusal.contains("16.0 MiB"), "{refusal}");
    }
}
