//! Decompresses and checks one member of a zip.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use bytes::Bytes;
use deflate64::Deflate64Decoder;
use flate2::Crc;
use flate2::bufread::DeflateDecoder;
use liblzma::bufread::XzDecoder;
use rawzip::CompressionMethod;

use super::end::HEADER_SIGNATURE;
use crate::copy::archive::compression::{Budget, Compression, Decoder, MAX_LZMA_MEMORY};
use crate::copy::archive::member::{ContentWriter, MAX_NAME, cut_short, damaged, unreadable};
use crate::copy::archive::stream::{Stream, little_endian, read_fully};
use sstage_base::message::{Result, shown};

/// Without its name and extra fields.
pub const LOCAL_HEADER_BYTES: usize = 30;
const INFLATED_AT_ONCE: u64 = 256 << 10;
/// Deflate packs at most 1,032 bytes into one, so less than this cannot come to 4 GiB.
const LEAST_THAT_WRAPS: u64 = (1 << 32) / 1032;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Store,
    Deflate,
    Deflate64,
    Lzma,
    /// As a file in that format is.
    As(Compression),
}

impl Method {
    pub fn of(method: CompressionMethod) -> Option<Self> {
        Some(match method {
            CompressionMethod::STORE => Self::Store,
            CompressionMethod::DEFLATE => Self::Deflate,
            CompressionMethod::DEFLATE64 => Self::Deflate64,
            CompressionMethod::LZMA => Self::Lzma,
            CompressionMethod::BZIP2 => Self::As(Compression::Bzip2),
            CompressionMethod::XZ => Self::As(Compression::Xz),
            CompressionMethod::ZSTD | CompressionMethod::ZSTD_DEPRECATED => {
                Self::As(Compression::Zstd)
            }
            _ => return None,
        })
    }
}

/// Where a member's content lies, and what it must come to.
#[derive(Clone, Copy)]
pub struct Packed {
    pub offset: u64,
    pub length: u64,
    pub method: Method,
    pub size: u64,
    pub crc: u32,
    pub is_zip64: bool,
}

pub fn local_header_length(start: &[u8]) -> Result<u64> {
    let header = start.get(..LOCAL_HEADER_BYTES).ok_or_else(cut_short)?;
    if !header.starts_with(HEADER_SIGNATURE) {
        return Err(damaged("a member is not where its directory says"));
    }
    Ok(LOCAL_HEADER_BYTES as u64 + little_endian(&header[26..28]) + little_endian(&header[28..]))
}

pub fn skip_local_header(stream: &mut Stream) -> Result<()> {
    let length = local_header_length(stream.peek(LOCAL_HEADER_BYTES).map_err(unreadable)?)?;
    stream.skip(length).map_err(unreadable)
}

impl Packed {
    /// `stream` is at the member's first byte after its header.
    pub fn content<'s>(self, stream: &'s mut Stream, path: &'s Path) -> Result<Content<'s>> {
        let packed = stream.next_bytes(self.length);
        let source = match self.method {
            _ if self.length == 0 => Ok(Source::Stored(packed)),
            Method::Store => Ok(Source::Stored(packed)),
            Method::Deflate => Ok(Source::Decoded(Box::new(DeflateDecoder::new(packed)))),
            Method::Deflate64 => {
                Ok(Source::Decoded(Box::new(Deflate64Decoder::with_buffer(packed))))
            }
            Method::Lzma => lzma_decoder(packed, self.size).map(Source::Decoded),
            Method::As(compression) => {
                compression.decoder(packed, Budget::ONE_THREAD).map(Source::Decoded)
            }
        };
        let (source, (stored, decoded, made)) = (source.map_err(unreadable)?, Default::default());
        Ok(Content { packed: self, path, source, stored, decoded, made, crc: Crc::new() })
    }

    /// macOS states only the low 32 bits of a size.
    fn size_may_have_wrapped(self) -> bool {
        !self.is_zip64 && self.length >= LEAST_THAT_WRAPS
    }
}

/// Turns zip's header for LZMA into that of a `.lzma` file.
fn lzma_decoder(mut packed: Stream<'_>, size: u64) -> io::Result<Decoder<'_>> {
    let mut stated = [0; 9];
    packed.read_exact(&mut stated)?;
    let dictionary = little_endian(&stated[5..]).min(size) as u32;
    let header = [&stated[4..5], &dictionary.to_le_bytes(), &size.to_le_bytes()].concat();
    let state = liblzma::stream::Stream::new_lzma_decoder(MAX_LZMA_MEMORY)?;
    Ok(Box::new(XzDecoder::new_stream(io::Cursor::new(header).chain(packed), state)))
}

enum Source<'s> {
    Stored(Stream<'s>),
    Decoded(Decoder<'s>),
}

pub struct Content<'s> {
    packed: Packed,
    path: &'s Path,
    source: Source<'s>,
    stored: Bytes,
    decoded: Vec<u8>,
    made: u64,
    crc: Crc,
}

impl<'s> Content<'s> {
    /// It is empty at the end, once all has been found sound.
    fn next_piece(&mut self) -> Result<&[u8]> {
        let Packed { size, length, crc, .. } = self.packed;
        let piece: &[u8] = match &mut self.source {
            Source::Stored(stream) => {
                let available = stream.fill_buf().map_err(unreadable)?.len();
                let piece = (available > 0).then(|| stream.piece(u64::MAX)).transpose();
                self.stored = piece.map_err(unreadable)?.unwrap_or_default();
                &self.stored
            }
            Source::Decoded(decoder) => {
                self.decoded.resize(size.max(length).min(INFLATED_AT_ONCE) as usize + 1, 0);
                let length = read_fully(decoder, &mut self.decoded).map_err(unreadable)?;
                &self.decoded[..length]
            }
        };
        self.made += piece.len() as u64;
        self.crc.update(piece);
        let made =
            if self.packed.size_may_have_wrapped() { self.made as u32 as u64 } else { self.made };
        let is_sound = match piece {
            [] => (self.made == size || made == size) && self.crc.sum() == crc,
            _ => self.made <= size || self.packed.size_may_have_wrapped(),
        };
        match is_sound {
            true => Ok(piece),
            false => Err(damaged(format_args!("{} fails its checksum", shown(self.path)))),
        }
    }

    pub fn write_to(mut self, out: &mut dyn ContentWriter) -> Result<()> {
        while let piece @ [_, ..] = self.next_piece()? {
            out.write(piece)?;
        }
        Ok(())
    }

    pub fn into_stream(mut self) -> Stream<'s> {
        Stream::new(std::iter::from_fn(move || match self.next_piece() {
            Ok([]) => None,
            piece => Some(piece.map(Bytes::copy_from_slice).map_err(io::Error::other)),
        }))
    }

    pub fn into_link_target(self) -> Result<OsString> {
        if self.packed.size > MAX_NAME as u64 || self.packed.size_may_have_wrapped() {
            return Err(damaged(format_args!("the link {} is too long", shown(self.path))));
        }
        let mut target = Vec::new();
        self.into_stream().read_to_end(&mut target).map_err(unreadable)?;
        Ok(OsString::from_vec(target))
    }
}
