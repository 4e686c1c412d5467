//! Writes what a survey sees into a listing.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::sync::Mutex;

use nix::errno::Errno;

use super::hard_links::{FileId, MAX_REMEMBERED};
use super::listing::{Entry, EntryKind, Listing, PAGE_ENTRIES};
use super::scan::{Action, SourceEntry};
use super::{FileStat, problems};
use crate::walk::{FileKind, lock};
use sstage_base::message::Result;

pub struct Lister(Mutex<Pages>);

struct Pages {
    listing: Listing,
    open: Vec<Entry>,
    first_names: HashMap<FileId, OsString>,
}

impl Lister {
    pub fn new(listing: Listing) -> Self {
        Self(Mutex::new(Pages { listing, open: Vec::new(), first_names: HashMap::new() }))
    }

    /// Fails with `ENAMETOOLONG` on an entry that only a walk can reach.
    pub fn add(
        &self,
        entry: &SourceEntry<impl Action>,
        stat: &FileStat,
        link: Option<&OsStr>,
    ) -> Result<()> {
        let (source, path) = (entry.source().into_os_string(), entry.path().into_os_string());
        if source.len() >= libc::PATH_MAX as usize - 64 {
            return Err(problems::reading(&entry.label(), Errno::ENAMETOOLONG));
        }
        entry.warn_if_python();
        match link {
            Some(target) => entry.note_link(target),
            None if FileKind::of_mode(stat.st_mode) == FileKind::File => entry.note_age(stat),
            None => {}
        }
        let mut pages = lock(&self.0);
        let kind = match (link, FileKind::of_mode(stat.st_mode)) {
            (Some(target), _) => EntryKind::Link(target.into()),
            (None, FileKind::Directory) => EntryKind::Directory,
            (None, FileKind::File) => match FileId::of(&entry.name, stat) {
                Some(file) => pages.name_among_several(file, &path),
                None => EntryKind::File,
            },
            _ => return Err(problems::changing(&entry.label())),
        };
        pages.push(Entry { source, path, kind, stat: stat.into(), object: None })
    }

    pub fn add_entry(&self, entry: Entry) -> Result<()> {
        lock(&self.0).push(entry)
    }

    pub fn finish(self) -> Result<Listing> {
        let mut pages = self.0.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
        if !pages.open.is_empty() {
            pages.close_page()?;
        }
        Ok(pages.listing)
    }
}

impl Pages {
    fn push(&mut self, entry: Entry) -> Result<()> {
        self.open.push(entry);
        if self.open.len() == PAGE_ENTRIES { self.close_page() } else { Ok(()) }
    }

    fn name_among_several(&mut self, file: FileId, path: &OsStr) -> EntryKind {
        if let Some(first) = self.first_names.get(&file) {
            return EntryKind::HardLink(first.clone());
        }
        if self.first_names.len() < MAX_REMEMBERED {
            self.first_names.insert(file, path.into());
        }
        EntryKind::File
    }

    /// Many threads walk at once. Sorting brings a directory's files together again.
    fn close_page(&mut self) -> Result<()> {
        let mut entries = std::mem::take(&mut self.open);
        // A store lists in order, and archives must keep the places that their numbers give.
        if entries.iter().all(|entry| entry.object.is_none()) {
            entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        }
        self.listing.add_entries(&entries)
    }
}
