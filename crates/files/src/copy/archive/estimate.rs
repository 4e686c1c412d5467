//! Estimates what archives unpack to from a short look, writing nothing.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::format::ArchiveFormat;
use super::input::{ArchiveFile, ReadContext};
use super::member::{ContentWriter, Member, MemberKind, MemberSink};
use super::{at_once, cores, format_of, naming, start_readers, unpack_tar, zip};
use crate::copy::control::Meter;
use crate::copy::{BLOCK, Control, Excludes, Totals};
use sstage_base::message::{Problem, Result};

pub struct Estimate {
    pub totals: Totals,
    /// Every member was seen.
    pub is_exact: bool,
    /// What reading and decompressing all the tar archives would take.
    pub seconds: f64,
}

/// Reads `archives`, which hold `packed_bytes`, for about `sample_time`, and scales up what it saw.
pub fn estimate(
    archives: &[PathBuf],
    packed_bytes: u64,
    exclude: &Excludes,
    control: &Control,
    sample_time: Duration,
) -> Result<Estimate> {
    let meter = Meter::new(control, &());
    let context = ReadContext::new(&meter);
    let (began, before) = (Instant::now(), control.progress().bytes);
    let deadline = began + sample_time;
    let mut tally = Tally { exclude, totals: Totals::default(), deadline, gave_up: false };
    thread::scope(|scope| {
        let readers = start_readers(scope)?;
        for path in archives {
            let looked = ArchiveFile::open(path, None, &context, readers.clone())
                .and_then(|it| tally.add(&it));
            if tally.gave_up {
                break;
            }
            looked.map_err(|problem| naming(path, problem))?;
            if Some(path) != archives.last() && tally.check_time().is_err() {
                break;
            }
        }
        Result::<()>::Ok(())
    })?;
    let seen = (control.progress().bytes - before).max(1);
    let factor = if tally.gave_up { packed_bytes as f64 / seen as f64 } else { 1.0 };
    let Totals { files, bytes, inodes, disk_bytes } = tally.totals;
    let [files, bytes, inodes, disk_bytes] =
        [files, bytes, inodes, disk_bytes].map(|count| (count as f64 * factor) as u64);
    Ok(Estimate {
        totals: Totals { files, bytes, inodes, disk_bytes },
        is_exact: !tally.gave_up,
        seconds: began.elapsed().as_secs_f64() * factor
            / at_once(archives.len()).min(cores()) as f64,
    })
}

struct Tally<'a> {
    exclude: &'a Excludes,
    totals: Totals,
    deadline: Instant,
    gave_up: bool,
}

impl Tally<'_> {
    fn add(&mut self, input: &ArchiveFile) -> Result<()> {
        match format_of(input)? {
            (ArchiveFormat::Zip, _) => zip::list(input, self.exclude, |member, packed| {
                match member.mode & libc::S_IFMT {
                    libc::S_IFREG => self.count(1, packed.size),
                    file_type => self.count_other(file_type == libc::S_IFDIR),
                }
                Ok(())
            })?,
            (format, stream) => unpack_tar(format, stream, input.context(), self.exclude, self)?,
        }
        input.count_as_done();
        Ok(())
    }

    fn count(&mut self, files: u64, bytes: u64) {
        let totals = &mut self.totals;
        totals.files += files;
        totals.inodes += files;
        totals.bytes = totals.bytes.saturating_add(bytes);
        let blocks = bytes.div_ceil(BLOCK).saturating_mul(BLOCK);
        totals.disk_bytes = totals.disk_bytes.saturating_add(blocks);
    }

    fn count_other(&mut self, is_directory: bool) {
        self.totals.inodes += 1;
        self.totals.disk_bytes =
            self.totals.disk_bytes.saturating_add(BLOCK * u64::from(is_directory));
    }

    fn check_time(&mut self) -> Result<()> {
        self.gave_up = Instant::now() > self.deadline;
        if self.gave_up { Err(Problem::new("the sample is over")) } else { Ok(()) }
    }
}

impl<'a> MemberSink<'a> for Tally<'_> {
    fn push(&mut self, _: Member, kind: MemberKind<'a>) -> Result<()> {
        match kind {
            MemberKind::File { size, .. } => self.count(1, size),
            MemberKind::HardLink(_) => self.count(1, 0),
            MemberKind::Directory => self.count_other(true),
            MemberKind::Symlink(_) => self.count_other(false),
        }
        Ok(())
    }

    fn write_now(
        &mut self,
        _: &Member,
        _: u64,
        fill: &mut dyn FnMut(&mut dyn ContentWriter) -> Result<()>,
    ) -> Result<()> {
        self.count(1, 0);
        fill(self)
    }

    fn leave_out_special(&self, _: &Path) {}

    fn account_for(&mut self, _: u64) -> Result<()> {
        self.check_time()
    }
}

impl ContentWriter for Tally<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.count(0, bytes.len() as u64);
        self.check_time()
    }

    fn leave_hole_until(&mut self, _: u64) -> Result<()> {
        Ok(())
    }
}
