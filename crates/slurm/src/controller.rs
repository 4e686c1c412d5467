//! Asks the controller about jobs, through squeue and scontrol. An answer that is not fully
//! understood is a failure, because callers delete the files of jobs that seem to be gone.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use regex::bytes::Regex;

use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_site::request::JobNames;
use sstage_sys::command;

const TIMEOUT: Duration = Duration::from_secs(60);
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

pub struct QueuedJob {
    pub state: String,
    /// A host list. While the job is COMPLETING it has only the nodes that have yet to finish.
    pub nodes: String,
    pub restarts: u32,
    pub names: JobNames,
}

/// A job that has not ended, with the fields in which it may name a path.
#[derive(Clone, Debug)]
pub struct LiveJob {
    pub id: JobId,
    pub uid: u32,
    /// The array's job id, and this task's index.
    pub array: Option<(JobId, u32)>,
    pub has_script: bool,
    pub name: OsString,
    pub work_dir: PathBuf,
    /// Its command, output files and comment.
    pub texts: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobPhase {
    Live,
    Completing,
    /// This includes a job that the controller has forgotten.
    Ended,
}

/// Returns `None` if the controller has forgotten the job. To spare the controller, nodes call
/// this only when nothing else can tell them.
pub fn look_up(config: &Config, id: JobId, timeout: Duration) -> Result<Option<QueuedJob>> {
    let failed: Explain = |_, why| {
        Problem::new(format!("squeue failed: {why}")).hint("try again when the controller answers")
    };
    let fields = ["JobId", "State", "NodeList", "RestartCnt", "ArrayJobId", "ArrayTaskId", "Name"];
    let Some(rows) = squeue(config, &[&format!("--jobs={id}")], fields, timeout, failed)? else {
        return Ok(None);
    };
    let own = row_of(id, &rows).and_then(|[_, state, nodes, restarts, array_job, task, name]| {
        let name = OsStr::from_bytes(name).into();
        Some(QueuedJob {
            state: String::from_utf8_lossy(state).into(),
            nodes: String::from_utf8_lossy(nodes).into(),
            restarts: number(restarts)?,
            names: JobNames {
                name,
                array_job: number(array_job).map(JobId),
                array_task: number(task),
            },
        })
    });
    own.map(Some).ok_or_else(|| failed("squeue", "it did not list the job"))
}

/// A job as `squeue` shows it to its user.
#[derive(Clone)]
pub struct ListedJob {
    pub id: JobId,
    /// Such as `42`, `42_7` or `42+1`.
    pub label: String,
    pub uid: u32,
    pub gid: u32,
    pub state: String,
    pub has_ended: bool,
    /// A host list.
    pub nodes: String,
    pub reason: String,
    pub name: String,
}

/// `selection` is `--jobs=ID` or `--user=UID`, so that the controller sends no other job.
pub fn list(config: &Config, selection: &str, timeout: Duration) -> Result<Vec<ListedJob>> {
    let fields =
        ["JobId", "JobArrayId", "UserId", "GroupId", "State", "NodeList", "Reason", "Name"];
    let rows = squeue(config, &[selection], fields, timeout, last_line)?.unwrap_or_default();
    let jobs = rows.into_iter().map(|row| {
        let (id, uid, gid) = (JobId(number(&row[0])?), number(&row[2])?, number(&row[3])?);
        let has_ended = has_ended(&row[4]);
        let [_, label, _, _, state, nodes, reason, name] =
            row.map(|value| String::from_utf8_lossy(&value).into_owned());
        Some(ListedJob {
            id,
            label: label.trim().into(),
            uid,
            gid,
            state,
            has_ended,
            nodes,
            reason,
            name,
        })
    });
    jobs.collect::<Option<_>>().ok_or_else(unreadable)
}

pub fn phase(config: &Config, id: JobId) -> Result<JobPhase> {
    let selection = ["--array", &format!("--jobs={id}")];
    let rows = squeue(config, &selection, ["JobId", "State"], TIMEOUT, last_line)?;
    Ok(match row_of(id, &rows.unwrap_or_default()) {
        Some([_, state]) if state == b"COMPLETING" => JobPhase::Completing,
        Some([_, state]) if !has_ended(state) => JobPhase::Live,
        _ => JobPhase::Ended,
    })
}

/// `job` is an id, or `ARRAY_TASK`. Slurm refuses a job that is no batch job, or has `--no-requeue`.
pub fn requeue(config: &Config, job: &str, timeout: Duration) -> Result<()> {
    let answer = run(config, "scontrol", &["requeue", job], timeout, last_line)?;
    answer.map(drop).ok_or_else(|| Problem::new("the controller has forgotten the job"))
}

/// Lists every user's live jobs, with one entry for each task of an array.
pub fn live_jobs(config: &Config) -> Result<Vec<LiveJob>> {
    let fields = [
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
    let rows = squeue(config, &["--array"], fields, TIMEOUT, last_line)?;
    rows.and_then(live_among).ok_or_else(unreadable)
}

fn live_among(rows: Vec<Row<12>>) -> Option<Vec<LiveJob>> {
    let live = rows.into_iter().filter(|[_, state, ..]| !has_ended(state));
    let jobs = live.map(|[id, _, uid, array, task, batch, name, work_dir, texts @ ..]| {
        Some(LiveJob {
            id: JobId(number(&id)?),
            uid: number(&uid)?,
            array: number(&array).map(JobId).zip(number(&task)),
            has_script: number(&batch)? != 0,
            name: OsStr::from_bytes(&name).into(),
            work_dir: OsStr::from_bytes(&work_dir).into(),
            texts: texts.into_iter().filter(|text| text != b"(null)").collect(),
        })
    });
    jobs.collect()
}

/// Slurm shows a script only to its owner.
pub fn batch_script(config: &Config, job: JobId) -> Result<Vec<u8>> {
    let arguments = ["write", "batch_script", &job.to_string(), "-"];
    match run(config, "scontrol", &arguments, TIMEOUT, last_line)? {
        // Some releases report a failure with status 0.
        Some(script) if script.is_empty() => {
            Err(Problem::new(format!("scontrol did not show the script of job {job}")))
        }
        script => Ok(script.unwrap_or_default()),
    }
}

/// Each job's command line, where Slurm shows it. Newer releases leave arguments out of `Command`.
pub fn submit_lines(config: &Config) -> Result<HashMap<JobId, Vec<u8>>> {
    let answer = run(config, "scontrol", &["--all", "show", "job"], TIMEOUT, last_line)?;
    let mut lines: HashMap<JobId, Vec<u8>> = HashMap::new();
    let mut job = None;
    for line in answer.unwrap_or_default().split(|&byte| byte == b'\n') {
        if let Some(rest) = line.strip_prefix(b"JobId=") {
            job = String::from_utf8_lossy(rest).split(' ').next().and_then(|id| id.parse().ok());
        } else if let Some((job, text)) = job.zip(line.trim_ascii().strip_prefix(b"SubmitLine=")) {
            lines.entry(job).or_default().extend([text, b"\n"].concat());
        }
    }
    Ok(lines)
}

/// One job's values, in the order of the fields that were asked for.
type Row<const N: usize> = [Vec<u8>; N];

/// Words the failure of a program, given its name and its standard error.
type Explain = fn(&str, &str) -> Problem;

/// Returns `None` if `selection` names a job that the controller has forgotten.
fn squeue<const N: usize>(
    config: &Config,
    selection: &[&str],
    fields: [&str; N],
    timeout: Duration,
    explain: Explain,
) -> Result<Option<Vec<Row<N>>>> {
    // A job's name or directory can hold any fixed separator, and newlines too.
    let separator = format!("|{:016x}|", RandomState::new().hash_one(0));
    let format = fields.map(|field| format!("{field}:0{separator}")).join(",");
    let arguments =
        [&["--noheader", "--all", "--states=all"], selection, &["--Format", &format]].concat();
    let listing = run(config, "squeue", &arguments, timeout, explain)?;
    listing.map(|listing| rows(&listing, &separator).ok_or_else(unreadable)).transpose()
}

/// Returns standard output, or `None` if the controller does not know the job in `arguments`.
fn run(
    config: &Config,
    program: &str,
    arguments: &[&str],
    timeout: Duration,
    explain: Explain,
) -> Result<Option<Vec<u8>>> {
    let output = command::run(config.slurm_command(program).args(arguments), &[], timeout)?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        stderr if stderr.contains("Invalid job id") => Ok(None),
        _ if output.status.success() => Ok(Some(output.stdout)),
        stderr => Err(explain(program, stderr)),
    }
}

fn rows<const N: usize>(listing: &[u8], separator: &str) -> Option<Vec<Row<N>>> {
    let mut values: Vec<_> = Regex::new(&regex::escape(separator)).ok()?.split(listing).collect();
    let is_whole = values.pop()?.trim_ascii().is_empty() && values.len().is_multiple_of(N);
    is_whole.then(|| values.chunks(N).map(|row| std::array::from_fn(|i| row[i].into())).collect())
}

/// The id of an array or a heterogeneous job also selects its other parts.
fn row_of<const N: usize>(id: JobId, rows: &[Row<N>]) -> Option<&Row<N>> {
    rows.iter().find(|row| number(&row[0]) == Some(id.0))
}

fn number(value: &[u8]) -> Option<u32> {
    str::from_utf8(value).ok()?.trim().parse().ok()
}

fn has_ended(state: &[u8]) -> bool {
    ENDED.iter().any(|ended| ended.as_bytes() == state)
}

fn last_line(program: &str, stderr: &str) -> Problem {
    let why = stderr.lines().last().unwrap_or("it gave no reason");
    Problem::new(format!("{program} failed: {why}"))
}

fn unreadable() -> Problem {
    Problem::new("squeue gave an answer that cannot be read")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(listing: &[u8]) -> Option<Vec<LiveJob>> {
        rows(listing, "|").and_then(live_among)
    }

    #[test]
    fn only_ended_jobs_are_left_out() {
        let job = |id, state| format!("{id}|{state}|5|9|N/A|1|a\nb|/w|(null)|/o|/e|(null)|\n");
        let answer = [job(1, "COMPLETED"), job(2, "SUSPENDED"), job(3, "NEW_STATE")].concat();
        let jobs = parse(answer.as_bytes()).unwrap();
        assert_eq!(jobs.iter().map(|job| job.id.0).collect::<Vec<_>>(), [2, 3]);
        assert_eq!((&*jobs[0].name, jobs[0].array), ("a\nb".as_ref(), None));
    }

    #[test]
    fn an_answer_that_is_cut_short_is_not_an_empty_queue() {
        assert!(parse(b"").unwrap().is_empty());
        assert!(parse(b"1|RUNNING|5|").is_none());
        assert!(parse(b"no such option\n").is_none());
    }

    #[test]
    fn a_job_is_found_among_the_other_tasks_of_its_array() {
        let rows = rows::<2>(b"71|RUNNING|\n7|COMPLETING|\n", "|").unwrap();
        assert_eq!(row_of(JobId(7), &rows).unwrap()[1], b"COMPLETING");
        assert_eq!(row_of(JobId(1), &rows), None);
    }
}
