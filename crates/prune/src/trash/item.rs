//! One save in a trash. Whoever moves or deletes it holds a lock on its record, and every step
//! is a rename, so a kill at any point leaves something that the next sweep can finish or undo.

use std::ffi::{OsStr, OsString};
use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, renameat};
use nix::sys::stat::{fstat, fstatat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::{Grace, Trash, open_file};
use crate::{log_removal, seconds};
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::{self, Bytes, Format};
use sstage_files::remove;
use sstage_files::walk::{Missing, note_step, open_beneath};

const RECORD: &str = "record.json";
/// Ends the name of an item whose deletion has begun.
const DELETING: &str = ".deleting";
/// An item without a record may still be being made. After this long it counts as abandoned.
const MAX_SECONDS_WITHOUT_RECORD: u64 = 3600;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrashRecord {
    /// The directory that it came from, relative to the one that holds the trash.
    #[serde(with = "stored::path")]
    pub from: PathBuf,
    #[serde(with = "stored::path")]
    pub name: OsString,
    /// The former names of `0`, `1` and so on.
    pub members: Vec<Bytes>,
    /// It is a retired run, not one save.
    pub whole_run: bool,
    pub bytes: u64,
    /// In seconds since 1970.
    pub trashed: u64,
    pub job: Option<JobId>,
    pub reason: String,
}

impl Format for TrashRecord {
    const NAME: &str = "trash's record";
    const VERSION: u32 = 1;
}

impl TrashRecord {
    /// `None` for what cannot be restored: an item that is being made or deleted, or is gone.
    pub fn of(trash: &Trash, id: &OsStr) -> Result<Option<Self>> {
        let opened = open_beneath(trash.dir.as_fd(), id.as_ref(), Missing::Fail)
            .and_then(|dir| open_file(&dir, RECORD, OFlag::O_RDONLY));
        match opened {
            Err(Errno::ENOENT) => Ok(None),
            _ if is_being_deleted(id) => Ok(None),
            opened => {
                Self::read(&opened.on("read", trash.path().join(id))?, &trash.path().join(id))
            }
        }
    }

    fn read(file: &File, item: &Path) -> Result<Option<Self>> {
        let mut text = Vec::new();
        file.take(16 << 20).read_to_end(&mut text).on("read", item)?;
        let record = (!text.is_empty()).then(|| Self::decode(&text)).transpose();
        let record = record.map_err(|problem| problem.within(shown(item)))?;
        let one_name = |name: &Bytes| Path::new(&**name).file_name() == Some(name);
        if record.iter().any(|record| !record.members.iter().all(one_name)) {
            return Err(Problem::new(format!("the record in {} is damaged", shown(item))));
        }
        Ok(record)
    }
}

/// Only the names that [`TrashItem::put`] makes are items, because anyone who can write to the
/// parent can rename some other directory to look like a trash.
pub fn is_id(name: &[u8]) -> bool {
    static ID: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(&format!(r"(?-u)^\d+-[0-9a-f]{{16}}(\{DELETING})?$")).expect("a fixed pattern")
    });
    ID.is_match(name)
}

fn new_id(trashed: u64, ending: &str) -> String {
    format!("{trashed}-{:016x}{ending}", RandomState::new().hash_one(0))
}

fn is_being_deleted(id: &OsStr) -> bool {
    id.as_bytes().ends_with(DELETING.as_bytes())
}

fn exists(dir: impl AsFd, name: &OsStr) -> nix::Result<bool> {
    note_step();
    match fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
        Err(Errno::ENOENT) => Ok(false),
        found => found.map(|_| true),
    }
}

/// An item that this process has locked.
pub struct TrashItem<'a> {
    trash: &'a Trash,
    id: OsString,
    dir: OwnedFd,
    lock: File,
    record: Option<TrashRecord>,
}

impl<'a> TrashItem<'a> {
    /// Moves the members of `record` out of `from`. Unless it is to be `restorable`, its record
    /// stays empty.
    pub fn put(
        trash: &'a Trash,
        from: BorrowedFd,
        record: TrashRecord,
        restorable: bool,
    ) -> Result<Self> {
        let ending = if restorable { "" } else { DELETING };
        let id = new_id(record.trashed, ending);
        let path = trash.path().join(&id);
        let dir = open_beneath(trash.dir.as_fd(), id.as_ref(), Missing::Create(0o700))
            .on("make", &path)?;
        let lock = open_file(&dir, RECORD, OFlag::O_RDWR | OFlag::O_CREAT).on("write in", &path)?;
        lock.lock().on("lock", &path)?;
        let item = Self { trash, id: id.into(), dir, lock, record: Some(record.clone()) };
        let text = if restorable { record.encode() + "\n" } else { String::new() };
        let written = (&item.lock).write_all(text.as_bytes()).and_then(|()| item.lock.sync_all());
        if let Err(error) = written {
            item.delete()?;
            let hint = "free some space, or have [prune] grace set to \"0\"";
            return Err(Problem::io(format_args!("write in {}", shown(&path)), error).hint(hint));
        }
        for (index, member) in record.members.iter().enumerate() {
            note_step();
            if let Err(errno) = renameat(from, &**member, &item.dir, &*index.to_string()) {
                let source = trash.parent_path.join(&record.from).join(&**member);
                item.restore()?;
                let doing = format!("move {} to {}", shown(&source), shown(&trash.path()));
                return Err(Problem::io(doing, errno));
            }
        }
        Ok(item)
    }

    /// Fails where a directory that holds a file cannot be renamed, as in a flat bucket. A save that
    /// got into such a trash could never be deleted from it.
    pub fn try_renaming(trash: &Trash) -> Result<()> {
        let ids = [(); 2].map(|()| new_id(seconds(SystemTime::now()), DELETING));
        let made = open_beneath(trash.dir.as_fd(), ids[0].as_ref(), Missing::Create(0o700))
            .and_then(|dir| open_file(dir, RECORD, OFlag::O_RDWR | OFlag::O_CREAT).map(drop));
        let renamed = made.and_then(|()| renameat(&trash.dir, &*ids[0], &trash.dir, &*ids[1]));
        let _ = remove::tree(trash.dir.as_fd(), ids[usize::from(renamed.is_ok())].as_ref());
        made.on("write in", trash.path())?;
        renamed.on("rename a directory in", trash.path()).map_err(|problem| {
            problem.within("this bucket cannot hold a trash").hint(
                "use a bucket with a hierarchical namespace, or have [prune] grace set to \"0\", which deletes at once",
            )
        })
    }

    /// `None` if another process has it, or has just dealt with it.
    pub fn claim(trash: &'a Trash, id: &OsStr) -> Result<Option<Self>> {
        let path = trash.path().join(id);
        let opened = open_beneath(trash.dir.as_fd(), id.as_ref(), Missing::Fail)
            .and_then(|dir| Ok((open_file(&dir, RECORD, OFlag::O_RDWR | OFlag::O_CREAT)?, dir)));
        let (lock, dir) = match opened {
            Err(Errno::ENOENT) => return Ok(None),
            opened => opened.on("open", &path)?,
        };
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.on("lock", &path)?,
        }
        if !exists(&trash.dir, id).on("open", &path)? {
            return Ok(None);
        }
        let record = TrashRecord::read(&lock, &path)?;
        Ok(Some(Self { trash, id: id.into(), dir, lock, record }))
    }

    fn path(&self) -> PathBuf {
        self.trash.path().join(&self.id)
    }

    /// The members that are here, each with its former name.
    fn present(&self) -> Result<Vec<(String, &OsStr)>> {
        let mut present = Vec::new();
        for (index, name) in self.record.iter().flat_map(|record| &record.members).enumerate() {
            if exists(&self.dir, index.to_string().as_ref()).on("read", self.path())? {
                present.push((index.to_string(), &**name));
            }
        }
        Ok(present)
    }

    /// Without the note the save is still safe under the site's config, so a failure is only logged.
    pub fn note(&self, grace: Grace) {
        if let Err(problem) = grace.note_in(self.dir.as_fd()).on("write in", self.path()) {
            log::warn!("{problem}");
        }
    }

    pub fn sweep(self, grace: Grace) -> Result<()> {
        let expired_since =
            seconds(SystemTime::now()).saturating_sub(grace.for_item(self.dir.as_fd()));
        let holds_a_save = exists(&self.dir, "0".as_ref()).on("read", self.path())?;
        let changed = fstat(&self.dir).on("read", self.path())?.st_mtime as u64;
        let abandoned =
            changed.saturating_add(MAX_SECONDS_WITHOUT_RECORD) < seconds(SystemTime::now());
        match self.record.clone() {
            None if (holds_a_save || abandoned) && is_being_deleted(&self.id) => self.delete()?,
            None if !holds_a_save && abandoned => self.remove_if_bare()?,
            None => {}
            Some(_) if is_being_deleted(&self.id) => self.delete()?,
            Some(record) if self.present()?.len() < record.members.len() => self.restore()?,
            Some(record) if record.trashed > expired_since => self.note(grace),
            Some(record) => {
                let path = self.trash.parent_path.join(&record.from).join(&record.name);
                let job = record.job.unwrap_or_default();
                let reason = format!("its grace has passed since job {job}: {}", record.reason);
                log_removal("deleted", &path, record.bytes, &reason);
                self.delete()?;
            }
        }
        Ok(())
    }

    fn remove_if_bare(self) -> Result<()> {
        let path = self.path();
        drop(self.lock);
        unlinkat(&self.dir, RECORD, UnlinkatFlags::NoRemoveDir)
            .and_then(|()| unlinkat(&self.trash.dir, &*self.id, UnlinkatFlags::RemoveDir))
            .on("remove", path)
    }

    /// Moves the members back, unless one of their names has been taken.
    pub fn restore(self) -> Result<()> {
        let Some(record) = &self.record else { return Ok(()) };
        let origin = self.trash.parent_path.join(&record.from);
        let present = self.present()?;
        let into =
            open_beneath(self.trash.parent_dir.as_fd(), &record.from, Missing::Create(0o777))
                .on("open", &origin)?;
        for (_, name) in &present {
            if exists(&into, name).on("read", &origin)? {
                let cause = format!("{} exists", shown(&origin.join(name)));
                return Err(Problem::new(cause).hint("move it aside, then restore the old one"));
            }
        }
        for (stored, name) in present.iter().rev() {
            renameat(&self.dir, &**stored, &into, *name).on("restore", origin.join(name))?;
        }
        self.delete()
    }

    pub fn delete(mut self) -> Result<()> {
        let (trash, path) = (self.trash.dir.as_fd(), self.path());
        if !is_being_deleted(&self.id) {
            let marked = [&*self.id, DELETING.as_ref()].join(OsStr::new(""));
            renameat(trash, &*self.id, trash, &*marked).on("delete", &path)?;
            self.id = marked;
        }
        let within = |problem: Problem| problem.within(shown(&path));
        for (stored, _) in self.present()?.iter().rev() {
            remove::tree(self.dir.as_fd(), stored.as_ref()).map_err(within)?;
        }
        // NFS cannot remove a directory that holds an open file.
        drop(self.lock);
        remove::tree(trash, &self.id).map(drop).map_err(within)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_record_format_still_opens() {
        let record =
            TrashRecord::decode(include_bytes!("../../../../tests/fixtures/trash-record-1.json"));
        let record = record.unwrap();
        assert_eq!(record.from.as_os_str().as_bytes(), b"caf\xe9/run");
        assert_eq!(record.members, ["ckpt-7.index".into(), "ckpt-7.data-00000-of-00001".into()]);
        assert_eq!(TrashRecord::decode(record.encode().as_bytes()).unwrap(), record);
    }
}
