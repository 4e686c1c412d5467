//! Tells what was staged and then left alone from what the job made or changed.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::transfer::{CopyDir, State};
use sstage_base::stored::Bytes;
use sstage_site::request::{Request, ScratchPath};
use sstage_state::Record;

/// One source that a copy put in scratch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    pub source: Bytes,
    pub place: ScratchPath,
    pub period: Range<SystemTime>,
    /// A step asked for it, so the job's programs may have been writing during the copy.
    pub of_step: bool,
    /// `place` may hold other things too.
    pub shares_place: bool,
}

impl Staged {
    pub fn all(copies: &[CopyDir], record: &Record) -> Vec<Self> {
        let named = |request: &Request| {
            let names = request.names.clone().or(record.names.clone());
            record.items(&Request { names, ..request.clone() }, None).ok()
        };
        let of_job = record.request.as_ref().and_then(named);
        let of_job = &of_job.unwrap_or_default();
        let of_copy = |copy: &CopyDir| {
            let status =
                copy.status().ok().filter(|status| matches!(status.state, State::Ready { .. }))?;
            let (settled, items) = (status.settled_items().to_vec(), status.items);
            let period = copy.period()?;
            // A mount is gone before results are copied, and its source may hang.
            let copied =
                items.into_iter().zip(settled).filter(|(_, item)| !item.background && !item.mount);
            Some(copied.map(move |(asked, item)| Self {
                of_step: !of_job.contains(&asked),
                shares_place: item.lands_inside(),
                period: period.clone(),
                source: item.source,
                place: item.dest,
            }))
        };
        copies.iter().filter_map(of_copy).flatten().collect()
    }

    /// Whether a file at `path` below scratch is as the copy left it. No program can set the change
    /// time, so that also shows a `cp -p` or a rename over the file.
    pub fn is_unchanged(&self, path: &Path, changed: SystemTime, modified: SystemTime) -> bool {
        let since_epoch = changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        // Some file systems round times down to whole seconds.
        let rounding = Duration::from_secs((since_epoch.subsec_nanos() == 0).into());
        path.starts_with(&*self.place)
            && self.period.contains(&changed)
            && self.period.contains(&(changed + rounding))
            && (!self.of_step || modified < self.period.start)
    }
}
