//! Reads the members of a zip archive. Each is compressed by itself, so the writers inflate them.

mod content;
mod directory;
mod end;
mod offsets;

use self::content::{Packed, skip_local_header};
pub use self::directory::{list, require_readable};
use self::end::{END_SIGNATURE, End, HEADER_SIGNATURE, SPLIT_SIGNATURE};
use super::input::ArchiveFile;
use super::member::{
    ContentWriter, MAX_HELD, Member, MemberKind, MemberSink, Placement, unreadable,
};
use super::stream::{CHUNK, Stream};
use sstage_base::message::Result;

/// The directory may list members in any order. This many are sorted by offset at a time.
const SORTED_AT_ONCE: usize = 1 << 16;
const MAX_SORTED_NAME_BYTES: usize = 16 << 20;

pub fn starts(start: &[u8]) -> bool {
    [HEADER_SIGNATURE, END_SIGNATURE, SPLIT_SIGNATURE].iter().any(|it| start.starts_with(it))
}

/// Whether the last bytes of `input` are those of a zip.
pub fn ends(input: &ArchiveFile) -> Result<bool> {
    Ok(End::find(input)?.is_some_and(|end| end.is_last))
}

pub fn unpack<'a>(
    input: &ArchiveFile<'a>,
    placement: &Placement<'_, 'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    let (mut listed, mut name_bytes) = (Vec::new(), 0);
    list(input, placement, |member, packed| {
        name_bytes += member.path.as_os_str().len();
        listed.push((member, packed));
        if listed.len() == SORTED_AT_ONCE || name_bytes > MAX_SORTED_NAME_BYTES {
            name_bytes = 0;
            unpack_in_order(std::mem::take(&mut listed), input, placement, sink)?;
        }
        Ok(())
    })?;
    unpack_in_order(listed, input, placement, sink)
}

fn unpack_in_order<'a>(
    mut listed: Vec<(Member, Packed)>,
    input: &ArchiveFile<'a>,
    placement: &Placement<'_, 'a>,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    listed.sort_by_key(|(_, packed)| packed.offset);
    let (mut start, mut stream) = (0, input.stream_from(0));
    for (member, packed) in listed {
        let (size, file_type) = (packed.size, member.mode & libc::S_IFMT);
        if file_type == libc::S_IFDIR {
            sink.push(member, MemberKind::Directory)?;
            continue;
        }
        let (path, is_file) = (member.path.clone(), file_type == libc::S_IFREG);
        let nested = placement.nested(&path).filter(|_| is_file);
        if is_file && nested.is_none() && packed.length > MAX_HELD {
            let input = input.clone();
            let fill = move |out: &mut dyn ContentWriter| {
                let mut stream = input.stream_from(packed.offset);
                skip_local_header(&mut stream)?;
                packed.content(&mut stream, &path)?.write_to(out)
            };
            sink.push(member, MemberKind::File { size, fill: Box::new(fill) })?;
            continue;
        }
        let mut before = stream.position();
        match packed.offset.checked_sub(start + before) {
            Some(gap) if gap <= MAX_HELD => stream.skip(gap).map_err(unreadable)?,
            _ => {
                (start, stream, before) = (packed.offset, input.stream_from(packed.offset), 0);
                sink.account_for(CHUNK as u64)?;
            }
        }
        skip_local_header(&mut stream)?;
        if let Some(nested) = nested {
            nested.unpack(member, size, packed.content(&mut stream, &path)?.into_stream(), sink)?;
            continue;
        }
        let kind = if is_file {
            let pieces = stream.pieces(packed.length).map_err(unreadable)?;
            let mut held = Stream::new(pieces.into_iter().map(Ok));
            let fill =
                move |out: &mut dyn ContentWriter| packed.content(&mut held, &path)?.write_to(out);
            MemberKind::File { size, fill: Box::new(fill) }
        } else {
            MemberKind::Symlink(packed.content(&mut stream, &path)?.into_link_target()?)
        };
        sink.account_for(stream.position() - before)?;
        sink.push(member, kind)?;
    }
    Ok(())
}
