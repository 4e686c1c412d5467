//! Brings all nodes to one version of each file that has changed since it was listed.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::assembly::{Assembly, Cursor};
use super::pieces::numbered;
use super::stock::Change;
use crate::copy::control::Meter;
use crate::copy::listing::{Entry, EntryKind, Stat};
use crate::copy::write::Writer;
use crate::copy::{
    FileStat, Hooks, Source, disk_bytes, looks_sparse, problems, remote, side_by_side, size,
};
use crate::walk::{FileKind, lock};
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result, shown};

const CHECKS_AT_ONCE: usize = 8;

impl Assembly<'_> {
    /// A small file is checked as it is read, so most pages are settled by their pieces alone.
    pub fn may_have_changes(&self, page: usize) -> bool {
        self.stock.pieces.has_big_files(page) || !self.stock.changes_in(page).is_empty()
    }

    /// Notes the page's big files that have changed, once the stock has every piece. A file
    /// that was linked cannot be torn, so it is looked at only `with_linked`.
    pub fn check_big_files(&self, page: usize, with_linked: bool) -> Result<()> {
        if !self.stock.pieces.has_big_files(page) {
            return Ok(());
        }
        let is_big = |(number, entry): &(usize, Entry)| {
            entry.kind == EntryKind::File
                && self.stock.pieces.is_big(entry)
                && (with_linked || !self.is_done[*number].load(Relaxed))
        };
        let files: Vec<_> = numbered(&self.stock.listing, page)?.filter(is_big).collect();
        side_by_side(&files, CHECKS_AT_ONCE, |_, (number, entry)| {
            if !self.source.is_as_listed(entry) {
                lock(&self.stock.changes).insert(*number, Change::Unread);
            }
            Ok(())
        })
    }

    /// Settles a page by the source, once the stock has every piece.
    pub fn read_changes(&self, page: usize) -> Result<()> {
        self.check_big_files(page, true)?;
        let changed = self.stock.changes_in(page);
        let entries =
            (!changed.is_empty()).then(|| numbered(&self.stock.listing, page)).transpose()?;
        let files: Vec<_> = entries
            .into_iter()
            .flatten()
            .filter(|(number, _)| changed.contains_key(number))
            .collect();
        side_by_side(&files, CHECKS_AT_ONCE, |_, (number, entry)| {
            let freed = self.remove(*number, entry)?;
            let change = self.copy_anew(entry, freed)?.map_or(Change::Gone, Change::Now);
            lock(&self.stock.changes).insert(*number, change);
            Ok(())
        })?;
        self.stock.settle(page);
        Ok(())
    }

    /// Settles a page as another node did. `fetch` stands for that node's [`super::Stock::file`].
    /// False if the node fails, or sends what cannot be.
    pub fn take_changes<B: AsRef<[u8]>>(
        &self,
        page: usize,
        bytes: &[u8],
        fetch: impl Fn(usize, u64) -> Option<B>,
    ) -> Result<bool> {
        let Ok(theirs) = postcard::from_bytes::<BTreeMap<usize, Change>>(bytes) else {
            return Ok(false);
        };
        let ours = self.stock.changes_in(page);
        let entries =
            (!theirs.is_empty() || !ours.is_empty()).then(|| numbered(&self.stock.listing, page));
        for (number, entry) in entries.transpose()?.into_iter().flatten() {
            if entry.kind != EntryKind::File
                || !(theirs.contains_key(&number) || ours.contains_key(&number))
            {
                continue;
            }
            let change = theirs.get(&number).copied().unwrap_or(Change::Now(entry.stat));
            let freed = self.remove(number, &entry)?;
            let is_taken = match change {
                Change::Now(stat) if stat.is_sound() && stat.is_of(FileKind::File) => {
                    self.take_file(&Entry { stat, ..entry }, freed, |offset| fetch(number, offset))?
                }
                change => change == Change::Gone && !entry.path.is_empty(),
            };
            if !is_taken {
                return Ok(false);
            }
            lock(&self.stock.changes).insert(number, change);
        }
        self.stock.settle(page);
        Ok(true)
    }

    fn take_file<B: AsRef<[u8]>>(
        &self,
        entry: &Entry,
        freed: Space,
        fetch: impl Fn(u64) -> Option<B>,
    ) -> Result<bool> {
        let file = self.create(
            &mut Cursor::default(),
            entry,
            (&entry.stat.full()).into(),
            &self.one_file(freed),
        )?;
        let mut offset = 0;
        while let left @ 1.. = entry.stat.size - offset {
            let Some(bytes) =
                fetch(offset).filter(|bytes| (1..=left).contains(&(bytes.as_ref().len() as u64)))
            else {
                return Ok(false);
            };
            self.write(&file, entry, bytes.as_ref(), offset)?;
            offset += bytes.as_ref().len() as u64;
            self.writer.meter.control.limiter.tick();
        }
        self.from_others.fetch_add(offset, Relaxed);
        self.writer.finish_file(file, None)
    }

    /// Returns the space that was admitted for it.
    fn remove(&self, number: usize, entry: &Entry) -> Result<Space> {
        lock(&self.stock.changes).insert(number, Change::Unread);
        let (folder, name) = self.place(&mut Cursor::default(), entry.path())?;
        let remove = |dir: BorrowedFd| {
            let stat = fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
            unlinkat(dir, name, UnlinkatFlags::NoRemoveDir).map(|()| stat)
        };
        match folder.place.with(remove) {
            // An earlier copy keeps the blocks of a file that was linked.
            Ok(stat) if stat.st_nlink == 1 => Ok(Space {
                bytes: if looks_sparse(&entry.stat.full()) {
                    disk_bytes(&stat)
                } else {
                    size(&stat)
                },
                inodes: 1,
            }),
            Ok(_) | Err(Errno::ENOENT) => Ok(Space::default()),
            Err(errno) => Err(folder.failure(name)(errno)),
        }
    }

    fn one_file(&self, freed: Space) -> OneFile<'_> {
        OneFile { limits: self.writer.meter.hooks, freed: freed.into(), stat: Mutex::default() }
    }

    /// Files are opened by their paths, so all would seem changed or gone if a directory were moved.
    fn require_unmoved(&self, source: &Path) -> Result<()> {
        let is_in_place = |top: &Entry| {
            Path::new(&top.source).metadata().is_ok_and(|now| now.ino() == top.stat.inode())
        };
        let top = self.listed_top.as_ref().filter(|top| top.kind == EntryKind::Directory);
        if source.is_dir()
            || !source.parent().is_some_and(Path::is_dir)
            || !top.is_none_or(is_in_place)
        {
            return Err(Problem::new(format!(
                "a directory of {} was moved or removed",
                shown(source)
            )));
        }
        Ok(())
    }

    /// Copies one file as any copy does, and so fails if it keeps changing. `None` if it is gone.
    pub(super) fn copy_anew(&self, entry: &Entry, freed: Space) -> Result<Option<Stat>> {
        let (source, meter) = (Path::new(&entry.source), self.writer.meter);
        let (folder, name) = self.place(&mut Cursor::default(), entry.path())?;
        let dir = folder.place.open().map_err(folder.failure(name))?;
        let (hooks, options) = (self.one_file(freed), Default::default());
        if let Some((store, (key, _))) = self.source.store.zip(entry.object.as_ref()) {
            let meter = Meter::new(meter.control, &hooks);
            let writer = Writer::new(dir.as_fd(), name, &options, &meter)?;
            let copy = |object| remote::copy_object(store, &writer, (&writer.parent, name), object);
            let stat = store.head(key)?.map(copy).transpose()?.flatten();
            self.source.bytes.fetch_add(stat.as_ref().map_or(0, size), Relaxed);
            return match stat {
                None if entry.path.is_empty() => Err(problems::reading(source, Errno::ENOENT)),
                stat => Ok(stat.as_ref().map(Stat::from)),
            };
        }
        self.require_unmoved(source)?;
        match crate::copy::run(
            &Source::plain(source),
            dir.as_fd(),
            name,
            &options,
            meter.control,
            &hooks,
        ) {
            Err(problem) if problem.is(Errno::ENOENT) && !entry.path.is_empty() => Ok(None),
            copied => {
                self.source.bytes.fetch_add(copied?.bytes, Relaxed);
                Ok(*lock(&hooks.stat))
            }
        }
    }
}

struct OneFile<'a> {
    limits: &'a dyn Hooks,
    /// What its earlier version took, and so need not be asked for again.
    freed: Mutex<Space>,
    stat: Mutex<Option<Stat>>,
}

impl Hooks for OneFile<'_> {
    fn admit(&self, bytes: u64, inodes: u64) -> Result<()> {
        let (wanted, mut freed) = (Space { bytes, inodes }, lock(&self.freed));
        let more = wanted - *freed;
        *freed = *freed - wanted;
        self.limits.admit(more.bytes, more.inodes)
    }

    fn copied(&self, _: &Path, stat: &FileStat) {
        *lock(&self.stat) = Some(stat.into());
    }
}
