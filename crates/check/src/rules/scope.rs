//! What a rule looks at, and the questions that several rules ask of it.

use std::path::Path;

use super::violation::Violation;
use crate::job::SubmittedJob;
use crate::launch::Launch;
use crate::site::Site;
use sstage_site::submission::Word;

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

/// A job that waits may be waiting for a file to change, so it only gets a warning.
pub fn only_warn_if_waiting(scope: &Scope, mut found: Violation) -> Violation {
    let options = &scope.launch.options;
    let Some(name) =
        ["dependency", "begin", "hold", "prolog"].into_iter().find(|name| options.has(name))
    else {
        return found;
    };
    found.problem.cause += &format!(", unless that changes while the job waits for its --{name}");
    found.refusing_if(false)
}
