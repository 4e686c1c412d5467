//! What pruning did, or would do.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::verdict::RunPlan;
use sstage_base::message::Problem;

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
}

impl PruneReport {
    pub fn absorb(&mut self, other: Self) {
        self.plans.extend(other.plans);
        self.warnings.extend(other.warnings);
        self.errors.extend(other.errors);
        self.trashed = self.trashed.saturating_add(other.trashed);
        self.owners.extend(other.owners);
    }

    /// How many saves go, and their bytes.
    pub fn removed(&self) -> (u64, u64) {
        let sizes = self.plans.iter().flat_map(RunPlan::removals).filter_map(|save| save.bytes);
        sizes.fold((0, 0), |(count, sum), bytes| (count + 1, bytes.saturating_add(sum)))
    }
}
