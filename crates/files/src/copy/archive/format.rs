//! Tells formats apart by their first bytes.

use super::compression::Compression;
use super::input::ArchiveFile;
use super::member::REPACK;
use super::{tar, zip};
use sstage_base::message::{Problem, Result};

/// How much of a file's start tells its format.
pub const START_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchiveFormat {
    Tar,
    /// A tar, or else one file.
    Compressed(Compression),
    Zip,
}

impl ArchiveFormat {
    pub fn of_start(start: &[u8]) -> Option<Self> {
        Some(Self::Compressed(match start {
            // A tar starts with a member's name, which may look like any magic number.
            _ if tar::starts(start) => return Some(Self::Tar),
            _ if zip::starts(start) => return Some(Self::Zip),
            [0x1f, 0x8b, 8, ..] => Compression::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
            [0x5d, 0, 0, _, _, _, _, _, _, _, _, 0 | 0xff, 0 | 0xff, 0, ..] => Compression::Lzma,
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Compression::Bzip2,
            [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => Compression::Lz4,
            _ => return None,
        }))
    }

    /// The format of `input`, which begins with `start`.
    pub fn of(start: &[u8], input: &ArchiveFile) -> Result<Self> {
        match Self::of_start(start) {
            Some(format) => Ok(format),
            // A self-extracting zip begins with a program.
            None if zip::ends(input)? => Ok(Self::Zip),
            None => Err(refusal(start)),
        }
    }
}

pub fn no_archive() -> Problem {
    Problem::new("it is not a tar, a zip or a compressed file")
        .hint("to copy it as it is, leave out `extract`")
}

fn refusal(start: &[u8]) -> Problem {
    let unsupported = |format: &str, fix: &str| {
        Problem::new(format!("it is in {format} format, which sstage does not unpack")).hint(fix)
    };
    let recompress = |format, tool| {
        unsupported(format, &format!("recompress it once: {tool} -dc FILE | zstd -o NEW.tar.zst"))
    };
    let is_page = |text: &[u8]| text.starts_with(b"<!doctype html") || text.starts_with(b"<html");
    match start {
        [b'7', b'z', 0xbc, 0xaf, ..] => unsupported("7z", REPACK),
        [b'R', b'a', b'r', b'!', ..] => unsupported("rar", REPACK),
        [b'L', b'Z', b'I', b'P', ..] => recompress("lzip", "lzip"),
        [0x89, b'L', b'Z', b'O', ..] => recompress("lzop", "lzop"),
        [0x1f, 0x9d, ..] => recompress("compress (.Z)", "gzip"),
        [b'h', b's', b'q', b's', ..] => {
            unsupported("squashfs", "stage it with the flag `mount` in place of `extract`")
        }
        [] => Problem::new("it is empty").hint("fetch or pack the archive again"),
        _ if start.starts_with(b"version https://git-lfs") => {
            Problem::new("it is a Git LFS pointer, not the archive itself")
                .hint("run `git lfs pull` in its repository")
        }
        _ if is_page(&start.trim_ascii_start().to_ascii_lowercase()) => {
            Problem::new("it is a web page, not the archive itself")
                .hint("read it: it may say why the download failed")
        }
        _ => no_archive(),
    }
}
