//! Reads a directory a piece at a time.

use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use rustix::fs::{FileType, RawDir};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    File,
    Directory,
    Link,
    Socket,
    Pipe,
    Device,
}

impl FileKind {
    pub fn of_mode(mode: u32) -> Self {
        Self::of_type(FileType::from_raw_mode(mode)).unwrap_or(Self::Device)
    }

    fn of_type(file_type: FileType) -> Option<Self> {
        match file_type {
            FileType::RegularFile => Some(Self::File),
            FileType::Directory => Some(Self::Directory),
            FileType::Symlink => Some(Self::Link),
            FileType::Socket => Some(Self::Socket),
            FileType::Fifo => Some(Self::Pipe),
            FileType::CharacterDevice | FileType::BlockDevice => Some(Self::Device),
            FileType::Unknown => None,
        }
    }
}

/// Names packed end to end, as a million subdirectories may have to wait their turn.
#[derive(Default)]
pub struct Names {
    bytes: Vec<u8>,
    entries: Vec<(u16, Option<FileKind>)>,
}

impl Names {
    pub fn push(&mut self, name: &OsStr, kind: Option<FileKind>) {
        self.bytes.extend(name.as_bytes());
        // The kernel's record for an entry has a 16-bit length.
        self.entries.push((name.len() as u16, kind));
    }

    pub fn pop(&mut self) -> Option<(OsString, Option<FileKind>)> {
        let (length, kind) = self.entries.pop()?;
        let start = self.bytes.len() - usize::from(length);
        let name = OsStr::from_bytes(&self.bytes[start..]).to_owned();
        self.bytes.truncate(start);
        Some((name, kind))
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

#[derive(Default)]
pub struct Piece {
    pub directories: Names,
    pub others: Names,
}

/// The next entries of `dir`, from one system call, or `None` at its end.
pub fn read(dir: BorrowedFd) -> nix::Result<Option<Piece>> {
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let mut listing = RawDir::new(dir, &mut buffer);
    let mut found = Vec::new();
    loop {
        let Some(entry) = listing.next() else { return Ok(None) };
        let entry = entry.map_err(|errno| Errno::from_raw(errno.raw_os_error()))?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            found.push((entry.ino(), name.to_owned(), FileKind::of_type(entry.file_type())));
        }
        if listing.is_buffer_empty() {
            break;
        }
    }
    // Names are popped from the end, which gives inode order. Neighbouring inodes share disk
    // blocks.
    found.sort_unstable_by_key(|(inode, ..)| std::cmp::Reverse(*inode));
    let mut piece = Piece::default();
    for (_, name, kind) in found {
        match kind {
            Some(FileKind::Directory) => piece.directories.push(&name, kind),
            _ => piece.others.push(&name, kind),
        }
    }
    Ok(Some(piece))
}
