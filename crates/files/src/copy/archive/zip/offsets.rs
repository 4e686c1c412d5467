//! Turns the places that a zip's directory states into offsets in the whole archive.

use super::content::{LOCAL_HEADER_BYTES, local_header_length};
use super::end::{End, HEADER_SIGNATURE, RECORD_SIGNATURE, SPLIT_SIGNATURE};
use crate::copy::archive::input::ArchiveFile;
use crate::copy::archive::member::damaged;
use sstage_base::message::Result;

/// Without zip64, offsets and sizes start again at zero here.
const WRAP: u64 = 1 << 32;

/// A member's place and compressed length, as the directory has them.
#[derive(Clone, Copy)]
pub struct Stated {
    pub disk: usize,
    pub offset: u64,
    pub length: u64,
}

pub struct Offsets<'i, 'a> {
    input: &'i ArchiveFile<'a>,
    kind: Kind,
}

enum Kind {
    /// By the length of a stub, or not at all.
    Shifted(u64),
    /// Each counts from the start of its part.
    Split,
    /// macOS keeps only the low 32 bits. It lists members in their order, so each lies at the
    /// first fitting offset from `earliest` on. That leaves `unplaced` wraps inside huge members.
    Wrapped { earliest: u64, unplaced: u64 },
}

type See<'s> = &'s mut dyn FnMut(Stated) -> Result<()>;

impl<'i, 'a> Offsets<'i, 'a> {
    /// `show_all` goes through the directory, which begins at `start`.
    pub fn new(
        input: &'i ArchiveFile<'a>,
        end: &End,
        start: u64,
        show_all: impl FnOnce(See) -> Result<()>,
    ) -> Result<Self> {
        let shift = start.saturating_sub(end.stated_start);
        let kind = if end.disks > 1 {
            Kind::Split
        } else if !end.is_zip64 && shift > 0 && shift.is_multiple_of(WRAP) {
            let mut earliest = 0;
            show_all(&mut |stated| {
                earliest = unwrapped(stated.offset, earliest).saturating_add(stated.length);
                Ok(())
            })?;
            let left = start.checked_sub(earliest).ok_or_else(|| {
                damaged("it is over 4 GiB without zip64, and its members are not in order")
            })?;
            Kind::Wrapped { earliest: 0, unplaced: left / WRAP }
        } else {
            Kind::Shifted(shift)
        };
        Ok(Self { input, kind })
    }

    /// The true offset and length of the directory's next member.
    pub fn next(&mut self, stated: Stated) -> Result<(u64, u64)> {
        let (Stated { disk, offset, length }, input) = (stated, self.input);
        let start = match &mut self.kind {
            Kind::Shifted(shift) => *shift,
            Kind::Split => {
                let part = input.parts().get(disk);
                part.ok_or_else(|| damaged("a member lies in a part that it does not have"))?.start
            }
            Kind::Wrapped { earliest, unplaced } => {
                let offset = unwrapped(offset, *earliest);
                let wraps = wraps_inside(input, offset, length, *unplaced)?;
                let length = length.saturating_add(wraps * WRAP);
                (*earliest, *unplaced) = (offset.saturating_add(length), *unplaced - wraps);
                return Ok((offset, length));
            }
        };
        Ok((offset.saturating_add(start), length))
    }
}

fn unwrapped(offset: u64, earliest: u64) -> u64 {
    earliest.saturating_add(offset.wrapping_sub(earliest) % WRAP)
}

/// How often a member's length has wrapped, going by where something else begins after it.
fn wraps_inside(input: &ArchiveFile, offset: u64, length: u64, at_most: u64) -> Result<u64> {
    if at_most == 0 {
        return Ok(0);
    }
    let header = local_header_length(&input.bytes_at(offset, LOCAL_HEADER_BYTES)?)?;
    let end = (offset + header).saturating_add(length);
    for wraps in 0..=at_most {
        let next = input.bytes_at(end.saturating_add(wraps * WRAP), 4)?;
        if [SPLIT_SIGNATURE, HEADER_SIGNATURE, RECORD_SIGNATURE].contains(&&*next) {
            return Ok(wraps);
        }
    }
    Ok(0)
}
