//! The scratch root: the jobs' directories, and beside them `.sstage`, which is root's.
//!
//! Nothing is deleted in place. It is renamed into the trash, which a detached process empties.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::statvfs::fstatvfs;
use serde::{Deserialize, Serialize};

use crate::job_limit;
use sstage_base::JobId;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::remove;
use sstage_site::config::Config;
use sstage_site::config::units::Share;
use sstage_site::request::TMP_DIR;
use sstage_site::volume::{Kind, MountTable, detach_all};
use sstage_state::{Dir, Lock, LockedJob, Node, Record, absent_is_none};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

/// It comes before the name of a copy in the work directory that is mounted in its job's.
pub const MOUNTED: &str = "mounted.";
const OWN: &str = ".sstage";
const TRASH_LOCK: &str = "trash.lock";

#[derive(Clone, Serialize, Deserialize)]
pub struct Scratch {
    pub root: Dir,
    own: Dir,
    pub is_ram: bool,
}

impl Scratch {
    /// Refuses a root in which it would not be safe to make and delete directories.
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        let is_ram = Self::inspect(path, config)?;
        let root = Dir::open(path)?;
        if root.about_entry(OWN).is_some_and(|found| !found.is_dir() || found.uid() != 0) {
            move_aside(&root, OWN)?;
        }
        let own = root.ensure(OWN, 0o755)?;
        if own.about()?.uid() != 0 {
            return Err(Problem::new(format!("{} is not root's", shown(&own.path)))
                .hint("submit the job again"));
        }
        let scratch = Self { root, own, is_ram };
        // Made now, as they are needed most when the disk is full.
        scratch
            .trash()
            .and(scratch.backups())
            .and(scratch.kept())
            .and(scratch.cache())
            .and(scratch.work())?;
        Ok(scratch)
    }

    /// Checks the root without changing it, and says whether it is RAM.
    pub fn inspect(path: &Path, config: &Config) -> Result<bool> {
        let refuse = |fault: &str, fix: &str| {
            Problem::new(format!("the scratch root {} {fault}", shown(path)))
                .hint(format!("an admin must {fix}"))
                .errno(Errno::ENODEV)
        };
        let elsewhere = "set scratch.root in sstage.toml to a directory on the node's own disk";
        let mounts = MountTable::read()?;
        let real = mounts.resolve_local_links(path);
        let mount =
            mounts.holding(&real).ok_or_else(|| refuse("is on no known mount", elsewhere))?;
        if !mount.is_local()
            || config.volume_of(&real, &mounts).is_some_and(|volume| volume.kind != Kind::Local)
        {
            let fault = format!(
                "is on a network file system ({}), where one node would delete another's data",
                mount.fs_type
            );
            return Err(refuse(&fault, elsewhere));
        }
        let about = match real.metadata() {
            Ok(about) if about.is_dir() => about,
            _ => return Err(refuse("is missing", &format!("make it, or {elsewhere}"))),
        };
        if about.uid() != 0 || (about.mode() & 0o022 != 0 && about.mode() & libc::S_ISVTX == 0) {
            return Err(refuse(
                "lets others than root rename what is in it",
                "give it to root, with mode 755 or 1777",
            ));
        }
        Ok(mount.is_ram())
    }

    /// Opens what earlier jobs made, for looking at it.
    pub fn existing(path: &Path, config: &Config) -> Result<Option<Self>> {
        let is_ram = Self::inspect(path, config)?;
        let root = Dir::open(path)?;
        let is_roots = |own: &Dir| own.about().is_ok_and(|about| about.uid() == 0);
        Ok(root.child(OWN).ok().filter(is_roots).map(|own| Self { root, own, is_ram }))
    }

    /// With none of the checks, so that tests need no root.
    #[cfg(test)]
    pub fn at(root: Dir) -> Self {
        Self { own: root.ensure(OWN, 0o755).unwrap(), root, is_ram: false }
    }

    /// Copies in progress, which no task can see.
    pub fn work(&self) -> Result<Dir> {
        self.own.ensure("work", 0o700)
    }

    /// Results that could not be copied out.
    pub fn kept(&self) -> Result<Dir> {
        self.own.ensure("kept", 0o755)
    }

    pub fn cache(&self) -> Result<Dir> {
        self.own.ensure("cache", 0o755)
    }

    pub fn trash(&self) -> Result<Dir> {
        self.own.ensure("trash", 0o700)
    }

    fn backups(&self) -> Result<Dir> {
        self.own.ensure("records", 0o700)
    }

    /// Keeps a second record beside the directory that it is about, if there is room.
    pub fn back_up(&self, record: &Record) {
        let _ =
            self.backups().and_then(|backups| backups.write(&record.job.id.to_string(), record));
    }

    /// A stateless node loses its state at a reboot, but not its scratch.
    pub fn restore_records(&self, node: &Node) -> Result<()> {
        let lock = node.lock()?;
        for id in self.backups()?.numbers()?.into_iter().map(JobId) {
            if node.job(id)?.is_none() {
                match self.backups()?.read::<Record>(&id.to_string()) {
                    Ok(Some(record)) => drop(node.add_job(&record, &lock)?),
                    _ => self.drop_backup(id)?,
                }
            }
        }
        Ok(())
    }

    /// Makes the job's scratch directory, unless that is done.
    pub fn provide(node: &Node, job: &LockedJob, record: &mut Record) -> Result<Self> {
        let scratch = Self::open(&record.scratch_root, &node.config)?;
        if scratch.job_dir(record).is_none() {
            let project = job_limit::begin(&scratch.root, job.id, &node.config.scratch);
            record.project = project.inspect_err(|problem| log::warn!("{problem}")).ok().flatten();
            // Recorded before it gets its name, so that no crash leaves one that nobody may delete.
            let made = scratch.prepare_job_dir(record)?;
            record.scratch_inode = Some(made.about()?.ino());
            job.save(record)?;
            if let Err(problem) = scratch.name_job_dir(job.id) {
                // Or the job's variables would point at what another user put there.
                record.scratch_inode = None;
                return job.save(record).and(Err(problem));
            }
            scratch.back_up(record);
        }
        Ok(scratch)
    }

    pub fn drop_backup(&self, id: JobId) -> Result<()> {
        let removed = self.backups().and_then(|backups| {
            std::fs::remove_file(backups.entry(id.to_string())).doing("remove a record")
        });
        absent_is_none(removed).map(drop)
    }

    /// The job's directory, if what has its name is what was made for it.
    pub fn job_dir(&self, record: &Record) -> Option<Dir> {
        let dir = self.root.child(record.job.id.to_string()).ok()?;
        let about = dir.about().ok()?;
        // Inode numbers return. Rootless containers may give the directory to another uid.
        let may_be_anothers =
            about.uid() != record.job.uid && self.root.about().ok()?.mode() & 0o022 != 0;
        (Some(about.ino()) == record.scratch_inode && !may_be_anothers).then_some(dir)
    }

    fn prepare_job_dir(&self, record: &Record) -> Result<Dir> {
        let job = &record.job;
        let made = self.fresh_work_dir(&format!("{}.new", job.id), job.uid, record)?;
        made.make(TMP_DIR, Some(job.uid), job.gid, 0o700).map(|_| made)
    }

    fn name_job_dir(&self, id: JobId) -> Result<()> {
        let name = id.to_string();
        if self.root.has(&name) {
            move_aside(&self.root, &name)?;
        }
        sstage_sys::rename_new(&self.work()?, format!("{id}.new"), &self.root, &name)
            .on("make", self.root.path.join(name))
    }

    /// `name` begins with the job's id and a dot, by which its epilog finds it.
    pub fn fresh_work_dir(&self, name: &str, uid: u32, record: &Record) -> Result<Dir> {
        let work = self.work()?;
        self.discard(&work, name)?;
        let made = work.make(name, Some(uid), record.job.gid, 0o700)?;
        job_limit::join(&made, record).map(|()| made)
    }

    pub fn discard_work(&self, prefix: &str) -> Result<()> {
        let work = self.work()?;
        work.names()?.iter().filter(|name| name.starts_with(prefix)).try_for_each(|name| {
            // A killed supervisor may have left a mount there.
            detach_all(&work.entry(name));
            self.discard(&work, name)
        })
    }

    /// Moves `name` to the trash, if it exists.
    pub fn discard(&self, parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<()> {
        match sstage_sys::rename_new(&parent, &name, self.trash()?, unique_suffix()) {
            Ok(()) | Err(Errno::ENOENT) => Ok(()),
            // Some file systems cannot even rename when they are full.
            Err(Errno::ENOSPC | Errno::EDQUOT) => {
                remove::tree(parent.as_fd(), name.as_ref()).map(drop)
            }
            Err(errno) => Err(errno).on("discard", name),
        }
    }

    /// Whether it has no trash, kept results or cache, and no other job's record.
    pub fn holds_only(&self, job: JobId) -> Result<bool> {
        let others = [self.trash()?.names()?, self.kept()?.names()?, self.cache()?.names()?];
        Ok(others.iter().all(Vec::is_empty)
            && self.backups()?.numbers()?.iter().all(|&id| id == job.0))
    }

    pub fn has_trash(&self) -> bool {
        self.trash().and_then(|trash| trash.names()).is_ok_and(|names| !names.is_empty())
    }

    pub fn is_emptying_trash(&self) -> bool {
        self.own.is_locked(TRASH_LOCK)
    }

    /// Empties the trash after whoever is at it now. Returns what stood in the way.
    pub fn empty_trash(&self) -> Result<Vec<Problem>> {
        self.empty_trash_under(&self.lock_for_deleting()?)
    }

    /// What a job has discarded counts against its limit until it is deleted.
    pub fn free_quota(&self, record: &Record) -> Result<()> {
        record.project.map_or(Ok(()), |_| self.empty_trash().map(drop))
    }

    /// Starts emptying the trash in a detached process. False if another is at it.
    pub fn start_emptying_trash(&self) -> Result<bool> {
        let Some(lock) = self.own.try_lock(TRASH_LOCK)? else { return Ok(false) };
        spawn::detach(&EmptyTrash { scratch: self.clone(), lock }).map(|_| true)
    }

    /// Waits for the right to delete. A job that needs the space waits for whoever has it.
    pub fn lock_for_deleting(&self) -> Result<Lock> {
        self.own.queue_for_lock(TRASH_LOCK)
    }

    fn empty_trash_under(&self, _: &Lock) -> Result<Vec<Problem>> {
        let trash = self.trash()?;
        let (mut tried, mut problems) = (std::collections::HashSet::new(), Vec::new());
        loop {
            let fresh: Vec<String> =
                trash.names()?.into_iter().filter(|name| tried.insert(name.clone())).collect();
            if fresh.is_empty() {
                return Ok(problems);
            }
            let failures =
                fresh.iter().filter_map(|name| remove::tree(trash.as_fd(), name.as_ref()).err());
            problems.extend(failures.map(|problem| problem.within(shown(&trash.path))));
        }
    }

    pub fn capacity(&self) -> Result<u64> {
        let disk = fstatvfs(&self.root).on("measure", &self.root.path)?;
        Ok(disk.blocks() * disk.fragment_size())
    }

    /// What users may still take, less `reserve` of the bytes and the same part of the inodes.
    pub fn free(&self, reserve: Share) -> Result<Space> {
        Self::free_in(&self.root, reserve)
    }

    /// As [`Scratch::free`], for a root that no job may have used yet.
    pub fn free_in(root: &Dir, reserve: Share) -> Result<Space> {
        let disk = fstatvfs(root).on("measure", &root.path)?;
        let capacity = disk.blocks() * disk.fragment_size();
        let part = reserve.of(capacity) as f64 / capacity.max(1) as f64;
        // A total of zero means that the file system sets no limit.
        let spare = |free: u64, total: u64| match total {
            0 => u64::MAX,
            _ => free.saturating_sub((total as f64 * part) as u64),
        };
        Ok(Space {
            bytes: spare(disk.blocks_available() * disk.fragment_size(), capacity),
            inodes: spare(disk.files_available(), disk.files()),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct EmptyTrash {
    scratch: Scratch,
    lock: Lock,
}

impl Program for EmptyTrash {
    fn main(self, _: Channel) -> Result<()> {
        let problems = self.scratch.empty_trash_under(&self.lock)?;
        problems.iter().for_each(|problem| log::warn!("{problem}"));
        Ok(())
    }
}

fn move_aside(root: &Dir, name: &str) -> Result<()> {
    let aside = format!("{name}.found-{}", unique_suffix());
    log::warn!("{} was not made by sstage, and is now {aside}", shown(&root.path.join(name)));
    sstage_sys::rename_new(root, name, root, aside).on("move aside", root.path.join(name))
}

fn unique_suffix() -> String {
    format!(
        "{}-{}",
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos(),
        std::process::id()
    )
}
