//! What a rule looks at, and the questions that several rules ask of it.

use std::path::Path;

use crate::job::SubmittedJob;
use crate::launch::Launch;
use crate::site::Site;
use crate::text::{absolute, among, last_name, may_overlap};
use crate::uses::unwrapped;
use sstage_site::submission::Word;

/// Commands that make no file.
pub const MAKE_NOTHING: &str = ": [ . cd date df echo env exit false hostname ls module nvidia-smi \
    printenv printf pwd set sleep source srun test true ulimit umask unset which";

/// What a rule looks at: one launch, with those before and after it.
pub struct Scope<'a> {
    pub job: &'a SubmittedJob<'a>,
    pub site: &'a Site<'a>,
    pub launch: &'a Launch,
    pub earlier: &'a [Launch],
    pub later: &'a [Launch],
}

/// The part of `path` below a job's scratch directory.
pub fn in_scratch<'a>(scope: &Scope, path: &'a Path) -> Option<&'a Path> {
    let mut names = path.strip_prefix(&*scope.site.config.scratch.root).ok()?.iter();
    let job = names.next()?.to_str()?;
    (job == "%j" || job == Word::JOB_ID.as_str() || job.parse::<u32>().is_ok())
        .then_some(names.as_path())
}

/// Whether an earlier command of the script names `path`, or something above or below it.
pub fn may_be_made(scope: &Scope, path: &Path) -> bool {
    let names = |launch: &Launch| {
        let mut mounted = launch.mounts.binds.iter().filter_map(|bind| bind.source.as_ref());
        let is_mounted = launch.line.is_some()
            && mounted.any(|source| path.starts_with(source) && source != path);
        let arguments =
            launch.command.iter().skip(1).filter(|_| !runs_one_of(launch, MAKE_NOTHING));
        let values = arguments
            .filter_map(|word| word.rsplit('=').next())
            .filter(|word| !word.starts_with('-'));
        let saved = launch.options.get("container-save");
        let written =
            launch.uses.iter().map(|named| &named.used.path).filter(|_| launch.client.is_none());
        let overlaps = |word: &Word| {
            let named = absolute(&launch.dir, word);
            may_overlap(&named, path)
                || may_overlap(scope.site.links.real_path(named.as_ref()), path)
        };
        is_mounted
            || values.map(Word::from).any(|word| overlaps(&word))
            || saved.into_iter().chain(written).any(overlaps)
    };
    scope.earlier.iter().rev().any(names)
}

pub fn runs_one_of(launch: &Launch, programs: &str) -> bool {
    unwrapped(&launch.command).first().is_none_or(|program| among(last_name(program), programs))
}
