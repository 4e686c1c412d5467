//! Tells the user of their results in the job's log, once the job itself is gone.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::User;
use serde::{Deserialize, Serialize};

use super::conflicts;
use super::paths::{real_path, unfinished_of_run};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_site::config::{self, Config};
use sstage_site::request::{JobNames, Output};
use sstage_slurm::{JobInfo, controller};
use sstage_state::Record;
use sstage_sys::Unprivileged;
use sstage_worker::{Timeouts, Unshared, Work, WorkerContext};

const TIMEOUT: Duration = Duration::from_secs(3);
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(20);
/// How often in a row a fault of a node in staging requeues a job that resumes.
pub const MAX_REQUEUES: u32 = 3;
/// The names of the notes on such faults begin so.
const FAULT: &str = "fault.";
const MAX_NOTES: usize = 100;
const MAX_NOTE_BYTES: u64 = 16 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct JobLog {
    pub job: JobInfo,
    pub path: Option<Bytes>,
}

/// Each has a worker to itself, so that a volume which hangs costs only that one.
#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "there is only ever one")]
enum Action {
    Append {
        message: String,
        for_later_runs: bool,
    },
    AppendAtHome(String),
    ReadNotes,
    FindConflicts(Vec<Output>),
    Requeue {
        #[serde(with = "config::as_text")]
        config: Config,
        names: Option<JobNames>,
        note: String,
    },
    ForgetFaults,
}

#[derive(Serialize, Deserialize)]
pub struct UseJobLog(JobLog, Action);

impl Work for UseJobLog {
    /// What was read or found.
    type Output = Vec<String>;

    fn doing(&self) -> String {
        "using the job's log".into()
    }

    fn run(self, _: &WorkerContext) -> Result<Vec<String>> {
        let Self(log, action) = self;
        match action {
            Action::Append { message, for_later_runs } => log.append(&message, for_later_runs)?,
            Action::AppendAtHome(message) => log.append_at_home(&message)?,
            Action::ReadNotes => return Ok(log.read_notes()),
            Action::FindConflicts(outputs) => return Ok(log.find_conflicts(&outputs)),
            Action::Requeue { config, names, note } => {
                return log.note_and_requeue(&config, names, &note);
            }
            Action::ForgetFaults => log.remove_notes(|name| name.starts_with(FAULT)),
        }
        Ok(Vec::new())
    }
}

impl JobLog {
    pub fn of(record: &Record) -> Self {
        Self { job: record.job.clone(), path: record.log.clone() }
    }

    /// Appends to the log. If there is none, or it is full or hangs, `slurm-JOB.out` takes its
    /// place: beside it, or else in the user's home.
    pub fn tell(&self, message: &str) {
        self.tell_runs(message, false);
    }

    /// Slurm empties the log when a requeued job starts, so a copy waits beside it for that run.
    /// False if the user was not told at all.
    pub fn tell_later_runs_too(&self, message: &str) -> bool {
        self.tell_runs(message, true)
    }

    /// What earlier runs of the job kept and nobody has fetched, and where their conflicts lie.
    pub fn of_earlier_runs(&self, outputs: &[Output]) -> Vec<String> {
        let actions = [Action::ReadNotes, Action::FindConflicts(outputs.into())];
        let actions = actions.into_iter().filter(|_| self.job.restarts > 0);
        actions.flat_map(|action| self.as_owner(action).unwrap_or_default()).collect()
    }

    /// For when this run's results have been fetched.
    pub fn withdraw(&self, _: Unprivileged) {
        self.remove_notes(|name| name == self.note_name());
    }

    /// As [`JobLog::tell`], for a process that is the user already.
    pub fn tell_as_owner(&self, message: &str, _: Unprivileged) {
        self.append(message, false).unwrap_or_else(|problem| log::info!("{problem}"));
    }

    /// Requeues the job as its owner, and leaves `note` for the next run's log. Those notes also
    /// count the runs in a row that a fault has ended. False if there are too many.
    pub fn requeue(&self, config: &Config, names: Option<JobNames>, note: &str) -> Result<bool> {
        let action = Action::Requeue { config: config.clone(), names, note: note.into() };
        let (work, timeouts) =
            (UseJobLog(self.clone(), action), Timeouts::total(2 * REQUEUE_TIMEOUT));
        sstage_worker::run(&self.job.owner()?, work, timeouts, &mut Unshared)
            .map(|done| !done.is_empty())
    }

    /// For a run whose staging has worked.
    pub fn forget_faults(&self) {
        if self.job.restarts > 0 {
            let _ = self.as_owner(Action::ForgetFaults);
        }
    }

    fn note_and_requeue(
        &self,
        config: &Config,
        names: Option<JobNames>,
        note: &str,
    ) -> Result<Vec<String>> {
        let (own, notes) =
            (format!("{FAULT}{}", self.job.restarts), self.notes().unwrap_or_default());
        let earlier =
            self.note_names().into_iter().filter(|name| name.starts_with(FAULT) && *name != own);
        if earlier.count() >= MAX_REQUEUES as usize {
            return Ok(Vec::new());
        }
        let noted = fs::create_dir_all(&notes).and_then(|()| append(&notes.join(&own), note, true));
        // With nowhere to count, any earlier run may have ended so.
        if noted.is_err() && self.job.restarts >= MAX_REQUEUES {
            return Ok(Vec::new());
        }
        // The id of an array's last task also stands for the whole array.
        let task = names.and_then(|names| names.array_job.zip(names.array_task));
        let id = task.map_or(self.job.id.to_string(), |(array, task)| format!("{array}_{task}"));
        let has_left = || {
            let job = controller::look_up(config, self.job.id, REQUEUE_TIMEOUT);
            job.is_ok_and(|job| job.is_some_and(|job| job.restarts > self.job.restarts))
        };
        match controller::requeue(config, &id, REQUEUE_TIMEOUT) {
            // Another of the job's nodes may have been first.
            Err(problem) if !has_left() => {
                self.remove_notes(|name| name == own);
                Err(problem)
            }
            _ => Ok(vec![id]),
        }
    }

    fn note_names(&self) -> Vec<String> {
        let entries = self.notes().and_then(|notes| notes.read_dir().ok()).into_iter().flatten();
        let mut names: Vec<String> =
            entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    fn remove_notes(&self, goes: impl Fn(&str) -> bool) {
        let Some(notes) = self.notes() else { return };
        for name in self.note_names().iter().filter(|name| goes(name)) {
            let _ = fs::remove_file(notes.join(name));
        }
        let _ = fs::remove_dir(notes);
    }

    fn tell_runs(&self, message: &str, for_later_runs: bool) -> bool {
        let told = self.as_owner(Action::Append { message: message.into(), for_later_runs });
        let told = told.or_else(|problem| {
            log::info!("the user was not told in the job's log: {problem}");
            self.as_owner(Action::AppendAtHome(message.into()))
        });
        told.inspect_err(|problem| log::warn!("the user was not told at all: {problem}")).is_ok()
    }

    fn as_owner(&self, action: Action) -> Result<Vec<String>> {
        let (owner, work) = (self.job.owner()?, UseJobLog(self.clone(), action));
        sstage_worker::run(&owner, work, Timeouts::total(TIMEOUT), &mut Unshared)
    }

    pub fn append(&self, message: &str, for_later_runs: bool) -> Result<()> {
        let log =
            Path::new(self.path.as_deref().ok_or_else(|| Problem::new("the job has no log"))?);
        let beside = |_| append(&log.with_file_name(self.default_name()), message, true);
        append(log, message, false).or_else(beside).on("write", log)?;
        if let Some(notes) = self.notes().filter(|_| for_later_runs) {
            let noted = fs::create_dir_all(&notes)
                .and_then(|()| append(&notes.join(self.note_name()), message, true));
            noted.on("write beside", log).unwrap_or_else(|problem| log::info!("{problem}"));
        }
        Ok(())
    }

    pub fn append_at_home(&self, message: &str) -> Result<()> {
        let user = User::from_uid(self.job.uid.into()).doing("find the user's home")?;
        let file =
            user.ok_or_else(|| Problem::new("the user has no home"))?.dir.join(self.default_name());
        append(&file, message, true).on("write", &file)
    }

    fn read_notes(&self) -> Vec<String> {
        let read = |name: String| {
            let file = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(self.notes()?.join(name));
            io::read_to_string(file.ok()?.take(MAX_NOTE_BYTES)).ok()
        };
        self.note_names().into_iter().take(MAX_NOTES).filter_map(read).collect()
    }

    fn find_conflicts(&self, outputs: &[Output]) -> Vec<String> {
        let of_job =
            |output: &Output| conflicts::of_job(output, &real_path(&output.dest), self.job.id);
        let places: BTreeSet<PathBuf> = outputs.iter().map(of_job).collect();
        let tell = |place: &PathBuf| {
            let cause = format!(
                "files of an earlier run whose names were taken by other files are in {}",
                shown(place)
            );
            Problem::new(cause).as_warning()
        };
        let unfinished = outputs.iter().filter(|output| output.has_saves()).filter_map(|output| {
            let place = unfinished_of_run(
                &real_path(&output.dest),
                self.job.id,
                self.job.restarts.checked_sub(1)?,
            );
            let cause =
                format!("the saves that the last run did not finish are in {}", shown(&place));
            place.is_dir().then(|| Problem::new(cause).as_warning())
        });
        places.iter().filter(|place| place.is_dir()).map(tell).chain(unfinished).collect()
    }

    fn default_name(&self) -> String {
        format!("slurm-{}.out", self.job.id)
    }

    fn notes(&self) -> Option<PathBuf> {
        Some(
            Path::new(self.path.as_deref()?)
                .with_file_name(format!(".sstage-{}-kept", self.job.id)),
        )
    }

    fn note_name(&self) -> String {
        format!("{}.{}", self.job.restarts, self.job.node.to_string_lossy())
    }
}

fn append(path: &Path, message: &str, may_create: bool) -> io::Result<()> {
    let mut options = File::options();
    let mut file =
        options.append(true).create(may_create).custom_flags(libc::O_NONBLOCK).open(path)?;
    file.write_all(format!("{message}\n").as_bytes())?;
    // A network file system reports a full quota only now.
    Ok(nix::unistd::close(file)?)
}
