//! Options that do not mean what they seem to.

use super::scope::Scope;
use super::violation::Violation;
use crate::text::{among, name_and_rest, pasted};
use sstage_base::url::is_url;
use sstage_site::request::without_scratch_variable;
use sstage_site::submission::Word;

/// Options whose values are paths that nothing expands.
const PATH_OPTIONS: &str =
    "chdir container-image container-mounts container-save container-workdir error output";
/// sstage's own options, which expand `~` but no variable.
const OWN_PATH_OPTIONS: &str = "prune-checkpoints stage-out stage-to-scratch";

pub fn repeated_mounts(scope: &Scope) -> Vec<Violation> {
    let judge = |lists: Vec<&Word>| {
        let last: Vec<&str> = lists.last()?.split(',').collect();
        let mut lost: Vec<&str> = lists
            .iter()
            .flat_map(|list| list.split(','))
            .filter(|entry| !last.contains(entry))
            .collect();
        lost.dedup();
        let lost = Some(lost.join(",")).filter(|lost| !lost.is_empty())?;
        let cause = format!("only the last --container-mounts counts, so {lost} is not mounted");
        Some(Violation::new(
            cause,
            format!(
                "give one list: --container-mounts={}",
                pasted(format!("{lost},{}", last.join(",")))
            ),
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

pub fn unexpanded(scope: &Scope) -> Vec<Violation> {
    let submission = scope.job.submission;
    let mut found = Vec::new();
    for directive in &scope.launch.directives {
        for (name, value) in &directive.options.0 {
            let is_slurms = among(name, PATH_OPTIONS) && !scope.launch.typed.has(name);
            let meant = without_scratch(name, value);
            let has_tilde = is_slurms && value.split([',', ':']).any(|path| path.starts_with('~'));
            let has_variable = (is_slurms || among(name, OWN_PATH_OPTIONS)) && meant.contains('$');
            if !has_tilde && !has_variable {
                continue;
            }
            let takes_patterns = among(name, "error output") || !is_slurms;
            let fixed = expanded(&meant, |variable| match variable {
                "HOME" | "USER" | "PWD" => submission.variable(variable),
                "SLURM_SUBMIT_DIR" => Some(&submission.dir),
                "SLURM_ARRAY_JOB_ID" if takes_patterns => Some("%A"),
                "SLURM_JOB_ID" | "SLURM_JOBID" if takes_patterns => Some("%j"),
                "SLURM_JOB_NAME" if takes_patterns => Some("%x"),
                "SLURM_ARRAY_TASK_ID" if takes_patterns => Some("%a"),
                _ => None,
            });
            let hint = match fixed.contains('$') {
                true if is_only_in_jobs(&fixed) => format!(
                    "that variable is set only inside the job: write the path out, or give --{name} to an srun in the script"
                ),
                // Double quotes, as the shell is to expand what is left.
                true => format!(
                    "write the path out, or give it on the command line: sbatch --{name}=\"{}\"",
                    fixed.replace('\\', r"\\").replace('"', "\\\"")
                ),
                false => format!("write --{name}={}", pasted(&fixed)),
            };
            let cause =
                format!("no shell expands a directive, so --{name}={value} is taken as it stands");
            found.push(Violation::new(cause, hint).at(directive.line));
        }
    }
    found
}

/// The value as sstage's own options read it: a path inside scratch may start with its variable.
fn without_scratch(option: &str, value: &str) -> String {
    let inside = match option {
        "stage-out" => 0,
        "stage-to-scratch" => 1,
        _ => return value.into(),
    };
    let entry = |entry: &str| {
        // The colon of a URL's scheme separates nothing.
        let inside = if inside > 0 && is_url(entry) { inside + 1 } else { inside };
        let fields = entry.split(':').enumerate().map(|(index, field)| match index == inside {
            true => without_scratch_variable(field.as_ref()).to_string_lossy().into_owned(),
            false => field.into(),
        });
        fields.collect::<Vec<_>>().join(":")
    };
    value.split(',').map(entry).collect::<Vec<_>>().join(",")
}

/// Whether it uses a variable that the submitter's shell does not have, or has with another value.
fn is_only_in_jobs(text: &str) -> bool {
    let mut names = text.split('$').skip(1).filter_map(name_and_rest);
    names.any(|(name, _)| name.starts_with("SLURM") || among(name, "SSTAGE_DIR TMPDIR"))
}

/// A list of paths with each leading `~`, and each variable that `value_of` knows, filled in.
fn expanded<'a>(paths: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> String {
    let with_home = |path: &str| match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with(['/', ',', ':']) => {
            format!("$HOME{rest}")
        }
        _ => path.into(),
    };
    let paths: String = paths.split_inclusive([',', ':']).map(with_home).collect();
    let mut parts = paths.split('$');
    let start = String::from(parts.next().unwrap_or_default());
    parts.fold(start, |done, part| {
        match name_and_rest(part).and_then(|(name, rest)| Some((value_of(name)?, rest))) {
            Some((value, rest)) => done + value + rest,
            None => done + "$" + part,
        }
    })
}

pub fn cut_at_hash(scope: &Scope) -> Vec<Violation> {
    let directives =
        scope.launch.directives.iter().filter(|_| !scope.launch.typed.has("container-image"));
    let found = directives.filter_map(|directive| {
        let (_, image) =
            directive.options.0.last().filter(|(name, _)| name == "container-image")?;
        let rest = directive.cut_off.as_ref().filter(|rest| !rest.is_empty())?;
        let cause = format!("sbatch takes the # for a comment, so the image is just `{image}`");
        Some(
            Violation::new(
                cause,
                format!(
                    "quote it: --container-image={}",
                    pasted(format!("{}#{rest}", image.as_str()))
                ),
            )
            .at(directive.line),
        )
    });
    found.collect()
}
