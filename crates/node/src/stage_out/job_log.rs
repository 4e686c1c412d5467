//! Tells the user of their results in the job's log, once the job itself is gone.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::User;

use super::{conflicts, real_path};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_site::request::Output;
use sstage_slurm::JobInfo;
use sstage_sys::{Owner, Unprivileged, process};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_NOTES: usize = 100;
const MAX_NOTE_BYTES: u64 = 16 << 10;

pub struct JobLog<'a> {
    job: &'a JobInfo,
    path: Option<&'a Path>,
}

impl<'a> JobLog<'a> {
    pub fn new(job: &'a JobInfo, path: Option<&'a Bytes>) -> Self {
        Self { job, path: path.map(|path| Path::new(&path.0)) }
    }

    /// Appends to the log. If there is none, or it is full or hangs, `slurm-JOB.out` stands in for
    /// it: beside it, or else in the user's home.
    pub fn tell(&self, message: &str) {
        self.tell_and(message, || Ok(()));
    }

    /// Slurm empties the log when a requeued job starts, so a copy waits beside it for that run.
    pub fn tell_later_runs_too(&self, message: &str) {
        self.tell_and(message, || {
            let Some(note) = self.note() else { return Ok(()) };
            note.parent().map_or(Ok(()), fs::create_dir_all)?;
            append(&note, message, true)
        });
    }

    fn tell_and(&self, message: &str, then: impl FnOnce() -> io::Result<()>) {
        let stand_in = format!("slurm-{}.out", self.job.id);
        let in_log = |_| {
            let log = self.path.ok_or_else(|| Problem::new("the job has no log"))?;
            let beside = |_| append(&log.with_file_name(&stand_in), message, true);
            append(log, message, false).or_else(beside).on("write", log)?;
            then().on("write beside", log).unwrap_or_else(|problem| log::info!("{problem}"));
            Ok(())
        };
        let at_home = |_| {
            let user = User::from_uid(self.job.uid.into()).doing("find the user's home")?;
            let file =
                user.ok_or_else(|| Problem::new("the user has no home"))?.dir.join(&stand_in);
            append(&file, message, true).on("write", &file)
        };
        let told = self.as_owner(in_log).or_else(|problem| {
            log::info!("the user was not told in the job's log: {problem}");
            self.as_owner(at_home)
        });
        told.unwrap_or_else(|problem| log::warn!("the user was not told at all: {problem}"));
    }

    /// What earlier runs of the job said of results that they kept, and that nobody has fetched.
    pub fn of_earlier_runs(&self) -> Vec<String> {
        let Some(notes) = self.notes().filter(|_| self.job.restarts > 0) else { return Vec::new() };
        let read = |entry: fs::DirEntry| {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(entry.path());
            io::read_to_string(file.ok()?.take(MAX_NOTE_BYTES)).ok()
        };
        let read_all = |_| {
            let entries = fs::read_dir(&notes).into_iter().flatten().flatten();
            Ok(entries.take(MAX_NOTES).filter_map(read).collect())
        };
        self.as_owner(read_all).unwrap_or_default()
    }

    /// Where earlier runs of the job put files that lost their names.
    pub fn conflicts_of_earlier_runs(&self, outputs: &[Output]) -> Vec<String> {
        if self.job.restarts == 0 || outputs.is_empty() {
            return Vec::new();
        }
        let look = |_| {
            let of_job =
                |output: &Output| conflicts::of_job(output, &real_path(&output.dest), self.job.id);
            let places: BTreeSet<PathBuf> = outputs.iter().map(of_job).collect();
            let tell = |place: &PathBuf| {
                let cause = format!(
                    "files of an earlier run that lost their names are in {}",
                    shown(place)
                );
                Problem::new(cause).as_warning()
            };
            Ok(places.iter().filter(|place| place.is_dir()).map(tell).collect())
        };
        self.as_owner(look).unwrap_or_default()
    }

    /// For when this run's results have been fetched.
    pub fn withdraw(&self, _: Unprivileged) {
        if let Some((note, notes)) = self.note().zip(self.notes()) {
            let _ = fs::remove_file(note).and_then(|()| fs::remove_dir(notes));
        }
    }

    fn notes(&self) -> Option<PathBuf> {
        Some(self.path?.with_file_name(format!(".sstage-{}-kept", self.job.id)))
    }

    fn note(&self) -> Option<PathBuf> {
        Some(self.notes()?.join(format!(
            "{}.{}",
            self.job.restarts,
            self.job.node.to_string_lossy()
        )))
    }

    fn as_owner<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        work: impl FnOnce(Unprivileged) -> Result<T>,
    ) -> Result<T> {
        process::as_user(&Owner::look_up(self.job.uid, self.job.gid)?, TIMEOUT, work)?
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
