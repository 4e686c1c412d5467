//! Results that could not be copied out. They stay on the node, for their owner to fetch.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::results::Unfinished;
use crate::Scratch;
use crate::stage_out::RunInfo;
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, quoted, shown};
use sstage_base::stored::{self, Bytes, Format};
use sstage_site::request::{Output, TMP_DIR};
use sstage_slurm::{JobInfo, short_host_name};
use sstage_state::{Dir, Node, Record, absent_is_none};
use sstage_sys::path_of;

const NOTE: &str = "note.json";
const LONGEST_FETCH: Duration = Duration::from_secs(24 * 3600);

/// Why results were kept. It lies with the node's state, as scratch may be full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub node: Bytes,
    pub until: SystemTime,
    pub reason: Problem,
    /// The entries that did not get home. With none, they are not known.
    pub outputs: Vec<Output>,
    /// One of them names nothing that is there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_source: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunInfo>,
}

impl Format for Note {
    const NAME: &str = "note on kept results";
    const VERSION: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    /// `JOB.N`, where N counts the runs of that job whose results are kept.
    pub name: String,
    pub uid: u32,
    #[serde(with = "stored::path")]
    pub path: PathBuf,
    pub note: Note,
}

impl Kept {
    pub fn keep(
        node: &Node,
        scratch: &Scratch,
        run: &RunInfo,
        unfinished: Unfinished,
    ) -> Result<Self> {
        let (Unfinished { reason, outputs, lacks_source }, job) = (unfinished, &run.job);
        let (id, parent) = (job.id, scratch.kept()?);
        let name = (0..)
            .map(|run| format!("{id}.{run}"))
            .find(|name| !parent.has(name))
            .unwrap_or_default();
        let until = SystemTime::now() + node.config.scratch.keep_failed.0;
        let note = Note {
            node: job.node.clone(),
            until,
            reason,
            outputs,
            lacks_source,
            run: Some(run.clone()),
        };
        let noted = node.state.ensure("kept", 0o755).and_then(|notes| {
            let _ = fs::remove_dir_all(notes.entry(&name));
            notes.make_for(&name, job.uid, job.gid)?.write(NOTE, &note)
        });
        noted.unwrap_or_else(|problem| log::warn!("{problem}"));
        sstage_sys::rename_new(&scratch.root, id.to_string(), &parent, &name)
            .on("keep", scratch.root.path.join(id.to_string()))?;
        let kept = Self { path: parent.path.join(&name), name, uid: job.uid, note };
        log::error!("{}", kept.problem());
        Ok(kept)
    }

    pub fn all(node: &Node, scratch: &Scratch) -> Result<Vec<Self>> {
        let parent = scratch.kept()?;
        let describe = |name: String| {
            let about = parent.about_entry(&name)?;
            let note = node.state.child("kept").and_then(|notes| notes.child(&name)?.read(NOTE));
            let note = note.ok().flatten().unwrap_or_else(|| Note {
                node: Bytes(short_host_name()),
                // The rename set this time.
                until: SystemTime::UNIX_EPOCH
                    + Duration::from_secs(about.ctime().max(0) as u64)
                    + node.config.scratch.keep_failed.0,
                reason: Problem::new("the results were not copied out"),
                outputs: Vec::new(),
                lacks_source: false,
                run: None,
            });
            // In a scratch root that all may write to, the user may have swapped the directory.
            let uid = note.run.as_ref().map_or(about.uid(), |run| run.job.uid);
            Some(Self { uid, path: parent.path.join(&name), name, note })
        };
        Ok(parent.names()?.into_iter().filter_map(describe).collect())
    }

    pub fn job(&self) -> Option<JobId> {
        self.name.split_once('.')?.0.parse().ok()
    }

    pub fn discard(&self, node: &Node, scratch: &Scratch) -> Result<()> {
        scratch.discard(scratch.kept()?, &self.name)?;
        let note = node.state.entry("kept").join(&self.name);
        absent_is_none(fs::remove_dir_all(note).doing("remove the note on kept results")).map(drop)
    }

    /// Those that `uid` has yet to fetch. For root, everybody's.
    pub fn waiting_for(uid: u32, node: &Node, scratch: &Scratch) -> Result<Vec<Self>> {
        let mut all = Self::all(node, scratch)?;
        all.retain(|kept| (uid == 0 || kept.uid == uid) && !kept.is_fetched());
        Ok(all)
    }

    /// The name by which the owner says that the directory may go.
    pub(super) fn fetched_mark(&self) -> String {
        format!(".sstage-fetched-{}", self.name)
    }

    pub fn is_fetched(&self) -> bool {
        self.is_dir() && self.path.join(self.fetched_mark()).symlink_metadata().is_ok()
    }

    /// A fetch that is under way may finish, unless it takes so long that it only holds the disk.
    pub fn has_expired(&self) -> bool {
        let is_being_fetched = || {
            self.is_dir() && File::open(&self.path).is_ok_and(|dir| dir.try_lock_shared().is_err())
        };
        self.note.until.elapsed().is_ok_and(|past| past > LONGEST_FETCH || !is_being_fetched())
    }

    /// Its owner may have put a link in its place just before it was moved.
    fn is_dir(&self) -> bool {
        self.path.symlink_metadata().is_ok_and(|about| about.is_dir())
    }

    /// A note that is lost, or that an earlier release wrote, leaves the directory to go by.
    pub fn run(&self) -> Result<RunInfo> {
        if let Some(run) = &self.note.run {
            return Ok(run.clone());
        }
        let about = self.path.symlink_metadata().on("read", &self.path)?;
        let (id, node) = (self.job().unwrap_or_default(), self.note.node.clone());
        let job = JobInfo { id, uid: self.uid, gid: about.gid(), node, ..JobInfo::default() };
        let began = about.created().unwrap_or(SystemTime::UNIX_EPOCH);
        Ok(RunInfo::new(job, began))
    }

    /// What happened, where the results are, and how to fetch them.
    pub fn problem(&self) -> Problem {
        let Note { node, until, reason, .. } = &self.note;
        let until = humantime::format_rfc3339_seconds(*until);
        let (node, path) = (shown(&**node), shown(&self.path));
        let cause = format!("{reason}; the results stay on {node} in {path} until {until}");
        self.with_hint(Problem::new(cause), self.needs_dest())
    }

    pub(super) fn needs_dest(&self) -> bool {
        self.note.lacks_source || self.note.outputs.is_empty()
    }

    pub(super) fn with_hint(&self, problem: Problem, needs_dest: bool) -> Problem {
        let first = match needs_dest {
            true => "to get all that is there, go to a directory on shared storage",
            false => "mend the cause, or put another DEST after the job's number",
        };
        let job = self.note.run.as_ref().map(|run| &run.job);
        let others = job.filter(|job| job.several_nodes && !job.nodes.is_empty());
        let others =
            others.map(|job| format!(" (--nodes {} serves all its nodes)", quoted(&job.nodes)));
        let command = self.fetch_command(needs_dest);
        problem.hint(format!("{first}{}, then run: {command}", others.unwrap_or_default()))
    }

    /// It names the node, since Slurm soon forgets a job.
    pub fn fetch_command(&self, needs_dest: bool) -> String {
        let job = self.job().unwrap_or_default();
        let dest = if needs_dest { format!(" job-{job}") } else { String::new() };
        format!("sstage fetch {job}{dest} --nodes {}", quoted(&*self.note.node))
    }
}

/// Whether there is more than temporary files. When that cannot be told, there is.
pub fn holds_anything(job_dir: &Dir, record: &Record) -> bool {
    let tmp_counts = record.outputs.iter().any(|output| output.reaches_tmp());
    let is_tmp = |entry: std::io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name() == TMP_DIR)
    };
    tmp_counts || !fs::read_dir(path_of(job_dir)).is_ok_and(|mut entries| entries.all(is_tmp))
}
