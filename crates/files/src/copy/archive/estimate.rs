//! Estimates what archives unpack to from a short look, writing nothing.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::compression::{Budget, cores};
use super::format::{ArchiveFormat, START_BYTES};
use super::input::{ArchiveFile, ReadContext, Readers};
use super::member::{
    ContentWriter, Member, MemberKind, MemberSink, ReadAside, naming, pour, unreadable,
};
use super::parts::{self, Parts};
use super::stream::Stream;
use super::unpacker::Unpacker;
use super::{name_of, start_unpacker, zip};
use crate::copy::control::Meter;
use crate::copy::{BLOCK, Control, Options, Totals};
use sstage_base::message::{Context, Problem, Result};

/// A larger nested zip counts as one file, since a look into it would take as much memory.
const MAX_SET_ASIDE: u64 = 256 << 20;

pub struct Estimate {
    pub totals: Totals,
    /// Every member was seen.
    pub is_exact: bool,
    /// What reading and decompressing all the tar archives would take.
    pub seconds: f64,
}

/// Reads `paths`, which hold `packed_bytes`, for about `sample_time`, and scales up what it saw.
pub fn estimate(
    paths: &[PathBuf],
    packed_bytes: u64,
    options: &Options,
    control: &Control,
    sample_time: Duration,
) -> Result<Estimate> {
    let meter = Meter::new(control, &());
    let context = ReadContext::new(paths, None, &meter);
    let archives = parts::group(&Readers::without_threads(&context))?;
    let (began, before) = (Instant::now(), control.progress().bytes);
    let deadline = began + sample_time;
    let mut tally = Tally { totals: Totals::default(), deadline, gave_up: false, saw_all: true };
    thread::scope(|scope| {
        let unpacker = start_unpacker(scope, &context, options, archives.len())?;
        for (number, archive) in (1..).zip(&archives) {
            let looked = tally.add(archive, &unpacker);
            if tally.gave_up {
                break;
            }
            looked.map_err(|problem| naming(&archive.label(), archive.explain(problem)))?;
            if number < archives.len() && tally.check_time().is_err() {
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
        is_exact: tally.saw_all && !tally.gave_up,
        seconds: began.elapsed().as_secs_f64() * factor
            / Budget::archives_at_once(archives.len()).min(cores()) as f64,
    })
}

struct Tally {
    totals: Totals,
    deadline: Instant,
    gave_up: bool,
    /// No nested zip was too large to look into.
    saw_all: bool,
}

impl Tally {
    fn add(&mut self, archive: &Parts, unpacker: &Unpacker) -> Result<()> {
        let input = ArchiveFile::open(&archive.numbers, &unpacker.readers)?;
        let name = name_of(archive, unpacker.options);
        match ArchiveFormat::of(&input.bytes_at(0, START_BYTES)?, &input)? {
            ArchiveFormat::Zip if !unpacker.options.nested => {
                zip::list(&input, &unpacker.placement(&name), |member, packed| {
                    match member.mode & libc::S_IFMT {
                        libc::S_IFREG => self.count(1, packed.size),
                        file_type => self.count_other(file_type == libc::S_IFDIR),
                    }
                    Ok(())
                })?;
            }
            _ => unpacker.unpack(&input, &name, self)?,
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

impl<'a> MemberSink<'a> for Tally {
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

    fn set_aside(
        &mut self,
        size: u64,
        content: &mut Stream,
        read: ReadAside<'_, 'a>,
    ) -> Result<()> {
        if size <= MAX_SET_ASIDE {
            let mut file = sstage_sys::command::memory_file().doing("make a file in memory")?;
            let copied = io::copy(&mut content.take(MAX_SET_ASIDE + 1), &mut file);
            let copied = copied.map_err(unreadable)?;
            if copied <= MAX_SET_ASIDE {
                return read(&file, self);
            }
            self.count(0, copied);
        }
        self.saw_all = false;
        self.count(1, 0);
        pour(content, self)
    }
}

impl ContentWriter for Tally {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.count(0, bytes.len() as u64);
        self.check_time()
    }

    fn leave_hole_until(&mut self, _: u64) -> Result<()> {
        Ok(())
    }
}
