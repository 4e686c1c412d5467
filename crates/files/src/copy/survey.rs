//! Counts what a copy would make.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::sync::Mutex;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{FileStat, Mode};

use super::control::Meter;
use super::hard_links::{FileId, HardLinks, LinkState};
use super::lister::Lister;
use super::scan::{self, Action, Root, SourceDir, SourceEntry};
use super::write::link_disk_bytes;
use super::{BLOCK, Options, Seen, Totals, disk_bytes, problems, size};
use crate::walk::{lock, retry};
use sstage_base::message::Result;

type Visit<'a> = &'a (dyn Fn(&Seen) -> Result<()> + Sync);

pub fn roots(
    roots: &[Root],
    options: &Options,
    meter: &Meter,
    visit: Visit,
    lister: Option<&Lister>,
) -> Result<Totals> {
    let survey =
        Survey { visit, lister, totals: Mutex::default(), hard_links: HardLinks::default() };
    scan::run(&survey, (), roots, options, meter)?;
    Ok(*lock(&survey.totals))
}

struct Survey<'a> {
    visit: Visit<'a>,
    lister: Option<&'a Lister>,
    totals: Mutex<Totals>,
    hard_links: HardLinks<(), ()>,
}

impl Survey<'_> {
    fn see(
        &self,
        entry: &SourceEntry<Self>,
        stat: &FileStat,
        link: Option<&OsStr>,
        adds: Totals,
    ) -> Result<()> {
        self.lister.map_or(Ok(()), |lister| lister.add(entry, stat, link))?;
        {
            let mut totals = lock(&self.totals);
            totals.files += adds.files;
            totals.inodes += adds.inodes;
            totals.bytes = totals.bytes.saturating_add(adds.bytes);
            totals.disk_bytes = totals.disk_bytes.saturating_add(adds.disk_bytes);
        }
        let dir = retry(|| entry.dir.place.open());
        let dir = dir.map_err(|errno| problems::reading(&entry.label(), errno))?;
        (self.visit)(&Seen {
            dir: dir.as_fd(),
            name: &entry.name.source,
            path: &entry.path(),
            stat,
            leaves_tree: entry.name.follow && entry.dir.parent().is_some(),
        })
    }
}

fn one_inode(disk_bytes: u64) -> Totals {
    Totals { inodes: 1, disk_bytes, ..Totals::default() }
}

impl Action for Survey<'_> {
    type Made = ();
    type Job = Infallible;

    fn directory(&self, entry: &SourceEntry<Self>, stat: &FileStat) -> Result<Option<()>> {
        self.see(entry, stat, None, one_inode(BLOCK)).map(Some)
    }

    fn leave(&self, _: &SourceDir<()>) -> Result<()> {
        Ok(())
    }

    fn file(&self, entry: SourceEntry<Self>, stat: Option<FileStat>) -> Result<()> {
        let stat = stat.map_or_else(|| entry.stat(), Ok)?;
        if entry.dir.parent().is_none() && !entry.scan.devices.knows(&stat) {
            let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
            let root = entry.read(|dir, name| openat(dir, name, flags, Mode::empty()))?;
            entry.scan.devices.of(entry.walk, root.as_fd(), &stat);
        }
        let file = FileId::of(&entry.name, &stat);
        let room = match self.hard_links.claim(file, || ()) {
            LinkState::Alone => one_inode(disk_bytes(&stat)),
            LinkState::First(file) => {
                self.hard_links.publish(file, Some(()));
                one_inode(disk_bytes(&stat))
            }
            LinkState::Queued | LinkState::Copied(()) => Totals::default(),
        };
        self.see(&entry, &stat, None, Totals { files: 1, bytes: size(&stat), ..room })
    }

    fn link(&self, entry: &SourceEntry<Self>, target: &OsStr) -> Result<()> {
        self.see(entry, &entry.stat()?, Some(target), one_inode(link_disk_bytes(target)))
    }

    fn job(&self, _: SourceEntry<Self>, job: Infallible) -> Result<()> {
        match job {}
    }
}
