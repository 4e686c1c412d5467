//! Copies one regular file: a big one in ranges, and again if it changes meanwhile.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{FileStat, Mode, fstat};

use super::copier::{Attempt, Copier, CopyJob, FileCopy, Original};
use super::hard_links::{FileId, LinkState};
use super::read::{CHUNK, SourceFile, attributes, is_remote};
use super::scan::{self, SourceEntry};
use super::write::NewFile;
use super::{BLOCK, disk_bytes, looks_sparse, problems, size};
use crate::walk::{FileKind, lock};
use sstage_base::message::Result;

const ATTEMPTS: u32 = 4;

impl Copier<'_> {
    pub fn copy_file(&self, entry: SourceEntry<Self>, mut attempt: Attempt) -> Result<()> {
        let input = open(&entry, attempt.earlier > 0)?;
        let stat = input.stat;
        let waiter = || (entry.dir.hold(), entry.name.clone());
        // A result must not change with another at its destination.
        let is_alone = attempt.unlinked || (entry.name.is_link && self.writer.options.confined);
        let file = FileId::of(&entry.name, &stat).filter(|_| !is_alone);
        let awaited = match self.hard_links.claim(file, waiter) {
            LinkState::Alone => None,
            LinkState::First(file) => Some(file),
            LinkState::Queued => return Ok(()),
            LinkState::Copied(first) => {
                drop(input);
                return self.link_to(entry, &first, &stat);
            }
        };
        // How much data a sparse file holds shows only as it is read.
        let room = if looks_sparse(&stat) { 0 } else { disk_bytes(&stat) };
        let more = room.saturating_sub(attempt.admitted_bytes);
        self.writer.meter.hooks.admit(more, u64::from(attempt.earlier == 0))?;
        attempt.admitted_bytes += more;

        let (folder, name) = self.target(&entry);
        let output = self.writer.file(folder, name, (&stat).into())?;
        if looks_sparse(&stat) || size(&stat) > CHUNK {
            output.set_len(size(&stat))?;
        }
        let (next, counted_bytes, read_failure, writing) = Default::default();
        let allocates =
            size(&stat) > CHUNK && !looks_sparse(&stat) && !is_remote(output.fd.as_fd());
        let allocated = allocates.then(AtomicU64::default);
        let transfer = FileCopy {
            input,
            output,
            attempt,
            awaited,
            next,
            counted_bytes,
            read_failure,
            writing,
            allocated,
        };
        self.copy_range(entry, Arc::new(transfer))
    }

    /// Copies the file anew where the destination has no hard links, or no more for this file.
    pub fn link_to(
        &self,
        entry: SourceEntry<Self>,
        first: &Original,
        stat: &FileStat,
    ) -> Result<()> {
        if self.link_name(&entry, first, stat) {
            return Ok(());
        }
        self.copy_file(entry, Attempt { unlinked: true, ..Attempt::default() })
    }

    /// Gives `first` the entry's name too, and says whether that worked.
    pub fn link_name(&self, entry: &SourceEntry<Self>, first: &Original, stat: &FileStat) -> bool {
        let (folder, name) = self.target(entry);
        let linked = first.place.open().is_ok_and(|dir| {
            let (old, origin) = ((dir.as_fd(), &*first.name), self.origin(entry, stat));
            self.writer.hard_link(folder, name, old, first.inode, origin) == Ok(true)
        });
        if linked {
            match first.is_reused {
                true => self.writer.meter.count_reused(size(stat)),
                false => self.writer.meter.count_repeated(size(stat)),
            }
            self.count_linked(entry, stat);
        }
        linked
    }

    /// Copies the next range. The last thread to end one finishes the file.
    pub fn copy_range(&self, entry: SourceEntry<Self>, transfer: Arc<FileCopy>) -> Result<()> {
        let (input, size) = (&transfer.input, size(&transfer.input.stat));
        let sparse = looks_sparse(&input.stat);
        let after_last = transfer.next.load(Relaxed);
        let start = if sparse && size > CHUNK { input.next_data(after_last) } else { after_last };
        // A local disk reads ahead by itself, and one file takes one writer at a time anyway.
        let alone = !input.device.remote && !sparse;
        let length = (size / 64).next_multiple_of(CHUNK).clamp(CHUNK, 16 * CHUNK);
        let end = if alone { size } else { size.min(start + length) };
        self.count(&transfer, start - after_last);
        let abandoned = || entry.walk.has_ended() || lock(&transfer.read_failure).is_some();
        if end < size && !abandoned() {
            transfer.next.store(end, Relaxed);
            entry.share(CopyJob::Range(transfer.clone()));
        }
        // The kernel sends 64 KiB at a time, and a volume may make a round trip of each write.
        let sends =
            alone && !*self.is_to_remote.get_or_init(|| is_remote(transfer.output.fd.as_fd()));
        for offset in (start..end).step_by(CHUNK as usize) {
            let length = CHUNK.min(end - offset);
            self.writer.meter.control.throttle_unless(length, abandoned);
            if abandoned() {
                break;
            }
            if alone {
                self.allocate(&transfer, offset + length);
            }
            if !(sends && input.send(transfer.output.fd.as_fd(), offset, length as usize)) {
                // The other threads must know at once, or the last would take the file for whole.
                self.copy_chunk(&entry, &transfer, offset, length as usize)
                    .inspect_err(|problem| entry.walk.fail(problem.clone()))?;
            }
            self.count(&transfer, length);
            if transfer.allocated.is_none() {
                self.writer.meter.count_filled(length);
            }
        }
        match Arc::into_inner(transfer) {
            Some(transfer) if !entry.walk.has_ended() => self.finish(&entry, transfer),
            _ => Ok(()),
        }
    }

    fn count(&self, transfer: &FileCopy, bytes: u64) {
        if bytes > 0 {
            transfer.counted_bytes.fetch_add(bytes, Relaxed);
            self.writer.meter.count_bytes(bytes);
        }
    }

    /// Allocates up to `end`, so that ranges which arrive in any order lie in order on disk.
    fn allocate(&self, transfer: &FileCopy, end: u64) {
        let Some(allocated) = &transfer.allocated else { return };
        let start = allocated.fetch_max(end, Relaxed);
        if start < end {
            transfer.output.allocate(start, end - start);
            self.writer.meter.count_filled(end - start);
        }
    }

    fn copy_chunk(
        &self,
        entry: &SourceEntry<Self>,
        transfer: &FileCopy,
        offset: u64,
        length: usize,
    ) -> Result<()> {
        // Asking for more than is left shows whether the file has grown.
        let asked = (length + 1).next_multiple_of(BLOCK as usize).min(CHUNK as usize);
        let left = size(&transfer.input.stat) - offset;
        self.buffers.lend(asked, |buffer| {
            let fault = match transfer.input.read(buffer, offset, length) {
                Ok(read) if read >= length && read as u64 <= left => {
                    return self.write_chunk(transfer, &buffer[..length], offset);
                }
                Ok(_) => problems::changing(&entry.label()),
                // Only opening it again can help.
                Err(errno @ Errno::ESTALE) => problems::reading(&entry.label(), errno),
                Err(errno) => return Err(problems::reading(&entry.label(), errno)),
            };
            *lock(&transfer.read_failure) = Some(fault);
            Ok(())
        })
    }

    fn write_chunk(&self, transfer: &FileCopy, bytes: &[u8], offset: u64) -> Result<()> {
        if !looks_sparse(&transfer.input.stat) {
            let _turn = lock(&transfer.writing);
            self.allocate(transfer, offset + bytes.len() as u64);
            return transfer.output.write_at(bytes, offset);
        }
        transfer.output.write_sparsely(bytes, offset, self.writer.meter.hooks)
    }

    fn finish(&self, entry: &SourceEntry<Self>, transfer: FileCopy) -> Result<()> {
        let FileCopy { input, output, attempt, awaited, counted_bytes, read_failure, .. } =
            transfer;
        let fault = lock(&read_failure).take().or_else(|| match input.unchanged() {
            Ok(true) => None,
            Ok(false) => Some(problems::changing(&entry.label())),
            Err(errno) => Some(problems::reading(&entry.label(), errno)),
        });
        let Some(fault) = fault else {
            let first = awaited.map(|_| self.original(entry, &output)).transpose()?;
            let is_named = self.writer.finish_file(output, self.origin(entry, &input.stat))?;
            self.count_whole(entry, &input.stat);
            entry.note_age(&input.stat);
            if let Some(file) = awaited {
                self.release_waiters(entry, (file, &input.stat), first.filter(|_| is_named));
            }
            return Ok(());
        };
        drop(output);
        self.writer.meter.discount_bytes(counted_bytes.into_inner());
        if attempt.earlier + 1 == ATTEMPTS {
            return Err(fault);
        }
        std::thread::sleep(Duration::from_millis(50 << (2 * attempt.earlier)));
        if let Some(file) = awaited {
            self.release_waiters(entry, (file, &input.stat), None);
        }
        entry.defer(CopyJob::Copy(Attempt { earlier: attempt.earlier + 1, ..attempt }));
        Ok(())
    }

    fn original(&self, entry: &SourceEntry<Self>, copy: &NewFile) -> Result<Arc<Original>> {
        let (folder, name) = self.target(entry);
        let stat = self.writer.options.merge.then(|| fstat(&copy.fd)).transpose();
        let inode = stat.map_err(|errno| copy.failure(errno))?.map(|stat| stat.st_ino);
        Ok(Arc::new(Original {
            place: folder.place.clone(),
            name: name.into(),
            inode,
            is_reused: false,
        }))
    }

    pub fn release_waiters(
        &self,
        entry: &SourceEntry<Self>,
        (file, stat): (FileId, &FileStat),
        first: Option<Arc<Original>>,
    ) {
        for (hold, name) in self.hard_links.publish(file, first.clone()) {
            let job = match &first {
                Some(first) => CopyJob::Link(first.clone(), Box::new(*stat)),
                None => CopyJob::Copy(Attempt::default()),
            };
            entry.walk.defer(hold, scan::ScanJob::Entry(name, job));
        }
    }
}

fn open(entry: &SourceEntry<Copier>, distrust_cache: bool) -> Result<SourceFile> {
    // Not blocking, in case a pipe has taken the file's name since it was listed.
    let mut flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    flags.set(OFlag::O_NOFOLLOW, !entry.name.follow);
    let (fd, stat) = entry.read(|dir, name| {
        let fd = openat(dir, name, flags, Mode::empty())?;
        if distrust_cache {
            attributes(fd.as_fd(), true)?;
        }
        fstat(&fd).map(|stat| (fd, stat))
    })?;
    if FileKind::of_mode(stat.st_mode) != FileKind::File {
        return Err(problems::changing(&entry.label()));
    }
    await_next_clock_tick(&stat);
    let device = entry.scan.devices.of(entry.walk, fd.as_fd(), &stat);
    Ok(SourceFile::new(fd, stat, device))
}

/// File times advance in ticks, so a write within the tick of the last one would not show.
pub fn await_next_clock_tick(stat: &FileStat) {
    const TICK: Duration = Duration::from_millis(11);
    let changed = Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32 % 1_000_000_000);
    let age = SystemTime::UNIX_EPOCH.elapsed().ok().and_then(|now| now.checked_sub(changed));
    if let Some(rest) = age.and_then(|age| TICK.checked_sub(age)) {
        std::thread::sleep(rest);
    }
}
