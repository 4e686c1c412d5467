//! What a container's mounts leave out, and what pyxis accepts in silence.

use std::path::{Path, PathBuf};

use super::scope::{Scope, in_scratch};
use super::violation::Violation;
use super::wording::write_elsewhere;
use crate::launch::ResolvedUse;
use crate::mount_list::Bind;
use crate::resolve::ResolvedPath;
use crate::site::StorageClass;
use crate::text::{among, is_literal, pasted};
use crate::uses::Purpose;
use sstage_base::message::nearest;
use sstage_base::message::shown;
use sstage_site::container::mounts::{FLAGS, is_flag};
use sstage_site::container::{apptainer, enroot};
use sstage_site::submission::{Client, Word};

/// Where images keep their own files, whatever the host has under the same name.
const IMAGE_DIRS: &str = "app bin etc lib opt root sbin usr var workspace";

pub fn bad_list(scope: &Scope) -> Vec<Violation> {
    let launch = scope.launch;
    let is_offered = scope.site.config.containers.offer_mounts;
    let for_apptainer = launch.mounts.binds.iter().filter(|_| is_offered);
    let unbindable =
        for_apptainer.filter_map(|bind| apptainer::bind(&bind.entry, launch.dir.as_ref()).err());
    let faults = launch.mounts.faults.iter().cloned().chain(unbindable);
    // pyxis only complains of a bad list in its variable, and mounts the entries before the fault.
    let is_option = scope.job.submission.options.has("container-mounts");
    let is_fatal = is_option && (is_offered || launch.has_container());
    faults.map(|fault| Violation::from(fault).refusing_if(is_fatal)).collect()
}

pub fn path_not_mounted(scope: &Scope) -> Vec<Violation> {
    let site = scope.site;
    let judge = |ResolvedUse { used, resolved }: &ResolvedUse| {
        let ResolvedPath::Unmounted(path, container) = resolved else { return None };
        let real = scope.site.links.real_path(path);
        let storage = site.storage(&real);
        let top = path.iter().nth(1)?.to_str()?;
        let is_jobs = in_scratch(scope, path).is_some() && storage.class == StorageClass::NodeLocal;
        let matters = storage.is_shared() || path.starts_with(&*site.config.scratch.root);
        let is_named_by_site = storage.is_configured && storage.root.iter().count() > 2;
        let may_be_images =
            among(top, IMAGE_DIRS) && storage.class != StorageClass::Dataset && !is_named_by_site;
        if !matters || may_be_images || matches!(used.purpose, Purpose::Cache | Purpose::Index) {
            return None;
        }
        let is_home = container.may_have_home && site.is_in_home(path);
        let is_site_mount = site.site_mounts().iter().any(|target| path.starts_with(target));
        if is_home || is_site_mount || is_jobs && scratch_may_be_shown(scope) {
            return None;
        }
        let remap = |bind: &Bind| {
            Some(
                bind.entry
                    .target
                    .iter()
                    .chain(real.strip_prefix(bind.source.as_ref()?).ok()?)
                    .collect::<PathBuf>(),
            )
        };
        let is_read_only = storage.is_closed_dataset() || storage.is_read_only;
        let hint = match container.binds.iter().rev().find_map(remap) {
            _ if is_read_only && used.purpose == Purpose::Result => format!(
                "{} is read-only as well, so {}",
                shown(&storage.root),
                write_elsewhere(scope, used, true)
            ),
            Some(inside) => format!("the container has it at {}", shown(&inside)),
            None => {
                let dir = if is_jobs { "$SSTAGE_DIR".into() } else { pasted(to_mount(path)) };
                let flag = if is_read_only { ":ro" } else { "" };
                let list = container.list.as_ref().map(|list| {
                    format!("{},", if list.is_literal() { list } else { Word::UNKNOWN }.quoted())
                });
                format!(
                    "pass it in with --container-mounts={}{dir}:{dir}{flag}",
                    list.unwrap_or_default()
                )
            }
        };
        Some(Violation::new(format!("{used} is not in the container: no mount passes it in"), hint))
    };
    scope.launch.uses.iter().filter_map(judge).collect()
}

/// A login node without enroot cannot tell whether the workers have the hook.
fn scratch_may_be_shown(scope: &Scope) -> bool {
    let settings = &scope.site.config.containers;
    let is_login = scope.job.submission.variable("SLURMD_NODENAME").is_none();
    settings.offer_mounts || enroot::has_hook(settings).unwrap_or(is_login)
}

/// The nearest directory that exists, since pyxis fails on a source that does not.
fn to_mount(path: &Path) -> &Path {
    let mut dirs = path.ancestors().filter(|dir| dir.parent().is_some());
    dirs.clone().find(|dir| dir.is_dir()).or(dirs.find(|dir| is_literal(dir))).unwrap_or(path)
}

pub fn unknown_flag(scope: &Scope) -> Vec<Violation> {
    let judge = |Bind { entry, .. }: &Bind| {
        // A tmpfs has options of its own.
        let flag = entry.flags.iter().find(|flag| entry.path().is_some() && !is_flag(flag))?;
        let means_read_only =
            flag.to_lowercase().starts_with("r") && !flag.to_lowercase().contains('w');
        let joined = Some(flag.replace(':', "+")).filter(|flags| flags.split('+').all(is_flag));
        let meant = joined
            .as_deref()
            .or(nearest(flag, FLAGS.split(' ')))
            .or(means_read_only.then_some("ro"));
        let written = entry.written.to_string_lossy();
        let (before, after) = written.rsplit_once(flag.as_str())?;
        let hint = meant.map_or(
            format!("remove `{flag}`; flags are ro, rw and those of mount(8), joined by +"),
            |meant| format!("write {}", pasted([before, meant, after].concat())),
        );
        let effect = if entry.is_read_only() { "" } else { ", and the mount is writable" };
        Some(Violation::new(format!("the flag `{flag}` in {written} is ignored{effect}"), hint))
    };
    scope.launch.mounts.binds.iter().filter_map(judge).collect()
}

pub fn covered(scope: &Scope) -> Vec<Violation> {
    let binds = &scope.launch.mounts.binds;
    let judge = |(index, Bind { entry, .. }): (usize, &Bind)| {
        let shows_the_same = |later: &Bind| {
            let below = entry.target.strip_prefix(&later.entry.target).ok();
            let shown = later.entry.path().zip(below).map(|(source, below)| source.join(below));
            shown.as_deref() == entry.path() && later.entry.is_read_only() == entry.is_read_only()
        };
        let covers = |later: &&Bind| {
            entry.target.starts_with(&later.entry.target)
                && later.entry.target.parent().is_some()
                && Word::lossy(&later.entry.target).is_known()
        };
        let later = binds[index + 1..]
            .iter()
            .filter(covers)
            .find(|later| !shows_the_same(later) && entry.path().is_some())?;
        let (first, second) = (shown(&entry.written), shown(&later.entry.written));
        let hint = if entry.target == later.entry.target {
            "give each a target of its own".into()
        } else {
            format!(
                "put the outer one first: {},{}",
                pasted(&later.entry.written),
                pasted(&entry.written)
            )
        };
        Some(Violation::new(format!("the mount {second} comes later, and covers {first}"), hint))
    };
    binds.iter().enumerate().filter_map(judge).collect()
}

pub fn on_root(scope: &Scope) -> Vec<Violation> {
    let judge = |Bind { entry, .. }: &Bind| {
        let source = pasted(entry.path().filter(|_| entry.target.parent().is_none())?);
        let cause = format!("the mount `{}` lands on the container's root", shown(&entry.written));
        Some(Violation::new(
            cause,
            format!("give it a target, as in --container-mounts={source}:/workspace"),
        ))
    };
    scope.launch.mounts.binds.iter().filter_map(judge).collect()
}

pub fn without_image(scope: &Scope) -> Vec<Violation> {
    let launch = scope.launch;
    // A step inherits the job's list, and a variable may be set for other steps.
    let is_own = launch.typed.has("container-mounts")
        || launch.client == Some(Client::Sbatch)
            && scope.job.submission.options.has("container-mounts");
    if !is_own
        || launch.has_container()
        || launch.has_other_container()
        || launch.image_may_follow
        || scope.site.config.containers.offer_mounts
    {
        return Vec::new();
    }
    vec![Violation::new(
        "--container-mounts does nothing without a container".into(),
        "add --container-image=IMAGE or --container-name=NAME".into(),
    )]
}

pub fn writable_dataset(scope: &Scope) -> Vec<Violation> {
    let judge = |Bind { entry, source }: &Bind| {
        let storage = scope.site.storage(source.as_ref().filter(|_| entry.access() == Some("rw"))?);
        let cause = format!(
            "{} is read-only, and stays so in spite of the `rw` in {}",
            shown(&storage.root),
            shown(&entry.written)
        );
        let hint = format!(
            "write {}:{}:ro, and send results elsewhere",
            pasted(entry.path()?),
            pasted(&entry.target)
        );
        (storage.is_closed_dataset() || storage.is_read_only).then(|| Violation::new(cause, hint))
    };
    scope.launch.mounts.binds.iter().filter_map(judge).collect()
}
