//! Hands one archive's members to the writers in batches, and keeps their order where it matters:
//! when a name comes twice, and when a hard link needs its target.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::path::Path;

use crossbeam_channel::{Receiver, Sender};

use super::destination::{Cursor, UnpackTarget};
use super::member::{ContentWriter, MAX_HELD, Member, MemberKind, MemberSink, ReadAside};
use super::stream::{CHUNK, Stream};
use sstage_base::message::{Problem, Result, shown};

const BATCH_MEMBERS: usize = 64;
/// Bounds the memory for names whose writing may be unfinished.
const MAX_UNSETTLED_BYTES: usize = 4 << 20;

pub struct Batch<'a> {
    archive: usize,
    members: Vec<(Member, MemberKind<'a>)>,
    _receipt: Receipt,
}

/// The loop of a writer thread.
pub fn serve(batches: Receiver<Batch>, mut cursor: Cursor) {
    for mut batch in batches {
        cursor.archive = batch.archive;
        let written = cursor.destination.may_go_on().and_then(|()| {
            batch.members.drain(..).try_for_each(|(member, kind)| write(&mut cursor, &member, kind))
        });
        if let Err(problem) = written {
            cursor.destination.fail(batch.archive, problem);
        }
    }
}

fn write(cursor: &mut Cursor, member: &Member, kind: MemberKind) -> Result<()> {
    match kind {
        MemberKind::Directory => cursor.directory(member),
        MemberKind::File { size, mut fill } => cursor.file(member, size, &mut fill),
        MemberKind::Symlink(target) => cursor.symlink(member, &target),
        MemberKind::HardLink(target) => cursor.hard_link(&member.path, &target),
    }
}

/// Tells the queue, when dropped, that a batch no longer holds its part of the stream.
struct Receipt {
    held: u64,
    queue: Sender<u64>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let _ = self.queue.send(self.held);
    }
}

pub struct MemberQueue<'a> {
    cursor: Cursor<'a>,
    writers: Sender<Batch<'a>>,
    batch: Vec<(Member, MemberKind<'a>)>,
    /// How much of the stream `batch` may keep in memory, and how much the batches sent do.
    batch_holds: u64,
    sent_hold: u64,
    budget: u64,
    receipts: (Sender<u64>, Receiver<u64>),
    /// Hashes of the names used since the writers last caught up. A false match only costs a wait.
    unsettled: HashSet<u64>,
    unsettled_bytes: usize,
    hasher: RandomState,
    hard_links: Vec<(Member, MemberKind<'a>)>,
    members: u64,
}

impl<'a> MemberQueue<'a> {
    /// `budget` bounds the bytes that wait for `writers`.
    pub fn new(
        destination: &'a UnpackTarget<'a>,
        archive: usize,
        writers: Sender<Batch<'a>>,
        budget: u64,
    ) -> Self {
        let mut cursor = Cursor::new(destination);
        cursor.archive = archive;
        Self {
            cursor,
            writers,
            batch: Vec::new(),
            batch_holds: 0,
            sent_hold: 0,
            budget,
            receipts: crossbeam_channel::unbounded(),
            unsettled: HashSet::new(),
            unsettled_bytes: 0,
            hasher: RandomState::new(),
            hard_links: Vec::new(),
            members: 0,
        }
    }

    /// Waits until all is written, and says how many members were taken.
    pub fn finish(mut self) -> Result<u64> {
        self.settle()?;
        Ok(self.members)
    }

    fn take_name(&mut self, path: &Path) -> Result<()> {
        if self.unsettled_bytes > MAX_UNSETTLED_BYTES || !self.note(path) {
            self.settle()?;
            self.note(path);
        }
        Ok(())
    }

    /// Whether `path` is new.
    fn note(&mut self, path: &Path) -> bool {
        self.unsettled_bytes += path.as_os_str().len() + size_of::<Member>();
        self.unsettled.insert(self.hasher.hash_one(path.as_os_str()))
    }

    fn send(&mut self) -> Result<()> {
        // Even the smallest batch keeps a whole chunk alive, and skipped members keep none.
        let held =
            mem::take(&mut self.batch_holds).clamp(CHUNK as u64, MAX_HELD + 2 * CHUNK as u64);
        if !self.batch.is_empty() {
            self.sent_hold += held;
            let receipt = Receipt { held, queue: self.receipts.0.clone() };
            let members = mem::take(&mut self.batch);
            let batch = Batch { archive: self.cursor.archive, members, _receipt: receipt };
            self.writers.send(batch).expect("the writers outlive the queues");
        }
        self.wait_until_held(self.budget)
    }

    fn wait_until_held(&mut self, at_most: u64) -> Result<()> {
        while self.sent_hold > at_most {
            self.sent_hold -= self.receipts.1.recv().expect("the queue keeps a sender");
        }
        self.cursor.destination.may_go_on()
    }

    fn settle(&mut self) -> Result<()> {
        self.send()?;
        self.wait_until_held(0)?;
        self.unsettled.clear();
        self.unsettled_bytes = 0;
        self.hard_links
            .drain(..)
            .try_for_each(|(member, kind)| write(&mut self.cursor, &member, kind))
    }
}

impl<'a> MemberSink<'a> for MemberQueue<'a> {
    fn push(&mut self, member: Member, kind: MemberKind<'a>) -> Result<()> {
        self.members += 1;
        match &kind {
            // Made at once, so that it has its mode before anything is written into it.
            MemberKind::Directory => write(&mut self.cursor, &member, kind),
            // tar stores a file that it was given twice as a link to itself.
            MemberKind::HardLink(target) if *target == member.path => Ok(()),
            MemberKind::HardLink(target) => {
                self.take_name(&member.path)?;
                self.note(target);
                self.hard_links.push((member, kind));
                Ok(())
            }
            MemberKind::File { .. } | MemberKind::Symlink(_) => {
                self.take_name(&member.path)?;
                let is_large =
                    matches!(kind, MemberKind::File { size, .. } if size >= CHUNK as u64);
                self.batch.push((member, kind));
                let is_full = self.batch.len() == BATCH_MEMBERS || self.batch_holds >= CHUNK as u64;
                if is_large || is_full { self.send() } else { Ok(()) }
            }
        }
    }

    fn write_now(
        &mut self,
        member: &Member,
        size: u64,
        fill: &mut dyn FnMut(&mut dyn ContentWriter) -> Result<()>,
    ) -> Result<()> {
        self.members += 1;
        self.take_name(&member.path)?;
        self.send()?;
        self.cursor.file(member, size, fill)
    }

    fn leave_out_special(&self, path: &Path) {
        let Cursor { destination, archive, .. } = &self.cursor;
        let (path, archive) = (shown(path), shown(&destination.archives[*archive]));
        let cause = format!("{path} in {archive} is a pipe or a device, and was left out");
        destination.creator.meter.warn(Problem::new(cause).hint("exclude it to silence this"));
    }

    fn account_for(&mut self, length: u64) -> Result<()> {
        self.batch_holds += length;
        self.cursor.destination.may_go_on()
    }

    fn set_aside(
        &mut self,
        size: u64,
        content: &mut Stream,
        read: ReadAside<'_, 'a>,
    ) -> Result<()> {
        self.cursor.destination.set_aside(size, content, |file| {
            read(file, self)?;
            self.settle()
        })
    }
}
