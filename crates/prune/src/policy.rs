//! The site's policies.

use nix::sys::statvfs::statvfs;
use nix::unistd::geteuid;

use super::live::LiveJobQuery;
use super::options::PruneOptions;
use super::plan::KeepRules;
use super::report::PruneReport;
use super::task::PruneTask;
use super::verdict::RunPlan;
use super::{notes, owners, postponed};
use sstage_base::JobId;
use sstage_base::message::{Context, Result};
use sstage_base::stored::Bytes;
use sstage_site::config::Config;
use sstage_site::config::prune::Policy;
use sstage_sys::Unprivileged;

/// What the timer does: empties expired trash, does the prunes that were postponed, and applies
/// every policy.
pub fn apply_all(config: &Config, dry_run: bool) -> PruneReport {
    let mut report = PruneReport::default();
    for uid in notes::owners(&config.prune).into_iter().filter(|_| !dry_run) {
        let catch_up = postponed::exists(&config.prune, uid).then_some(PruneTask::CatchUp);
        for task in [PruneTask::EmptyExpiredTrash].into_iter().chain(catch_up) {
            match Unprivileged::already() {
                None => report.absorb(owners::as_owner(uid, &task, config)),
                Some(as_user) if uid == geteuid().as_raw() => {
                    report.absorb(task.run(config, as_user))
                }
                Some(_) => {}
            }
        }
    }
    for policy in &config.prune.policies {
        report.absorb(apply(policy, config, None, dry_run));
    }
    report
}

pub fn apply(policy: &Policy, config: &Config, job: Option<JobId>, dry_run: bool) -> PruneReport {
    let roots = config.prune.policies.iter().map(|other| other.root.to_path_buf());
    let except = roots.filter(|root| root.starts_with(&*policy.root) && *root != *policy.root);
    let options =
        PruneOptions::new(policy.root.to_path_buf(), rules(policy), Some(LiveJobQuery::default()));
    let options = PruneOptions {
        shared: true,
        except: except.map(|root| Bytes(root.into())).collect(),
        job,
        dry_run,
        ..options
    };
    let cutoff = match excess(policy) {
        Err(problem) => return PruneReport { errors: vec![problem], ..PruneReport::default() },
        Ok(None) => None,
        Ok(Some(0)) => Some(0),
        Ok(Some(excess)) => {
            let preview = owners::prune(&PruneOptions { dry_run: true, ..options.clone() }, config);
            Some(cutoff(&preview.plans, excess.saturating_sub(preview.trashed)))
        }
    };
    owners::prune(&PruneOptions { cutoff, ..options }, config)
}

fn rules(policy: &Policy) -> KeepRules {
    KeepRules {
        keep: policy.keep,
        every: policy.every,
        patterns: policy.patterns.clone(),
        ranked: policy.ranked,
        min_age: policy.min_age.0,
        retire_after: policy.retire_after.map(|span| span.0),
    }
}

/// The bytes in use beyond the policy's mark, if it has one. Fullness is counted as `df` does.
fn excess(policy: &Policy) -> Result<Option<u64>> {
    let Some(above) = policy.above else { return Ok(None) };
    let volume = statvfs(&*policy.root).on("measure", &policy.root)?;
    let bytes = |blocks: u64| blocks.saturating_mul(volume.fragment_size());
    let used = bytes(volume.blocks().saturating_sub(volume.blocks_free()));
    Ok(Some(used.saturating_sub(above.of(used.saturating_add(bytes(volume.blocks_available()))))))
}

/// The time before which saves must go, oldest first, to free `wanted` bytes.
fn cutoff(plans: &[RunPlan], mut wanted: u64) -> u64 {
    let mut saves: Vec<_> = plans.iter().flat_map(RunPlan::removals).collect();
    saves.sort_by_key(|save| save.modified);
    let mut cutoff = 0;
    for save in saves {
        if wanted == 0 {
            break;
        }
        (cutoff, wanted) = (save.modified + 1, wanted.saturating_sub(save.disk_bytes.unwrap_or(0)));
    }
    cutoff
}
