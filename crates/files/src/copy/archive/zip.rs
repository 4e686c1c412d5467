//! Reads the members of a zip archive. Each is compressed by itself, so the writers inflate them.

use std::ffi::OsString;
use std::io::{BufRead, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use flate2::Crc;
use flate2::bufread::DeflateDecoder;
use nix::sys::time::TimeSpec;
use rawzip::extra_fields::ExtraFieldId;
use rawzip::time::{UtcDateTime, ZipDateTimeKind};
use rawzip::{CompressionMethod, CreatorSystem, ErrorKind, ZipFileHeaderRecord, ZipLocator};

use super::format::zstd_decoder;
use super::input::ArchiveFile;
use super::member::{
    ContentWriter, MAX_HELD, MAX_NAME, Member, MemberKind, MemberSink, cut_short, damaged,
    unreadable, wanted_path,
};
use super::stream::{CHUNK, Stream, read_fully};
use crate::copy::Excludes;
use sstage_base::message::{Problem, Result, shown};

/// The directory may list members in any order. This many are sorted by offset at a time.
const SORTED_AT_ONCE: usize = 1 << 16;
const MAX_SORTED_NAME_BYTES: usize = 16 << 20;
const INFLATED_AT_ONCE: u64 = 256 << 10;

/// Where a member's content lies, and what it must come to.
#[derive(Clone, Copy)]
pub struct Packed {
    offset: u64,
    length: u64,
    method: CompressionMethod,
    pub size: u64,
    crc: u32,
}

/// Calls `visit` with each member that is not excluded.
pub fn list(
    input: &ArchiveFile,
    exclude: &Excludes,
    mut visit: impl FnMut(Member, Packed) -> Result<()>,
) -> Result<()> {
    let mut buffer = vec![0; CHUNK];
    let archive = ZipLocator::new()
        // Only a comment may follow the directory. Further back lie those of nested archives.
        .max_search_space(u64::from(u16::MAX) + 22)
        .locate_in_reader(input, &mut buffer, input.size())
        .map_err(|(_, error)| malformed(error))?;
    let (mut records, mut count) = (archive.entries(&mut buffer), 0u64);
    let mut first_offset = archive.directory_offset();
    while let Some(record) = records.next_entry().map_err(malformed)? {
        let name = name_of(&record);
        let mode = mode_of(&record, name.ends_with(b"/"));
        if let Some(path) = wanted_path(&name, mode & libc::S_IFMT == libc::S_IFDIR, exclude)? {
            let packed = packed(&record, &path)?;
            visit(Member { path, mode, modified: time_of(&record) }, packed)?;
        }
        first_offset = first_offset.min(record.local_header_offset());
        count += 1;
    }
    // Without zip64 the stated count wraps or sticks at 65,535.
    if count < archive.entries_hint() {
        return Err(damaged("its directory lacks some members"));
    }
    // A cut archive can end with the directory of a zip that is stored in it.
    if first_offset > 0 { Err(cut_short()) } else { Ok(()) }
}

fn malformed(error: rawzip::Error) -> Problem {
    match error.into_kind() {
        ErrorKind::IO(error) => unreadable(error),
        ErrorKind::MissingEndOfCentralDirectory | ErrorKind::Eof => cut_short(),
        other => damaged(other),
    }
}

pub fn unpack<'a>(
    input: &ArchiveFile<'a>,
    exclude: &Excludes,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    let (mut listed, mut name_bytes) = (Vec::new(), 0);
    list(input, exclude, |member, packed| {
        name_bytes += member.path.as_os_str().len();
        listed.push((member, packed));
        if listed.len() == SORTED_AT_ONCE || name_bytes > MAX_SORTED_NAME_BYTES {
            name_bytes = 0;
            unpack_in_order(std::mem::take(&mut listed), input, sink)?;
        }
        Ok(())
    })?;
    unpack_in_order(listed, input, sink)
}

fn unpack_in_order<'a>(
    mut listed: Vec<(Member, Packed)>,
    input: &ArchiveFile<'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    listed.sort_by_key(|(_, packed)| packed.offset);
    let (mut start, mut stream) = (0, input.stream_from(0));
    for (member, packed) in listed {
        let (size, file_type) = (packed.size, member.mode & libc::S_IFMT);
        if file_type == libc::S_IFDIR {
            sink.push(member, MemberKind::Directory)?;
        } else if file_type != libc::S_IFREG && file_type != libc::S_IFLNK {
            sink.leave_out_special(&member.path);
        } else if file_type == libc::S_IFREG && packed.length > MAX_HELD {
            let (input, path) = (input.clone(), member.path.clone());
            let fill = move |out: &mut dyn ContentWriter| {
                let mut stream = input.stream_from(packed.offset);
                skip_local_header(&mut stream)?;
                packed.inflate(&mut stream, &path, |data| out.write(data))
            };
            sink.push(member, MemberKind::File { size, fill: Box::new(fill) })?;
        } else {
            let mut before = stream.position();
            match packed.offset.checked_sub(start + before) {
                Some(gap) if gap <= MAX_HELD => stream.skip(gap).map_err(unreadable)?,
                _ => {
                    (start, stream, before) = (packed.offset, input.stream_from(packed.offset), 0);
                    sink.account_for(CHUNK as u64)?;
                }
            }
            skip_local_header(&mut stream)?;
            let pieces = stream.pieces(packed.length.min(MAX_HELD)).map_err(unreadable)?;
            let mut content = Stream::new(pieces.into_iter().map(Ok));
            let kind = if file_type == libc::S_IFLNK {
                MemberKind::Symlink(packed.link_target(&mut content, &member.path)?)
            } else {
                let path = member.path.clone();
                let fill = move |out: &mut dyn ContentWriter| {
                    packed.inflate(&mut content, &path, |data| out.write(data))
                };
                MemberKind::File { size, fill: Box::new(fill) }
            };
            sink.account_for(stream.position() - before)?;
            sink.push(member, kind)?;
        }
    }
    Ok(())
}

fn skip_local_header(stream: &mut Stream) -> Result<()> {
    let mut header = [0; 30];
    stream.read_exact(&mut header).map_err(unreadable)?;
    let [b'P', b'K', 3, 4, .., name_low, name_high, extra_low, extra_high] = header else {
        return Err(damaged("a member is not where its directory says"));
    };
    let lengths = [[name_low, name_high], [extra_low, extra_high]].map(u16::from_le_bytes);
    stream.skip(lengths.into_iter().map(u64::from).sum()).map_err(unreadable)
}

impl Packed {
    /// Never emits more than the stated size, which is what the job's limits were asked for.
    fn inflate(
        self,
        content: &mut Stream,
        path: &Path,
        mut emit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mismatch = || damaged(format_args!("{} fails its checksum", shown(path)));
        let (mut crc, mut left) = (Crc::new(), self.size);
        let mut checked = |data: &[u8]| {
            left = left.checked_sub(data.len() as u64).ok_or_else(mismatch)?;
            crc.update(data);
            emit(data)
        };
        if self.method == CompressionMethod::STORE {
            let mut stored = self.length;
            while stored > 0 {
                let piece = content.piece(stored).map_err(unreadable)?;
                stored -= piece.len() as u64;
                checked(&piece)?;
            }
        } else if self.length > 0 {
            let mut decoder = self.decoder(content.take(self.length))?;
            let mut buffer = vec![0; self.size.min(INFLATED_AT_ONCE) as usize + 1];
            while let length @ 1.. = read_fully(&mut decoder, &mut buffer).map_err(unreadable)? {
                checked(&buffer[..length])?;
            }
        }
        if left == 0 && crc.sum() == self.crc { Ok(()) } else { Err(mismatch()) }
    }

    fn decoder<'a>(self, content: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
        Ok(match self.method {
            CompressionMethod::ZSTD => Box::new(zstd_decoder(content).map_err(unreadable)?),
            _ => Box::new(DeflateDecoder::new(content)),
        })
    }

    fn link_target(self, content: &mut Stream, path: &Path) -> Result<OsString> {
        if self.size > MAX_NAME as u64 {
            return Err(damaged(format_args!("the link {} is too long", shown(path))));
        }
        let mut target = Vec::new();
        self.inflate(content, path, |data| {
            target.extend(data);
            Ok(())
        })?;
        Ok(OsString::from_vec(target))
    }
}

fn packed(record: &ZipFileHeaderRecord, path: &Path) -> Result<Packed> {
    let method = record.compression_method();
    let known = [CompressionMethod::STORE, CompressionMethod::DEFLATE, CompressionMethod::ZSTD];
    let obstacle = if record.flags().is_encrypted() {
        "is encrypted".into()
    } else if !known.contains(&method) {
        format!("is compressed by method {method}, which sstage does not unpack")
    } else {
        return Ok(Packed {
            offset: record.local_header_offset(),
            length: record.compressed_size_hint(),
            method,
            size: record.uncompressed_size_hint(),
            crc: record.crc32(),
        });
    };
    Err(Problem::new(format!("the member {} {obstacle}", shown(path)))
        .hint("unpack it once, and pack it again with: tar --zstd -cf NEW.tar.zst DIR"))
}

fn is_from_unix(record: &ZipFileHeaderRecord) -> bool {
    [CreatorSystem::UNIX, CreatorSystem::MACOS].contains(&record.version_made_by().creator_system())
}

/// The stored bytes, unless an up-to-date Unicode name comes with them.
fn name_of(record: &ZipFileHeaderRecord) -> Vec<u8> {
    let stored = record.file_path().as_bytes();
    let unicode = record.extra_fields().find_map(|(id, field)| {
        let field =
            field.strip_prefix(&[1]).filter(|_| id == ExtraFieldId::INFO_ZIP_UNICODE_PATH)?;
        field.strip_prefix(&rawzip::crc32(stored).to_le_bytes()).filter(|name| !name.is_empty())
    });
    let name = unicode.unwrap_or(stored);
    // Some Windows programs separate directories with backslashes.
    let backslashes = !is_from_unix(record) && !name.contains(&b'/');
    name.iter().map(|&byte| if backslashes && byte == b'\\' { b'/' } else { byte }).collect()
}

fn mode_of(record: &ZipFileHeaderRecord, named_as_directory: bool) -> u32 {
    let mode = record.mode().value();
    let stated = (is_from_unix(record) && mode & 0o777 != 0).then_some(mode & 0o777);
    if named_as_directory || mode & libc::S_IFMT == libc::S_IFDIR {
        // Python's zipfile gives directories a file's mode unless told otherwise.
        libc::S_IFDIR | stated.filter(|mode| mode & 0o100 != 0).unwrap_or(0o755)
    } else if is_from_unix(record) {
        mode & libc::S_IFMT | stated.unwrap_or(0o644)
    } else {
        libc::S_IFREG | 0o644
    }
}

/// A time without a zone is taken as UTC, so that every node arrives at the same one.
fn time_of(record: &ZipFileHeaderRecord) -> TimeSpec {
    let time = match record.last_modified() {
        ZipDateTimeKind::Utc(time) => Some(time),
        ZipDateTimeKind::Local(t) => {
            let (hour, minute, second) = (t.hour(), t.minute(), t.second());
            UtcDateTime::from_components(t.year(), t.month(), t.day(), hour, minute, second, 0)
        }
    };
    time.map_or(TimeSpec::UTIME_NOW, |time| TimeSpec::new(time.to_unix(), time.nanosecond().into()))
}
