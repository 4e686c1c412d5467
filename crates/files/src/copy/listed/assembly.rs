//! Puts a listed copy together. Directories come first and links last, every directory is entered
//! by descriptor, and every name is new, so no listing can lead a write out of the destination.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::pieces::{self, Mark, Part, Pieces, numbered};
use super::source::SourceReader;
use super::stock::{Change, Stock};
use crate::copy::control::Meter;
use crate::copy::listing::{Entry, EntryKind, Listing, PAGE_ENTRIES, Stat, unsound};
use crate::copy::write::{Attributes, Folder, NewFile, Writer};
use crate::copy::{Control, Hooks, Options, Report, disk_bytes, looks_sparse, side_by_side};
use crate::walk::{Way, lock};
use sstage_base::amount::Space;
use sstage_base::message::{Context, Result};

/// The small files of one piece that are read from the source at once.
const READS_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct Assembled {
    pub files: u64,
    pub bytes: u64,
    /// The sum of [`Stat::version`].
    pub version: u64,
    pub reused_bytes: u64,
    pub linked: Space,
    pub from_source: u64,
    pub from_others: u64,
    pub has_changed: bool,
}

pub struct Assembly<'a> {
    pub stock: Arc<Stock>,
    pub(super) writer: &'a Writer<'a>,
    pub(super) source: SourceReader<'a>,
    /// `None` if the copy is one file.
    top: Option<Folder>,
    /// `None` for a glob.
    pub(super) listed_top: Option<Entry>,
    /// The files are archives, whose unpacking is what counts as progress.
    is_packed: bool,
    /// The entries that no piece is written to: those of other kinds, and files that were linked.
    pub(super) is_done: Vec<AtomicBool>,
    /// A piece may come from two sides at once, and the first is written.
    is_claimed: Vec<AtomicBool>,
    ranges_to_come: Mutex<HashMap<usize, u64>>,
    pub(super) from_others: AtomicU64,
}

/// Makes `name` in `parent` the copy that `listing` describes. `fill` must see to it that the stock
/// has every piece, and then that every page is settled.
pub fn assemble(
    (listing, pieces): (Arc<Listing>, Pieces),
    (parent, name): (BorrowedFd, &OsStr),
    is_packed: bool,
    options: &Options,
    control: &Control,
    hooks: &dyn Hooks,
    fill: impl FnOnce(&Assembly) -> Result<()>,
) -> Result<Assembled> {
    let meter = Meter::new(control, hooks);
    let writer = Writer::new(parent, name, options, &meter)?;
    let first = (listing.pages() > 0).then(|| listing.page(0)).transpose()?;
    let listed_top = first.iter().flatten().find(|entry| entry.path.is_empty()).cloned();
    let top = match &listed_top {
        Some(Entry { kind: EntryKind::File, .. })
            if listing.pages() == 1 && first.iter().flatten().count() == 1 =>
        {
            None
        }
        Some(Entry { kind: EntryKind::File, .. }) => return Err(unsound()),
        top => Some(writer.top_directory(top.as_ref().map(|top| attributes(&top.stat)))?),
    };
    let is_done = (0..listing.pages() * PAGE_ENTRIES).map(|_| AtomicBool::new(true)).collect();
    let is_claimed = (0..pieces.count()).map(|_| AtomicBool::new(false)).collect();
    let dir = parent.try_clone_to_owned().on("write", name)?;
    let stock = Arc::new(Stock::empty(listing, pieces, dir, name.into()));
    let (source, ranges_to_come, from_others) =
        (SourceReader::new(control, options.store.as_ref()), Mutex::default(), 0.into());
    let assembly = Assembly {
        stock,
        writer: &writer,
        source,
        top,
        listed_top,
        is_packed,
        is_done,
        is_claimed,
        ranges_to_come,
        from_others,
    };
    assembly.prepare()?;
    fill(&assembly)?;
    let assembled = assembly.finish()?;
    drop(assembly);
    let Report { reused_bytes, linked, .. } = meter.into_report();
    Ok(Assembled { reused_bytes, linked, ..assembled })
}

fn attributes(stat: &Stat) -> Attributes {
    (&stat.full()).into()
}

/// One thread's way to the directories of the copy. It keeps the last one open.
#[derive(Default)]
pub(super) struct Cursor(Option<(PathBuf, Folder)>);

impl Assembly<'_> {
    /// The directory and name of the copy's `path`.
    pub(super) fn place<'p>(
        &'p self,
        cursor: &mut Cursor,
        path: &'p Path,
    ) -> Result<(Folder, &'p OsStr)> {
        let (Some(top), Some(above), Some(name)) = (&self.top, path.parent(), path.file_name())
        else {
            return Ok((self.writer.parent.clone(), self.writer.name));
        };
        if let Some((_, folder)) =
            cursor.0.as_ref().filter(|(open, _)| open.as_os_str() == above.as_os_str())
        {
            return Ok((folder.clone(), name));
        }
        let folder =
            above.iter().try_fold(top.clone(), |folder, name| enter(&folder, name, None))?;
        cursor.0 = Some((above.into(), folder.clone()));
        Ok((folder, name))
    }

    fn each_page(&self, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        side_by_side(&vec![(); self.stock.listing.pages()], cores.min(16), |page, ()| work(page))
    }

    fn prepare(&self) -> Result<()> {
        let (Stock { listing, pieces, .. }, mut cursor) = (&*self.stock, Cursor::default());
        for page in 0..listing.pages() {
            for (number, entry) in numbered(listing, page)? {
                self.is_done[number].store(entry.kind != EntryKind::File, Relaxed);
                if entry.kind == EntryKind::Directory && !entry.path.is_empty() {
                    let (folder, name) = self.place(&mut cursor, entry.path())?;
                    self.writer.directory(&folder, name, attributes(&entry.stat))?;
                }
            }
            self.writer.meter.control.limiter.tick();
        }
        self.each_page(|page| {
            let mut cursor = Cursor::default();
            let mut files =
                numbered(listing, page)?.filter(|(_, entry)| entry.kind == EntryKind::File);
            files.try_for_each(|(number, entry)| self.prepare_file(&mut cursor, number, &entry))
        })?;
        let is_done =
            |piece: &usize| pieces.entries(*piece).all(|number| self.is_done[number].load(Relaxed));
        (0..pieces.count()).filter(is_done).for_each(|piece| self.stock.hold(piece));
        Ok(())
    }

    /// Takes it from a copy on the disk if there is one. A big file is made now, for its ranges to go in.
    fn prepare_file(&self, cursor: &mut Cursor, number: usize, entry: &Entry) -> Result<()> {
        let (meter, stat) = (self.writer.meter, entry.stat.full());
        if meter.hooks.reuses()
            && let (folder, name) = self.place(cursor, entry.path())?
            && meter.control.request(|| self.writer.reuse(entry.path(), &stat, &folder, name))?
        {
            self.is_done[number].store(true, Relaxed);
            meter.count_reused(entry.stat.size);
            self.count(entry.stat.size, Some(entry));
        } else if self.stock.pieces.is_big(entry) {
            let writable = Attributes { mode: 0o600, ..attributes(&entry.stat) };
            self.writer.finish_file(self.create(cursor, entry, writable, meter.hooks)?, None)?;
            lock(&self.ranges_to_come).insert(number, self.stock.pieces.ranges_of(entry));
        }
        Ok(())
    }

    pub(super) fn create(
        &self,
        cursor: &mut Cursor,
        entry: &Entry,
        kept: Attributes,
        limits: &dyn Hooks,
    ) -> Result<NewFile> {
        let (stat, (folder, name)) = (entry.stat.full(), self.place(cursor, entry.path())?);
        // How much data a sparse file holds shows only as it arrives.
        limits.admit(if looks_sparse(&stat) { 0 } else { disk_bytes(&stat) }, 1)?;
        let file = self.writer.file(&folder, name, kept)?;
        if looks_sparse(&stat) || self.stock.pieces.is_big(entry) {
            file.set_len(entry.stat.size)?;
        }
        Ok(file)
    }

    pub(super) fn write(
        &self,
        file: &NewFile,
        entry: &Entry,
        content: &[u8],
        offset: u64,
    ) -> Result<()> {
        self.writer.meter.count_filled(content.len() as u64);
        if looks_sparse(&entry.stat.full()) {
            return file.write_sparsely(content, offset, self.writer.meter.hooks);
        }
        if self.stock.pieces.is_big(entry) {
            file.allocate(offset, content.len() as u64);
        }
        file.write_at(content, offset)
    }

    fn count(&self, bytes: u64, whole: Option<&Entry>) {
        let meter = self.writer.meter;
        meter.control.limiter.tick();
        if !self.is_packed {
            meter.count_bytes(bytes);
            if let Some(entry) = whole {
                meter.count_file();
                meter.hooks.copied(entry.path(), &entry.stat.full());
            }
        }
    }

    /// Reads a piece from the source, but for the files that were linked. `is_read` is shown its
    /// bytes before they are written.
    pub fn read<B: From<Vec<u8>> + AsRef<[u8]>>(
        &self,
        piece: usize,
        is_read: impl FnOnce(&B),
    ) -> Result<()> {
        let parts = self.stock.pieces.parts(&self.stock.listing, piece)?;
        let bytes = B::from(pieces::encode(&parts, READS_AT_ONCE, |part, content| {
            match self.is_done[part.number].load(Relaxed) {
                true => self.stock.read(part, content),
                false => self.source.read(part, self.stock.pieces.is_big(&part.entry), content),
            }
        })?);
        is_read(&bytes);
        self.write_piece(piece, &parts, bytes.as_ref()).map(drop)
    }

    /// Takes a piece from another node. False, and nothing is written, if that is not what it is.
    pub fn take(&self, piece: usize, bytes: &[u8]) -> Result<bool> {
        let written =
            self.write_piece(piece, &self.stock.pieces.parts(&self.stock.listing, piece)?, bytes)?;
        Ok(written.inspect(|&written| _ = self.from_others.fetch_add(written, Relaxed)).is_some())
    }

    fn write_piece(&self, piece: usize, parts: &[Part], bytes: &[u8]) -> Result<Option<u64>> {
        let Some(contents) = pieces::decode(parts, bytes) else { return Ok(None) };
        if self.is_claimed[piece].swap(true, Relaxed) {
            return Ok(Some(0));
        }
        let (mut cursor, mut written) = (Cursor::default(), 0);
        for (part, (mark, content)) in parts.iter().zip(contents) {
            if self.is_done[part.number].load(Relaxed) {
                continue;
            } else if mark == Mark::Changed {
                lock(&self.stock.changes).insert(part.number, Change::Unread);
            } else {
                self.write_part(&mut cursor, part, content)?;
                written += content.len() as u64;
            }
        }
        self.stock.hold(piece);
        Ok(Some(written))
    }

    fn write_part(&self, cursor: &mut Cursor, part: &Part, content: &[u8]) -> Result<()> {
        let (Part { number, entry, range }, kept) = (part, attributes(&part.entry.stat));
        let is_big = self.stock.pieces.is_big(entry);
        let file = if is_big {
            let (folder, name) = self.place(cursor, entry.path())?;
            self.writer.reopen(&folder, name, kept)?
        } else {
            self.create(cursor, entry, kept, self.writer.meter.hooks)?
        };
        self.write(&file, entry, content, range.start)?;
        let is_last = |left: &mut u64| {
            *left -= 1;
            *left == 0
        };
        let is_whole = !is_big || lock(&self.ranges_to_come).get_mut(number).is_some_and(is_last);
        if is_whole && is_big {
            file.finish_reopened()?;
        } else if is_whole {
            self.writer.finish_file(file, None)?;
        }
        self.count(part.length() as u64, is_whole.then_some(entry));
        Ok(())
    }

    /// Makes the links, gives the directories their modes and times, and adds the copy up.
    fn finish(&self) -> Result<Assembled> {
        let (listing, changes) = (&self.stock.listing, lock(&self.stock.changes).clone());
        let total = Mutex::new(Assembled::default());
        self.each_page(|page| {
            let mut cursor = Cursor::default();
            for (number, entry) in numbered(listing, page)? {
                let file = match (&entry.kind, changes.get(&number)) {
                    (EntryKind::File, None) => Some(entry.stat),
                    (EntryKind::File, Some(Change::Now(stat))) => Some(*stat),
                    (EntryKind::File | EntryKind::Directory, _) => None,
                    (EntryKind::HardLink(first), _) => {
                        self.hard_link(&mut cursor, &entry, first.as_ref())?
                    }
                    (EntryKind::Link(target), _) => {
                        let (folder, name) = self.place(&mut cursor, entry.path())?;
                        self.writer.link(&folder, name, target, attributes(&entry.stat), None)?;
                        None
                    }
                };
                if let (Some(stat), total) = (file, &mut *lock(&total)) {
                    let path = if self.is_packed { Path::new("") } else { entry.path() };
                    (total.files, total.bytes) =
                        (total.files + 1, total.bytes.saturating_add(stat.size));
                    total.version = total.version.wrapping_add(stat.version(path));
                }
            }
            self.writer.meter.control.limiter.tick();
            Ok(())
        })?;
        // Children come before their parents, which may lose the rights to enter them.
        let mut cursor = Cursor::default();
        for page in (0..listing.pages()).rev() {
            for entry in
                listing.page(page)?.iter().rev().filter(|entry| entry.kind == EntryKind::Directory)
            {
                let (folder, name) = self.place(&mut cursor, entry.path())?;
                self.writer.finish_directory(&enter(
                    &folder,
                    name,
                    Some(attributes(&entry.stat)),
                )?)?;
            }
            self.writer.meter.control.limiter.tick();
        }
        let (from_source, from_others) =
            (self.source.bytes.load(Relaxed), self.from_others.load(Relaxed));
        let total = std::mem::take(&mut *lock(&total));
        Ok(Assembled { from_source, from_others, has_changed: !changes.is_empty(), ..total })
    }

    /// Reads the file after all if its first name is gone, or has as many links as it can have.
    fn hard_link(&self, cursor: &mut Cursor, entry: &Entry, first: &Path) -> Result<Option<Stat>> {
        let (folder, name) = self.place(cursor, entry.path())?;
        let (old_folder, old_name) = self.place(&mut Cursor::default(), first)?;
        let old_dir = old_folder.place.open().map_err(old_folder.failure(old_name))?;
        if self.writer.hard_link(&folder, name, (old_dir.as_fd(), old_name), None, None) != Ok(true)
        {
            return self.copy_anew(entry, Space::default());
        }
        self.count(entry.stat.size, Some(entry));
        Ok(Some(entry.stat))
    }
}

fn enter(folder: &Folder, name: &OsStr, kept: Option<Attributes>) -> Result<Folder> {
    Ok(Folder::new(folder.place.child(name, Way::Direct).map_err(folder.failure(name))?, kept))
}
