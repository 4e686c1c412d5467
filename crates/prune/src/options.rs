//! What to prune, as a plain value that can be sent to a worker.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::live::Question;
use super::plan::Rules;
use sstage_base::stored::{self, Bytes};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    #[serde(with = "stored::path")]
    pub top: PathBuf,
    pub rules: Rules,
    pub dry_run: bool,
    /// `top` is a policy's root. All users' runs lie there, so a job that names it protects none.
    pub shared: bool,
    /// Trees that are left alone, because they have rules of their own.
    pub except: Vec<Bytes>,
    /// Saves written from this second on stay, because removing older ones frees enough space.
    pub cutoff: Option<u64>,
    /// The job on whose behalf this is done.
    pub job: Option<u32>,
    /// With `None`, no job counts as live.
    pub live: Option<Question>,
}

impl Order {
    pub fn new(top: PathBuf, rules: Rules, live: Option<Question>) -> Self {
        let except = Vec::new();
        Self { top, rules, dry_run: false, shared: false, except, cutoff: None, job: None, live }
    }
}
