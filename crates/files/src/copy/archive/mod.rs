//! Unpacks archives straight from shared storage.
//!
//! `parts` tells which files make up an archive, and readers fetch their ranges ahead (`input`). A
//! thread for each archive in hand parses them (`unpacker`, `tar`, `zip`), behind others that
//! decompress if need be (`frames`), and its `queue` hands the members to the writers
//! (`destination`). Each stage waits for the next, which bounds memory.

mod compression;
mod destination;
mod estimate;
mod format;
mod frames;
mod glance;
mod input;
mod member;
mod name_owners;
mod names;
mod parts;
mod pax;
mod queue;
mod stream;
mod tar;
#[cfg(test)]
mod tests;
mod unpacker;
mod zip;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::{self, Scope};

use nix::fcntl::AT_FDCWD;

use self::compression::{Budget, cores};
use self::destination::{Cursor, UnpackTarget};
pub use self::estimate::{Estimate, estimate};
pub use self::glance::glance;
pub use self::input::Arriving;
use self::input::{ArchiveFile, READ_AHEAD, ReadContext, Readers};
pub use self::names::whole as whole_name;
use self::parts::Parts;
use self::queue::MemberQueue;
use self::stream::CHUNK;
use self::unpacker::Unpacker;
use super::side_by_side::side_by_side;
use super::write::Writer;
use super::{Control, Options, Seen, Totals, size};
use crate::walk::{lock, most_threads};
use sstage_base::message::{Context, Problem, Result, shown};

const MAX_WRITERS: usize = 16;
/// What may wait for the writers, over all archives.
const WAITING_BYTES: u64 = 24 << 20;

/// Unpacks the archives in `paths` into the writer's destination. Returns the files made, and
/// their bytes.
pub fn extract(
    paths: &[PathBuf],
    arriving: Option<&dyn Arriving>,
    writer: &Writer,
) -> Result<(u64, u64)> {
    let modes = [false, true].map(|merge| Options { merge, ..writer.options.clone() });
    let parent = writer.parent.place.open().map_err(writer.parent.failure(""))?;
    let with = |options| Writer::new(parent.as_fd(), writer.name, options, writer.meter);
    let context = ReadContext::new(paths, arriving, writer.meter);
    let archives = parts::group(&Readers::without_threads(&context))?;
    let labels: Vec<_> = archives.iter().map(Parts::label).collect();
    let destination = UnpackTarget::new(&labels, writer, [with(&modes[0])?, with(&modes[1])?])?;
    thread::scope(|scope| {
        let unpacker = start_unpacker(scope, &context, writer.options, archives.len())?;
        let (writers, batches) = crossbeam_channel::bounded(MAX_WRITERS);
        for _ in 0..cores().min(MAX_WRITERS).min(most_threads()) {
            let (batches, cursor) = (batches.clone(), Cursor::new(&destination));
            spawn(scope, || queue::serve(batches, cursor))?;
        }
        drop(batches);
        let at_once = Budget::archives_at_once(archives.len());
        side_by_side(&archives, at_once, |index, archive| {
            let budget = WAITING_BYTES / at_once as u64;
            let queue = MemberQueue::new(&destination, index, writers.clone(), budget);
            extract_one(archive, &unpacker, queue)
                .map_err(|problem| destination.fail(index, archive.explain(problem)))
        })
    })?;
    destination.finish()?;
    Ok((destination.files.into_inner(), destination.bytes.into_inner()))
}

fn extract_one<'a>(
    archive: &Parts,
    unpacker: &Unpacker<'a>,
    mut queue: MemberQueue<'a>,
) -> Result<()> {
    let input = ArchiveFile::open(&archive.numbers, &unpacker.readers)?;
    let unpacked = unpacker.unpack(&input, &name_of(archive, unpacker.options), &mut queue);
    let members = unpacked.and_then(|()| queue.finish());
    // A change explains any damage that was found, so it is reported first.
    input.require_unchanged()?;
    let meter = unpacker.readers.context.meter;
    if members? == 0 {
        let empty = Problem::new(format!("nothing was unpacked from {}", shown(&archive.label())));
        meter.warn(empty.hint("check the excludes, and that the archive was fully written"));
    }
    input.count_as_done();
    input.parts().iter().for_each(|part| meter.hooks.copied(label(part.path), &part.stat));
    Ok(())
}

fn name_of(archive: &Parts, options: &Options) -> OsString {
    options.archive_name.clone().unwrap_or_else(|| archive.name())
}

/// Visits the archive files. Their content is unknown, so the room is a cautious lower bound.
pub fn survey(
    archives: &[PathBuf],
    options: &Options,
    control: &Control,
    visit: &(dyn Fn(&Seen) -> Result<()> + Sync),
) -> Result<Totals> {
    let bytes = Mutex::new(0u64);
    side_by_side(archives, READ_AHEAD, |_, path| {
        let stat = control.request(|| input::stat(path))?;
        *lock(&bytes) += size(&stat);
        visit(&Seen {
            dir: AT_FDCWD,
            name: path.as_os_str(),
            path: label(path),
            stat: &stat,
            leaves_tree: false,
        })
    })?;
    let (files, bytes) = (archives.len() as u64, *lock(&bytes));
    // Headers and padding take room in an archive only.
    let content = bytes.saturating_sub(files * CHUNK as u64) / 2;
    let disk_bytes = if options.exclude.is_empty() { content } else { 0 };
    Ok(Totals { files, bytes, inodes: 1, disk_bytes })
}

/// What hooks and visitors know an archive by. Last names may repeat among a glob's matches.
fn label(archive: &Path) -> &Path {
    archive.strip_prefix("/").unwrap_or(archive)
}

/// Starts the reader threads, for so many `archives`.
fn start_unpacker<'scope, 'a: 'scope>(
    scope: &'scope Scope<'scope, '_>,
    context: &'a ReadContext<'a>,
    options: &'a Options,
    archives: usize,
) -> Result<Unpacker<'a>> {
    let (requests, waiting) = crossbeam_channel::unbounded();
    for waiting in std::iter::repeat_n(waiting, READ_AHEAD) {
        spawn(scope, || input::serve(waiting))?;
    }
    Ok(Unpacker {
        readers: Readers { context, requests },
        options,
        budget: Budget::for_each_of(archives),
    })
}

fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() + Send + 'scope,
) -> Result<()> {
    let spawned = thread::Builder::new().spawn_scoped(scope, work).doing("start a thread");
    spawned.map(drop).map_err(|problem| problem.hint("raise the limit on processes (ulimit -u)"))
}
