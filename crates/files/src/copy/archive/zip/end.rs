//! Finds a zip's directory from the record that ends the archive.
//!
//! Its stated place is wrong after a stub, in a split zip, and past 4 GiB without zip64. Its size
//! is right in all of them.

use crate::copy::archive::input::ArchiveFile;
use crate::copy::archive::member::damaged;
use crate::copy::archive::stream::little_endian;
use sstage_base::message::{Problem, Result, counted, quoted, shown};

pub const END_SIGNATURE: &[u8] = b"PK\x05\x06";
pub const END_BYTES: usize = 22;
pub const RECORD_SIGNATURE: &[u8] = b"PK\x01\x02";
pub const HEADER_SIGNATURE: &[u8] = b"PK\x03\x04";
/// It begins the first part of a split zip, and the sizes that follow a member.
pub const SPLIT_SIGNATURE: &[u8] = b"PK\x07\x08";
const LOCATOR_BYTES: usize = 20;
const ZIP64_END_BYTES: usize = 56;

pub struct End {
    /// How many files `zip -s` made of the archive.
    pub disks: u64,
    /// Without zip64 it wraps or sticks at 65,535.
    pub members: u64,
    pub is_zip64: bool,
    /// Nothing follows the record but its comment.
    pub is_last: bool,
    pub directory_end: u64,
    directory_size: u64,
    pub stated_start: u64,
}

impl End {
    pub fn find(input: &ArchiveFile) -> Result<Option<Self>> {
        // Only a comment may follow. Further back lie the records of zips that this one holds.
        let most = ZIP64_END_BYTES + LOCATOR_BYTES + END_BYTES + usize::from(u16::MAX);
        let tail_start = input.size().saturating_sub(most as u64);
        let tail = input.bytes_at(tail_start, most)?;
        let comment_end =
            |at: usize| at + END_BYTES + little_endian(&tail[at + 20..][..2]) as usize;
        let is_end =
            |&at: &usize| tail[at..].starts_with(END_SIGNATURE) && comment_end(at) <= tail.len();
        let Some(at) = (0..(tail.len() + 1).saturating_sub(END_BYTES)).rfind(is_end) else {
            return Ok(None);
        };
        let field = |from: usize, length: usize| little_endian(&tail[from..][..length]);
        let mut end = Self {
            disks: field(at + 4, 2) + 1,
            members: field(at + 10, 2),
            is_zip64: false,
            is_last: comment_end(at) == tail.len(),
            directory_end: tail_start + at as u64,
            directory_size: field(at + 12, 4),
            stated_start: field(at + 16, 4),
        };
        let locator = at.checked_sub(LOCATOR_BYTES);
        let Some(locator) = locator.filter(|&at| tail[at..].starts_with(b"PK\x06\x07")) else {
            return Ok(Some(end));
        };
        let just_before = (tail_start + locator as u64).saturating_sub(ZIP64_END_BYTES as u64);
        for offset in [just_before, field(locator + 8, 8)] {
            let record = input.bytes_at(offset, ZIP64_END_BYTES)?;
            if record.len() == ZIP64_END_BYTES && record.starts_with(b"PK\x06\x06") {
                (end.is_zip64, end.directory_end) = (true, offset);
                end.disks = field(locator + 16, 4).max(1);
                [end.members, end.directory_size, end.stated_start] =
                    [32, 40, 48].map(|at| little_endian(&record[at..][..8]));
                break;
            }
        }
        Ok(Some(end))
    }

    /// Where the directory really begins. All parts must be in `input`.
    pub fn directory_start(&self, input: &ArchiveFile) -> Result<u64> {
        self.require_parts(input)?;
        let by_size = self.directory_end.checked_sub(self.directory_size);
        for start in by_size.into_iter().chain([self.stated_start]) {
            if by_size == Some(self.stated_start) || input.bytes_at(start, 4)? == RECORD_SIGNATURE {
                return Ok(start);
            }
        }
        Err(damaged("its directory is not where its end says"))
    }

    pub fn require_parts(&self, input: &ArchiveFile) -> Result<()> {
        let (given, last) =
            (input.parts().len() as u64, input.parts()[input.parts().len() - 1].path);
        if self.disks == 1 || self.disks == given {
            return Ok(());
        }
        let [glob, missing] =
            ["z*".into(), format!("z{given:02}")].map(|it| last.with_extension(it));
        let (parts, file) = (counted(self.disks, "part"), quoted(last));
        let name_all = format!("name all its parts, as in {}", quoted(&glob));
        Err(if (2..self.disks).contains(&given) {
            Problem::new(format!("it is split into {parts}, and {} is missing", shown(&missing)))
                .hint(format!("fetch that part too, and {name_all}"))
        } else if given > 1 || input.bytes_at(0, 4)? == SPLIT_SIGNATURE {
            Problem::new(format!("it was split into {parts} by zip, and not joined by zip"))
                .hint("stage the parts themselves, as in 'NAME.z*', or join them with: zip -s 0 NAME.zip --out whole.zip")
        } else {
            Problem::new(format!("it is only the last of the {parts} of a split zip"))
                .hint(format!("{name_all}, or join them once: zip -s 0 {file} --out whole.zip"))
        })
    }
}
