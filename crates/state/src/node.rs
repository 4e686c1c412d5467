//! The node's directory of state, and the list of jobs in it.

use std::os::unix::fs::{MetadataExt, symlink};
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::dir::{Dir, Lock, absent_is_none};
use crate::job::{Job, ROOT_LINK};
use crate::record::Record;
use crate::run::boot_id;
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, ProblemKind, Result};
use sstage_base::stored::Bytes;
use sstage_site::config::{self, Config, LAST_GOOD_CONFIG, state_path};
use sstage_slurm::JobInfo;

/// Guards the list of jobs, the ledger and the cache's catalogue. It is held only briefly.
pub struct NodeLock(#[expect(dead_code, reason = "dropping it unlocks")] Lock);

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    pub state: Dir,
    #[serde(with = "config::as_text")]
    pub config: Config,
    /// Why the config file cannot be used. `config` is then the last one that could.
    pub config_fault: Option<Problem>,
}

impl Node {
    /// For root's helpers. A broken config does not stop them from cleaning up.
    pub fn for_hook() -> Result<Self> {
        let state = make_state()?;
        let (config, config_fault) = match load_and_remember(&state) {
            Ok(config) => (config, None),
            Err(fault) => (last_good_config(), Some(fault)),
        };
        Ok(Self { state, config, config_fault })
    }

    /// For commands. `None` if no job has run here.
    pub fn existing(config: Config) -> Result<Option<Self>> {
        let state = absent_is_none(Dir::open(&state_path()?))?;
        Ok(state.map(|state| Self { state, config, config_fault: None }))
    }

    pub fn lock(&self) -> Result<NodeLock> {
        self.state.lock("lock").map(NodeLock)
    }

    /// For a copy into scratch, which stops waiting when `job` ends.
    pub fn lock_for(&self, job: &Job) -> Result<NodeLock> {
        self.outwait(|| match self.lock() {
            Err(problem) if job.is_ending() => Err(problem.of_kind(ProblemKind::Interrupted)),
            lock => lock,
        })
    }

    /// Repeats `attempt` while it finds a lock held, up to `stall_timeout`. Unlike the prolog and
    /// the epilog, copies and tasks have time for a holder that is slow or suspended.
    pub fn outwait<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let (began, limit) = (Instant::now(), self.config.scratch.stall_timeout.0);
        loop {
            match attempt() {
                Err(problem)
                    if problem.has_kind(ProblemKind::Locked) && began.elapsed() < limit =>
                {
                    log::warn!("still waiting: {}", problem.cause);
                }
                outcome => return outcome,
            }
        }
    }

    pub fn try_lock(&self) -> Result<Option<NodeLock>> {
        Ok(self.state.try_lock("lock")?.map(NodeLock))
    }

    pub fn job(&self, id: JobId) -> Result<Option<Job>> {
        let dir =
            absent_is_none(self.state.child("jobs").and_then(|jobs| jobs.child(id.to_string())))?;
        Ok(dir.map(|dir| Job { id, dir }))
    }

    /// The jobs that the caller may see: for root, all.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        let Some(jobs) = absent_is_none(self.state.child("jobs"))? else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for id in jobs.numbers()?.into_iter().map(JobId) {
            match self.job(id) {
                Err(problem) if problem.is(nix::errno::Errno::EACCES) => {}
                job => found.extend(job?),
            }
        }
        Ok(found)
    }

    /// Records the job, unless that is done. Its user can read the record, for `sstage status`.
    pub fn register(&self, info: &JobInfo) -> Result<(Job, Record)> {
        let lock = self.lock()?;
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
        self.add_job(&record, &lock).map(|job| (job, record))
    }

    pub fn add_job(&self, record: &Record, _: &NodeLock) -> Result<Job> {
        let JobInfo { id, uid, gid, .. } = record.job;
        let job =
            Job { id, dir: self.state.ensure("jobs", 0o755)?.make_for(&id.to_string(), uid, gid)? };
        symlink(&record.scratch_root, job.dir.entry(ROOT_LINK)).on("write in", &job.dir.path)?;
        job.write_record(record).map(|()| job)
    }

    /// Removes the job's state in one step.
    pub fn forget(&self, job: &Job, _: &NodeLock) -> Result<()> {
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
            let dir = Dir::open(&scratch_root).and_then(|root| root.child(job.id.to_string()));
            let project = dir.ok().and_then(|dir| sstage_sys::project::inherited(dir).ok()?);
            Ok(Record { scratch_root, scratch_inode, project, rebuilt: true, ..record })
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
            project: None,
        })
    }
}

/// The site's config, or the last good one if it is broken. It writes nothing.
pub fn usable_config() -> Config {
    Config::load(None).unwrap_or_else(|_| last_good_config())
}

fn make_state() -> Result<Dir> {
    let path = state_path()?;
    std::fs::create_dir_all(&path).on("make", &path)?;
    Dir::open(&path)
}

fn load_and_remember(state: &Dir) -> Result<Config> {
    let text = config::read_text(None)?;
    let config = Config::parse(&text, config::DEFAULT_PATH.as_ref())?;
    if state.text(LAST_GOOD_CONFIG).as_ref() != Some(&text)
        && let Err(problem) = state.replace(LAST_GOOD_CONFIG, &text)
    {
        log::warn!("{problem}");
    }
    Ok(config)
}

/// With none, sstage is off: defaults might name a scratch root that the site never meant.
fn last_good_config() -> Config {
    let loaded = state_path().and_then(|path| Config::load(Some(&path.join(LAST_GOOD_CONFIG))));
    loaded.unwrap_or_else(|_| Config::switched_off())
}
