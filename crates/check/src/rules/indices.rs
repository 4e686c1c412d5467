//! Indices that rank 0 builds for all ranks, in a place that only its own node has.

use std::path::Path;

use super::made::may_be_filled;
use super::scope::Scope;
use super::staged;
use super::violation::Violation;
use super::wording::described;
use crate::files::{MAX_NAMES, names};
use crate::launch::Launch;
use crate::resolve::HostPath;
use crate::site::StorageClass;
use crate::text::{is_literal, pasted};
use crate::uses::{PathUse, Purpose};
use sstage_site::submission::Word;

pub fn node_local(scope: &Scope) -> Vec<Violation> {
    let judge = |(used, host): (&PathUse, &HostPath)| {
        if host.storage.class != StorageClass::NodeLocal || !has_several_nodes(scope) {
            return None;
        }
        let (what, shared) =
            (described(scope, used, host), scope.site.writable_dir().join("index"));
        let (cause, flag) = match used.purpose {
            Purpose::Index if !may_be_built(scope, &host.path) => (
                format!(
                    "{what} is on each node's own disk, and only rank 0 builds the index there"
                ),
                used.origin.with_path(&shared),
            ),
            Purpose::IndexedData if lacks_index(scope, &host.path) => (
                format!(
                    "{what} is staged with no index, and only rank 0 builds one beside its copy"
                ),
                format!("--data-cache-path {}", pasted(&shared)),
            ),
            _ => return None,
        };
        let cause = cause + ", so the job's other nodes will not find it";
        let hint =
            format!("keep it on a shared volume with {flag}, or build it first and stage it");
        Some(Violation::new(cause, hint))
    };
    let purposes = [Purpose::Index, Purpose::IndexedData];
    Vec::from_iter(scope.launch.host_paths(&purposes).find_map(judge))
}

/// The step's own count, or else its job's.
fn has_several_nodes(scope: &Scope) -> bool {
    let is_own_step =
        |launch: &&Launch| launch.client.is_some() && launch.line == scope.launch.line;
    let step = scope.earlier.iter().chain([scope.launch]).rfind(is_own_step);
    let is_one_task =
        |name| step.is_some_and(|step| step.typed.get(name).is_some_and(|count| count == "1"));
    let submission = scope.job.submission;
    let counts = [step.and_then(|step| step.options.get("nodes")), submission.options.get("nodes")];
    let given = counts.into_iter().flatten().find(|count| count.is_known()).map(Word::as_str);
    let count =
        given.or(submission.variable("SLURM_JOB_NUM_NODES").filter(|_| submission.is_step()));
    // Of a range, the least counts.
    let least = count.and_then(|count| count.split(['-', ',']).next()?.parse::<u32>().ok());
    least.is_some_and(|least| least > 1) && !is_one_task("n") && !is_one_task("ntasks")
}

fn may_be_built(scope: &Scope, dir: &Path) -> bool {
    staged::entries(scope).any(|entry| staged::below_dest(scope, entry, dir).is_some())
        || may_be_filled(scope, dir)
}

/// Whether the source of the staged `PREFIX.bin` can be seen, and has no index beside it.
fn lacks_index(scope: &Scope, prefix: &Path) -> bool {
    let source =
        staged::entries(scope).filter(|entry| !entry.glob && !entry.extract).find_map(|entry| {
            Some(entry.source.fixed()?.join(staged::below_dest(scope, entry, prefix)?))
        });
    let Some(source) = source.filter(|source| source.is_absolute() && is_literal(source)) else {
        return false;
    };
    let Some(dir) = source.parent().filter(|dir| scope.site.has_content(dir)) else { return false };
    // Megatron's releases keep it in `PREFIX/cache`, in `index-cache` or in `PREFIX_*_indexmap_*`.
    let is_index = |(count, name): (usize, String)| {
        count == MAX_NAMES || name == "index-cache" || name.contains("_indexmap_")
    };
    !source.join("cache").exists() && !names(dir).enumerate().any(is_index)
}
