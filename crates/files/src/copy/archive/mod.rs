//! Unpacks archives straight from shared storage.
//!
//! Readers fetch ranges ahead (`input`). A thread for each archive in hand parses them (`tar`,
//! `zip`), behind another that decompresses if need be (`format`), and its `queue` hands the
//! members to the writers (`destination`). Each stage waits for the next, which bounds memory.

mod destination;
mod estimate;
mod format;
mod input;
mod member;
mod name_owners;
mod pax;
mod queue;
mod stream;
mod tar;
#[cfg(test)]
mod tests;
mod zip;

use std::io::BufRead;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::{self, Scope};

use crossbeam_channel::Sender;
use nix::fcntl::AT_FDCWD;

use self::destination::{Cursor, UnpackTarget};
pub use self::estimate::{Estimate, estimate};
use self::format::ArchiveFormat;
pub use self::input::Arriving;
use self::input::{ArchiveFile, READ_AHEAD, ReadContext, ReadRequest};
use self::member::{MemberSink, unreadable};
use self::queue::MemberQueue;
use self::stream::{CHUNK, Stream};
use super::side_by_side::side_by_side;
use super::write::Writer;
use super::{Control, Excludes, Options, Seen, Totals, problems, size};
use crate::walk::{lock, most_threads, retry};
use sstage_base::message::{Context, Problem, Result, shown};

const MAX_WRITERS: usize = 16;
/// What may wait for the writers, over all archives.
const WAITING_BYTES: u64 = 24 << 20;

/// Unpacks `archives` into the writer's destination. Returns the files made, and their bytes.
pub fn extract(
    archives: &[PathBuf],
    arriving: Option<&dyn Arriving>,
    writer: &Writer,
) -> Result<(u64, u64)> {
    let modes = [false, true].map(|merge| Options { merge, ..writer.options.clone() });
    let parent = writer.parent.place.open().map_err(writer.parent.failure(""))?;
    let with = |options| Writer::new(parent.as_fd(), writer.name, options, writer.meter);
    let destination = UnpackTarget::new(archives, writer, [with(&modes[0])?, with(&modes[1])?])?;
    let context = ReadContext::new(writer.meter);
    thread::scope(|scope| {
        let readers = start_readers(scope)?;
        let (writers, batches) = crossbeam_channel::bounded(MAX_WRITERS);
        for _ in 0..cores().min(MAX_WRITERS).min(most_threads()) {
            let (batches, cursor) = (batches.clone(), Cursor::new(&destination));
            spawn(scope, || queue::serve(batches, cursor))?;
        }
        drop(batches);
        let at_once = at_once(archives.len());
        side_by_side(archives, at_once, |index, _| {
            let budget = WAITING_BYTES / at_once as u64;
            let queue = MemberQueue::new(&destination, index, writers.clone(), budget);
            ArchiveFile::open(
                &archives[index],
                arriving.map(|arriving| (arriving, index)),
                &context,
                readers.clone(),
            )
            .and_then(|input| extract_one(&archives[index], &input, &writer.options.exclude, queue))
            .map_err(|problem| destination.fail(index, problem))
        })
    })?;
    destination.finish()?;
    Ok((destination.files.into_inner(), destination.bytes.into_inner()))
}

fn extract_one<'a>(
    path: &Path,
    input: &ArchiveFile<'a>,
    exclude: &Excludes,
    mut queue: MemberQueue<'a>,
) -> Result<()> {
    let unpacked = match format_of(input)? {
        (ArchiveFormat::Zip, _) => zip::unpack(input, exclude, &mut queue),
        (format, stream) => unpack_tar(format, stream, input.context(), exclude, &mut queue),
    };
    let members = unpacked.and_then(|()| queue.finish());
    // A change explains any damage that was found, so it is reported first.
    input.require_unchanged()?;
    let meter = input.context().meter;
    if members? == 0 {
        let empty = Problem::new(format!("nothing was unpacked from {}", shown(path)));
        meter.warn(empty.hint("check the excludes, and that the archive was fully written"));
    }
    input.count_as_done();
    meter.hooks.copied(label(path), input.stat());
    Ok(())
}

/// Returns the format, and a stream that is still at the archive's start.
fn format_of<'a>(input: &ArchiveFile<'a>) -> Result<(ArchiveFormat, Stream<'a>)> {
    let mut stream = input.stream_from(0);
    Ok((ArchiveFormat::of(stream.fill_buf().map_err(unreadable)?)?, stream))
}

fn unpack_tar<'a>(
    format: ArchiveFormat,
    mut stream: Stream,
    context: &ReadContext,
    exclude: &Excludes,
    sink: &mut dyn MemberSink<'a>,
) -> Result<()> {
    let ArchiveFormat::CompressedTar(compression) = format else {
        return tar::unpack(&mut stream, exclude, sink);
    };
    thread::scope(|scope| {
        let (chunks, decoded) = crossbeam_channel::bounded(2);
        spawn(scope, move || {
            if let Err(error) = compression.decode(stream, &context.buffers, &chunks) {
                let _ = chunks.send(Err(error));
            }
        })?;
        let mut stream = Stream::new(decoded.into_iter());
        if !tar::starts(stream.fill_buf().map_err(unreadable)?) {
            return Err(Problem::new("what it compresses is not a tar archive")
                .hint("to copy it as it is, leave out `extract`"));
        }
        tar::unpack(&mut stream, exclude, sink)
    })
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
        let stat = control.request(|| retry(|| nix::sys::stat::stat(path)));
        let stat = stat.map_err(|errno| problems::reading(path, errno))?;
        input::require_file(path, &stat)?;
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

fn naming(archive: &Path, problem: Problem) -> Problem {
    problem.within(format_args!("cannot unpack {}", shown(archive)))
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Even on few cores, several archives hide each other's waits for the source.
fn at_once(archives: usize) -> usize {
    cores().clamp(4, READ_AHEAD / 2).min(most_threads()).min(archives)
}

fn start_readers<'scope, 'a: 'scope>(
    scope: &'scope Scope<'scope, '_>,
) -> Result<Sender<ReadRequest<'a>>> {
    let (readers, requests) = crossbeam_channel::unbounded();
    for requests in std::iter::repeat_n(requests, READ_AHEAD) {
        spawn(scope, || input::serve(requests))?;
    }
    Ok(readers)
}

fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() + Send + 'scope,
) -> Result<()> {
    let spawned = thread::Builder::new().spawn_scoped(scope, work).doing("start a thread");
    spawned.map(drop).map_err(|problem| problem.hint("raise the limit on processes (ulimit -u)"))
}
