//! Things that a job needs, and that are not there.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::AccessFlags as May;

use super::made::{follows_unknown_program, is_asked_about, may_be_made, may_be_made_unseen};
use super::scope::{Scope, in_scratch, only_warn_if_waiting};
use super::violation::Violation;
use crate::files::{denies, matches_nothing, missing_from_range, nearest_path};
use crate::mount_list::Bind;
use crate::site::{Presence, StorageClass};
use crate::text::{is_literal, last_name, pasted};
use sstage_base::message::{Problem, shown};
use sstage_base::wildcards::has_wildcards;
use sstage_site::request::{Stage, escape};
use sstage_site::submission::Client;
use sstage_site::volume::blame_kerberos;

pub fn missing_mount(scope: &Scope) -> Vec<Violation> {
    let launch = scope.launch;
    let attaches = launch.options.get("container-name").is_some_and(|name| name.ends_with(":exec"));
    let is_offered = scope.site.config.containers.offer_mounts;
    // The script may make a source before a step of it mounts that.
    let is_named = |path: &Path| {
        scope.job.script.iter().any(|script| {
            String::from_utf8_lossy(&script.text).lines().any(|line| {
                !line.starts_with('#') && line.contains(last_name(&path.to_string_lossy()))
            })
        })
    };
    let judge = |Bind { entry, source }: &Bind| {
        let source = source.as_deref().filter(|path| is_checkable(scope, path))?;
        let may_fail = entry.flags.iter().any(|flag| flag == "nofail");
        let is_early = launch.client == Some(Client::Sbatch) && !launch.has_container();
        if attaches
            || may_fail && entry.path()?.is_relative()
            || is_early && (!is_offered || is_named(source))
        {
            return None;
        }
        let corrected = |near: &Path| {
            let written = entry.written.to_string_lossy();
            let rest = written.find(':').map_or("", |at| &written[at..]);
            format!("the mount {}{}", pasted(near), pasted(rest))
        };
        // A directory can be used without being listed, and a file without being read.
        let is_closed =
            denies(source, May::X_OK, May::R_OK) && denies(source, May::X_OK, May::W_OK);
        let is_certain = launch.starts_fresh_container()
            || is_offered && launch.client == Some(Client::Srun) && launch.starts_apptainer();
        Some(
            absent(scope, "the mount source", source, is_closed, corrected)?
                .refusing_if(is_certain && !may_fail && launch.mounts.faults.is_empty()),
        )
    };
    let is_used = launch.has_container() || is_offered || launch.client != Some(Client::Srun);
    launch.mounts.binds.iter().filter(|_| is_used).filter_map(judge).collect()
}

pub fn missing_image(scope: &Scope) -> Vec<Violation> {
    let launch = scope.launch;
    let Some(image) = launch.image_file() else {
        let name = launch.options.get("container-image").filter(|name| {
            name.ends_with(".sqsh") && name.is_literal() && !name.starts_with(['~', '.'])
        });
        let found = name.map(|name| {
            let cause = format!("pyxis looks for --container-image={name} in a registry, as it does not start with / or .");
            Violation::new(cause, format!("write --container-image=./{}", name.quoted())).refusing_if(false)
        });
        return Vec::from_iter(found);
    };
    let path = scope.site.links.real_path(image.as_ref());
    if !is_checkable(scope, &path) {
        return Vec::new();
    }
    let corrected = |near: &Path| format!("--container-image={}", pasted(near));
    let found = absent(scope, "the image", &path, denies(&path, May::R_OK, May::R_OK), corrected);
    Vec::from_iter(found.map(|found| found.refusing_if(launch.starts_fresh_container())))
}

pub fn missing_stage(scope: &Scope) -> Vec<Violation> {
    let judge = |stage: &Stage| {
        let source = stage.source.fixed().filter(|path| path.is_absolute())?;
        let is_plain = |name: &&OsStr| !stage.glob || !has_wildcards(name);
        let start: PathBuf = source.iter().take_while(is_plain).collect();
        let (path, pattern) =
            (scope.site.links.real_path(&start), source.strip_prefix(&start).ok()?);
        let storage = scope.site.storage(&path);
        if storage.class == StorageClass::NodeLocal {
            return None;
        }
        let corrected = |near: &Path| {
            format!(
                "--stage-to-scratch={}",
                pasted(escape(near.iter().chain(pattern).collect::<PathBuf>()))
            )
        };
        let on_dir = if stage.glob { May::X_OK } else { May::R_OK | May::X_OK };
        let found = absent(
            scope,
            "the source to stage",
            &path,
            denies(&path, on_dir, May::R_OK),
            corrected,
        )
        .or_else(|| {
            (stage.glob && scope.site.has_content(&path)).then_some(())?;
            let option = format!("--stage-to-scratch={}", shown(&source));
            let cause = match missing_from_range(&path, pattern) {
                Some(name) => format!("{} is missing, and {option} names it", shown(&name)),
                None if matches_nothing(&path, pattern) => format!("nothing matches {option}"),
                None => return None,
            };
            let found =
                Violation::new(cause, format!("see what is there with: ls {}", pasted(&path)));
            (!may_be_made(scope, &path)).then(|| only_warn_if_waiting(scope, found))
        })?;
        Some(found.refusing_if(storage.is_shared()))
    };
    scope.launch.request.stage.iter().filter(|stage| !stage.optional).filter_map(judge).collect()
}

/// A DEST that ends in a slash may be shared by files, but not by directories.
pub fn stage_collision(scope: &Scope) -> Vec<Violation> {
    let is_dir = |source: &Path| {
        let path = scope.site.links.real_path(Some(source).filter(|path| path.is_absolute())?);
        is_checkable(scope, &path).then(|| Some(path.metadata().ok()?.is_dir()))?
    };
    let (request, array) = (&scope.launch.request, scope.launch.options.get("array"));
    let in_array = array.map_or(Ok(()), |tasks| request.refuse_in_array(tasks));
    Vec::from_iter(in_array.and(request.refuse_collisions_given(is_dir)).err().map(Violation::from))
}

/// Whether the nodes will see at `path` what we see now.
fn is_checkable(scope: &Scope, path: &Path) -> bool {
    let may_be_staged =
        !scope.launch.request.sources().is_empty() && in_scratch(scope, path).is_some();
    scope.site.storage(path).is_shared() && is_literal(path) && !may_be_staged
}

/// A finding if `path` is missing, or `is_closed` to us. `corrected` gives the flag with another path.
fn absent(
    scope: &Scope,
    what: &str,
    path: &Path,
    is_closed: bool,
    corrected: impl Fn(&Path) -> String,
) -> Option<Violation> {
    let name = shown(path);
    let found = match scope.site.presence(path) {
        Presence::Unknown => return None,
        Presence::There | Presence::Forbidden if !is_closed => return None,
        // Asked first, as the search for a near name reads a directory.
        _ if may_be_made(scope, path) => return None,
        // The branch may be the one for when it is there.
        _ if scope.launch.is_conditional && is_asked_about(scope, path) => return None,
        Presence::Missing(first) => {
            let near = nearest_path(path, &first);
            // The user's own program may have made it, so after one only a likely typo is reported.
            if near.is_none() && may_be_made_unseen(scope, path) {
                return None;
            }
            let hint = match near {
                Some(near) => format!("did you mean {}?", corrected(&near)),
                None => format!("see what is there with: ls {}", pasted(first.parent()?)),
            };
            let place = if scope.site.storage(path).is_shared() { "" } else { " on this machine" };
            let doubt = if follows_unknown_program(scope) {
                ", unless an earlier command makes it"
            } else {
                ""
            };
            Violation::new(format!("{what} {name} does not exist{place}{doubt}"), hint)
        }
        Presence::There | Presence::Forbidden => {
            let denied = Problem::new(format!("you may not read {what} {name}")).hint(format!(
                "ask its owner for access; `namei -l {}` shows where it stops",
                pasted(path)
            ));
            blame_kerberos(denied.errno(Errno::EACCES), [path]).into()
        }
    };
    Some(only_warn_if_waiting(scope, found))
}
