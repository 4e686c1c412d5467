//! Unpacks archives while their pieces are still arriving.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::Instant;

use super::stock::Stock;
use crate::copy::archive::{self, Arriving};
use crate::copy::control::Meter;
use crate::copy::listing::Entry;
use crate::copy::write::Writer;
use crate::copy::{Control, FileStat, Hooks, Options, Report};
use sstage_base::message::{Problem, Result};
use sstage_sys::command::poll_interval;

/// As [`crate::copy::run`], for the archives of a packed assembly. It ends early if `has_failed`.
pub fn unpack(
    stock: &Stock,
    has_failed: &(dyn Fn() -> bool + Sync),
    (parent, name): (BorrowedFd, &OsStr),
    options: &Options,
    control: &Control,
    hooks: &dyn Hooks,
) -> Result<Report> {
    let pages = (0..stock.listing.pages()).map(|page| stock.listing.page(page));
    let entries: Vec<Entry> = pages.collect::<Result<Vec<_>>>()?.concat();
    let sources: Vec<PathBuf> = entries.iter().map(|entry| entry.source.clone().into()).collect();
    let meter = Meter::new(control, hooks);
    let writer = Writer::new(parent, name, options, &meter)?;
    let (files, bytes) =
        archive::extract(&sources, Some(&Packed { stock, entries, has_failed }), &writer)?;
    Ok(Report { files, bytes, ..meter.into_report() })
}

struct Packed<'a> {
    stock: &'a Stock,
    entries: Vec<Entry>,
    has_failed: &'a (dyn Fn() -> bool + Sync),
}

impl Arriving for Packed<'_> {
    fn path(&self, archive: usize) -> PathBuf {
        self.stock.path_of(&self.entries[archive])
    }

    fn stat(&self, archive: usize) -> Result<FileStat> {
        Ok(self.entries[archive].stat.full())
    }

    fn wait_for(&self, archive: usize, first: u64, last: u64) -> Result<()> {
        let [first, last] = [first, last].map(|offset| self.stock.pieces.holding(archive, offset));
        let began = Instant::now();
        while !(first..=last).all(|piece| self.stock.has(piece)) {
            if (self.has_failed)() {
                return Err(Problem::new("its pieces did not arrive"));
            }
            std::thread::sleep(poll_interval(began).max(std::time::Duration::from_millis(2)));
        }
        Ok(())
    }
}
