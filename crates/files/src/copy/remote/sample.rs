//! Forecasts a download from its listing and a second of reads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{LARGE_AT_ONCE, SMALL_AT_ONCE};
use crate::copy::control::Meter;
use crate::copy::listing::Entry;
use crate::copy::{Control, Forecast, Options, Source, side_by_side};
use crate::objects::Store;
use sstage_base::message::{Problem, ProblemKind, Result};

const SAMPLE_TIME: Duration = Duration::from_secs(1);

pub fn forecast(
    source: &Source,
    store: &Store,
    options: &Options,
    control: &Control,
) -> Result<Forecast> {
    let (began, meter) = (Instant::now(), Meter::new(control, &()));
    let (mut first, mut largest) = (Vec::new(), Vec::<Entry>::new());
    let mut totals = super::survey(source, store, (options, &meter), &|_| Ok(()), |entry| {
        if entry.stat.size > 0 {
            first.extend((first.len() < SMALL_AT_ONCE).then(|| entry.clone()));
            largest
                .insert(largest.partition_point(|other| other.stat.size >= entry.stat.size), entry);
            largest.truncate(LARGE_AT_ONCE);
        }
        Ok(())
    })?;
    let listing = began.elapsed().as_secs_f64();
    let (opening, _) = time_reads(store, control, &first, 1)?;
    let (reading, bytes) = time_reads(store, control, &largest, u64::MAX)?;
    // What archives hold shows only once they are downloaded, and they lie beside it for a while.
    if source.extract {
        totals.disk_bytes = totals.disk_bytes.saturating_mul(2);
    }
    Ok(Forecast {
        totals,
        is_exact: !source.extract,
        seconds_for_files: listing + opening * totals.files as f64 / first.len().max(1) as f64,
        seconds_for_bytes: (reading - opening).max(reading / 10.0) * totals.bytes as f64
            / bytes.max(1) as f64,
    })
}

/// Reads about `most` bytes of each. Returns the seconds that it took, and the bytes.
fn time_reads(
    store: &Store,
    control: &Control,
    entries: &[Entry],
    most: u64,
) -> Result<(f64, u64)> {
    let (began, all) = (Instant::now(), AtomicU64::new(0));
    side_by_side(entries, entries.len().min(control.limiter.max_requests()), |_, entry| {
        let (Some((key, version)), mut bytes) = (&entry.object, 0) else { return Ok(()) };
        let count = |chunk: &[u8]| {
            control.throttle(chunk.len() as u64);
            all.fetch_add(chunk.len() as u64, Relaxed);
            bytes += chunk.len() as u64;
            match bytes < most && began.elapsed() < SAMPLE_TIME {
                true => Ok(()),
                false => Err(Problem::new("that is enough").of_kind(ProblemKind::Interrupted)),
            }
        };
        match store.read((key, version), None, count) {
            Err(problem) if !problem.has_kind(ProblemKind::Interrupted) => Err(problem),
            _ => Ok(()),
        }
    })?;
    Ok((began.elapsed().as_secs_f64(), all.into_inner()))
}
