//! Whether the script may have made a path by the time that a launch uses it.

use std::path::Path;

use super::scope::Scope;
use crate::launch::Launch;
use crate::text::{absolute, among, is_literal, last_name, may_overlap};
use crate::uses::{self, Purpose, unwrapped};
use sstage_site::submission::Word;

/// Commands that make no file. srun is here as its command is a launch of its own.
const MAKE_NOTHING: &str = ": [ . awk basename break cat cd column continue cut date df dirname dmesg du \
    echo env eval exit false free getent grep head hostname ibstat ibv_devinfo id ip jq kill ldconfig ls \
    lscpu ml module mountpoint nproc numactl nvidia-smi pgrep pkill popd printenv printf ps pushd pwd read \
    readlink realpath return rm rmdir rocm-smi sacct scancel scontrol seq set shift shopt sinfo sleep \
    source squeue srun stat sync sysctl tail test tr trap true type ulimit umask uname unset wait wc \
    which whoami";
/// Commands that make the very paths that they name, and the directories above.
const MAKE_ONE_PATH: &str = "mkdir tee touch";
const COPY: &str = "cp ln mv rsync";
/// Other commands that change nothing but what they name, and what is below it.
const MAKE_WHAT_THEY_NAME: &str =
    "chgrp chmod chown conda mamba micromamba pip pip3 sbcast sed setfacl sort";
/// Commands that run a user's code, or fetch or unpack, and so make paths that they do not name.
const BUILDERS: &str = "aws azcopy bash cmake docker dvc enroot gcloud git gsutil hf \
    huggingface-cli julia make pixi poetry rclone Rscript sh sstage tar unzip uv wget zsh";

/// Whether an earlier command of the script names `path`, or something above or below it.
pub fn may_be_made(scope: &Scope, path: &Path) -> bool {
    scope.earlier.iter().rev().any(|launch| {
        let is_above = |source: &Path| path.starts_with(source) && source != path;
        let mut binds = launch.mounts.binds.iter().filter(|bind| !bind.entry.is_read_only());
        let is_mounted = launch.line.is_some()
            && binds.any(|bind| bind.source.as_deref().is_some_and(is_above))
            && (launch.is_text_read || !runs_one_of(launch, MAKE_NOTHING));
        is_mounted || names(scope, launch, path)
    })
}

/// Whether an earlier command may have put something into the directory, and not only made it.
pub fn may_be_filled(scope: &Scope, dir: &Path) -> bool {
    let fills = |launch: &Launch| !runs_one_of(launch, MAKE_ONE_PATH) && names(scope, launch, dir);
    scope.earlier.iter().any(fills)
}

/// Whether an earlier program may have made `path` without naming it.
pub fn may_be_made_unseen(scope: &Scope, path: &Path) -> bool {
    let storage = scope.site.storage(path);
    if storage.is_closed_dataset() || storage.is_read_only {
        return false;
    }
    // A program in a branch is there to make the path only if the script asks about that.
    let is_asked_about = is_asked_about(scope, path);
    // Python prepares data, and hardly ever an image.
    let is_image = scope
        .launch
        .image_file()
        .is_some_and(|image| scope.site.links.real_path(image.as_ref()) == path);
    let may_make = |launch: &Launch| {
        // A container reaches the rest of the host only through its mounts.
        let may_reach = !launch.is_in_container || scope.site.is_in_home(path);
        (is_builder(launch) || !is_image && is_python(launch))
            && may_reach
            && (is_asked_about || !launch.is_conditional)
    };
    scope.earlier.iter().any(may_make)
}

/// Whether an earlier command looks for `path`, or for something above or below it.
pub fn is_asked_about(scope: &Scope, path: &Path) -> bool {
    scope.earlier.iter().filter(|launch| runs_one_of(launch, "[ ls mountpoint stat test")).any(
        |launch| {
            let named =
                launch.command.iter().skip(1).filter(|word| word.is_known() && !word.is_empty());
            named
                .map(|word| absolute(&launch.dir, word))
                .any(|named| may_overlap(scope.site.links.real_path(named.as_ref()), path))
        },
    )
}

/// Whether an earlier program is one of which we do not know what it makes.
pub fn follows_unknown_program(scope: &Scope) -> bool {
    !scope.earlier.iter().all(is_known)
}

fn is_known(launch: &Launch) -> bool {
    [MAKE_NOTHING, MAKE_ONE_PATH, COPY, MAKE_WHAT_THEY_NAME]
        .iter()
        .any(|list| runs_one_of(launch, list))
}

fn is_builder(launch: &Launch) -> bool {
    let command = unwrapped(&launch.command);
    let is_users = |program: &Word| {
        let is_systems = ["/bin/", "/sbin/", "/usr/"].iter().any(|dir| program.starts_with(dir));
        !program.is_known() || program.contains('/') && !is_systems
    };
    let is_script = |word: &Word| word.ends_with(".sh");
    !is_known(launch)
        && (runs_one_of(launch, BUILDERS)
            || command.first().is_some_and(is_users)
            || command.iter().any(is_script))
}

/// It may follow a launcher, such as mpirun.
fn is_python(launch: &Launch) -> bool {
    let is_python = |word: &Word| word.ends_with(".py") || last_name(word).starts_with("python");
    !is_known(launch) && launch.command.iter().any(is_python)
}

fn names(scope: &Scope, launch: &Launch, path: &Path) -> bool {
    let fits = |word: &Word, is_deep_enough: &dyn Fn(&Path) -> bool| {
        let mut named = absolute(&launch.dir, word);
        // The job's id is in no name that is known before the job exists.
        if is_literal(path) {
            named = named.replace(Word::JOB_ID.as_str(), "JOB").into();
        }
        // An unknown path in a container, or in a branch that may not be taken, is hardly this one.
        let is_far = named.starts_unknown() && (launch.is_conditional || launch.is_in_container);
        let fits = |named: &Path| may_overlap(named, path) && is_deep_enough(named);
        !is_far && (fits(named.as_ref()) || fits(&scope.site.links.real_path(named.as_ref())))
    };
    let overlaps = |word: &Word| fits(word, &|_| true);
    // An unknown part may hold any number of names.
    let leads_to_it = |word: &Word| {
        fits(word, &|named| !word.is_known() || named.iter().count() >= path.iter().count())
    };
    if launch.options.get("container-save").is_some_and(overlaps)
        || launch.redirects.iter().any(|file| file.is_known() && leads_to_it(file))
    {
        return true;
    }
    let command = unwrapped(&launch.command);
    let written = || {
        let uses = uses::of_command(command).into_iter();
        uses.filter(|used| used.purpose != Purpose::Read).map(|used| used.path)
    };
    if runs_one_of(launch, MAKE_NOTHING) {
        false
    } else if runs_one_of(launch, MAKE_ONE_PATH) {
        // Only mkdir makes the directories above, so another's unknown path is hardly this one.
        written()
            .any(|made| (made.is_known() || runs_one_of(launch, "mkdir")) && leads_to_it(&made))
    } else if runs_one_of(launch, COPY) {
        // With one operand, ln makes its link in the working directory.
        written()
            .next()
            .map_or_else(|| overlaps(&".".into()), |_| written().any(|made| overlaps(&made)))
    } else {
        // An unknown argument of an unknown program says no more than that program does.
        let words = command.iter().skip(1).flat_map(|word| word.split_whitespace());
        let values = words.filter_map(|word| word.rsplit('=').next()).map(Word::from);
        let mut values = values
            .filter(|word| word.starts_with('/') || word.is_literal() && !word.starts_with('-'));
        values.any(|word| overlaps(&word))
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
