//! Asks Slurm which jobs live. Any answer that is not fully understood is a failure.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use regex::bytes::Regex;

use crate::pointer::lines;
use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_sys::command;

const PATIENCE: Duration = Duration::from_secs(60);
const FIELDS: [&str; 12] = [
    "JobId",
    "State",
    "UserId",
    "ArrayJobId",
    "ArrayTaskId",
    "BatchFlag",
    "Name",
    "WorkDir",
    "Command",
    "StdOut",
    "StdErr",
    "Comment",
];
/// A state that a later Slurm adds counts as live.
const ENDED: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
];

#[derive(Clone, Debug)]
pub struct Job {
    pub id: u32,
    pub uid: u32,
    /// The array's job id, and this task's index.
    pub array: Option<(u32, u32)>,
    pub has_script: bool,
    pub name: OsString,
    pub work_dir: PathBuf,
    /// Its command, output files and comment.
    pub texts: Vec<Vec<u8>>,
}

/// How a job stands, for the epilog that waits for its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Completing,
    Live,
    Ended,
}

/// `None` if Slurm no longer knows the job that was asked about.
fn ask(config: &Config, program: &str, arguments: &[&str]) -> Result<Option<Vec<u8>>> {
    let answer = command::run(config.slurm_command(program).args(arguments), &[], PATIENCE)?;
    let complaint = String::from_utf8_lossy(&answer.stderr);
    match answer.status.success() {
        _ if complaint.contains("Invalid job id") => Ok(None),
        true => Ok(Some(answer.stdout)),
        false => {
            let why = complaint.trim().lines().last().unwrap_or("it gave no reason");
            Err(Problem::new(format!("{program} failed: {why}")))
        }
    }
}

pub fn standing(config: &Config, job: u32) -> Result<Standing> {
    let arguments =
        ["--noheader", "--array", "--states=all", "--format=%A %T", &format!("--jobs={job}")];
    let answer = ask(config, "squeue", &arguments)?.unwrap_or_default();
    // The id of an array's last task also selects all the others.
    let answer = String::from_utf8_lossy(&answer);
    let state = answer.lines().find_map(|line| line.strip_prefix(&format!("{job} ")));
    Ok(match state {
        Some("COMPLETING") => Standing::Completing,
        Some(state) if !ENDED.contains(&state) => Standing::Live,
        _ => Standing::Ended,
    })
}

pub fn live_jobs(config: &Config) -> Result<Vec<Job>> {
    // A job's name or directory can hold any fixed separator, and newlines too.
    let separator = format!("|{:016x}|", RandomState::new().hash_one(0));
    let format = FIELDS.map(|field| format!("{field}:0{separator}")).join(",");
    let arguments = ["--noheader", "--all", "--array", "--states=all", "--Format", &format];
    (ask(config, "squeue", &arguments)?)
        .and_then(|answer| parse(&answer, &separator))
        .ok_or_else(|| Problem::new("squeue gave an answer that cannot be read"))
}

fn parse(answer: &[u8], separator: &str) -> Option<Vec<Job>> {
    let mut fields: Vec<&[u8]> =
        Regex::new(&regex::escape(separator)).ok()?.split(answer).collect();
    if !fields.pop()?.trim_ascii().is_empty() || !fields.len().is_multiple_of(FIELDS.len()) {
        return None;
    }
    let number = |field: &[u8]| str::from_utf8(field).ok()?.trim().parse::<u32>().ok();
    let mut jobs = Vec::new();
    for record in fields.chunks(FIELDS.len()) {
        let [id, state, uid, array, task, batch, name, work_dir, texts @ ..] = record else {
            return None;
        };
        if !ENDED.iter().any(|ended| ended.as_bytes() == *state) {
            jobs.push(Job {
                id: number(id)?,
                uid: number(uid)?,
                array: number(array).zip(number(task)),
                has_script: number(batch)? != 0,
                name: OsStr::from_bytes(name).into(),
                work_dir: OsStr::from_bytes(work_dir).into(),
                texts: texts
                    .iter()
                    .filter(|text| **text != b"(null)")
                    .map(|t| t.to_vec())
                    .collect(),
            });
        }
    }
    Some(jobs)
}

pub fn host_names(config: &Config, nodes: &OsStr) -> Result<Vec<OsString>> {
    let answer = ask(config, "scontrol", &["show", "hostnames", &nodes.to_string_lossy()])?;
    Ok(lines(&answer.unwrap_or_default()).map(|name| OsStr::from_bytes(name).into()).collect())
}

/// Slurm shows a script to its owner alone.
pub fn script(config: &Config, job: u32) -> Result<Vec<u8>> {
    let arguments = ["write", "batch_script", &job.to_string(), "-"];
    match ask(config, "scontrol", &arguments)? {
        // Some releases report a failure with status 0.
        Some(script) if script.is_empty() => {
            Err(Problem::new(format!("scontrol did not show the script of job {job}")))
        }
        script => Ok(script.unwrap_or_default()),
    }
}

/// Each job's command line, where Slurm shows it. Newer releases leave arguments out of `Command`.
pub fn submit_lines(config: &Config) -> Result<HashMap<u32, Vec<u8>>> {
    let answer = ask(config, "scontrol", &["--all", "show", "job"])?.unwrap_or_default();
    let mut lines: HashMap<u32, Vec<u8>> = HashMap::new();
    let mut job = None;
    for line in answer.split(|&byte| byte == b'\n') {
        if let Some(rest) = line.strip_prefix(b"JobId=") {
            job = String::from_utf8_lossy(rest).split(' ').next().and_then(|id| id.parse().ok());
        } else if let Some((job, text)) = job.zip(line.trim_ascii().strip_prefix(b"SubmitLine=")) {
            lines.entry(job).or_default().extend([text, b"\n"].concat());
        }
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ended_jobs_are_left_out() {
        let job = |id, state| format!("{id}|{state}|5|9|N/A|1|a\nb|/w|(null)|/o|/e|(null)|\n");
        let answer = [job(1, "COMPLETED"), job(2, "SUSPENDED"), job(3, "NEW_STATE")].concat();
        let jobs = parse(answer.as_bytes(), "|").unwrap();
        assert_eq!(jobs.iter().map(|job| job.id).collect::<Vec<_>>(), [2, 3]);
        assert_eq!((&*jobs[0].name, jobs[0].array), ("a\nb".as_ref(), None));
    }

    #[test]
    fn an_answer_that_is_cut_short_is_not_an_empty_queue() {
        assert!(parse(b"", "|").unwrap().is_empty());
        assert!(parse(b"1|RUNNING|5|", "|").is_none());
        assert!(parse(b"no such option\n", "|").is_none());
    }
}
