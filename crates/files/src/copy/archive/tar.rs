//! Reads the members of a tar stream: V7, ustar, GNU and pax.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStringExt;

use ::tar::{GnuExtSparseHeader, GnuSparseHeader, Header};
use nix::sys::time::TimeSpec;

use super::input::ArchiveFile;
use super::member::{
    ContentWriter, MAX_HELD, Member, MemberKind, MemberSink, Placement, damaged, pour, unreadable,
};
use super::pax::{self, Extensions};
use super::stream::Stream;
use sstage_base::message::{Problem, Result, bytes};

const BLOCK: u64 = 512;
/// The most that one member's extended headers, or its map of holes, may take.
const MAX_EXTENSIONS: u64 = 16 << 20;

/// Whether `start` is the start of a tar archive, which may be one without members.
pub fn starts(start: &[u8]) -> bool {
    start.get(..BLOCK as usize).is_some_and(is_zeros) || starts_with_member(start)
}

pub fn starts_with_member(start: &[u8]) -> bool {
    let block = start.get(..BLOCK as usize);
    block.is_some_and(|block| has_valid_checksum(Header::from_byte_slice(block)))
}

/// Whether `input` seems to have its end marker.
pub fn ends(input: &ArchiveFile) -> Result<bool> {
    Ok(is_zeros(&input.bytes_at(input.size().saturating_sub(BLOCK), BLOCK as usize)?))
}

/// Some programs leave the marker out, but a cut between two members looks just the same.
pub fn no_end_marker() -> Problem {
    Problem::new("it ends after a member but has no end marker, so it may be cut short")
        .hint("compare its size or checksum with the original's")
}

fn is_zeros(block: &[u8]) -> bool {
    block == [0; BLOCK as usize]
}

fn has_valid_checksum(header: &Header) -> bool {
    let summed =
        || header.as_bytes()[..148].iter().chain(b"        ").chain(&header.as_bytes()[156..]);
    // Some old programs summed signed bytes.
    header.cksum().is_ok_and(|stated| {
        summed().map(|byte| u32::from(*byte)).sum::<u32>() == stated
            || summed().map(|byte| i32::from(*byte as i8)).sum::<i32>() == stated as i32
    })
}

pub fn unpack<'a>(
    stream: &mut Stream,
    placement: &Placement<'_, 'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    let mut global = Extensions::default();
    let mut start = stream.position();
    while let Some((header, extensions)) = next_member(stream, &mut global)? {
        let stored = match header.entry_type().as_byte() {
            // No data follows these, whatever their size field says.
            b'1' | b'5' | b'V' => 0,
            _ => extensions.size.map_or_else(|| header.entry_size(), Ok).map_err(unreadable)?,
        };
        sink.account_for((stream.position() - start).saturating_add(stored.min(MAX_HELD)))?;
        unpack_member(&header, extensions, stored, stream, placement, sink)?;
        skip_padding(stream)?;
        start = stream.position();
    }
    Ok(())
}

/// The next member's header, with what the extended headers before it said.
fn next_member(
    stream: &mut Stream,
    global: &mut Extensions,
) -> Result<Option<(Header, Extensions)>> {
    let mut extensions = Extensions { modified: global.modified, ..Extensions::default() };
    let mut extended = 0u64;
    while let Some(header) = next_header(stream)? {
        let kind = header.entry_type().as_byte();
        if !b"LKxXg".contains(&kind) {
            return Ok(Some((header, extensions)));
        }
        let size = header.entry_size().map_err(unreadable)?;
        extended = within_limit(extended.saturating_add(size))?;
        let data = stream.pieces(size).map_err(unreadable)?.concat();
        skip_padding(stream)?;
        let text = || data.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
        match kind {
            b'L' => extensions.name = text(),
            b'K' => extensions.link = text(),
            b'g' => {
                *global = Extensions { modified: global.modified, ..Extensions::default() };
                global.read(&data)?;
                extensions.modified = extensions.modified.or(global.modified);
            }
            _ => extensions.read(&data)?,
        }
    }
    Ok(None)
}

/// `None` after the end marker, without which the archive was cut between two members.
/// Headers after the marker are read too: archives joined by `cat` lose nothing.
fn next_header(stream: &mut Stream) -> Result<Option<Header>> {
    let mut header = Header::new_old();
    let mut zero_blocks = 0u64;
    loop {
        let offset = stream.position();
        if stream.fill_buf().map_err(unreadable)?.is_empty() {
            return if zero_blocks > 0 { Ok(None) } else { Err(no_end_marker()) };
        }
        stream.read_exact(header.as_mut_bytes()).map_err(unreadable)?;
        if is_zeros(header.as_bytes()) {
            zero_blocks += 1;
        } else if zero_blocks != 1 && has_valid_checksum(&header) {
            return Ok(Some(header));
        } else {
            return Err(damaged(format_args!("there is no valid header at byte {offset}")));
        }
    }
}

fn unpack_member<'a>(
    header: &Header,
    mut extensions: Extensions,
    stored: u64,
    stream: &mut Stream,
    placement: &Placement<'_, 'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    let kind = header.entry_type().as_byte();
    if kind == b'S' {
        read_gnu_map(header, &mut extensions, stream)?;
    }
    let name = extensions.sparse_name.take().or(extensions.name.take());
    let name = name.unwrap_or_else(|| header.path_bytes().into());
    let link = extensions.link.take().or_else(|| header.link_name_bytes().map(Into::into));
    let link = link.unwrap_or_default();
    let is_label = kind == b'V';
    let is_directory = b"5D".contains(&kind) || name.ends_with(b"/");
    let Some(path) = placement.wanted_path(&name, is_directory)?.filter(|_| !is_label) else {
        return stream.skip(stored).map_err(unreadable);
    };
    // Negative times are stored in two's complement.
    let seconds = header.mtime().unwrap_or(0) as i64;
    let modified = extensions.modified.unwrap_or(TimeSpec::new(seconds, 0));
    let member = Member { path, mode: header.mode().map_err(unreadable)?, modified };
    match kind {
        b'1' => sink.push(member, MemberKind::HardLink(placement.path(&link)?))?,
        b'2' => sink.push(member, MemberKind::Symlink(OsString::from_vec(link)))?,
        b'3' | b'4' | b'6' => sink.leave_out_special(&member.path),
        b'M' => {
            return Err(Problem::new("it is one volume of a multi-volume archive")
                .hint("unpack the volumes once with `tar -xM`, and pack them as one archive"));
        }
        _ if is_directory => sink.push(member, MemberKind::Directory)?,
        _ if extensions.sparse_size.is_some() => {
            return unpack_sparse(&member, extensions, stored, stream, sink);
        }
        _ => return unpack_file(member, stored, stream, placement, sink),
    }
    stream.skip(stored).map_err(unreadable)
}

fn unpack_file<'a>(
    member: Member,
    size: u64,
    stream: &mut Stream,
    placement: &Placement<'_, 'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    if let Some(nested) = placement.nested(&member.path) {
        return nested.unpack(member, size, stream.next_bytes(size), sink);
    } else if size > MAX_HELD {
        return sink.write_now(&member, size, &mut |out| pour(&mut stream.next_bytes(size), out));
    }
    let pieces = stream.pieces(size).map_err(unreadable)?;
    let fill = move |out: &mut dyn ContentWriter| pieces.iter().try_for_each(|it| out.write(it));
    sink.push(member, MemberKind::File { size, fill: Box::new(fill) })
}

fn unpack_sparse(
    member: &Member,
    extensions: Extensions,
    mut stored: u64,
    stream: &mut Stream,
    sink: &mut dyn MemberSink,
) -> Result<()> {
    let mismatch = || damaged("a sparse member's map does not fit its size");
    let (mut map, size) = (extensions.sparse_map, extensions.sparse_size.unwrap_or(0));
    if extensions.map_in_data {
        let start = stream.position();
        map = read_pax_map(stream)?;
        stored = stored.checked_sub(stream.position() - start).ok_or_else(mismatch)?;
    }
    let (extents, odd) = map.as_chunks::<2>();
    let (mut end, mut data) = (0, 0);
    for &[offset, length] in extents {
        end = offset.checked_add(length).filter(|_| offset >= end).ok_or_else(mismatch)?;
        data += length;
    }
    if end > size || data != stored || !odd.is_empty() {
        return Err(mismatch());
    }
    // Each extent may begin and end inside a block of the disk.
    let on_disk = stored.saturating_add(extents.len() as u64 * 8192).min(size);
    sink.write_now(member, on_disk, &mut |out| {
        for &[offset, length] in extents {
            out.leave_hole_until(offset)?;
            pour(&mut stream.next_bytes(length), out)?;
        }
        out.leave_hole_until(size)
    })
}

/// The old GNU map: in the header, and in further blocks that the member's size leaves out.
fn read_gnu_map(header: &Header, extensions: &mut Extensions, stream: &mut Stream) -> Result<()> {
    let gnu = header.as_gnu().ok_or_else(|| damaged("a sparse member has no GNU header"))?;
    extensions.sparse_size = Some(gnu.real_size().map_err(unreadable)?);
    let mut add = |extents: &[GnuSparseHeader]| {
        for extent in extents.iter().filter(|extent| !extent.is_empty()) {
            extensions.sparse_map.extend([extent.offset()?, extent.length()?]);
        }
        io::Result::Ok(())
    };
    add(&gnu.sparse).map_err(unreadable)?;
    let (start, mut more) = (stream.position(), gnu.is_extended());
    while more {
        within_limit(stream.position() - start)?;
        let mut block = GnuExtSparseHeader::new();
        stream.read_exact(block.as_mut_bytes()).map_err(unreadable)?;
        add(block.sparse()).map_err(unreadable)?;
        more = block.is_extended();
    }
    Ok(())
}

/// The map of sparse format 1.0: a count, then offsets and lengths, one number a line.
fn read_pax_map(stream: &mut Stream) -> Result<Vec<u64>> {
    let start = stream.position();
    let mut next_number = || {
        within_limit(stream.position() - start)?;
        let mut line = Vec::new();
        stream.by_ref().take(21).read_until(b'\n', &mut line).map_err(unreadable)?;
        pax::number::<u64>(line.trim_ascii_end())
    };
    let numbers = next_number()?.saturating_mul(2);
    let map = (0..numbers).map(|_| next_number()).collect::<Result<_>>()?;
    skip_padding(stream)?;
    Ok(map)
}

fn skip_padding(stream: &mut Stream) -> Result<()> {
    let position = stream.position();
    stream.skip(position.next_multiple_of(BLOCK) - position).map_err(unreadable)
}

fn within_limit(extended: u64) -> Result<u64> {
    if extended > MAX_EXTENSIONS {
        let limit = bytes(MAX_EXTENSIONS);
        return Err(Problem::new(format!("a member has more than {limit} of extended headers"))
            .hint("pack the archive again without --sparse and --xattrs"));
    }
    Ok(extended)
}
