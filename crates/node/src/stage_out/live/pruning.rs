//! `--prune-checkpoints` while the job runs: at DEST, and of the copies in scratch.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::publish::Publisher;
use crate::stage_out::paths::real_path;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_files::walk::lock;
use sstage_prune::{Fate, KeepRules, LiveJobQuery, PruneOptions, PruneTask, Reason};
use sstage_site::request::Prune;

/// Every node reads the list, and each has acted on it long before it is this long.
const MAX_SUPERSEDED: usize = 2000;

impl Publisher<'_> {
    /// Prunes as much of the job's directories as lies in DEST.
    pub fn prune(&mut self) -> Result<()> {
        let (target, job) = (self.target, self.dir.about.job);
        let mut entries: Vec<(PathBuf, &Prune<Bytes>)> = target
            .output
            .pruned
            .iter()
            .map(|prune| (real_path(prune.dir.as_ref()), prune))
            .collect();
        // The nearest entry governs, and of two for one directory the larger KEEP.
        entries.sort_by(|a, b| (&a.0, a.1.keep).cmp(&(&b.0, b.1.keep)));
        let tops: BTreeMap<&Path, &Prune<Bytes>> = (entries.iter())
            .filter(|(dir, _)| dir.starts_with(&target.dest) || target.dest.starts_with(dir))
            .map(|(dir, prune)| (&**dir.max(&target.dest), *prune))
            .collect();
        for (top, prune) in tops.iter().filter(|(top, _)| top.is_dir()) {
            let patterns = prune.pattern.iter().cloned().collect();
            let rules = KeepRules { patterns, ..KeepRules::keeping(prune.keep) };
            let live = LiveJobQuery { own_job: Some(job), ..LiveJobQuery::default() };
            let inner = tops.keys().filter(|dir| dir.starts_with(top) && *dir != top);
            let options = PruneOptions {
                job: Some(job),
                except: inner.map(|dir| Bytes::from(*dir)).collect(),
                ..PruneOptions::new(top.to_path_buf(), rules, Some(live))
            };
            let report = PruneTask::Prune(options).run(target.config, target.context.as_user);
            for plan in &report.plans {
                let Ok(dir) = plan.path.strip_prefix(&target.dest) else { continue };
                // A save that DEST keeps for another job is of no more use in scratch.
                let old = (plan.saves.iter()).filter(|save| {
                    save.fate == Fate::Remove || matches!(save.reason, Reason::LiveJob(_))
                });
                for member in old.flat_map(|save| &save.members) {
                    sstage_site::request::add_once(
                        &mut self.progress.superseded,
                        Bytes::from(&dir.join(member)),
                    );
                }
            }
            lock(&target.report).lines.extend(report.lines_of_changes(top));
            let other = report.spared_for().into_keys().next();
            if let Some(other) = other.filter(|_| !self.progress.has_told_of_live_job) {
                self.progress.has_told_of_live_job = true;
                let cause = format!(
                    "old saves stay in {} until job {other} has ended, as that job names the run",
                    shown(top)
                );
                let hint = "if they would fill the volume, cancel that job and submit it later";
                target.warn(Problem::new(cause).hint(hint));
            }
        }
        let superseded = &mut self.progress.superseded;
        superseded.drain(..superseded.len().saturating_sub(MAX_SUPERSEDED));
        // It has the nodes look again, and so free their copies.
        self.progress.epoch += 1;
        self.save_progress()
    }
}
