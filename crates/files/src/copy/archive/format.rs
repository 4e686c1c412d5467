//! Tells formats apart by their first bytes, and undoes compression.

use std::io::{self, BufRead, Read};

use bytes::Bytes;
use crossbeam_channel::Sender;
use flate2::bufread::GzDecoder;

use super::stream::{Chunks, Stream, read_fully};
use super::tar;
use sstage_base::message::{Problem, Result};

/// What `zstd --long=31` needs. A frame takes only as much memory as its own window.
const MAX_ZSTD_WINDOW_LOG: u32 = 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchiveFormat {
    Tar,
    CompressedTar(Compression),
    Zip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl ArchiveFormat {
    pub fn of(start: &[u8]) -> Result<Self> {
        let unsupported = |format: &str, fix: &str| {
            Err(Problem::new(format!("it is in {format} format, which sstage does not unpack"))
                .hint(fix))
        };
        let recompress = |tool| {
            unsupported(tool, &format!("recompress it once: {tool} -dc FILE | zstd -o NEW.tar.zst"))
        };
        let repack = "unpack it once, and pack it again with: tar --zstd -cf NEW.tar.zst DIR";
        match start {
            // A tar starts with a member's name, which may look like any magic number.
            _ if tar::starts(start) => Ok(Self::Tar),
            [0x1f, 0x8b, ..] => Ok(Self::CompressedTar(Compression::Gzip)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Ok(Self::CompressedTar(Compression::Zstd))
            }
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Ok(Self::Zip),
            [b'P', b'K', 7, 8, ..] => {
                unsupported("split zip", "join the parts once: zip -s 0 FILE.zip --out NEW.zip")
            }
            [0xfd, b'7', b'z', b'X', b'Z', ..] => recompress("xz"),
            [b'B', b'Z', b'h', ..] => recompress("bzip2"),
            [0x04, 0x22, 0x4d, 0x18, ..] => recompress("lz4"),
            [b'7', b'z', 0xbc, 0xaf, ..] => unsupported("7z", repack),
            [b'R', b'a', b'r', b'!', ..] => unsupported("rar", repack),
            [] => Err(Problem::new("it is empty").hint("fetch or pack the archive again")),
            _ if start.starts_with(b"version https://git-lfs") => {
                Err(Problem::new("it is a Git LFS pointer, not the archive itself")
                    .hint("run `git lfs pull` in its repository"))
            }
            _ => Err(Problem::new("it is not a tar, tar.gz, tar.zst or zip archive")
                .hint("to copy it as it is, leave out `extract`")),
        }
    }
}

impl Compression {
    /// Sends what `packed` holds to `chunks`, until it ends or nobody listens.
    pub fn decode(
        self,
        mut packed: Stream,
        buffers: &Chunks,
        chunks: &Sender<io::Result<Bytes>>,
    ) -> io::Result<()> {
        let send_all = |decoder: &mut dyn Read| loop {
            let chunk = buffers.chunk(|buffer| read_fully(decoder, buffer))?;
            if chunk.is_empty() {
                return io::Result::Ok(());
            }
            chunks.send(Ok(chunk)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        };
        match self {
            Self::Zstd => send_all(&mut zstd_decoder(packed)?),
            Self::Gzip => {
                // Several gzip members may follow one another, and bsdtar pads them with zeros.
                while packed.skip_zeros()? {
                    send_all(&mut GzDecoder::new(&mut packed))?;
                }
                Ok(())
            }
        }
    }
}

pub fn zstd_decoder(packed: impl BufRead) -> io::Result<impl Read> {
    let mut decoder = zstd::Decoder::with_buffer(packed)?;
    decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
    Ok(decoder)
}
