//! Copies files and trees.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, fstatat};

use super::copier::{Attempt, Copier, CopyJob, Original};
use super::hard_links::{FileId, HardLinks, LinkState, MAX_REMEMBERED};
use super::read::is_remote;
use super::scan::{self, Action, Root, SourceDir, SourceEntry};
use super::write::{Folder, Writer};
use super::{At, Origin, identity, size};
use sstage_base::message::{Problem, Result, shown};

/// Copies one root with an empty name to the destination, or named roots into it.
pub fn copy(roots: &[Root], writer: &Writer) -> Result<()> {
    let copier = Copier {
        writer,
        buffers: writer.meter.control.buffers(),
        hard_links: HardLinks::default(),
        began: AtomicBool::new(false),
        is_to_remote: Default::default(),
    };
    let run = |folder| scan::run(&copier, folder, roots, writer.options, writer.meter);
    if roots.iter().any(|root| root.name.is_empty()) {
        run(writer.parent.clone())?;
    } else {
        let folder = writer.top_directory(None)?;
        run(folder.clone())?;
        writer.finish_directory(&folder)?;
    }
    if copier.hard_links.overflowed() {
        let cause = format!(
            "over {MAX_REMEMBERED} files have hard links, so some were copied once for each name"
        );
        writer
            .meter
            .warn(Problem::new(cause).hint("the content is the same; it may take more room"));
    }
    Ok(())
}

impl Copier<'_> {
    fn is_wanted(&self, entry: &SourceEntry<Self>) -> Result<bool> {
        let Some(placer) = self.writer.meter.hooks.placer() else { return Ok(true) };
        let (origin, (folder, name)) =
            (Origin { path: entry.path(), stat: entry.stat()? }, self.target(entry));
        let dir = folder.place.open().map_err(folder.failure(name))?;
        let target = At { dir: dir.as_fd(), name };
        entry.read(|dir, name| Ok(placer.wants(&origin, At { dir, name }, target)))
    }

    /// Makes the checks that are needed once per copy: for a slow destination, and for a Python
    /// environment.
    fn notice(&self, entry: &SourceEntry<Self>) {
        if entry.dir.parent().is_none()
            && !self.began.swap(true, Relaxed)
            && (self.writer.options.flush
                || entry.dir.note.made.place.with(|dir| Ok(is_remote(dir))) == Ok(true))
        {
            entry.walk.expect_latency();
        }
        entry.warn_if_python();
    }

    /// Takes the file from a copy that the caller has, if there is one and that works.
    fn reuse(&self, entry: &SourceEntry<Self>, stat: &FileStat) -> Result<bool> {
        let (folder, name) = self.target(entry);
        let waiter = || (entry.dir.hold(), entry.name.clone());
        let awaited = match self.hard_links.claim(FileId::of(&entry.name, stat), waiter) {
            LinkState::Alone => None,
            LinkState::First(file) => Some(file),
            LinkState::Queued => return Ok(true),
            LinkState::Copied(first) => return Ok(self.link_name(entry, &first, stat)),
        };
        let is_made = self.writer.reuse(&entry.path(), stat, folder, name)?;
        if is_made {
            self.writer.meter.count_reused(size(stat));
            self.count_linked(entry, stat);
        }
        if let Some(file) = awaited {
            let first = Original {
                place: folder.place.clone(),
                name: name.into(),
                inode: None,
                is_reused: true,
            };
            self.release_waiters(entry, (file, stat), is_made.then(|| first.into()));
        }
        Ok(is_made)
    }

    /// Refuses to merge a source into itself.
    fn require_distinct(&self, entry: &SourceEntry<Self>, source: &FileStat) -> Result<()> {
        let (folder, name) = self.target(entry);
        let there = folder.place.with(|dir| fstatat(dir, name, AtFlags::empty()));
        let root = entry.dir.ancestors().filter_map(|dir| dir.note.stat.as_ref()).last();
        if there.is_ok_and(|there| identity(&there) == identity(root.unwrap_or(source))) {
            let (from, to) = (entry.label(), folder.place.label(name));
            let cause =
                format!("cannot copy {} to {}: that is the source", shown(&from), shown(&to));
            return Err(Problem::new(cause).hint("choose another destination"));
        }
        Ok(())
    }
}

impl Action for Copier<'_> {
    type Made = Folder;
    type Job = CopyJob;

    fn directory(&self, entry: &SourceEntry<Self>, stat: &FileStat) -> Result<Option<Folder>> {
        self.notice(entry);
        if self.writer.top.get() == Some(&identity(stat)) {
            entry
                .warn("is the destination, and was left out", "copy to a place outside the source");
            return Ok(None);
        }
        if self.writer.options.merge {
            self.require_distinct(entry, stat)?;
        }
        let (writer, parent) = (self.writer, &entry.dir.note.made);
        match entry.new_name() {
            name if name.is_empty() => writer.top_directory(Some(stat.into())),
            name if writer.meter.hooks.reuses()
                && writer.move_spare(&entry.path(), stat, parent, name)? =>
            {
                return Ok(None);
            }
            name => writer.directory(parent, name, stat.into()),
        }
        .map(Some)
    }

    fn leave(&self, level: &SourceDir<Folder>) -> Result<()> {
        self.writer.finish_directory(&level.made)
    }

    fn file(&self, entry: SourceEntry<Self>, stat: Option<FileStat>) -> Result<()> {
        self.notice(&entry);
        if let (Some(stat), None) = (&stat, entry.dir.parent())
            && self.writer.options.merge
        {
            self.require_distinct(&entry, stat)?;
        }
        if !self.is_wanted(&entry)? {
            return Ok(());
        }
        if self.writer.meter.hooks.reuses()
            && self.reuse(&entry, &stat.map_or_else(|| entry.stat(), Ok)?)?
        {
            return Ok(());
        }
        self.copy_file(entry, Attempt::default())
    }

    fn link(&self, entry: &SourceEntry<Self>, target: &OsStr) -> Result<()> {
        entry.note_link(target);
        let (folder, name) = self.target(entry);
        // A link to the very file that it would replace must not destroy that file.
        if self.writer.options.merge
            && let Ok(there) =
                folder.place.with(|dir| fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW))
            && let Ok(led_to) = entry.read(|dir, name| fstatat(dir, name, AtFlags::empty()))
            && identity(&led_to) == identity(&there)
        {
            return Ok(());
        }
        if !self.is_wanted(entry)? {
            return Ok(());
        }
        let stat = entry.stat()?;
        self.writer.link(folder, name, target, (&stat).into(), self.origin(entry, &stat))
    }

    fn job(&self, entry: SourceEntry<Self>, job: CopyJob) -> Result<()> {
        match job {
            CopyJob::Copy(attempt) => self.copy_file(entry, attempt),
            CopyJob::Range(transfer) => self.copy_range(entry, transfer),
            CopyJob::Link(first, stat) => self.link_to(entry, &first, &stat),
        }
    }
}
