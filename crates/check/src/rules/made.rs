//! Whether the script may have made a path by the time that a launch uses it.

use std::path::Path;

use super::scope::Scope;
use crate::launch::Launch;
use crate::text::{absolute, among, last_name, may_overlap};
use crate::uses::{self, PathOrigin, Purpose, unwrapped};
use sstage_site::submission::Word;

/// Commands that make no file. srun is here as its command is a launch of its own.
const MAKE_NOTHING: &str = ": [ . awk basename break cat cd column continue cut date df dirname dmesg du \
    echo env eval exit false free getent grep head hostname ibstat ibv_devinfo id ip jq kill ldconfig ls \
    lscpu ml module nproc numactl nvidia-smi pgrep pkill popd printenv printf ps pushd pwd read \
    readlink realpath return rm rmdir rocm-smi sacct scancel scontrol seq set shift shopt sinfo sleep \
    source squeue srun stat sync sysctl tail test tr trap true type ulimit umask uname unset wait wc \
    which whoami";
/// Commands that make the very paths that they name, and the directories above.
const MAKE_ONE_PATH: &str = "mkdir tee touch";
/// Commands that change nothing but what they name, and what is below it.
const MAKE_WHAT_THEY_NAME: &str =
    "chgrp chmod chown conda cp ln mamba micromamba mv pip pip3 rsync sbcast sed setfacl sort";

/// Whether an earlier command of the script names `path`, or something above or below it.
pub fn may_be_made(scope: &Scope, path: &Path) -> bool {
    scope.earlier.iter().rev().any(|launch| {
        let is_above = |source: &Path| path.starts_with(source) && source != path;
        let mut binds = launch.mounts.binds.iter().filter(|bind| !bind.entry.is_read_only());
        let is_mounted = launch.line.is_some()
            && binds.any(|bind| bind.source.as_deref().is_some_and(is_above))
            && !runs_one_of(launch, MAKE_NOTHING);
        is_mounted || names(scope, launch, path)
    })
}

/// Whether an earlier program may have made `path` without naming it.
pub fn may_be_made_unseen(scope: &Scope, path: &Path) -> bool {
    let storage = scope.site.storage(path);
    if storage.is_closed_dataset() || storage.is_read_only {
        return false;
    }
    // A program in a branch is there to make the path only if the script asks about that.
    let is_asked_about = scope.earlier.iter().any(|launch| {
        let is_near = |word: &Word| Path::new(&absolute(&launch.dir, word)).starts_with(path);
        runs_one_of(launch, "[ ls stat test") && launch.command.iter().any(is_near)
    });
    let may_make = |launch: &Launch| {
        // A container reaches the rest of the host only through its mounts.
        let may_reach = !launch.is_in_container || scope.site.is_in_home(path);
        let is_known = [MAKE_NOTHING, MAKE_ONE_PATH, MAKE_WHAT_THEY_NAME]
            .iter()
            .any(|list| runs_one_of(launch, list));
        !is_known && may_reach && (is_asked_about || !launch.is_conditional)
    };
    scope.earlier.iter().any(may_make)
}

fn names(scope: &Scope, launch: &Launch, path: &Path) -> bool {
    let is_same = |word: &Word, fits: &dyn Fn(&Path) -> bool| {
        let named = absolute(&launch.dir, word);
        fits(named.as_ref()) || fits(&scope.site.links.real_path(named.as_ref()))
    };
    let overlaps = |word: &Word| is_same(word, &|named| may_overlap(named, path));
    let leads_to_it = |word: &Word| {
        // An unknown part may hold any number of names.
        let is_deep =
            |named: &Path| !word.is_known() || named.iter().count() >= path.iter().count();
        is_same(word, &|named| may_overlap(named, path) && is_deep(named))
    };
    let redirects = launch.uses.iter().map(|named| &named.used);
    let mut redirects = redirects.filter(|used| used.origin == PathOrigin::Redirect);
    if launch.options.get("container-save").is_some_and(overlaps)
        || redirects.any(|used| used.path.is_known() && leads_to_it(&used.path))
    {
        return true;
    }
    let command = unwrapped(&launch.command);
    if runs_one_of(launch, MAKE_NOTHING) {
        false
    } else if runs_one_of(launch, MAKE_ONE_PATH) {
        // Only mkdir makes the directories above, so another's unknown path is hardly this one.
        let mut made = uses::of_command(command).into_iter();
        made.any(|used| {
            (used.purpose == Purpose::MakeDir
                || used.purpose == Purpose::Write && used.path.is_known())
                && leads_to_it(&used.path)
        })
    } else {
        // An unknown argument of an unknown program says no more than that program does.
        let is_file_tool = runs_one_of(launch, MAKE_WHAT_THEY_NAME);
        let values = command.iter().skip(1).filter_map(|word| word.rsplit('=').next());
        let mut values = values.filter(|word| !word.starts_with('-')).map(Word::from);
        values.any(|word| (is_file_tool || !word.starts_unknown()) && overlaps(&word))
    }
}

/// A shell whose text we have read counts as no command, since that text's commands follow it.
fn runs_one_of(launch: &Launch, programs: &str) -> bool {
    let command = unwrapped(&launch.command);
    let name = match command.first() {
        Some(program) if !launch.is_text_read => last_name(program),
        _ => ":",
    };
    among(name, programs)
}
