//! What the formats have in common: members, their names, and how damage is reported.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use liblzma::stream::Error as LzmaError;
use nix::sys::time::TimeSpec;

use super::names;
use super::stream::Stream;
use crate::copy::Excludes;
use sstage_base::message::{Problem, Result, shown};

/// The longest name or link target. No format but tar can store a longer one.
pub const MAX_NAME: usize = 64 << 10;
/// A member up to this size is held in memory on its way to a writer. Larger ones are streamed.
pub const MAX_HELD: u64 = 8 << 20;

pub const REPACK: &str = "unpack it once, and pack it again with: tar --zstd -cf NEW.tar.zst DIR";

pub struct Member {
    /// Made by a [`Placement`].
    pub path: PathBuf,
    pub mode: u32,
    pub modified: TimeSpec,
}

/// Receives a file's content, from its start to its end.
pub trait ContentWriter {
    fn write(&mut self, bytes: &[u8]) -> Result<()>;
    fn leave_hole_until(&mut self, offset: u64) -> Result<()>;
}

/// Writes all that is left of `content`.
pub fn pour(content: &mut Stream, out: &mut dyn ContentWriter) -> Result<()> {
    while !content.fill_buf().map_err(unreadable)?.is_empty() {
        out.write(&content.piece(u64::MAX).map_err(unreadable)?)?;
    }
    Ok(())
}

/// Writes a file's content. It is called once.
pub type Fill<'a> = Box<dyn FnMut(&mut dyn ContentWriter) -> Result<()> + Send + 'a>;

pub enum MemberKind<'a> {
    Directory,
    /// `size` leaves out holes.
    File {
        size: u64,
        fill: Fill<'a>,
    },
    Symlink(OsString),
    /// Another name for an earlier member.
    HardLink(PathBuf),
}

/// Receives one archive's members in their order.
pub trait MemberSink<'a> {
    fn push(&mut self, member: Member, kind: MemberKind<'a>) -> Result<()>;
    /// Takes a file whose content is too large to wait in memory. It may be more than `size`.
    fn write_now(
        &mut self,
        member: &Member,
        size: u64,
        fill: &mut dyn FnMut(&mut dyn ContentWriter) -> Result<()>,
    ) -> Result<()>;
    fn leave_out_special(&self, path: &Path);
    /// Counts `length` bytes of the stream as held by the member that is pushed next.
    fn account_for(&mut self, length: u64) -> Result<()>;
    /// Puts `content` into a file without a name, and lends that to `read`. What `read` pushes is
    /// written before the file goes.
    fn set_aside(&mut self, size: u64, content: &mut Stream, read: ReadAside<'_, 'a>)
    -> Result<()>;
}

pub type ReadAside<'r, 'a> = &'r dyn Fn(&File, &mut dyn MemberSink<'a>) -> Result<()>;

/// Unpacks a member that is named like an archive.
pub trait Nested<'a> {
    fn unpack(
        &self,
        member: Member,
        size: u64,
        content: Stream,
        sink: &mut dyn MemberSink<'a>,
    ) -> Result<()>;
}

/// Where an archive's members go, and which of them.
pub struct Placement<'p, 'a> {
    pub exclude: &'p Excludes,
    /// Empty for the destination itself.
    pub below: PathBuf,
    pub nested: Option<&'p dyn Nested<'a>>,
}

impl<'p, 'a> Placement<'p, 'a> {
    pub fn path(&self, name: &[u8]) -> Result<PathBuf> {
        let path = path_inside(name)?;
        let is_as_named = self.below.as_os_str().is_empty() || path.as_os_str().is_empty();
        Ok(if is_as_named { path } else { self.below.join(path) })
    }

    /// [`Placement::path`], unless the member or a directory above it is excluded.
    pub fn wanted_path(&self, name: &[u8], is_directory: bool) -> Result<Option<PathBuf>> {
        let (path, exclude) = (self.path(name)?, self.exclude);
        let mut levels = path.ancestors().filter(|level| !level.as_os_str().is_empty()).enumerate();
        let is_excluded = !exclude.is_empty()
            && levels.any(|(above, level)| exclude.matches(level, is_directory || above > 0));
        Ok((!is_excluded).then_some(path))
    }

    /// Only a name tells an archive from a file that is one inside, as `.npz` and `.pt` files are.
    pub fn nested(&self, file: &Path) -> Option<&'p dyn Nested<'a>> {
        self.nested.filter(|_| file.file_name().and_then(names::archive_stem).is_some())
    }
}

/// A member's name as plain components below the destination; empty for the destination itself.
/// A leading `/` is dropped, as tar and unzip do.
fn path_inside(name: &[u8]) -> Result<PathBuf> {
    if name.len() > MAX_NAME {
        return Err(Problem::new(format!("a member's name is longer than {MAX_NAME} bytes")));
    }
    let mut path = PathBuf::with_capacity(name.len());
    for component in name.split(|byte| *byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => {
                let name = shown(OsStr::from_bytes(name));
                return Err(Problem::new(format!("the member {name} has `..` in its name"))
                    .hint("pack the archive again from a directory above all its files"));
            }
            _ => path.push(OsStr::from_bytes(component)),
        }
    }
    Ok(path)
}

pub fn naming(archive: &Path, problem: Problem) -> Problem {
    problem.within(format_args!("cannot unpack {}", shown(archive)))
}

pub fn damaged(why: impl std::fmt::Display) -> Problem {
    Problem::new(format!("it is damaged: {why}")).hint("fetch or pack the archive again")
}

pub fn cut_short() -> Problem {
    Problem::new("it is cut short")
        .hint("wait until it is fully written, or fetch or pack the archive again")
}

pub fn is_cut_short(problem: &Problem) -> bool {
    problem.cause.ends_with("cut short")
}

pub fn short_of_memory() -> Problem {
    Problem::new("there is too little memory to decompress it")
        .hint("raise --mem or ulimit -v, or compress it again at a lower level and without --long")
}

/// Says what an error from a stream or a decoder means for the archive.
pub fn unreadable(error: io::Error) -> Problem {
    match error.downcast::<Problem>() {
        Ok(problem) => problem,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => cut_short(),
        Err(error) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(LzmaError::Mem | LzmaError::MemLimit) => short_of_memory(),
            _ => damaged(error),
        },
    }
}
