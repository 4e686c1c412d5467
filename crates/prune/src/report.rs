//! What pruning did, or would do.

mod lines;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::survey::Suggestions;
use super::verdict::{Reason, RunPlan};
use sstage_base::JobId;
use sstage_base::message::Problem;
use sstage_base::stored::Bytes;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PruneReport {
    /// After a real pass, whatever is still marked for removal was removed.
    pub plans: Vec<RunPlan>,
    pub warnings: Vec<Problem>,
    pub errors: Vec<Problem>,
    /// After a policy's dry run, the bytes that emptying the trash will free on its volume.
    pub trashed: u64,
    /// Other users with files in the tree.
    pub owners: BTreeSet<u32>,
    pub suggestions: Suggestions,
    /// The KEEP that was applied, which the commands in hints repeat.
    pub keep: Option<NonZeroU32>,
    /// How long what was removed waits in the trash, unless it was deleted at once.
    pub grace: Option<Duration>,
}

impl PruneReport {
    pub fn absorb(&mut self, other: Self) {
        self.plans.extend(other.plans);
        self.warnings.extend(other.warnings);
        self.errors.extend(other.errors);
        self.trashed = self.trashed.saturating_add(other.trashed);
        self.owners.extend(other.owners);
        self.suggestions.absorb(other.suggestions);
        self.keep = self.keep.max(other.keep);
        self.grace = self.grace.or(other.grace);
    }

    /// For each live job, the paths of the saves that stay only because it names their run.
    pub fn spared_for(&self) -> BTreeMap<JobId, BTreeSet<Bytes>> {
        let mut spared: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for plan in &self.plans {
            for save in &plan.saves {
                if let Reason::LiveJob(job) = save.reason {
                    spared.entry(job).or_default().insert(Bytes::from(&plan.path.join(&save.name)));
                }
            }
        }
        spared
    }

    /// How many saves go, and their bytes.
    pub fn removed(&self) -> (u64, u64) {
        let sizes = self.plans.iter().flat_map(RunPlan::removals).filter_map(|save| save.bytes);
        sizes.fold((0, 0), |(count, sum), bytes| (count + 1, bytes.saturating_add(sum)))
    }
}
