//! Reads what a zip's directory says of each member.

use std::ffi::OsStr;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sys::time::TimeSpec;
use rawzip::extra_fields::ExtraFieldId;
use rawzip::time::{UtcDateTime, ZipDateTimeKind};
use rawzip::{CreatorSystem, ZipArchive, ZipFileHeaderRecord};

use super::content::{Method, Packed};
use super::end::{END_BYTES, END_SIGNATURE, End, HEADER_SIGNATURE, RECORD_SIGNATURE};
use super::offsets::{Offsets, Stated};
use crate::copy::archive::input::ArchiveFile;
use crate::copy::archive::member::{Member, Placement, REPACK, cut_short, damaged, unreadable};
use crate::copy::archive::stream::little_endian;
use sstage_base::message::{Problem, Result, shown};

/// Without its name, extra fields and comment.
const RECORD_BYTES: usize = 46;

/// Calls `visit` with each member that is not excluded.
pub fn list(
    input: &ArchiveFile,
    placement: &Placement,
    mut visit: impl FnMut(Member, Packed) -> Result<()>,
) -> Result<()> {
    let end = End::find(input)?.ok_or_else(cut_short)?;
    let start = end.directory_start(input)?;
    let each = |visit: &mut dyn FnMut(&ZipFileHeaderRecord, Stated) -> Result<()>| {
        each_record(input, start..end.directory_end, visit)
    };
    let mut offsets = Offsets::new(input, &end, start, |see| each(&mut |_, stated| see(stated)))?;
    let (mut count, mut first_offset) = (0, start);
    each(&mut |record, stated| {
        let (name, (offset, length)) = (name_of(record), offsets.next(stated)?);
        let mode = mode_of(record, name.ends_with(b"/"));
        if let Some(path) = placement.wanted_path(&name, mode & libc::S_IFMT == libc::S_IFDIR)? {
            let (size, crc) = (record.uncompressed_size_hint(), record.crc32());
            let method = method_of(record, &path)?;
            let packed = Packed { offset, length, method, size, crc, is_zip64: end.is_zip64 };
            visit(Member { path, mode, modified: time_of(record) }, packed)?;
        }
        (count, first_offset) = (count + 1, first_offset.min(offset));
        Ok(())
    })?;
    if count < end.members {
        return Err(damaged("its directory lacks some members"));
    }
    // A cut archive can end with the directory of a zip that is stored in it. What comes before
    // that is no stub.
    let is_inner = first_offset > 0
        && (!end.is_last && first_offset > 4 || input.bytes_at(0, 4)? == HEADER_SIGNATURE);
    if is_inner { Err(cut_short()) } else { Ok(()) }
}

/// Fails if parts are missing, or if the caller `wants_all` members and one of the first is
/// encrypted or compressed in an unknown way.
pub fn require_readable(input: &ArchiveFile, wants_all: bool) -> Result<()> {
    let end = End::find(input)?.ok_or_else(cut_short)?;
    end.require_parts(input)?;
    let (Ok(start), true) = (end.directory_start(input), wants_all) else { return Ok(()) };
    let mut obstacle = Ok(());
    // The range ends inside a record, and damage is left for the unpacking to report.
    let _ =
        each_record(input, start..end.directory_end.min(start + (16 << 10)), &mut |record, _| {
            obstacle = method_of(record, Path::new(OsStr::from_bytes(&name_of(record)))).map(drop);
            obstacle.clone()
        });
    obstacle
}

fn each_record(
    input: &ArchiveFile,
    range: Range<u64>,
    visit: &mut dyn FnMut(&ZipFileHeaderRecord, Stated) -> Result<()>,
) -> Result<()> {
    let (mut directory, mut bytes) = (input.range(range.start, range.end), Vec::new());
    loop {
        let ahead = directory.peek(RECORD_BYTES).map_err(unreadable)?;
        // A digital signature may follow the last record.
        if ahead.is_empty() || ahead.starts_with(b"PK\x05\x05") {
            return Ok(());
        } else if ahead.len() < RECORD_BYTES || !ahead.starts_with(RECORD_SIGNATURE) {
            return Err(damaged("its directory holds something that is no member"));
        }
        let [name, extra, comment, disk] =
            [28, 30, 32, 34].map(|at| little_endian(&ahead[at..][..2]));
        bytes.resize(RECORD_BYTES + (name + extra + comment) as usize, 0);
        directory.read_exact(&mut bytes).map_err(unreadable)?;
        // The library parses only whole archives, so it gets one whose directory is this record.
        bytes.extend(END_SIGNATURE.iter().chain(&[0; END_BYTES - END_SIGNATURE.len()]));
        let archive = ZipArchive::from_slice(&bytes).map_err(damaged)?;
        let record = archive.entries().next_entry().map_err(damaged)?;
        let record = record.ok_or_else(|| damaged("its directory cannot be read"))?;
        let (offset, length) = (record.local_header_offset(), record.compressed_size_hint());
        visit(&record, Stated { disk: disk as usize, offset, length })?;
    }
}

fn method_of(record: &ZipFileHeaderRecord, path: &Path) -> Result<Method> {
    let method = record.compression_method();
    let obstacle = match Method::of(method) {
        _ if record.flags().is_encrypted() => "is encrypted".into(),
        Some(method) => return Ok(method),
        None => format!("is compressed by method {method}, which sstage does not unpack"),
    };
    Err(Problem::new(format!("the member {} {obstacle}", shown(path))).hint(REPACK))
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
    } else if is_from_unix(record) && mode & libc::S_IFMT == libc::S_IFLNK {
        libc::S_IFLNK | 0o777
    } else {
        // What zip read from a pipe, a socket or a terminal is stored with that as its type.
        libc::S_IFREG | stated.unwrap_or(0o644)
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
