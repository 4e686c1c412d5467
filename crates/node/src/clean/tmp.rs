//! Sweeps `/tmp` and its kin of what a user's jobs made there, as that user.
//!
//! Under the node's lock, entries are only renamed into a trash directory, so a job that starts next sees each
//! whole or not at all. The trash is emptied afterwards, and what must be spared is put back.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use globset::GlobSet;
use serde::{Deserialize, Serialize};

use crate::stage_out::unswept;
use sstage_base::message::{Context, Problem, Result, counted};
use sstage_files::{remove, walk};
use sstage_site::config::{self, Config};
use sstage_site::volume::{Mount, MountTable};
use sstage_state::{Dir, Job, Node, Record, processes};
use sstage_sys::{Owner, Unprivileged, path_of};
use sstage_worker::{Timeouts, Unshared, Work, WorkerContext};

const TRASH: &str = ".sstage-swept-";
/// How long one round of renaming keeps the node's lock.
const ROUND: Duration = Duration::from_millis(200);
const LONGEST_DELETE: Duration = Duration::from_secs(24 * 3600);

/// The sweep after one job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sweep {
    #[serde(with = "config::as_text")]
    config: Config,
    owner: Owner,
    since: SystemTime,
}

#[derive(Serialize, Deserialize)]
pub struct Gather(Sweep);

impl Work for Gather {
    /// Whether time ran out.
    type Output = bool;

    fn doing(&self) -> String {
        "sweeping temporary directories".into()
    }

    fn run(self, context: &WorkerContext) -> Result<bool> {
        let (sweeper, deadline) = (Sweeper::new(self.0)?, Instant::now() + ROUND);
        Ok(sweeper.dirs().any(|dir| !sweeper.gather_in(&dir, deadline, context.as_user)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Delete(Sweep);

impl Work for Delete {
    /// How many files went.
    type Output = u64;

    fn doing(&self) -> String {
        "deleting temporary files".into()
    }

    fn run(self, context: &WorkerContext) -> Result<u64> {
        let sweeper = Sweeper::new(self.0)?;
        sweeper.dirs().map(|dir| sweeper.empty_trashes(&dir, context.as_user)).sum()
    }
}

impl Sweep {
    /// `None` if this job's files are never swept.
    pub fn after(node: &Node, record: &Record) -> Option<Self> {
        let (tmp, uid) = (&node.config.tmp, record.job.uid);
        if uid == 0 || uid < tmp.min_uid || uid == 65534 || tmp.sweep.is_empty() || record.rebuilt {
            return None;
        }
        // The user's own files need no further group, so no directory server can delay the epilog.
        let owner = Owner::alone(uid, record.job.gid);
        Some(Self { config: node.config.clone(), owner, since: record.user_busy_since })
    }

    /// Does one round of renaming, and says whether another is needed.
    pub fn gather(&self, node: &Node) -> Result<bool> {
        let (_lock, uid) = (node.lock()?, self.owner.uid);
        let may_be_theirs = |job: &Job| job.record().map_or(true, |record| record.job.uid == uid);
        if node.jobs()?.iter().any(may_be_theirs) || processes::user_has_process(uid)? {
            return Ok(false);
        }
        sstage_worker::run(
            &self.owner,
            Gather(self.clone()),
            Timeouts::total(ROUND * 10),
            &mut Unshared,
        )
    }

    /// Gathers the rest if `more`, then deletes. It may take long.
    pub fn finish(&self, node: &Node, mut more: bool) -> Result<()> {
        while more {
            // A prolog that waits for the lock gets it meanwhile.
            std::thread::sleep(ROUND / 10);
            more = self.gather(node)?;
        }
        let timeouts =
            Timeouts { total: LONGEST_DELETE, stall: self.config.scratch.stall_timeout.0 };
        if let files @ 1.. =
            sstage_worker::run(&self.owner, Delete(self.clone()), timeouts, &mut Unshared)?
        {
            log::info!("swept {} from temporary directories", counted(files, "file"));
        }
        Ok(())
    }
}

/// The worker's side.
struct Sweeper {
    config: Config,
    uid: u32,
    since: SystemTime,
    keep: GlobSet,
}

impl Sweeper {
    fn new(Sweep { config, owner, since }: Sweep) -> Result<Self> {
        let keep =
            GlobSet::new(&config.tmp.keep).map_err(|error| Problem::new(error.to_string()))?;
        Ok(Self { config, uid: owner.uid, since, keep })
    }

    fn dirs(&self) -> impl Iterator<Item = Dir> {
        // On shared storage, the user's jobs on other nodes may need what is there.
        let mounts = MountTable::read().unwrap_or_default();
        let is_own = move |path: &Path| {
            mounts.holding(&mounts.resolve_local_links(path)).is_some_and(Mount::is_local)
        };
        self.config
            .tmp
            .sweep
            .iter()
            .filter(move |path| is_own(path))
            .filter_map(|path| Dir::open(path).ok())
    }

    fn goes(
        &self,
        name: &OsStr,
        uid: u32,
        is_socket: bool,
        born: Option<SystemTime>,
        since: SystemTime,
    ) -> bool {
        uid == self.uid
            && !is_socket
            && born.is_some_and(|born| born >= since)
            && !self.keep.is_match(name)
    }

    /// False if time ran out.
    fn gather_in(&self, dir: &Dir, deadline: Instant, _: Unprivileged) -> bool {
        // The name carries the time, so that any later sweep can finish this one.
        let since = self.since.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let trash_name = format!("{TRASH}{}-{}", std::process::id(), since.as_nanos());
        let Ok(results) = unswept::spared(&path_of(dir), self.uid, self.since) else {
            return true;
        };
        let mut trash = None;
        for entry in fs::read_dir(path_of(dir)).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let goes = |about: fs::Metadata| {
                self.goes(
                    &name,
                    about.uid(),
                    about.file_type().is_socket(),
                    about.created().ok(),
                    self.since,
                )
            };
            if trash_time(&name).is_some()
                || results.contains(&name)
                || !entry.metadata().is_ok_and(goes)
            {
                continue;
            }
            let made = || {
                fs::DirBuilder::new()
                    .mode(0o700)
                    .create(dir.entry(&trash_name))
                    .ok()
                    .and_then(|()| dir.child(&trash_name).ok())
            };
            let moved = trash.get_or_insert_with(made).as_ref().is_some_and(|trash| {
                let _ = remove::unseal(dir.as_fd(), &name);
                sstage_sys::rename_new(dir, &name, trash, &name).is_ok()
            });
            if !moved {
                // With no room for a trash, it goes where it is.
                let _ = self.remove(dir, &name, self.since);
            } else if Instant::now() > deadline {
                return false;
            }
        }
        true
    }

    fn empty_trashes(&self, dir: &Dir, _: Unprivileged) -> Result<u64> {
        let mut files = 0;
        for name in names(dir)?.iter().map(AsRef::as_ref) {
            let is_ours = |trash: &Dir| trash.about().is_ok_and(|about| about.uid() == self.uid);
            let Some((since, trash)) = trash_time(name)
                .and_then(|since| Some((since, dir.child(name).ok().filter(is_ours)?)))
            else {
                continue;
            };
            let lock = fs::File::open(path_of(&trash)).on("open", &trash.path)?;
            if lock.try_lock().is_err() {
                continue;
            }
            files += self.remove(dir, name, since).map_or(0, |removed| removed.files);
            for spared in names(&trash).unwrap_or_default() {
                let _ = sstage_sys::rename_new(&trash, &spared, dir, &spared);
            }
            let _ = fs::remove_dir(dir.entry(name));
        }
        Ok(files)
    }

    fn remove(&self, dir: &Dir, name: &OsStr, since: SystemTime) -> Result<remove::Removed> {
        remove::tree_where(dir.as_fd(), name, &|entry, facts| {
            trash_time(entry).is_some()
                || self.goes(
                    entry,
                    facts.uid,
                    facts.kind == walk::FileKind::Socket,
                    facts.born,
                    since,
                )
        })
    }
}

fn names(dir: &Dir) -> Result<Vec<std::ffi::OsString>> {
    Ok(fs::read_dir(path_of(dir))
        .on("list", &dir.path)?
        .flatten()
        .map(|entry| entry.file_name())
        .collect())
}

fn trash_time(name: &OsStr) -> Option<SystemTime> {
    let (_, nanos) = Path::new(name).to_str()?.strip_prefix(TRASH)?.split_once('-')?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(nanos.parse().ok()?))
}
