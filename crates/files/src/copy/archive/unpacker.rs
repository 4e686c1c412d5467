//! Gives each archive to the reader of its format, and says where its members go.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::sys::time::TimeSpec;

use super::compression::{Budget, Compression};
use super::format::{ArchiveFormat, START_BYTES};
use super::frames::decompressed;
use super::input::{ArchiveFile, Readers};
use super::member::{Member, MemberSink, Nested, Placement, pour, unreadable};
use super::stream::{CHUNK, Stream};
use super::{names, tar, zip};
use crate::copy::Options;
use sstage_base::message::{Problem, Result, shown};

pub struct Unpacker<'a> {
    pub readers: Readers<'a>,
    pub options: &'a Options,
    pub budget: Budget,
}

/// Returns the format, and a stream that is still at the archive's start.
pub fn format_of<'a>(input: &ArchiveFile<'a>) -> Result<(ArchiveFormat, Stream<'a>)> {
    let mut stream = input.stream_from(0);
    Ok((ArchiveFormat::of(start_of(&mut stream)?, input)?, stream))
}

fn start_of<'s>(stream: &'s mut Stream) -> Result<&'s [u8]> {
    stream.peek(START_BYTES).map(|start| &start[..start.len().min(START_BYTES)]).map_err(unreadable)
}

impl<'a> Unpacker<'a> {
    /// For the members of the archive with this name.
    pub fn placement(&self, name: &OsStr) -> Placement<'_, 'a> {
        let below = if self.options.subdirs { names::directory(name) } else { "".as_ref() };
        Placement {
            nested: self.options.nested.then_some(self),
            ..self.placement_below(below.into())
        }
    }

    fn placement_below(&self, below: PathBuf) -> Placement<'_, 'a> {
        Placement { exclude: &self.options.exclude, below, nested: None }
    }

    pub fn unpack(
        &self,
        input: &ArchiveFile<'a>,
        name: &OsStr,
        sink: &mut dyn MemberSink<'a>,
    ) -> Result<()> {
        let (placement, (format, mut stream)) = (self.placement(name), format_of(input)?);
        match format {
            ArchiveFormat::Zip => {
                drop(stream);
                zip::unpack(input, &placement, sink)
            }
            ArchiveFormat::Tar => unpack_tar(&mut stream, None, &placement, sink),
            ArchiveFormat::Compressed(compression) => {
                self.decompressed(compression, stream, |mut stream| {
                    // A file that begins with zeros would pass for a tar without members.
                    if names::tar_stem(name).is_some()
                        || tar::starts_with_member(start_of(&mut stream)?)
                    {
                        unpack_tar(&mut stream, Some(compression), &placement, sink)
                    } else {
                        self.write_lone_file(input, name, &mut stream, sink)
                    }
                })
            }
        }
    }

    fn decompressed(
        &self,
        compression: Compression,
        packed: Stream,
        read: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        decompressed(compression, packed, (self.budget, &self.readers.context.buffers), read)
    }

    /// As gunzip does, it takes its name, mode and time from the compressed file.
    fn write_lone_file(
        &self,
        input: &ArchiveFile,
        name: &OsStr,
        content: &mut Stream,
        sink: &mut dyn MemberSink,
    ) -> Result<()> {
        let (top, stat) = (self.placement_below(PathBuf::new()), &input.parts()[0].stat);
        let Some(path) = top.wanted_path(names::decompressed(name).as_bytes(), false)? else {
            return Ok(());
        };
        let modified = TimeSpec::new(stat.st_mtime, stat.st_mtime_nsec);
        let member = Member { path, mode: stat.st_mode, modified };
        sink.write_now(&member, 0, &mut |out| pour(content, out))
    }
}

impl<'a> Nested<'a> for Unpacker<'a> {
    fn unpack(
        &self,
        member: Member,
        size: u64,
        mut content: Stream,
        sink: &mut dyn MemberSink<'a>,
    ) -> Result<()> {
        let name = member.path.file_name().unwrap_or_default();
        let placement = self.placement_below(member.path.with_file_name(names::directory(name)));
        // Its members may keep another chunk in memory, however small they are.
        sink.account_for(CHUNK as u64)?;
        let unpacked = match ArchiveFormat::of_start(start_of(&mut content)?) {
            // It is only named like an archive, as the `._NAME.zip` that macOS adds are.
            None => return sink.write_now(&member, size, &mut |out| pour(&mut content, out)),
            Some(ArchiveFormat::Tar) => tar::unpack(&mut content, &placement, sink),
            Some(ArchiveFormat::Compressed(compression)) => {
                self.decompressed(compression, content, |mut stream| {
                    require_tar(&mut stream)?;
                    tar::unpack(&mut stream, &placement, sink)
                })
            }
            // A zip is read from its end.
            Some(ArchiveFormat::Zip) => sink.set_aside(size, &mut content, &|file, sink| {
                zip::unpack(&ArchiveFile::set_aside(file, &self.readers)?, &placement, sink)
            }),
        };
        unpacked
            .map_err(|problem| problem.within(format_args!("its member {}", shown(&member.path))))
    }
}

fn require_tar(stream: &mut Stream) -> Result<()> {
    match tar::starts(start_of(stream)?) {
        true => Ok(()),
        false => {
            Err(Problem::new("it is named like a tar, but what it compresses is not a tar archive")
                .hint("`file -z` tells what it is; rename it, or fetch or pack it again"))
        }
    }
}

fn unpack_tar<'a>(
    stream: &mut Stream,
    compression: Option<Compression>,
    placement: &Placement<'_, 'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    require_tar(stream)?;
    match tar::unpack(stream, placement, sink) {
        Err(problem) if problem == tar::no_end_marker() => {
            let compress = compression.map(|it| format!(" | {}", it.tool())).unwrap_or_default();
            let tell = problem.hint.clone().unwrap_or_default();
            let add = format!("head -c 1024 /dev/zero{compress} >>FILE");
            Err(problem.hint(format!("{tell}; if it is whole, add the marker: {add}")))
        }
        unpacked => unpacked,
    }
}
