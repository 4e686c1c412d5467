//! Sends files to a bucket. An object appears whole, so most go to their own names at once.
//!
//! A new save lies there under a flag until it is published, and only its markers wait in the run's
//! directory. One that replaces a finished save waits there whole, so that a dead node spoils none.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::journal::{Journal, Stamp};
use super::messages::Save;
use super::run_dir::{ABOUT, RunDir};
use super::scan::{LOOSE_SHARDS, Local};
use super::{Target, growing};
use crate::stage_out::bucket::Bucket;
use crate::stage_out::tree;
use sstage_base::message::{Context, Result};
use sstage_files::copy::remote::{self, link_left_out};
use sstage_files::copy::side_by_side;
use sstage_files::walk::lock;
use sstage_prune::saves;
use sstage_state::absent_is_none;

/// Nothing can be added to an object, so a larger log is sent again only once it has grown by a tenth.
const SMALL_LOG: u64 = 8 << 20;

pub struct Upload<'a> {
    pub bucket: &'a Bucket,
    pub target: &'a Target<'a>,
    pub dir: &'a RunDir,
    pub journal: &'a Journal,
    /// The directories of the job's other entries that may send files of the same names.
    pub rivals: Vec<PathBuf>,
}

/// One file on its way.
pub struct Outgoing<'a> {
    pub local: &'a Local,
    pub file: File,
    pub bytes: u64,
}

pub fn flag(target: &Target, save: &Save) -> PathBuf {
    target.at_dest(saves::flag_of(save.path().as_os_str()).as_ref())
}

/// Whether what a bucket has of `save` is not published.
pub fn is_flagged(target: &Target, save: &Save) -> Result<bool> {
    let bucket = target.volume.bucket();
    Ok(bucket.map(|bucket| bucket.look_at(&flag(target, save))).transpose()?.flatten().is_some())
}

/// The flag that the directory or file `member` would have, going by its name alone.
pub fn flag_over(target: &Target, member: &Path, is_directory: bool) -> Option<PathBuf> {
    let name = member.file_name()?;
    let numbered = saves::numbered(name, is_directory, &target.patterns, |_| true);
    let is_shard = !is_directory && (saves::is_shard(name) || name == ".metadata");
    let unnumbered = if is_shard { OsStr::new(LOOSE_SHARDS) } else { name };
    let stem = numbered.as_ref().map_or(unnumbered, |save| &save.stem);
    Some(member.with_file_name(saves::flag_of(stem)))
}

/// Whether what a bucket has at `path` may belong to a save that is not published.
pub fn may_be_flagged(target: &Target, path: &Path) -> bool {
    let Some(bucket) = target.volume.bucket() else { return false };
    let members = path.ancestors().map(|above| (above, true)).chain([(path, false)]);
    let flags: HashSet<PathBuf> =
        members.filter_map(|(member, is_dir)| flag_over(target, member, is_dir)).collect();
    flags.iter().any(|flag| !matches!(bucket.look_at(&target.at_dest(flag)), Ok(None)))
}

/// What an earlier run left of a save that it never finished, and this run has not replaced.
pub fn leftovers(target: &Target, dir: &RunDir, save: &Save) -> Result<HashSet<PathBuf>> {
    let mut found = HashSet::new();
    if is_flagged(target, save)?
        && let Some(about) = target.volume.look_at(&dir.path.join(ABOUT))?
    {
        // The store's clock and the node's must both say so, as such a file is deleted.
        let began = about.modified.min(dir.about.began);
        for member in save.member_paths() {
            let files = target.volume.files(&target.dest, &member)?.into_iter();
            let older = files.filter(|(_, file)| file.modified < began);
            found.extend(older.map(|(path, _)| target.dest.join(path)));
        }
    }
    Ok(found)
}

/// Removes the beginnings of a save that the program has deleted.
pub fn withdraw(target: &Target, save: &Save) -> Result<()> {
    if !is_flagged(target, save)? {
        return Ok(());
    }
    save.member_paths()
        .iter()
        .try_for_each(|member| target.volume.remove(&target.at_dest(member)))?;
    target.volume.remove_file(&flag(target, save))
}

impl Upload<'_> {
    /// These return the files that were sent as they were in the scan.
    pub fn files<'s>(&self, files: &[&'s Local]) -> Result<Vec<&'s Local>> {
        self.each(files, false, |outgoing| self.name_for(outgoing, &self.target.dest, files.len()))
    }

    pub fn pointers<'s>(&self, files: &[&'s Local], part: &Path) -> Result<Vec<&'s Local>> {
        self.each(files, false, |outgoing| Ok(Some(tree::below(part, &outgoing.local.path))))
    }

    /// For files that are still being written.
    pub fn growing<'s>(&self, files: &[&'s Local], may_wait: bool) -> Result<Vec<&'s Local>> {
        let mut due = Vec::new();
        for &local in files {
            let (bytes, sent) =
                (local.about.len(), self.journal.sent(local).map(|sent| sent.stamp));
            let is_continued = match sent {
                Some(sent) => sent.inode == local.about.ino() && sent.bytes <= bytes,
                None => !self.target.has_at_dest(&local.path),
            };
            let has_hardly_grown = sent.is_some_and(|sent| bytes.abs_diff(sent.bytes) < bytes / 10);
            if (is_continued || growing::is_named_as_log(local))
                && !(may_wait && bytes > SMALL_LOG && has_hardly_grown)
            {
                due.push(local);
            }
        }
        self.each(&due, true, |outgoing| self.name_for(outgoing, &self.target.dest, due.len()))
    }

    pub fn save<'s>(&self, save: &Save, files: &[&'s Local]) -> Result<Vec<&'s Local>> {
        let (target, tree) = (self.target, self.dir.tree());
        let share = self.journal.word.saves.get(&save.name).cloned().unwrap_or_default();
        let is_new = || -> Result<bool> {
            let mut members = save.member_paths().into_iter();
            members.try_fold(true, |is_new, member| {
                Ok(is_new && !target.volume.has(&target.at_dest(&member))?)
            })
        };
        // Another node raises the flag before it sends a file, so its files are looked for first.
        let is_open = if save.is_one_file() {
            !share.is_cut_short && !share.was_killed
        } else if is_new()? {
            target.volume.put_new(&flag(target, save), "").map(|_| true)?
        } else {
            is_flagged(target, save)?
        };
        let name_for = |outgoing: &Outgoing| {
            let waits = !is_open || saves::is_marker(outgoing.local.name());
            self.name_for(outgoing, if waits { &tree } else { &target.dest }, files.len())
        };
        let sent = self.each(files, false, name_for)?;
        let is_deleted = |local: &&Local| local.source.symlink_metadata().is_err();
        if sent.len() < files.len()
            && files.iter().all(is_deleted)
            && !target.output.is_merged()
            && !share.amends
        {
            withdraw(target, save)?;
        }
        Ok(sent)
    }

    /// `name_for` gives `None` for a file that need not be sent.
    fn each<'s>(
        &self,
        files: &[&'s Local],
        may_grow: bool,
        name_for: impl Fn(&Outgoing) -> Result<Option<PathBuf>> + Sync,
    ) -> Result<Vec<&'s Local>> {
        let (target, sent) = (self.target, Mutex::new(Vec::new()));
        let send = |local: &Local| -> Result<bool> {
            if local.about.is_symlink() {
                target.warn(link_left_out(&local.path));
            }
            if !local.about.is_file() {
                return Ok(true);
            }
            let file =
                File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&local.source);
            let Some(file) = absent_is_none(file.on("read", &local.source))? else {
                return Ok(false);
            };
            let about = file.metadata().on("read", &local.source)?;
            if !may_grow && Stamp::of(&about) != Stamp::of(&local.about) {
                return Ok(false);
            }
            let bytes = if may_grow { local.about.len() } else { about.len() };
            let outgoing = Outgoing { local, file, bytes };
            let Some(to) = name_for(&outgoing)? else { return Ok(true) };
            let (key, file) = (self.bucket.key(&to)?, (outgoing.file, may_grow.then_some(bytes)));
            remote::put_file(&self.bucket.store, key, file, &target.context.control, || {
                self.dir.require_own()
            })
        };
        if !files.is_empty() {
            self.dir.require_own()?;
        }
        let (small, large): (Vec<&Local>, Vec<&Local>) =
            files.iter().partition(|local| local.about.len() <= remote::LARGEST_SMALL);
        for (files, threads) in [(small, remote::SMALL_AT_ONCE), (large, remote::LARGE_AT_ONCE)] {
            side_by_side(&files, threads.min(target.max_requests), |_, local| {
                // A file that cannot be read or named must not keep the others from DEST.
                let usable = remote::as_key(&local.path).map(drop).and_then(|()| {
                    match local.about.is_file() {
                        true => absent_is_none(File::open(&local.source).on("read", &local.source))
                            .map(drop),
                        false => Ok(()),
                    }
                });
                match target.note(usable).map(|()| send(local)).transpose()? {
                    Some(true) => lock(&sent).push(*local),
                    _ => target.look_again_in(target.config.scratch.live_interval.0 / 4),
                }
                Ok(())
            })?;
        }
        Ok(std::mem::take(&mut lock(&sent)))
    }
}
