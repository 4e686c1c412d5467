//! Forecasts a copy from a survey and a short sample of reads. It writes nothing.

use std::collections::BinaryHeap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::buffers::Buffers;
use super::read::{CHUNK, SourceFile};
use super::side_by_side::side_by_side;
use super::{BLOCK, Control, Forecast, Options, Seen, Source, archive, problems, size, survey};
use crate::walk::{lock, most_threads};
use sstage_base::message::Result;

/// How long each kind of sample may take.
const SAMPLE_TIME: Duration = Duration::from_secs(1);
const SAMPLED_FILES: usize = 2000;
const SAMPLED_BYTES: u64 = 512 << 20;
const READS_AT_ONCE: usize = 64;

pub fn forecast(source: &Source, options: &Options, control: &Control) -> Result<Forecast> {
    if let Some(store) = &options.store {
        return super::remote::forecast(source, store, options, control);
    }
    let (began, picker) = (Instant::now(), Picker::default());
    let parents = Parents::of(source, control)?;
    let read = survey(source, options, control, &|seen| {
        picker.offer(seen, || parents.locate(seen));
        Ok(())
    })?;
    let survey_seconds = began.elapsed().as_secs_f64();
    let [by_count, by_size] =
        picker.0.map(|heap| std::mem::take(&mut *lock(&heap)).into_sorted_vec());
    let openings: Vec<_> = by_count.iter().map(|(_, path, _)| (path.as_path(), 0, 1)).collect();
    let (opened, _, seconds) = time_reads(&openings, control)?;
    let seconds_for_files = survey_seconds + seconds * read.files as f64 / opened.max(1) as f64;
    let (opened_again, bytes, more_seconds) = time_reads(&ranges(&by_size), control)?;
    let opening = seconds * opened_again as f64 / opened.max(1) as f64;
    let reading = (more_seconds - opening).max(more_seconds / 10.0);
    let seconds_for_bytes = reading * read.bytes as f64 / bytes.max(1) as f64;
    if !source.extract {
        return Ok(Forecast { totals: read, is_exact: true, seconds_for_files, seconds_for_bytes });
    }
    let archives = source.paths(control)?;
    let archive::Estimate { totals, is_exact, seconds } =
        archive::estimate(&archives, read.bytes, options, control, 2 * SAMPLE_TIME)?;
    let seconds_for_bytes = seconds_for_bytes.max(seconds);
    Ok(Forecast { totals, is_exact, seconds_for_files, seconds_for_bytes })
}

/// Leads from a path below the destination back to the source.
enum Parents<'a> {
    Tree(&'a Path),
    /// Sorted by last name.
    Matches(Vec<PathBuf>),
    Archives,
}

impl<'a> Parents<'a> {
    fn of(source: &'a Source, control: &Control) -> Result<Self> {
        Ok(match source {
            Source { extract: true, .. } => Self::Archives,
            Source { glob: false, path, .. } => Self::Tree(path),
            _ if !source.is_of_matches() => Self::Tree(super::glob::fixed_part(&source.path)),
            _ => {
                let mut matches = source.paths(control)?;
                matches.sort_by(|one, other| one.file_name().cmp(&other.file_name()));
                Self::Matches(matches)
            }
        })
    }

    fn locate(&self, seen: &Seen) -> Option<PathBuf> {
        match self {
            Self::Archives => Some(seen.name.into()),
            Self::Tree(top) => Some(top.iter().chain(seen.path).collect()),
            Self::Matches(matches) => {
                let first = seen.path.iter().next();
                let at = matches.binary_search_by_key(&first, |path| path.file_name()).ok()?;
                Some(matches[at].with_file_name(seen.path))
            }
        }
    }
}

/// A random key, and a file's path and size. The files with the lowest keys are the sample.
type Picked = (u64, PathBuf, u64);

/// Two random samples of the files: one in which each is as likely, one that favours the large.
#[derive(Default)]
struct Picker([Mutex<BinaryHeap<Picked>>; 2]);

impl Picker {
    fn offer(&self, seen: &Seen, locate: impl Fn() -> Option<PathBuf>) {
        if seen.stat.st_mode & libc::S_IFMT != libc::S_IFREG {
            return;
        }
        let (lot, size) = (RandomState::new().hash_one(()), size(seen.stat));
        for (heap, lot) in self.0.iter().zip([lot, lot / size.max(1)]) {
            let mut heap = lock(heap);
            if (heap.len() < SAMPLED_FILES || heap.peek().is_some_and(|last| lot < last.0))
                && let Some(path) =
                    locate().filter(|path| path.as_os_str().len() < libc::PATH_MAX as usize)
            {
                heap.push((lot, path, size));
                if heap.len() > SAMPLED_FILES {
                    heap.pop();
                }
            }
        }
    }
}

/// A path, an offset, and how much to read there.
type Range<'a> = (&'a Path, u64, u64);

fn ranges(files: &[Picked]) -> Vec<Range<'_>> {
    let chunks = files.iter().flat_map(|(_, path, size)| {
        let starts = (0..*size).step_by(CHUNK as usize);
        starts.map(move |offset| (path.as_path(), offset, CHUNK.min(size - offset)))
    });
    let mut total = 0;
    let within_sample = |(_, _, length): &Range| {
        total += length;
        total <= SAMPLED_BYTES
    };
    chunks.take_while(within_sample).collect()
}

/// Reads `ranges` until the time is up. Returns how many it read, their bytes, and the seconds.
fn time_reads(ranges: &[Range], control: &Control) -> Result<(u64, u64, f64)> {
    let (began, buffers) = (Instant::now(), Buffers::default());
    let (reads, bytes) = (AtomicU64::new(0), AtomicU64::new(0));
    side_by_side(ranges, READS_AT_ONCE.min(most_threads()), |index, &(path, offset, length)| {
        if index > 0 && began.elapsed() > SAMPLE_TIME {
            return Ok(());
        }
        control.throttle(length);
        let read = buffers.lend(length.next_multiple_of(BLOCK) as usize, |buffer| {
            control.request(|| SourceFile::open(path)?.read(buffer, offset, length as usize))
        });
        bytes.fetch_add(read.map_err(|errno| problems::reading(path, errno))? as u64, Relaxed);
        reads.fetch_add(1, Relaxed);
        Ok(())
    })?;
    Ok((reads.into_inner(), bytes.into_inner(), began.elapsed().as_secs_f64()))
}
