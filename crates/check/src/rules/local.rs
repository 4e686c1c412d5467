//! Files that only one node has.

use std::path::Path;

use super::made::may_be_made;
use super::scope::{Scope, in_scratch};
use super::violation::Violation;
use super::wording::{described, write_elsewhere};
use crate::launch::{Launch, ResolvedUse};
use crate::resolve::{HostPath, ResolvedPath};
use crate::site::StorageClass;
use crate::text::{absolute, among, is_literal, last_name, may_overlap, pasted};
use crate::uses::{PathOrigin, PathUse, Purpose, unwrapped};
use sstage_base::message::shown;
use sstage_base::wildcards::name_may_match;
use sstage_site::request::Pattern;
use sstage_site::submission::{Client, Word};

const COPIERS: &str = "aws cat cp gcloud gsutil mv rclone rsync s5cmd scp sgather sstage tar zip";
/// Commands that name a file without reading it. srun is here as its command is a launch of its own.
const NOT_READERS: &str = ": [ chmod du echo ls mkdir printf rm srun tee test touch";

pub fn output(scope: &Scope) -> Vec<Violation> {
    let judge = |(used, host): (&PathUse, &HostPath)| {
        if host.storage.class != StorageClass::NodeLocal || is_written_here(scope, used) {
            return None;
        }
        let place = in_scratch(scope, &host.path);
        if place.is_some_and(|place| is_staged_out(scope, place))
            || is_used_later(scope, used, host)
        {
            return None;
        }
        let what = described(scope, used, host);
        Some(
            match place.filter(|_| {
                used.purpose == Purpose::Result && !matches!(used.origin, PathOrigin::StageOut(_))
            }) {
                Some(place) => {
                    let source = place.iter().next().unwrap_or(".".as_ref());
                    let dest = scope.site.writable_dir().join("results-%j");
                    let cause = format!(
                        "{what} is in the job's scratch, which is deleted when the job ends"
                    );
                    Violation::new(
                        cause,
                        format!("add {}", PathOrigin::StageOut(source.into()).with_path(&dest)),
                    )
                }
                None => {
                    let root = shown(&host.storage.root);
                    let cause = format!(
                        "{what} is in {root} on one node, which other nodes cannot see and a restart erases"
                    );
                    Violation::new(cause, write_elsewhere(scope, used, host.is_in_container))
                }
            },
        )
    };
    let in_container = |ResolvedUse { used, resolved }: &ResolvedUse| {
        judge((
            used,
            &in_containers_tmp(scope, resolved).filter(|_| used.purpose == Purpose::Result)?,
        ))
    };
    let on_host = scope.launch.host_paths(&[Purpose::Log, Purpose::Result]).filter_map(judge);
    on_host.chain(scope.launch.uses.iter().filter_map(in_container)).collect()
}

/// A container's `/tmp` is its own or its node's, so no other node sees it.
fn in_containers_tmp(scope: &Scope, resolved: &ResolvedPath) -> Option<HostPath> {
    let ResolvedPath::Unmounted(path, _) = resolved else { return None };
    scope.site.config.tmp.sweep.iter().any(|dir| path.starts_with(&**dir)).then(|| HostPath {
        path: path.clone(),
        storage: scope.site.storage(path),
        is_in_container: true,
        read_only_bind: None,
        is_sure: false,
    })
}

pub fn image(scope: &Scope) -> Vec<Violation> {
    let Some(image) = scope.launch.image_file() else { return Vec::new() };
    let path = scope.site.links.real_path(image.as_ref());
    let storage = scope.site.storage(&path);
    // A step may well use what its job put on each node.
    let is_jobs_own = || {
        scope.job.submission.is_step()
            || in_scratch(scope, &path).is_some()
            || may_be_made(scope, &path)
    };
    if storage.class != StorageClass::NodeLocal
        || storage.is_configured
        || !is_literal(&path)
        || is_jobs_own()
    {
        return Vec::new();
    }
    let cause = format!(
        "--container-image={image} is in {}, and each node has its own",
        shown(&storage.root)
    );
    let shared = scope.site.writable_dir().join(last_name(&image));
    vec![Violation::new(
        cause,
        format!("move it to a shared volume, as in --container-image={}", pasted(&shared)),
    )]
}

fn is_staged_out(scope: &Scope, place: &Path) -> bool {
    let launches = || scope.job.launches.iter();
    let requests =
        launches().map(|launch| &launch.request).chain([&scope.job.submission.job_request]);
    let covers = |source: &Path| {
        let names = source.iter().filter(|name| *name != ".");
        names.zip(place).all(|(ours, theirs)| name_may_match(ours, theirs))
            || may_overlap(source.to_string_lossy().trim_start_matches("./"), place)
    };
    launches().any(|launch| !launch.typed.all("stage-out").all(Word::is_known))
        || requests.flat_map(|request| &request.out).any(|out| covers(out.source.as_path()))
}

/// Whether a later command copies it, or takes it as its input.
fn is_used_later(scope: &Scope, used: &PathUse, host: &HostPath) -> bool {
    // In a container it has another name than on the host.
    let names = [&*host.path, used.path.as_ref()];
    let takes = |launch: &Launch| {
        let [program, arguments @ ..] = unwrapped(&launch.command) else { return false };
        let (program, mut words) = (last_name(program), arguments.iter());
        if among(program, COPIERS) {
            let mut paths =
                words.filter(|word| !word.starts_with('-')).map(|word| absolute(&launch.dir, word));
            return paths.any(|path| names.iter().any(|name| may_overlap(&path, name)));
        }
        let is_inside = |word: &Word| {
            let path = Path::new(word.rsplit('=').next().unwrap_or(word));
            names.iter().any(|name| path.starts_with(name))
        };
        let writes_it_too = || launch.uses.iter().any(|later| later.used == *used);
        used.purpose == Purpose::Result
            && words.any(is_inside)
            && !among(program, NOT_READERS)
            && !writes_it_too()
    };
    // A trap runs last wherever it stands, and we have not read its code.
    let is_trap = |launch: &Launch| launch.command.first().is_some_and(|name| name == "trap");
    scope.later.iter().any(takes) || scope.job.launches.iter().any(is_trap)
}

/// srun writes a log that all tasks share on the machine where it runs, which here is the user's.
fn is_written_here(scope: &Scope, used: &PathUse) -> bool {
    let is_login =
        scope.launch.line.is_none() && scope.job.submission.variable("SLURMD_NODENAME").is_none();
    let is_per_task = Pattern::new(&used.path).uses(b"tnN");
    used.purpose == Purpose::Log
        && scope.launch.client == Some(Client::Srun)
        && is_login
        && !is_per_task
}
