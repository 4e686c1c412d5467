//! The variables that a job's script or command starts with.

use super::shell::ShellVariables;
use super::text::among;
use sstage_site::config::Config;
use sstage_site::request::TMP_DIR;
use sstage_site::submission::{Submission, Word};

const QUOTES: [char; 2] = ['"', '\''];

pub fn of_job(submission: &Submission, config: &Config) -> ShellVariables {
    let options = &submission.options;
    let list = options.get("export").map_or("ALL", Word::as_str);
    let items = || list.split(',').map(|item| item.trim_matches(QUOTES));
    let exports_all =
        items().any(|item| item.eq_ignore_ascii_case("all")) && !options.has("export-file");
    let is_passed =
        |name: &str| exports_all || among(name, "HOME USER") || items().any(|item| item == name);
    let passed = (submission.environment.iter().map(|(name, value)| (&**name, &**value)))
        .filter(|(name, _)| !name.starts_with("SLURM") && is_passed(name));
    let assigned = items().filter_map(|item| item.split_once('=')).map(|(name, value)| {
        // srun and sbatch differ in which of two values wins, and between quotes a comma is text.
        let is_disputed = exports_all && submission.variable(name).is_some_and(|own| own != value);
        (name, if is_disputed || list.contains(QUOTES) { Word::UNKNOWN.as_str() } else { value })
    });

    let id = submission
        .variable("SLURM_JOB_ID")
        .filter(|_| submission.is_step())
        .unwrap_or(Word::JOB_ID);
    let scratch = config.scratch.of_job(id).to_string_lossy().into_owned();
    let tmp = format!("{scratch}/{TMP_DIR}");
    let jobs_own = [
        ("SLURM_JOB_ID", id),
        ("SLURM_JOBID", id),
        (
            "SLURM_SUBMIT_DIR",
            if submission.is_step() { Word::UNKNOWN.as_str() } else { &submission.dir },
        ),
        ("SLURM_TMPDIR", &scratch),
        ("SSTAGE_DIR", &scratch),
    ];
    let all = [("TMPDIR", &*tmp)].into_iter().chain(passed).chain(assigned).chain(jobs_own);
    ShellVariables::inherit(all, exports_all)
}
