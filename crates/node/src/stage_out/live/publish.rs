//! The turn of one node: it puts the parts that have come together, and moves to DEST what is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::messages::{Part, Progress, Save, WaitingPointer, WaitingSave, Word};
use super::names::{Arrival, Names};
use super::run_dir::{Epochs, LAST_EPOCH, RunDir, Turn, behind};
use super::{Target, upload, whole};
use crate::stage_out::tree;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_files::copy::side_by_side;
use sstage_files::walk::lock;
use sstage_prune::saves;

/// Inside a part: the tree as it will be at DEST.
pub const TREE: &str = "tree";

pub struct Publisher<'a> {
    pub target: &'a Target<'a>,
    pub dir: &'a RunDir,
    pub progress: Progress,
    names: Names<'a>,
    turn: Turn<'a>,
    /// As they were before the parts were listed, so that all which a word speaks of has come.
    pub epochs: Epochs,
    /// How many saves this turn has brought to DEST.
    pub published: usize,
}

impl<'a> Publisher<'a> {
    pub fn new(
        target: &'a Target<'a>,
        dir: &'a RunDir,
        turn: Turn<'a>,
        may_replace_newer: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let (epochs, progress) = (dir.epochs()?, dir.progress()?);
        let names = Names { target, dir, may_replace_newer };
        Ok(Self { target, dir, progress, names, turn, epochs, published: 0 })
    }

    pub fn save_progress(&self) -> Result<()> {
        self.dir.save_progress(&self.progress, &self.turn)
    }

    pub fn are_all_done(&self) -> bool {
        behind(&self.epochs, LAST_EPOCH).is_empty()
    }

    /// With `is_ending`, it will hear no more from the nodes that are behind.
    pub fn publish(&mut self, is_ending: bool) -> Result<()> {
        let is_answered = |waiting: &WaitingSave| behind(&self.epochs, waiting.epoch).is_empty();
        let mut words = BTreeMap::new();
        if is_ending || self.are_all_done() || self.progress.saves.values().any(is_answered) {
            for (node, epoch) in &mut self.epochs {
                match epoch.map(|epoch| self.dir.word(node, epoch)).transpose()?.flatten() {
                    Some(word) => drop(words.insert(node.clone(), word)),
                    None => *epoch = None,
                }
            }
        }
        if let Some(save) = self.progress.moving.clone() {
            self.move_to_dest(&save)?;
        }
        let incomplete = self.take_parts()?;
        if self.progress.is_set_aside {
            if !self.are_all_done() {
                return Ok(());
            }
            self.take_back()?;
        }
        let mut waiting: Vec<WaitingSave> = self.progress.saves.values().cloned().collect();
        waiting.retain(|waiting| !words.is_empty() && !incomplete.contains(&waiting.save.name));
        waiting.sort_by_key(|waiting| waiting.save.number);
        for WaitingSave { save, epoch, .. } in waiting {
            let is_agreed = behind(&self.epochs, epoch).is_empty();
            if is_agreed || (is_ending && save.is_one_file()) {
                let judged = self.judge(&save, &words.values().collect::<Vec<_>>());
                self.target.note(judged);
                self.publish_pointers();
            }
        }
        self.publish_pointers();
        self.save_progress()
    }

    /// Makes every node look again before these saves are judged.
    pub fn ask_again(&mut self, names: &[Bytes]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.progress.epoch += 1;
        for (_, waiting) in self.progress.saves.iter_mut().filter(|(name, _)| names.contains(name))
        {
            (waiting.epoch, waiting.doubt) = (self.progress.epoch, None);
        }
        self.save_progress()
    }

    /// Returns the saves of which a part could not be taken.
    fn take_parts(&mut self) -> Result<BTreeSet<Bytes>> {
        let (mut taken, mut incomplete) = (Vec::new(), BTreeSet::new());
        for (name, _) in self.dir.parts()?.into_iter().filter(|(_, is_whole)| *is_whole) {
            let Some(part) = self.dir.volume.read::<Part>(&self.dir.note_on_part(&name))? else {
                continue;
            };
            let took = self.take_part(&part);
            match self.target.note(took) {
                Some(()) => taken.push(name),
                None => incomplete.extend(part.save.map(|save| save.name)),
            }
        }
        if !taken.is_empty() {
            lock(&self.target.report).was_busy = true;
            self.save_progress()?;
        }
        for name in taken {
            self.dir.volume.remove(&self.dir.part(&name))?;
            self.dir.volume.remove_file(&self.dir.note_on_part(&name))?;
        }
        Ok(incomplete)
    }

    /// It can be done again after a kill, as each file leaves the part by a rename.
    fn take_part(&mut self, Part { sender, save, pointers }: &Part) -> Result<()> {
        let from = self.dir.part(&sender.part).join(TREE);
        let to = if save.is_some() { self.dir.tree() } else { self.target.dest.clone() };
        if let Some(save) = save {
            self.progress.epoch += 1;
            let mut save = save.clone();
            let earlier = self.progress.saves.remove(&save.name);
            save.members.extend(earlier.into_iter().flat_map(|earlier| earlier.save.members));
            self.progress.superseded.retain(|member| !save.members.contains(member));
            let waiting = WaitingSave { save, epoch: self.progress.epoch, doubt: None };
            self.progress.saves.insert(waiting.save.name.clone(), waiting);
        }
        // In a bucket, only pointers are in the part itself.
        let (volume, mut found) = (&self.target.volume, Vec::new());
        volume.with_directories(|| tree::walk(&from, Path::new("")).map(|all| found = all))?;
        let (dirs, files): (Vec<_>, Vec<_>) = found.iter().partition(|(_, about)| about.is_dir());
        volume.refresh(&self.dir.path.join("names"));
        for (path, about) in &dirs {
            tree::make_writable(&tree::below(&from, path), about)?;
            tree::make_dir_like(&tree::below(&to, path), about)?;
        }
        for (index, pointer) in pointers.iter().enumerate() {
            let file = format!("{}.{index}", sender.part);
            let sent = tree::below(&from, pointer.path.as_ref());
            if volume.look_at(&sent)?.is_some() {
                volume.rename(&sent, &self.pointer_file(&file))?;
            }
            self.progress.trackers.extend(pointer.tracks.clone());
            if !self.progress.pointers.iter().any(|waiting| waiting.file == file) {
                let (pointer, sender) = (pointer.clone(), sender.clone());
                self.progress.pointers.push(WaitingPointer { pointer, sender, file });
            }
        }
        let (names, failure) = (&self.names, std::sync::OnceLock::new());
        side_by_side(&files, self.target.threads(), |_, (path, _)| {
            let (file, to) = (&tree::below(&from, path), &tree::below(&to, path));
            let placed = names.place(&Arrival { file, path, to, sender, is_pointer: false });
            // One file that cannot be placed must not keep the others from DEST.
            placed.unwrap_or_else(|problem| drop(failure.set(problem)));
            Ok(())
        })?;
        dirs.iter().for_each(|(path, _)| tree::flush(&tree::below(&to, path)));
        failure.into_inner().map_or(Ok(()), Err)
    }

    pub fn pointer_file(&self, name: &str) -> PathBuf {
        self.dir.path.join("pointers").join(name)
    }

    fn judge(&mut self, save: &Save, words: &[&Word]) -> Result<()> {
        let shares: Vec<_> = words.iter().filter_map(|word| word.saves.get(&save.name)).collect();
        let doubt = match shares.iter().find(|share| share.part.is_none()) {
            Some(unsent) if !unsent.is_gone => return Ok(()),
            Some(_) => Some("lacks files that a node lost or deleted before they were copied"),
            None => {
                let tracked = self.progress.trackers.get(&save.series).copied();
                whole::doubt(self.target, self.dir, save, words, tracked)?
            }
        };
        let Some(doubt) = doubt else { return self.move_to_dest(save) };
        if !shares.is_empty() && shares.iter().all(|share| share.is_gone) {
            self.forget(save)?;
        } else if let Some(waiting) = self.progress.saves.get_mut(&save.name) {
            waiting.doubt = Some(doubt.into());
        }
        Ok(())
    }

    /// For a save that the program deleted before all of it had come.
    fn forget(&mut self, save: &Save) -> Result<()> {
        self.progress.saves.remove(&save.name);
        let names_it = |waiting: &WaitingPointer| {
            waiting.pointer.awaits.iter().any(|path| save.members.contains(path))
        };
        self.progress.pointers.retain(|waiting| !names_it(waiting));
        let remove = |member: &PathBuf| self.target.volume.remove(&self.dir.tree().join(member));
        save.member_paths().iter().try_for_each(remove)?;
        upload::withdraw(self.target, save)
    }

    fn move_to_dest(&mut self, save: &Save) -> Result<()> {
        self.progress.moving = Some(save.clone());
        self.save_progress()?;
        let (top, dest, dir) = (self.dir.tree(), &self.target.dest, tree::parent(save.path()));
        let make = |above: &Path| {
            let model = tree::below(&top, above);
            tree::make_dir_like(&tree::below(dest, above), &model.metadata().on("read", &model)?)
        };
        let volume = &self.target.volume;
        volume.with_directories(|| {
            dir.ancestors().collect::<Vec<_>>().into_iter().rev().try_for_each(make)
        })?;
        if let Some(bucket) = volume.bucket() {
            bucket.delete(upload::leftovers(self.target, self.dir, save)?)?;
        }
        match save.is_directory && !self.target.is_bucket {
            true => {
                save.member_paths().iter().try_for_each(|member| self.move_directory(member))?
            }
            false => volume.merge(&top, dest, &save.member_paths())?,
        }
        match volume.bucket() {
            Some(_) => volume.remove_file(&upload::flag(self.target, save))?,
            None => tree::flush(&tree::below(dest, dir)),
        }
        (self.progress.moving, self.published) = (None, self.published + 1);
        self.progress.saves.remove(&save.name);
        log::info!("{} is at DEST", shown(&dest.join(save.path())));
        Ok(())
    }

    /// A save of that name that is at DEST leaves it while its files are replaced.
    fn move_directory(&self, member: &Path) -> Result<()> {
        let (new, named) = (self.dir.tree().join(member), self.target.at_dest(member));
        let old = self.dir.path.join("old");
        if tree::look_at(&old)?.is_none() {
            match (tree::look_at(&new)?, tree::look_at(&named)?) {
                (None, _) => return Ok(()),
                (_, None) => return tree::rename(&new, &named),
                (_, Some(there)) if !there.is_dir() => {
                    let cause = format!("cannot write {}: it is no directory", shown(&named));
                    return Err(Problem::new(cause).hint("move it away"));
                }
                _ => fs::rename(&named, &old).on("replace", &named)?,
            }
        }
        // What the earlier attempt left would make this one look unfinished.
        for name in tree::names(&old)?.iter().filter(|name| saves::is_temporary(name.as_ref())) {
            tree::remove(&old.join(name))?;
        }
        tree::merge(&new, &old, &[PathBuf::new()])?;
        tree::rename(&old, &named)
    }

    fn is_home(&self, path: &Bytes) -> bool {
        let path = Path::new(&**path);
        let holds_it = |waiting: &WaitingSave| {
            waiting.save.members.iter().any(|member| path.starts_with(&**member))
        };
        // In a bucket, a save's files come before any word of it does. Its flag comes before both.
        !self.progress.saves.values().any(holds_it)
            && self.target.has_at_dest(path)
            && !upload::may_be_flagged(self.target, path)
    }

    /// Of each pointer, the newest version whose save is at DEST goes there, and older ones are dropped.
    fn publish_pointers(&mut self) {
        let (mut published, mut left) = (BTreeSet::new(), Vec::new());
        for waiting in std::mem::take(&mut self.progress.pointers).into_iter().rev() {
            let WaitingPointer { pointer, sender, file } = &waiting;
            let (file, path) = (&self.pointer_file(file), Path::new(&*pointer.path));
            let whose = (pointer.path.clone(), sender.node.clone());
            let to = &self.target.at_dest(path);
            let done = if published.contains(&whose) {
                Some(self.target.volume.remove_file(file))
            } else {
                let arrival = Arrival { file, path, to, sender, is_pointer: true };
                pointer
                    .awaits
                    .iter()
                    .all(|path| self.is_home(path))
                    .then(|| self.names.place(&arrival))
            };
            match done.and_then(|done| self.target.note(done)) {
                Some(()) => drop(published.insert(whose)),
                None => left.push(waiting),
            }
        }
        left.reverse();
        self.progress.pointers = left;
    }
}
