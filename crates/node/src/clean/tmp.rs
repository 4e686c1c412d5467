//! Sweeps `/tmp` and its kin of what a user's jobs made there, as that user.
//!
//! Under the node's lock, entries are only renamed into a heap, so a job that starts next sees each
//! whole or not at all. The heap is emptied afterwards, and what must be spared is put back.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use globset::GlobSet;

use crate::stage_out::unswept;
use sstage_base::message::{Context, Problem, Result};
use sstage_files::{remove, walk};
use sstage_site::volume::{Mount, MountTable};
use sstage_state::{Dir, Node, Record, processes};
use sstage_sys::{Owner, Unprivileged, path_of, process};

const HEAP: &str = ".sstage-swept-";
/// How long one turn keeps the node's lock.
const TURN: Duration = Duration::from_millis(200);

pub struct Sweep<'a> {
    node: &'a Node,
    owner: Owner,
    since: SystemTime,
    keep: GlobSet,
}

impl<'a> Sweep<'a> {
    /// `None` if this job's files are never swept.
    pub fn after(node: &'a Node, record: &Record) -> Result<Option<Self>> {
        let (tmp, uid) = (&node.config.tmp, record.job.uid);
        if uid == 0 || uid < tmp.min_uid || uid == 65534 || tmp.sweep.is_empty() || record.rebuilt {
            return Ok(None);
        }
        let keep = GlobSet::new(&tmp.keep).map_err(|error| Problem::new(error.to_string()))?;
        // The user's own files need no further group, so no directory server can delay the epilog.
        let owner = Owner::alone(uid, record.job.gid);
        Ok(Some(Self { node, owner, since: record.user_busy_since, keep }))
    }

    /// Takes one turn at renaming, and says whether another is needed.
    pub fn gather(&self) -> Result<bool> {
        let (_lock, uid) = (self.node.lock()?, self.owner.uid.as_raw());
        let may_be_theirs =
            |job: &sstage_state::Job| job.record().map_or(true, |record| record.job.uid == uid);
        if self.node.jobs()?.iter().any(may_be_theirs) || processes::user_has_process(uid)? {
            return Ok(false);
        }
        process::as_user(&self.owner, TURN * 10, |as_user| {
            let deadline = Instant::now() + TURN;
            self.dirs().any(|dir| !self.gather_in(&dir, deadline, as_user))
        })
    }

    /// Gathers the rest if `more`, then deletes. It may take long.
    pub fn finish(&self, mut more: bool) -> Result<()> {
        while more {
            // Lets a waiting prolog have the lock.
            std::thread::sleep(TURN / 10);
            more = self.gather()?;
        }
        let removed: Result<u64> =
            process::as_user(&self.owner, Duration::from_secs(86_400), |as_user| {
                self.dirs().map(|dir| self.empty_heaps(&dir, as_user)).sum()
            })?;
        if let files @ 1.. = removed? {
            log::info!(
                "swept {} from temporary directories",
                sstage_base::message::counted(files, "file")
            );
        }
        Ok(())
    }

    fn dirs(&self) -> impl Iterator<Item = Dir> {
        // On shared storage, the user's jobs on other nodes may need what is there.
        let mounts = MountTable::read().unwrap_or_default();
        let is_own = move |path: &Path| {
            mounts.holding(&mounts.resolve_local_links(path)).is_some_and(Mount::is_local)
        };
        self.node
            .config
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
        uid == self.owner.uid.as_raw()
            && !is_socket
            && born.is_some_and(|born| born >= since)
            && !self.keep.is_match(name)
    }

    /// False if time ran out.
    fn gather_in(&self, dir: &Dir, deadline: Instant, _: Unprivileged) -> bool {
        // The name carries the time, so that any later sweep can finish this one.
        let since = self.since.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let heap_name = format!("{HEAP}{}-{}", std::process::id(), since.as_nanos());
        let Ok(results) = unswept::spared(&path_of(dir), self.owner.uid.as_raw(), self.since)
        else {
            return true;
        };
        let mut heap = None;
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
            if heap_time(&name).is_some()
                || results.contains(&name)
                || !entry.metadata().is_ok_and(goes)
            {
                continue;
            }
            let made = || {
                fs::DirBuilder::new()
                    .mode(0o700)
                    .create(dir.entry(&heap_name))
                    .ok()
                    .and_then(|()| dir.child(&heap_name).ok())
            };
            let moved = heap.get_or_insert_with(made).as_ref().is_some_and(|heap| {
                let _ = remove::unseal(dir.as_fd(), &name);
                sstage_sys::rename_new(dir, &name, heap, &name).is_ok()
            });
            if !moved {
                // With no room for a heap, it goes where it is.
                let _ = self.remove(dir, &name, self.since);
            } else if Instant::now() > deadline {
                return false;
            }
        }
        true
    }

    fn empty_heaps(&self, dir: &Dir, _: Unprivileged) -> Result<u64> {
        let mut files = 0;
        for name in names(dir)?.iter().map(AsRef::as_ref) {
            let is_ours =
                |heap: &Dir| heap.about().is_ok_and(|about| about.uid() == self.owner.uid.as_raw());
            let Some((since, heap)) = heap_time(name)
                .and_then(|since| Some((since, dir.child(name).ok().filter(is_ours)?)))
            else {
                continue;
            };
            let turn = fs::File::open(path_of(&heap)).on("open", &heap.path)?;
            if turn.try_lock().is_err() {
                continue;
            }
            files += self.remove(dir, name, since).map_or(0, |removed| removed.files);
            for spared in names(&heap).unwrap_or_default() {
                let _ = sstage_sys::rename_new(&heap, &spared, dir, &spared);
            }
            let _ = fs::remove_dir(dir.entry(name));
        }
        Ok(files)
    }

    fn remove(&self, dir: &Dir, name: &OsStr, since: SystemTime) -> Result<remove::Removed> {
        remove::tree_where(dir.as_fd(), name, &|entry, facts| {
            heap_time(entry).is_some()
                || self.goes(entry, facts.uid, facts.kind == walk::Kind::Socket, facts.born, since)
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

fn heap_time(name: &OsStr) -> Option<SystemTime> {
    let (_, nanos) = Path::new(name).to_str()?.strip_prefix(HEAP)?.split_once('-')?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(nanos.parse().ok()?))
}

/// A job whose epilog was missed may have ended long ago, so the user's others did not overlap it.
/// The caller holds the node's lock.
pub fn forget_overlap(node: &Node, missed: &Record) -> Result<()> {
    for job in node.jobs()?.iter().filter(|job| job.id != missed.job.id) {
        let Some(_lock) = job.dir.try_lock("lock")? else { continue };
        if let Some(record) = job.record().ok().filter(|record| record.job.uid == missed.job.uid) {
            job.save(&Record { user_busy_since: record.began, ..record })?;
        }
    }
    Ok(())
}
