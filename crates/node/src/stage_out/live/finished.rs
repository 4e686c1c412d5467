//! Decides which of the files in scratch are finished, and what this node can say of its saves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::journal::{Journal, OpenFile, SentFile, Stamp};
use super::messages::{Pointer, Progress, Save};
use super::scan::{Contents, Local, LocalSave, Scan};
use super::{Target, growing, whole};
use crate::stage_out::tree;
use crate::stage_out::{Caller, CopyOut};
use sstage_base::message::{Context, Problem, shown};
use sstage_base::stored::Bytes;
use sstage_prune::saves;
use sstage_state::absent_is_none;

/// A killed task's files are closed a moment before Slurm tells of its end.
const NEWS_OF_KILL: Duration = Duration::from_secs(2);
/// A save that had been still for longer was not being written when a task was killed.
const LEAST_PAUSE: Duration = Duration::from_secs(10);
const SHORT_PAUSES: u32 = 15;
const MAX_POINTER_BYTES: u64 = 1 << 20;

/// What is not in the journal yet, and may be sent now.
#[derive(Default)]
pub struct Finished<'a> {
    /// Each with its files to send.
    pub saves: Vec<(Save, Vec<&'a Local>)>,
    pub pointers: Vec<(Pointer, &'a Local)>,
    pub files: Vec<&'a Local>,
    /// Each with whether it has come to rest.
    pub growing: Vec<(&'a Local, bool)>,
    /// Why each of the others stays for now.
    pub held: Vec<Problem>,
}

pub struct Finder<'a> {
    pub target: &'a Target<'a>,
    pub all: &'a CopyOut,
    pub journal: &'a mut Journal,
    pub progress: &'a Progress,
    /// This node's parts that no turn has taken yet.
    pub own_parts: &'a BTreeMap<String, bool>,
}

fn open(local: &Local) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&local.source)
}

fn reaches_its_end(local: &Local) -> Option<bool> {
    let is_weights = local.about.is_file() && saves::holds_weights(local.name());
    saves::reaches_its_end(&open(local).ok().filter(|_| is_weights)?)
}

impl Finder<'_> {
    pub fn find<'s>(mut self, scan: &'s Scan, contents: &'s Contents<'s>) -> Finished<'s> {
        let (mut finished, mut present) = (Finished::default(), BTreeSet::new());
        for local in &contents.saves {
            present.insert(local.save.name.clone());
            self.save(local, &mut finished);
        }
        let temporary = contents.temporary.iter().filter(|_| self.all.caller != Caller::Live);
        for &local in contents.others.iter().chain(temporary) {
            let name = Bytes::from(&local.path);
            if !self.journal.has(local) {
                self.other(local, scan, contents, &mut finished);
            }
            let is_sent_aside = finished.saves.last().is_some_and(|(save, _)| save.name == name);
            if self.journal.word.saves.contains_key(&name)
                && (is_sent_aside || self.journal.has(local))
            {
                present.insert(name);
            }
        }
        self.journal.word.saves.retain(|name, share| {
            share.is_gone = !present.contains(name);
            let is_on_its_way = |part: &String| self.own_parts.contains_key(part);
            share.part.as_ref().map_or(!share.is_gone, is_on_its_way)
                || self.progress.saves.contains_key(name)
        });
        finished
    }

    fn is_end(&self) -> bool {
        !matches!(self.all.caller, Caller::Live | Caller::Sync)
    }

    /// How long a file must go unchanged.
    fn pause(&self) -> Duration {
        self.target.config.scratch.live_interval.0 / 2
    }

    fn is_still(&self, changed: SystemTime, pause: Duration) -> bool {
        // After the clock was set back, a time may lie far ahead.
        let age = changed.elapsed().unwrap_or_else(|ahead| ahead.duration());
        let is_still = self.all.caller != Caller::Live || age >= pause;
        if !is_still {
            self.target.look_again_in(pause - age);
        }
        is_still
    }

    /// Whether what was last written from `begun` to `changed` has come to rest. A program that
    /// replaces its saves faster than that would never have one sent, so it gets a shorter pause.
    fn has_rested(
        &mut self,
        busy: fn(&mut Journal) -> &mut BTreeMap<Bytes, SystemTime>,
        name: Bytes,
        (begun, changed): (SystemTime, SystemTime),
    ) -> bool {
        let (since, pause) = (busy(self.journal).get(&name).copied(), self.pause());
        if since.is_some_and(|since| begun > since && changed > since + pause) {
            return self.is_still(changed, pause / SHORT_PAUSES);
        }
        let is_still = self.is_still(changed, pause);
        match is_still {
            true => drop(busy(self.journal).remove(&name)),
            false => drop(busy(self.journal).entry(name).or_insert(changed)),
        }
        is_still
    }

    /// One that cannot be read is not.
    fn is_closed(&mut self, local: &Local) -> bool {
        if !local.about.is_file() {
            return true;
        }
        let opened = absent_is_none(open(local).on("read", &local.source));
        let Some(file) = self.target.note(opened).flatten() else { return false };
        let (name, stamp) = (Bytes::from(&local.path), Stamp::of(&local.about));
        if !self.is_end() && sstage_sys::is_open_for_writing(&file) {
            self.journal.open.insert(name, OpenFile { stamp, found_closed: None });
            return false;
        }
        // A kill since this look began may have closed it, and only a later look can know of that.
        let has_shrunk = |sent: &SentFile| whole::is_smaller(local.about.len(), sent.stamp.bytes);
        if self.all.caller == Caller::Live
            && self.journal.sent(local).is_some_and(has_shrunk)
            && local.changed().elapsed().is_ok_and(|age| age >= self.pause())
            && self.journal.open.get(&name).is_none_or(|known| known.stamp != stamp)
        {
            self.journal.open.insert(name.clone(), OpenFile { stamp, found_closed: None });
        }
        let earlier = self.journal.open.get_mut(&name).filter(|earlier| earlier.stamp == stamp);
        let closed =
            earlier.map(|earlier| *earlier.found_closed.get_or_insert_with(SystemTime::now));
        closed.is_none_or(|closed| self.is_still(closed, self.pause().min(NEWS_OF_KILL)))
    }

    /// When a task failed, if that was after `changed`.
    fn killed_after(&self, changed: SystemTime) -> Option<SystemTime> {
        self.all.run.task_failed.filter(|failed| *failed + Duration::from_secs(1) >= changed)
    }

    fn was_killed_at(&self, changed: SystemTime) -> bool {
        let pause = self.pause().max(LEAST_PAUSE);
        self.killed_after(changed).is_some_and(|failed| failed <= changed + pause)
    }

    fn was_open_at_kill(&self, local: &Local) -> bool {
        let open = self.journal.open.get(&Bytes::from(&local.path));
        open.zip(self.killed_after(local.changed())).is_some_and(|(open, failed)| {
            open.stamp == Stamp::of(&local.about)
                && open.found_closed.is_none_or(|closed| failed <= closed + NEWS_OF_KILL)
        })
    }

    fn is_cut_short(&self, local: &Local) -> bool {
        let is_whole = reaches_its_end(local);
        is_whole.map_or_else(
            || !growing::may_grow(local) && self.was_open_at_kill(local),
            |is_whole| !is_whole,
        )
    }

    fn save<'s>(&mut self, local: &'s LocalSave<'s>, finished: &mut Finished<'s>) {
        let (LocalSave { save, is_being_written, is_followed, .. }, files) = (local, local.files());
        let unsent: Vec<&Local> =
            files.iter().copied().filter(|file| !self.journal.has(file)).collect();
        let known = self.journal.word.saves.get(&save.name).cloned();
        let has_own_name = !save.path().file_name().is_some_and(saves::is_temporary);
        if (unsent.is_empty() && known.is_none()) || !(has_own_name || self.is_end()) {
            return;
        }
        let (is_new, mut share, changed) =
            (known.is_none(), known.unwrap_or_default(), local.changed());
        if !unsent.is_empty() {
            // Each is looked at, so that the journal knows of all that are open.
            let are_closed = unsent.iter().fold(true, |all, file| self.is_closed(file) & all);
            let begun = files.iter().map(|file| file.changed()).min().unwrap_or(changed);
            let is_at_rest = are_closed
                && ((*is_followed && !local.is_shrinking())
                    || self.has_rested(
                        |journal| &mut journal.busy_series,
                        Bytes::from(&save.series),
                        (begun, changed),
                    ));
            if is_at_rest && (!is_being_written || self.is_end()) {
                finished.saves.push((save.clone(), unsent.clone()));
            } else {
                finished.held.push(self.held(save.path(), "is still being written"));
            }
            (share.part, share.is_done) = (None, false);
            share.amends |= is_new && unsent.len() < files.len();
            share.is_cut_short =
                *is_being_written || files.iter().any(|file| self.is_cut_short(file));
            self.journal.word.series.insert(save.series.clone());
        }
        let is_proven = save.is_one_file() && reaches_its_end(files[0]) == Some(true);
        share.is_followed = *is_followed;
        share.is_done |= self.all.caller != Caller::Live && self.killed_after(changed).is_none();
        share.was_killed =
            self.was_killed_at(changed) && !is_followed && !is_proven && !share.is_done;
        self.journal.word.saves.insert(save.name.clone(), share);
    }

    fn held(&self, path: &Path, why: &str) -> Problem {
        let path = tree::below(&self.target.output.source, path);
        Problem::new(format!("`{}` {why}, so it is not at DEST yet", shown(&path)))
    }

    fn other<'s>(
        &mut self,
        local: &'s Local,
        scan: &Scan,
        contents: &Contents,
        finished: &mut Finished<'s>,
    ) {
        if local.about.is_dir() {
            // It may yet become a save.
            return finished.files.extend((self.all.caller != Caller::Live).then_some(local));
        }
        if !self.target.output.has_saves() {
            return finished.files.push(local);
        }
        let is_closed = self.is_closed(local);
        if let Some(targets) = self.targets(local, scan).filter(|_| is_closed) {
            let pointer = self.pointer(local, &targets, contents);
            return finished.pointers.extend(pointer.map(|pointer| (pointer, local)));
        }
        let sent = self.journal.sent(local).copied();
        if saves::is_pointer(local.name()) && local.about.len() == 0 && sent.is_some() {
            // It is being rewritten, or was when its program was killed.
            return self.journal.add(local);
        }
        let (name, changed) = (Bytes::from(&local.path), local.changed());
        let is_at_rest = is_closed
            && self.has_rested(|journal| &mut journal.busy_files, name, (changed, changed));
        let is_old =
            || local.about.created().map_or(true, |born| self.is_still(born, self.pause()));
        if is_at_rest && self.is_spoilt(local, sent) {
            return self.set_aside(local, finished);
        } else if (sent.is_some() || (!is_at_rest && is_old())) && growing::may_grow(local) {
            return finished.growing.push((local, is_at_rest));
        } else if !is_at_rest {
            return finished.held.push(self.held(&local.path, "is still open for writing"));
        }
        finished.files.push(local);
    }

    /// Whether a file that belongs to no save was cut short. Only weights are of no use even
    /// where DEST has no earlier version.
    fn is_spoilt(&self, local: &Local, sent: Option<SentFile>) -> bool {
        let (bytes, is_weights) = (local.about.len(), saves::holds_weights(local.name()));
        let earlier = || {
            let at_dest =
                || Some(self.target.volume.look_at(&self.target.at_dest(&local.path)).ok()??.bytes);
            sent.map(|sent| sent.stamp.bytes).or_else(at_dest).unwrap_or(0)
        };
        let has_shrunk = || {
            (self.was_killed_at(local.changed()) || self.was_open_at_kill(local))
                && whole::is_smaller(bytes, earlier())
                && reaches_its_end(local).is_none()
        };
        let is_emptied =
            || (is_weights || self.was_open_at_kill(local)) && bytes == 0 && earlier() > 0;
        local.about.is_file()
            && !growing::is_named_as_log(local)
            && (is_weights && self.is_cut_short(local) || has_shrunk() || is_emptied())
    }

    fn set_aside<'s>(&mut self, local: &'s Local, finished: &mut Finished<'s>) {
        let held = self.held(&local.path, "was not written to its end");
        match (self.is_end(), local.path.file_name()) {
            (false, _) => finished.held.push(held),
            (true, None) => drop(self.target.note::<()>(Err(held))),
            (true, Some(_)) => {
                let name = Bytes::from(&local.path);
                let share = self.journal.word.saves.entry(name.clone()).or_default();
                (share.part, share.is_cut_short) = (None, true);
                let (members, series) = ([name.clone()].into(), String::new());
                let save = Save { name, members, is_directory: false, series, number: (0, 0) };
                finished.saves.push((save, vec![local]));
            }
        }
    }

    /// What a link or a pointer file names, below DEST or as a bare number, each with whether it is a tracker's.
    fn targets(&self, local: &Local, scan: &Scan) -> Option<Vec<(PathBuf, bool)>> {
        let dir = tree::parent(&local.path);
        let in_source = |target: &Path| match target.is_absolute() {
            true => scan.roots.iter().find_map(|root| {
                Some(tree::below(&root.path, target.strip_prefix(&root.source).ok()?))
            }),
            false => tidy(&dir.join(target)),
        };
        if local.about.is_symlink() {
            return Some(vec![(in_source(&local.source.read_link().ok()?)?, false)]);
        }
        let mut text = Vec::new();
        let file = saves::is_pointer(local.name()).then(|| open(local).ok())??;
        file.take(MAX_POINTER_BYTES).read_to_end(&mut text).ok()?;
        // A container's path, or an earlier job's, is matched by its last name.
        let place = |(target, is_tracker): (PathBuf, bool)| {
            let by_name = || Some(dir.join(target.file_name()?));
            Some((in_source(&target).or_else(by_name)?, is_tracker))
        };
        Some(saves::named_by(local.name(), &text)?.into_iter().filter_map(place).collect())
    }

    /// `None` while a file that it names has yet to be sent.
    fn pointer(
        &self,
        local: &Local,
        targets: &[(PathBuf, bool)],
        contents: &Contents,
    ) -> Option<Pointer> {
        let mut pointer =
            Pointer { path: Bytes::from(&local.path), awaits: Vec::new(), tracks: None };
        for (target, is_tracker) in targets {
            let name = target.file_name().unwrap_or_default();
            let number = name.to_str().and_then(|name| name.parse::<u64>().ok());
            let is_beside = |save: &Save| save.path().parent() == target.parent();
            let is_named = |save: &&Save| {
                save.path() == target
                    || save.members.iter().any(|member| target.starts_with(&**member))
                    || (is_beside(save) && number == Some(save.number.1))
            };
            let saves = || contents.saves.iter().map(|local| &local.save);
            let is_awaited = |other: &&Local| {
                other.path.starts_with(target)
                    && other.about.is_file()
                    && other.path != local.path
                    && !saves::is_pointer(other.name())
                    && !self.journal.has(other)
                    && (self.journal.sent(other).is_none() || !growing::may_grow(other))
            };
            if let Some(local) = contents.saves.iter().find(|local| is_named(&&local.save)) {
                // An earlier attempt at DEST must not be taken for the save that has yet to be sent.
                let save = &local.save;
                if !local.files().iter().all(|file| self.journal.has(file))
                    && save.members.iter().any(|member| self.target.has_at_dest(member.as_ref()))
                {
                    return None;
                }
                pointer.awaits.extend(save.members.iter().cloned());
                pointer.tracks = is_tracker.then(|| (save.series.clone(), save.number));
            } else if contents.others.iter().any(is_awaited)
                || (number.is_some()
                    && *is_tracker
                    && saves().any(is_beside)
                    && self.all.caller == Caller::Live)
            {
                return None;
            } else if self.journal.word.saves.contains_key(&Bytes::from(target))
                || (saves::may_be_save(name, &self.target.patterns)
                    && !contents.others.iter().any(|other| other.path.starts_with(target)))
            {
                pointer.awaits.push(Bytes::from(target));
            }
        }
        Some(pointer)
    }
}

/// Without `.` and `..`. `None` if it leads above its start.
fn tidy(path: &Path) -> Option<PathBuf> {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => tidy.pop().then_some(())?,
            Component::Normal(name) => tidy.push(name),
            _ => {}
        }
    }
    Some(tidy)
}
