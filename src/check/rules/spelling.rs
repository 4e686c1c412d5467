//! Options that do not mean what they seem to.

use super::{Found, Scope};
use crate::check::text::among;

/// Options whose values are paths that nothing expands.
const PATH_OPTIONS: &str =
    "chdir container-image container-mounts container-save container-workdir error output";
/// sstage's own options, which expand `~` but no variable.
const OWN_PATH_OPTIONS: &str = "prune-checkpoints stage-out stage-to-scratch";

pub fn repeated_mounts(scope: &Scope) -> Vec<Found> {
    let judge = |lists: Vec<&str>| {
        let last: Vec<&str> = lists.last()?.split(',').collect();
        let mut lost: Vec<&str> = lists
            .iter()
            .flat_map(|list| list.split(','))
            .filter(|entry| !last.contains(entry))
            .collect();
        lost.dedup();
        let lost = Some(lost.join(",")).filter(|lost| !lost.is_empty())?;
        let cause = format!("only the last --container-mounts counts, so {lost} is not mounted");
        Some(Found::new(
            cause,
            format!("give one list: --container-mounts={lost},{}", last.join(",")),
        ))
    };
    // The command line replaces the directives on purpose.
    let launch = scope.launch;
    if launch.typed.has("container-mounts") {
        return Vec::from_iter(judge(launch.typed.all("container-mounts").collect()));
    }
    let mut directives =
        launch.directives.iter().filter(|directive| directive.options.has("container-mounts"));
    let found = judge(
        directives
            .clone()
            .flat_map(|directive| directive.options.all("container-mounts"))
            .collect(),
    );
    Vec::from_iter(
        found.zip(directives.next_back()).map(|(found, directive)| found.at(directive.line)),
    )
}

pub fn unexpanded(scope: &Scope) -> Vec<Found> {
    let submission = scope.job.submission;
    let mut found = Vec::new();
    for directive in &scope.launch.directives {
        for (name, value) in &directive.options.0 {
            let is_slurms = among(name, PATH_OPTIONS) && !scope.launch.typed.has(name);
            let has_tilde = is_slurms && value.split([',', ':']).any(|path| path.starts_with('~'));
            let has_variable = (is_slurms || among(name, OWN_PATH_OPTIONS)) && value.contains('$');
            if !has_tilde && !has_variable {
                continue;
            }
            let mut fixed = value.replace('~', "$HOME");
            let takes_patterns = among(name, "error output") || !is_slurms;
            let patterns =
                [("SLURM_JOB_ID", "%j"), ("SLURM_JOB_NAME", "%x"), ("SLURM_ARRAY_TASK_ID", "%a")];
            let known = ["HOME", "USER", "PWD"]
                .into_iter()
                .filter_map(|name| Some((name, submission.variable(name)?)));
            for (variable, text) in known.chain(patterns.into_iter().filter(|_| takes_patterns)) {
                fixed = fixed
                    .replace(&format!("${{{variable}}}"), text)
                    .replace(&format!("${variable}"), text);
            }
            let hint = match fixed.contains('$') {
                true => format!(
                    "write the path out, or give it on the command line: sbatch --{name}=\"{fixed}\""
                ),
                false if fixed.contains(' ') => format!("write --{name}=\"{fixed}\""),
                false => format!("write --{name}={fixed}"),
            };
            let cause =
                format!("no shell expands a directive, so --{name}={value} is taken as it stands");
            found.push(Found::new(cause, hint).at(directive.line));
        }
    }
    found
}

pub fn cut_at_hash(scope: &Scope) -> Vec<Found> {
    let directives =
        scope.launch.directives.iter().filter(|_| !scope.launch.typed.has("container-image"));
    let found = directives.filter_map(|directive| {
        let (_, image) =
            directive.options.0.last().filter(|(name, _)| name == "container-image")?;
        let rest = directive.cut_off.as_ref().filter(|rest| !rest.is_empty())?;
        let cause = format!("sbatch takes the # for a comment, so the image is just `{image}`");
        Some(
            Found::new(cause, format!("quote it: --container-image=\"{image}#{rest}\""))
                .at(directive.line),
        )
    });
    found.collect()
}
