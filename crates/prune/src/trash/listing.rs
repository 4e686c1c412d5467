//! Lists what waits in a trash.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::Serialize;

use super::{TrashRecord, open_and_list};
use sstage_base::JobId;
use sstage_base::message::Problem;
use sstage_base::stored;

/// A save, or a retired run, that can be brought back.
#[derive(Clone, Debug, Serialize)]
pub struct Trashed {
    /// Where it was.
    #[serde(with = "stored::path")]
    pub path: PathBuf,
    pub whole_run: bool,
    pub bytes: u64,
    /// In seconds since 1970.
    pub trashed: u64,
    pub job: Option<JobId>,
    pub reason: String,
    /// The path of its trash, and its id there.
    #[serde(skip)]
    pub(crate) place: (PathBuf, OsString),
}

pub fn list(trashes: &[PathBuf], warnings: &mut Vec<Problem>) -> Vec<Trashed> {
    let mut found = Vec::new();
    for path in trashes {
        let Some((trash, ids)) = open_and_list(path, warnings) else { continue };
        for id in ids {
            match TrashRecord::of(&trash, &id) {
                Ok(Some(TrashRecord {
                    from,
                    name,
                    whole_run,
                    bytes,
                    trashed,
                    job,
                    reason,
                    ..
                })) => {
                    let (place, path) =
                        ((path.clone(), id), trash.parent_path.join(from).join(name));
                    found.push(Trashed { path, whole_run, bytes, trashed, job, reason, place });
                }
                Ok(None) => {}
                Err(problem) => warnings.push(problem),
            }
        }
    }
    found
}
