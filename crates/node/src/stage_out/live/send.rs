//! One node's look at an entry: it sends what is finished, leaves its word, and takes a turn if
//! that may bring something to DEST.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::finished::{Finder, Finished};
use super::journal::Journal;
use super::messages::{Progress, Save, WaitingSave};
use super::names::Names;
use super::part::NewPart;
use super::run_dir::{LAST_EPOCH, RunDir, behind};
use super::scan::{Contents, Local, Scan};
use super::upload::Upload;
use super::{Target, growing, takeover};
use crate::stage_out::compare::{SAMPLE_BYTES, are_equal, is_newer};
use crate::stage_out::entry::Entry;
use crate::stage_out::paths::real_path;
use crate::stage_out::tree::{self, FileInfo};
use crate::stage_out::{Caller, CopyOut, peers};
use sstage_base::amount::Amount;
use sstage_base::message::{Problem, Result, listed, shown};
use sstage_base::stored::Bytes;
use sstage_files::walk::lock;
use sstage_site::request::Output;

/// The node that holds the turn may have taken this one's parts by then, or else the next look tries again.
const WAIT_FOR_TURN: Duration = Duration::from_secs(2);
/// A turn that takes this node's own part asks for one more word, and one that prunes for another.
const MAX_ANSWERS: u32 = 2;
/// Saves that are copied within this time share one scan and one turn.
const SMALL_SAVES: Duration = Duration::from_secs(1);

pub struct Sender<'a> {
    target: &'a Target<'a>,
    dir: &'a RunDir,
    all: &'a CopyOut,
    index: usize,
    journal: Journal,
    /// As it is stored. `None` if this run has sent nothing yet, or a later run has removed the journal.
    stored: Option<Journal>,
    /// For `sstage sync`, the epoch in which it began.
    sync_epoch: Option<u64>,
    pub sent: Amount,
    /// It has left its last word.
    pub has_finished: bool,
}

/// What a look leaves undone.
pub struct Left {
    pub epoch: u64,
    /// Set while something of this node's waits for another node.
    pub awaited: Option<Problem>,
    /// What is not at DEST because it is not finished.
    pub unfinished: Vec<Problem>,
    /// Set if the program's newest save is not whole.
    pub refused: Option<Problem>,
}

impl<'a> Sender<'a> {
    pub fn new(
        target: &'a Target<'a>,
        dir: &'a RunDir,
        all: &'a CopyOut,
        index: usize,
    ) -> Result<Self> {
        // A process that was killed left those.
        for (name, _) in dir.own_parts()?.into_iter().filter(|(_, is_whole)| !is_whole) {
            dir.volume.remove(&dir.part(&name))?;
        }
        let stored = Journal::read(dir)?;
        let journal = stored.clone().unwrap_or_default();
        let sync_epoch = match all.caller {
            Caller::Sync => Some(dir.progress()?.epoch),
            _ => None,
        };
        Ok(Self {
            target,
            dir,
            all,
            index,
            journal,
            stored,
            sync_epoch,
            sent: Amount::default(),
            has_finished: false,
        })
    }

    /// It looks again after each save, so that the others hear of one before the next is copied.
    pub fn look(&mut self) -> Result<Left> {
        let is_end = !matches!(self.all.caller, Caller::Live | Caller::Sync);
        let (mut to_try, mut has_tried_files, mut answers) = (None::<BTreeSet<Bytes>>, false, 0);
        let (began, mut has_sent) = (Instant::now(), false);
        loop {
            // In this order, a part of this node's is always in one of the two.
            let (own_parts, progress) = (self.dir.own_parts()?, self.dir.progress()?);
            let entry = Entry::find(self.index, self.target.output, self.all.scratch());
            let scan = Scan::of(self.target, &entry, self.all.scratch())?;
            let contents = scan.contents(self.target);
            self.update_journal(&scan);
            let (target, all, journal) = (self.target, self.all, &mut self.journal);
            let mut finished =
                Finder { target, all, journal, progress: &progress, own_parts: &own_parts }
                    .find(&scan, &contents);
            self.free_superseded(&contents, &progress);
            target.note(self.send_pointers(&scan, &finished));

            // What the program finishes from now on is left to the next look, or this one might never end.
            let to_try = to_try.get_or_insert_with(|| {
                finished.saves.iter().map(|(save, _)| save.name.clone()).collect()
            });
            if self.all.caller == Caller::Live && progress.epoch > 0 {
                // If saves come faster than they go, the newest must not wait behind the rest.
                // Those that another node has sent come first, so that all work on the same.
                finished.saves.sort_by_key(|(save, _)| {
                    (!progress.saves.contains_key(&save.name), Reverse(save.number))
                });
                if has_sent && began.elapsed() > target.config.scratch.live_interval.0 {
                    to_try.clear();
                }
            }
            let has_saves = finished.saves.iter().any(|(save, _)| to_try.contains(&save.name));
            let has_files =
                !has_tried_files && (!finished.files.is_empty() || !finished.growing.is_empty());
            self.save_journal()?;
            if is_end && !has_saves && !has_files {
                self.require_all_sent(&scan);
                self.has_finished = !target.has_failed();
            }
            let epoch = if self.has_finished { LAST_EPOCH } else { progress.epoch };
            let is_news = self.dir.leave_word(&self.journal.word, epoch)?;
            lock(&target.report).was_busy |= is_news;
            let now = if self.has_finished { progress } else { self.take_turn(progress, is_news)? };
            if now.epoch != epoch && !self.has_finished && answers < MAX_ANSWERS {
                answers += 1;
                continue;
            }
            if has_saves {
                let began = Instant::now();
                has_sent = true;
                for (save, files) in &finished.saves {
                    if began.elapsed() < SMALL_SAVES && to_try.remove(&save.name) {
                        target.note(self.send_save(&scan, save, files));
                    }
                }
            } else if has_files {
                has_tried_files = true;
                self.send_growing(&mut finished);
                target.note(self.send_files(&scan, &finished.files));
            } else {
                if !finished.saves.is_empty() {
                    target.look_again_in(Duration::ZERO);
                }
                return self.left(&now, finished.held);
            }
            answers = 0;
            self.save_journal()?;
        }
    }

    fn save_journal(&mut self) -> Result<()> {
        if self.stored.as_ref() != Some(&self.journal) {
            self.journal.save(self.dir)?;
            self.stored = Some(self.journal.clone());
        }
        Ok(())
    }

    /// Forgets the files that are gone, and adds those that DEST has without their being sent.
    fn update_journal(&mut self, scan: &Scan) {
        let all: Vec<&Local> = scan.roots.iter().flat_map(Local::all).collect();
        let present: HashSet<&Path> = all.iter().map(|local| &*local.path).collect();
        if !self.target.has_failed() {
            self.journal.sent.retain(|path, _| present.contains(Path::new(&**path)));
            self.journal.open.retain(|path, _| present.contains(Path::new(&**path)));
            self.journal.busy_files.retain(|path, _| present.contains(Path::new(&**path)));
        }
        let (run, scratch) = (&self.all.run, self.all.scratch().unwrap_or(Path::new("")));
        let staged =
            run.staged.iter().filter(|staged| self.target.output.may_overlap(&staged.place));
        let staged: Vec<_> =
            staged.map(|staged| (staged, real_path(staged.source.as_ref()))).collect();
        for local in all {
            if self.journal.sent(local).is_some() {
                continue;
            }
            let (named, about) = (self.target.at_dest(&local.path), &local.about);
            let in_scratch = local.source.strip_prefix(scratch).unwrap_or(&local.source);
            let modified = about.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            let own_source = staged.iter().find(|(staged, source)| {
                staged.is_unchanged(in_scratch, local.changed(), modified)
                    && in_scratch
                        .strip_prefix(&*staged.place)
                        .is_ok_and(|rest| tree::below(source, rest) == named)
            });
            // Renaming a directory leaves the files in it unchanged, so this may be another source's.
            let has_stayed = own_source.is_some_and(|(staged, _)| {
                local.way_changed < staged.period.end && run.staged.len() == 1
            });
            let is_at_dest = || {
                if let Some(bucket) = self.target.volume.bucket() {
                    let is_as_staged = |there: FileInfo| {
                        there.bytes == about.len()
                            && own_source.is_some_and(|(staged, _)| {
                                local.way_changed < staged.period.end
                                    || there.modified
                                        == modified
                                            - Duration::from_nanos(about.mtime_nsec() as u64)
                            })
                    };
                    return own_source.is_some()
                        && bucket
                            .look_at(&named)
                            .is_ok_and(|there| there.is_some_and(is_as_staged));
                }
                let Ok(Some(there)) = tree::look_at(&named) else { return false };
                own_source.is_some_and(|(staged, _)| is_newer(&there, staged.period.start))
                    || ((there.mtime(), there.mtime_nsec()) == (about.mtime(), about.mtime_nsec())
                        && (own_source.is_some() && there.len() == about.len()
                            || are_equal(&local.source, &named, SAMPLE_BYTES)))
            };
            let is_worth_a_look =
                !about.is_dir() && (own_source.is_some() || self.stored.is_none());
            if has_stayed || (is_worth_a_look && is_at_dest()) {
                self.journal.add(local);
            }
        }
    }

    /// Removes the copies in scratch of saves that pruning has found to be old.
    fn free_superseded(&self, contents: &Contents, progress: &Progress) {
        let superseded: HashSet<&Bytes> = progress.superseded.iter().collect();
        for local in contents.saves.iter().filter(|_| self.all.caller == Caller::Live) {
            if local.save.members.iter().all(|member| superseded.contains(member))
                && !self.journal.word.saves.contains_key(&local.save.name)
                && local.files().iter().all(|file| self.journal.has(file))
            {
                let removed =
                    local.members.iter().try_for_each(|member| tree::remove(&member.source));
                removed.unwrap_or_else(|problem| log::info!("{problem}"));
            }
        }
    }

    fn upload(&self) -> Option<Upload<'_>> {
        let (target, dir, journal) = (self.target, self.dir, &self.journal);
        let overlaps = |other: &&Output| {
            !other.is_repeat_of(target.output)
                && (other.dest.starts_with(&target.dest) || target.dest.starts_with(&other.dest))
        };
        let rivals =
            self.all.outputs.iter().filter(overlaps).map(|other| dir.of_entry(other)).collect();
        Some(Upload { bucket: target.volume.bucket()?, target, dir, journal, rivals })
    }

    /// `upload` does it for a bucket.
    fn copy<'s>(
        &self,
        scan: &Scan,
        files: &[&'s Local],
        upload: impl FnOnce(Upload, &NewPart) -> Result<Vec<&'s Local>>,
    ) -> Result<(NewPart<'a>, Vec<&'s Local>)> {
        let part = NewPart::new(self.target, self.dir)?;
        let copied = match self.upload() {
            Some(to_bucket) => upload(to_bucket, &part)?,
            None => part.copy(scan, files, self.all.scratch().unwrap_or(Path::new("")))?,
        };
        Ok((part, copied))
    }

    fn note_sent(&mut self, files: &[&Local]) {
        for local in files {
            self.journal.add(local);
            if local.about.is_file() {
                self.sent = self.sent + Amount { files: 1, bytes: local.about.len() };
            }
        }
    }

    fn send_save(&mut self, scan: &Scan, save: &Save, files: &[&Local]) -> Result<()> {
        let (part, copied) = self.copy(scan, files, |upload, _| upload.save(save, files))?;
        if copied.len() == files.len() {
            let name = part.hand_in(self.all.run.job.rank(), Some(save.clone()), Vec::new())?;
            self.journal.word.saves.entry(save.name.clone()).or_default().part = Some(name);
            self.note_sent(files);
        }
        Ok(())
    }

    fn send_pointers(&mut self, scan: &Scan, finished: &Finished) -> Result<()> {
        let files: Vec<&Local> = finished.pointers.iter().map(|(_, local)| *local).collect();
        if files.is_empty() {
            return Ok(());
        }
        let (part, copied) =
            self.copy(scan, &files, |upload, part| upload.pointers(&files, &part.tree()))?;
        let paths: HashSet<&Path> = copied.iter().map(|local| &*local.path).collect();
        let pointers = finished.pointers.iter().filter(|(_, local)| paths.contains(&*local.path));
        part.hand_in(
            self.all.run.job.rank(),
            None,
            pointers.map(|(pointer, _)| pointer.clone()).collect(),
        )?;
        self.note_sent(&copied);
        Ok(())
    }

    fn send_files(&mut self, scan: &Scan, files: &[&Local]) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let (part, copied) = self.copy(scan, files, |upload, _| upload.files(files))?;
        part.hand_in(self.all.run.job.rank(), None, Vec::new())?;
        self.note_sent(&copied);
        Ok(())
    }

    /// Those that were rewritten and have come to rest join the other files.
    fn send_growing(&mut self, finished: &mut Finished) {
        let (target, dir) = (self.target, self.dir);
        if let Some(upload) = self.upload() {
            let (at_rest, open): (Vec<_>, Vec<_>) =
                finished.growing.iter().partition(|(_, is_at_rest)| *is_at_rest);
            finished.files.extend(at_rest.iter().map(|(local, _)| local));
            let open: Vec<&Local> = open.iter().map(|(local, _)| *local).collect();
            let sent = target.note(upload.growing(&open, self.all.caller == Caller::Live));
            return self.note_sent(&sent.unwrap_or_default());
        }
        let names = Names { target, dir, may_replace_newer: &|| false };
        let (mut new, mut sent) = (Vec::new(), Vec::new());
        for &(local, is_at_rest) in &finished.growing {
            let earlier = self.journal.sent(local);
            match target
                .note(earlier.map_or(Ok(None), |earlier| growing::append(&names, local, earlier)))
            {
                Some(Some(file)) => {
                    self.sent.bytes +=
                        file.stamp.bytes - earlier.map_or(0, |file| file.stamp.bytes);
                    sent.push((local, file));
                }
                Some(None) if is_at_rest => finished.files.push(local),
                Some(None) => new.push(local),
                None => {}
            }
        }
        let begin = || {
            let (part, mut begun) = (NewPart::new(target, dir)?, Vec::new());
            for &local in &new {
                begun.extend(part.copy_so_far(local)?.map(|file| (local, file)));
            }
            part.hand_in(self.all.run.job.rank(), None, Vec::new()).map(|_| begun)
        };
        let begun = (!new.is_empty()).then(|| target.note(begin())).flatten().unwrap_or_default();
        self.sent.bytes += begun.iter().map(|(_, file)| file.stamp.bytes).sum::<u64>();
        for (local, file) in sent.into_iter().chain(begun) {
            self.sent.files += 1;
            self.journal.sent.insert(Bytes::from(&local.path), file);
        }
    }

    /// Scratch is freed next, so whatever kept a file from being sent must count as a failure.
    fn require_all_sent(&self, scan: &Scan) {
        let mut all = scan.roots.iter().flat_map(Local::all);
        if let Some(local) = all.find(|local| !local.about.is_dir() && !self.journal.has(local)) {
            let cause = format!("cannot copy {}: it keeps changing", shown(&local.source));
            self.target.note::<()>(Err(Problem::new(cause)));
        }
    }

    /// The saves that `sstage sync` would refuse by words from before it began. Another node may
    /// have finished them since.
    fn doubted_earlier(&self, progress: &Progress) -> Vec<Bytes> {
        let is_old = |waiting: &WaitingSave| {
            waiting.doubt.is_some() && self.sync_epoch.is_some_and(|epoch| waiting.epoch <= epoch)
        };
        let shares = self.journal.word.saves.iter().filter(|(name, share)| {
            !share.is_given_up() && progress.saves.get(*name).is_some_and(is_old)
        });
        shares.map(|(name, _)| name.clone()).collect()
    }

    /// Returns how things stand afterwards.
    fn take_turn(&self, progress: Progress, is_news: bool) -> Result<Progress> {
        let (target, dir, began) = (self.target, self.dir, Instant::now());
        let has_parts =
            || -> Result<bool> { Ok(dir.own_parts()?.values().any(|is_whole| *is_whole)) };
        let may_publish = !progress.saves.is_empty() && {
            let epochs = dir.epochs()?;
            (progress.saves.values()).any(|waiting| {
                (is_news || waiting.doubt.is_none()) && behind(&epochs, waiting.epoch).is_empty()
            })
        };
        while may_publish || !self.doubted_earlier(&progress).is_empty() || has_parts()? {
            if let Ok(turn) = dir.try_turn()? {
                let mut publisher = takeover::before(target, dir, turn)?;
                publisher.publish(false)?;
                publisher.ask_again(&self.doubted_earlier(&publisher.progress))?;
                if publisher.published > 0
                    && target.output.live
                    && !target.output.pruned.is_empty()
                    && matches!(self.all.caller, Caller::Live | Caller::Sync)
                {
                    publisher.prune()?;
                }
                return Ok(publisher.progress);
            } else if began.elapsed() > WAIT_FOR_TURN {
                target.look_again_in(WAIT_FOR_TURN);
                // The next look must find that there is news.
                return dir.withdraw_word().map(|()| progress);
            }
            peers::pause(began);
        }
        Ok(progress)
    }

    fn left(&self, progress: &Progress, mut unfinished: Vec<Problem>) -> Result<Left> {
        let (mut awaited, mut refused) = (None, None);
        if self.all.caller != Caller::Sync {
            return Ok(Left { epoch: progress.epoch, awaited, unfinished, refused });
        }
        let (epochs, dest) = (self.dir.epochs()?, shown(&self.target.dest));
        let stalled = |what: String| {
            Problem::new(format!(
                "{what} is not in {dest}, as another node does not finish its part"
            ))
            .hint("look for that node's error in the job's log")
        };
        for (name, share) in &self.journal.word.saves {
            let Some(waiting) = progress.saves.get(name).filter(|_| share.part.is_some()) else {
                continue;
            };
            let (name, missing) = (shown(&**name), behind(&epochs, waiting.epoch));
            match &waiting.doubt {
                Some(doubt) if missing.is_empty() => {
                    let problem =
                        Problem::new(format!("the save {name} {doubt}, so it is not in {dest}"));
                    match share.is_given_up() {
                        true => unfinished.push(problem),
                        false => {
                            refused = Some(problem.hint(
                                "run sstage sync between saves, and delete one that was given up",
                            ))
                        }
                    }
                }
                _ if missing.is_empty() => awaited = Some(stalled(format!("the save {name}"))),
                _ => {
                    let nodes = listed(missing.into_iter().collect());
                    awaited = Some(stalled(format!("the save {name}, which waits for {nodes},")));
                }
            }
        }
        if !self.dir.own_parts()?.is_empty() {
            awaited = Some(stalled("what this node sent".into()));
        }
        Ok(Left { epoch: progress.epoch, awaited, unfinished, refused })
    }
}
