//! What to prune, as a plain value that can be sent to a worker.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::live::LiveJobQuery;
use super::plan::KeepRules;
use sstage_base::JobId;
use sstage_base::stored::{self, Bytes};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PruneOptions {
    #[serde(with = "stored::path")]
    pub top: PathBuf,
    pub rules: KeepRules,
    pub dry_run: bool,
    /// `top` is a policy's root. All users' runs lie there, so a job that names it protects none.
    pub shared: bool,
    /// Trees that are left alone, because they have rules of their own.
    pub except: Vec<Bytes>,
    /// The paths of the only saves that may go.
    pub only: Option<BTreeSet<Bytes>>,
    /// Saves written from this second on stay, because removing older ones frees enough space.
    pub cutoff: Option<u64>,
    /// The job on whose behalf this is done.
    pub job: Option<JobId>,
    /// With `None`, no job counts as live.
    pub live: Option<LiveJobQuery>,
}

impl PruneOptions {
    pub fn new(top: PathBuf, rules: KeepRules, live: Option<LiveJobQuery>) -> Self {
        let (except, only, cutoff, job) = Default::default();
        Self { top, rules, dry_run: false, shared: false, except, only, cutoff, job, live }
    }
}
