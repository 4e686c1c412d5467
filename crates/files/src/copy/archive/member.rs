//! What the formats have in common: members, their names, and how damage is reported.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::sys::time::TimeSpec;

use crate::copy::Excludes;
use sstage_base::message::{Problem, Result, shown};

/// The longest name or link target. No format but tar can store a longer one.
pub const MAX_NAME: usize = 64 << 10;
/// A member up to this size is held in memory on its way to a writer. Larger ones are streamed.
pub const MAX_HELD: u64 = 8 << 20;

pub struct Member {
    /// Made by [`path_inside`].
    pub path: PathBuf,
    pub mode: u32,
    pub modified: TimeSpec,
}

/// Receives a file's content, from its start to its end.
pub trait ContentWriter {
    fn write(&mut self, bytes: &[u8]) -> Result<()>;
    fn leave_hole_until(&mut self, offset: u64) -> Result<()>;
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
    /// Takes a file whose content is too large to wait in memory.
    fn write_now(
        &mut self,
        member: &Member,
        size: u64,
        fill: &mut dyn FnMut(&mut dyn ContentWriter) -> Result<()>,
    ) -> Result<()>;
    fn leave_out_special(&self, path: &Path);
    /// Counts `length` bytes of the stream as held by the member that is pushed next.
    fn account_for(&mut self, length: u64) -> Result<()>;
}

/// [`path_inside`], unless the member or a directory above it is excluded.
pub fn wanted_path(name: &[u8], is_directory: bool, exclude: &Excludes) -> Result<Option<PathBuf>> {
    let path = path_inside(name)?;
    let mut levels = path.ancestors().filter(|level| !level.as_os_str().is_empty()).enumerate();
    let is_excluded = !exclude.is_empty()
        && levels.any(|(above, level)| exclude.matches(level, is_directory || above > 0));
    Ok((!is_excluded).then_some(path))
}

/// A member's name as plain components below the destination; empty for the destination itself.
/// A leading `/` is dropped, as tar and unzip do.
pub fn path_inside(name: &[u8]) -> Result<PathBuf> {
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

pub fn damaged(why: impl std::fmt::Display) -> Problem {
    Problem::new(format!("it is damaged: {why}")).hint("fetch or pack the archive again")
}

pub fn cut_short() -> Problem {
    Problem::new("it is cut short")
        .hint("wait until it is fully written, or fetch or pack the archive again")
}

/// Says what an error from a stream or a decoder means for the archive.
pub fn unreadable(error: io::Error) -> Problem {
    match error.downcast::<Problem>() {
        Ok(problem) => problem,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => cut_short(),
        Err(error) => damaged(error),
    }
}
