//! A hidden directory beside DEST, in which a job's nodes leave word for each other.
//!
//! | Name | Meaning |
//! |---|---|
//! | `busy.NODE` | The node is copying. |
//! | `has.ENTRY`, `lacks.ENTRY.NODE` | Some node has that entry's SRC, or this one has not. |
//! | `lacked.ENTRY.NODE` | It had not when it ran `sstage sync`. |
//! | `unstaged` | Staging failed on some node, before any of the job's tasks had run there. |
//! | `done.COUNT.NODE` | Its epilog is over, and it knows of COUNT nodes that take part. |
//! | `claims/` | See [`super::claims`]. |
//!
//! No node waits for another in order to copy. The last to leave removes the directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::{AccessFlags, access};

use super::volume::Volume;
use super::{Caller, Outcome, private};
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored;
use sstage_files::remove;
use sstage_site::request::Output;
use sstage_slurm::JobInfo;

/// How long a node that never saw the job looks for the others' directory.
const SEARCH: Duration = Duration::from_secs(10);
/// The directories of this many earlier runs are removed too. A dead node leaves one behind.
const EARLIER_RUNS: u32 = 16;

const UNSTAGED: &str = "unstaged";

pub struct Peers<'a> {
    job: &'a JobInfo,
    caller: Caller,
    volume: Volume,
    /// The DEST that it serves.
    dest: PathBuf,
    /// `None` for the fetches of all runs.
    restarts: Option<u32>,
    dir: PathBuf,
    /// How many nodes will come, or 0 if that is not known.
    count: usize,
}

impl<'a> Peers<'a> {
    pub fn join(
        job: &'a JobInfo,
        caller: Caller,
        (volume, dest): (Volume, &Path),
        count: usize,
    ) -> Result<Self> {
        let restarts = match caller {
            Caller::EpilogWithoutProlog if job.restarts > 0 => find_run(job, &volume, dest)?,
            _ => job.restarts,
        };
        Self { count, ..Self::of_run(job, caller, (volume, dest), Some(restarts)) }.make()
    }

    pub fn join_fetchers(job: &'a JobInfo, dest: &Path) -> Result<Self> {
        Self::of_run(job, Caller::Fetch, (Volume::Files, dest), None).make()
    }

    fn of_run(
        job: &'a JobInfo,
        caller: Caller,
        (volume, dest): (Volume, &Path),
        restarts: Option<u32>,
    ) -> Self {
        let dir = directory(job, restarts, &volume, dest);
        Self { job, caller, volume, dest: dest.into(), restarts, dir, count: 0 }
    }

    fn make(self) -> Result<Self> {
        if self.volume.bucket().is_some() {
            return self.mark(&self.own("busy")).map(|()| self);
        } else if let Some(parent) = self.dest.parent() {
            fs::create_dir_all(parent).on("make", parent)?;
        }
        self.enter().on("write beside", &self.dest).map(|()| self)
    }

    /// Also for a node that finds the directory gone: a fetch removes it when nobody is busy.
    pub fn enter(&self) -> io::Result<()> {
        private::make_dir(&self.dir)?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(self.claims())?;
        self.touch(&self.own("busy"))
    }

    pub fn claims(&self) -> PathBuf {
        self.dir.join("claims")
    }

    fn own(&self, word: &str) -> String {
        format!("{word}.{}", self.job.node.to_string_lossy())
    }

    fn mark(&self, name: &str) -> Result<()> {
        match self.volume {
            Volume::Files => self.touch(name).on("write in", &self.dir),
            // Stores limit how often one key is written, and every node may have the same to say.
            Volume::Bucket(_) if self.volume.look_at(&self.dir.join(name))?.is_some() => Ok(()),
            Volume::Bucket(_) => self.volume.put(&self.dir.join(name), ""),
        }
    }

    fn touch(&self, name: &str) -> io::Result<()> {
        File::options().append(true).create(true).open(self.dir.join(name)).map(drop)
    }

    /// Listing the directory also makes an NFS client ask its server again.
    fn marks(&self) -> Result<Vec<String>> {
        let names = self.volume.names(&self.dir)?;
        Ok(names.iter().map(|name| name.to_string_lossy().into_owned()).collect())
    }

    fn lacks(&self) -> &'static str {
        if self.caller == Caller::Sync { "lacked" } else { "lacks" }
    }

    pub fn announce_failed_staging(&self) {
        let _ = self.mark(UNSTAGED);
    }

    /// If this fails, the others are left unsure, and keep what they have.
    pub fn announce(&self, output: &Output, has_source: bool) {
        let entry = output.entry.as_deref().unwrap_or_default();
        let lacks = self.own(&format!("{}.{entry}", self.lacks()));
        self.mark(&if has_source { format!("has.{entry}") } else { lacks })
            .unwrap_or_else(|problem| log::warn!("{problem}"));
    }

    /// For an entry whose SRC this node lacks.
    pub fn who_has(&self, output: &Output, has_no_task: bool, deadline: Instant) -> Outcome {
        let (entry, began) = (output.entry.as_deref().unwrap_or_default(), Instant::now());
        let (has, lacks) = (format!("has.{entry}"), format!("{}.{entry}.", self.lacks()));
        let nodes = self.job.nodes_with(output);
        while let Ok(marks) = self.marks()
            && !marks.is_empty()
        {
            let lacking: std::collections::HashSet<&str> =
                marks.iter().filter_map(|mark| mark.strip_prefix(&lacks)).collect();
            let is_nowhere =
                !nodes.is_empty() && nodes.iter().all(|node| lacking.contains(&**node));
            let is_late = Instant::now() >= deadline;
            if marks.contains(&has) {
                return Outcome::Elsewhere;
            } else if has_no_task && marks.iter().any(|mark| mark == UNSTAGED) {
                return Outcome::NeverStarted;
            // A node's word may be from an earlier sync, so it gets time to take that back.
            } else if is_nowhere && (is_late || self.caller != Caller::Sync) {
                return Outcome::Nowhere;
            } else if is_late {
                break;
            }
            pause(began);
        }
        Outcome::Unheard
    }

    pub fn leave(self) {
        let counts = |marks: &[String]| -> Vec<usize> {
            let count = |mark: &String| mark.strip_prefix("done.")?.split('.').next()?.parse().ok();
            marks.iter().filter_map(count).collect()
        };
        let leave = || -> Result<bool> {
            if self.caller == Caller::Sync {
                return self.volume.remove_file(&self.dir.join(self.own("busy"))).map(|()| false);
            }
            // A fetch stands in for an epilog that was killed, if the others still expect that.
            if !self.caller.is_fetch() || !counts(&self.marks()?).is_empty() {
                self.mark(&self.own(&format!("done.{}", self.count)))?;
            }
            self.volume.remove_file(&self.dir.join(self.own("busy")))?;
            let marks = self.marks()?;
            let done = counts(&marks);
            let all_came = done.iter().max().is_none_or(|most| (1..=done.len()).contains(most));
            Ok(all_came && !marks.iter().any(|mark| mark.starts_with("busy.")))
        };
        if leave().unwrap_or(false) {
            self.remove(&self.dir);
            let this_run = self.restarts.unwrap_or(0);
            for run in this_run.saturating_sub(EARLIER_RUNS)..this_run {
                self.remove(&self.dir.with_file_name(name(self.job, Some(run), &self.dest)));
            }
        }
    }

    /// Of several nodes that find themselves the last, the one whose rename works does it.
    fn remove(&self, dir: &Path) {
        if self.volume.bucket().is_some() {
            return self.volume.remove(dir).unwrap_or_else(|problem| log::warn!("{problem}"));
        }
        let gone = dir.with_extension(self.own("gone"));
        if let (Ok(()), Some(parent), Some(name)) =
            (fs::rename(dir, &gone), gone.parent(), gone.file_name())
        {
            let removed = super::paths::open_parent(parent)
                .and_then(|parent| remove::tree(parent.as_fd(), name));
            removed.map(drop).unwrap_or_else(|problem| log::warn!("{problem}"));
        }
    }
}

fn name(job: &JobInfo, restarts: Option<u32>, dest: &Path) -> String {
    let dest = stored::digest(dest.file_name().unwrap_or(OsStr::new("")));
    let run = restarts.map_or("fetch".into(), |count| count.to_string());
    format!(".sstage-{}-{run}-{dest:.8}", job.het_job.unwrap_or(job.id))
}

/// Whether nothing can be made beside `dest`, as beside a home directory or a mount point.
pub fn has_no_place_beside(dest: &Path) -> bool {
    let parent = dest.parent().unwrap_or(dest);
    dest.metadata().is_ok_and(|inside| {
        inside.is_dir()
            && (access(parent, AccessFlags::W_OK).is_err()
                || parent.metadata().is_ok_and(|outside| outside.dev() != inside.dev()))
    })
}

fn directory(job: &JobInfo, restarts: Option<u32>, volume: &Volume, dest: &Path) -> PathBuf {
    let place = match volume {
        Volume::Bucket(bucket) => &bucket.home,
        Volume::Files if has_no_place_beside(dest) => dest,
        Volume::Files => dest.parent().unwrap_or(dest),
    };
    place.join(name(job, restarts, dest))
}

/// After a requeue, Slurm may give an epilog the restart count of the run that is still to come.
fn find_run(job: &JobInfo, volume: &Volume, dest: &Path) -> Result<u32> {
    let began = Instant::now();
    while began.elapsed() < SEARCH {
        let exists = |restarts: &u32| {
            volume
                .names(&directory(job, Some(*restarts), volume, dest))
                .is_ok_and(|names| !names.is_empty())
        };
        if let Some(restarts) = [job.restarts, job.restarts - 1].into_iter().find(exists) {
            return Ok(restarts);
        }
        pause(began);
    }
    Err(Problem::new("no other node has begun to copy results out"))
}

/// It grows quickly, as a thousand nodes may be looking at one directory.
pub fn pause(began: Instant) {
    // Each such wait has an end of its own, so it is no stall.
    sstage_files::walk::note_step();
    let pause = began.elapsed() / 3;
    std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_secs(2)));
}
