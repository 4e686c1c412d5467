//! One job's directory of state.

use std::os::unix::fs::{MetadataExt, symlink};
use std::time::SystemTime;

use super::{Dir, Node, Record, boot_id};
use sstage_base::message::{Context, Problem, Result};
use sstage_base::stored::Bytes;
use sstage_site::request::Request;
use sstage_slurm::JobInfo;

const RECORD: &str = "job.json";
/// A link to the job's scratch root, for when the record is damaged and the config names another.
const ROOT_LINK: &str = "scratch-root";

pub struct Job {
    pub id: u32,
    pub dir: Dir,
}

impl Job {
    pub fn record(&self) -> Result<Record> {
        self.dir
            .read(RECORD)?
            .ok_or_else(|| Problem::new(format!("job {} has no record here", self.id)))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.dir.write(RECORD, record)
    }

    /// Notes what later steps and the epilog must know of `request`.
    pub fn note(
        &self,
        record: &mut Record,
        info: &JobInfo,
        request: &Request,
        step_nodes: &str,
    ) -> Result<()> {
        let before = record.clone();
        record.add(info, request, step_nodes)?;
        if *record == before { Ok(()) } else { self.save(record) }
    }

    /// Guards the record and the list of copies.
    pub fn lock(&self) -> Result<super::Lock> {
        self.dir.lock("lock")
    }

    /// Tells the job's copies to stop.
    pub fn mark_ending(&self) -> Result<()> {
        self.dir.mark("ending")
    }

    pub fn is_ending(&self) -> bool {
        self.dir.has("ending") || self.dir.about().is_ok_and(|about| about.nlink() == 0)
    }
}

impl Node {
    /// Records the job, unless that is done. Its group can read the record, for `sstage status`.
    pub fn register(&self, info: &JobInfo) -> Result<(Job, Record)> {
        let _lock = self.lock()?;
        if let Some(job) = self.job(info.id)? {
            let record = self.record_or_rebuild(&job, Some(info))?;
            return Ok((job, record));
        }
        let mut record = self.new_record(info.clone())?;
        for other in self.jobs()?.iter().filter_map(|job| job.record().ok()) {
            if other.job.uid == info.uid && other.boot == record.boot {
                record.user_busy_since = record.user_busy_since.min(other.user_busy_since);
            }
        }
        self.add_job(&record).map(|job| (job, record))
    }

    pub fn add_job(&self, record: &Record) -> Result<Job> {
        let JobInfo { id, gid, .. } = record.job;
        let job = Job {
            id,
            dir: self.state.ensure("jobs", 0o755)?.make(&id.to_string(), 0, gid, 0o750)?,
        };
        symlink(&record.scratch_root, job.dir.entry(ROOT_LINK)).on("write in", &job.dir.path)?;
        job.save(record).map(|()| job)
    }

    /// Removes the job's state in one step. The caller holds the node's lock.
    pub fn forget(&self, job: &Job) -> Result<()> {
        let jobs = self.state.child("jobs")?;
        let identity = |about: std::fs::Metadata| about.ino();
        // After a requeue, the name may be that of the job's next run.
        if jobs.about_entry(job.id.to_string()).map(identity) != Some(identity(job.dir.about()?)) {
            return Ok(());
        }
        let gone = jobs.entry("gone");
        let _ = std::fs::remove_dir_all(&gone);
        std::fs::rename(jobs.entry(job.id.to_string()), &gone)
            .and_then(|()| std::fs::remove_dir_all(&gone))
            .on("remove", &job.dir.path)
    }

    /// The record, or if it cannot be read, one made from what is left.
    pub fn record_or_rebuild(&self, job: &Job, info: Option<&JobInfo>) -> Result<Record> {
        job.record().or_else(|problem| {
            log::warn!("{problem}; going by the job's directories");
            let linked = job.dir.entry(ROOT_LINK).read_link();
            let scratch_root = linked.unwrap_or_else(|_| self.config.scratch.root.to_path_buf());
            let scratch = scratch_root.join(job.id.to_string()).symlink_metadata().ok();
            let scratch = scratch
                .filter(|found| found.is_dir() && info.is_none_or(|job| job.uid == found.uid()));
            let guessed = JobInfo {
                id: job.id,
                uid: scratch.as_ref().map_or(0, MetadataExt::uid),
                gid: job.dir.about()?.gid(),
                node: Bytes(nix::unistd::gethostname().unwrap_or_default()),
                several_nodes: true,
                ..JobInfo::default()
            };
            let record = self.new_record(info.cloned().unwrap_or(guessed))?;
            let scratch_inode = scratch.map(|found| found.ino());
            Ok(Record { scratch_root, scratch_inode, rebuilt: true, ..record })
        })
    }

    pub fn new_record(&self, job: JobInfo) -> Result<Record> {
        let now = SystemTime::now();
        Ok(Record {
            job,
            boot: boot_id()?,
            began: now,
            user_busy_since: now,
            scratch_root: self.config.scratch.root.to_path_buf(),
            scratch_inode: None,
            request: None,
            outputs: Vec::new(),
            log: None,
            rebuilt: false,
            umask: None,
            names: None,
            no_tmp: false,
        })
    }
}
