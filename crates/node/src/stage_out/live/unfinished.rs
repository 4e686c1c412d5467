//! `DEST.unfinished/JOB.RUN`, for the saves that were not whole when their run ended.

use std::path::Path;

use super::messages::WaitingSave;
use super::publish::Publisher;
use super::run_dir::behind;
use super::upload;
use crate::stage_out::tree;
use sstage_base::message::{Problem, Result, listed, shown};

const MAX_SAVES_SHOWN: usize = 10;

impl Publisher<'_> {
    /// Moves what still waits to `DEST.unfinished`, and says so. False if it stays where it is.
    pub fn set_aside(&mut self) -> Result<bool> {
        if !self.progress.has_waiting() {
            return Ok(true);
        }
        let (top, aside) = (self.dir.tree(), self.dir.unfinished());
        let volume = &self.target.volume;
        let made = volume
            .make_dirs(tree::parent(&aside))
            .and_then(|()| volume.make_private_dir(&aside, &aside));
        let place = if made.is_ok() { &aside } else { &top };
        // A run that takes this one over need not say it again.
        let untold = if self.progress.is_set_aside { 0 } else { self.progress.saves.len() };
        for waiting in self.progress.saves.values().take(untold.min(MAX_SAVES_SHOWN)) {
            self.target.warn(self.unfinished(waiting, place));
        }
        if let more @ 1.. = untold.saturating_sub(MAX_SAVES_SHOWN) {
            self.target
                .warn(Problem::new(format!("{more} more such saves are in {}", shown(place))));
        }
        if made.is_err() {
            return Ok(false);
        }
        self.progress.is_set_aside = true;
        self.save_progress()?;
        self.move_waiting(&top, &aside)?;
        for waiting in &self.progress.pointers {
            let (file, to) = (self.pointer_file(&waiting.file), aside.join(&*waiting.pointer.path));
            // The pointer itself stays, for the case that its save becomes whole after all.
            let _ = volume.make_dirs(tree::parent(&to)).and_then(|()| volume.copy(&file, &to));
            if self.progress.saves.is_empty() {
                let (pointer, to) =
                    (self.target.at_dest(waiting.pointer.path.as_ref()), shown(&to));
                let cause = format!(
                    "{} was not replaced, as the save that it would name is not there; the job's own is {to}",
                    shown(&pointer)
                );
                self.target.warn(Problem::new(cause));
            }
        }
        Ok(true)
    }

    /// For when the last node has finished after all.
    pub fn take_back(&mut self) -> Result<()> {
        let aside = self.dir.unfinished();
        // What came since is newer.
        self.move_waiting(&self.dir.tree(), &aside)?;
        self.move_waiting(&aside, &self.dir.tree())?;
        self.target.volume.remove(&aside)?;
        self.target.volume.remove_if_empty(tree::parent(&aside));
        self.progress.is_set_aside = false;
        self.save_progress()
    }

    fn move_waiting(&self, from: &Path, to: &Path) -> Result<()> {
        for WaitingSave { save, .. } in self.progress.saves.values() {
            self.target.volume.make_dirs(&tree::below(to, tree::parent(save.path())))?;
            self.target.volume.merge(from, to, &save.member_paths())?;
        }
        Ok(())
    }

    fn unfinished(
        &self,
        WaitingSave { save, epoch, doubt }: &WaitingSave,
        place: &Path,
    ) -> Problem {
        let missing: Vec<&str> = behind(&self.epochs, *epoch).into_iter().collect();
        let (dest, name) = (shown(&self.target.dest), shown(save.path()));
        let (place, flag) =
            (shown(&place.join(save.path())).to_string(), upload::flag(self.target, save));
        let (place, if_whole) = match upload::is_flagged(self.target, save).unwrap_or(false) {
            true => (
                format!("marked by {}, with any marker of its own in {place}", shown(&flag)),
                "move that marker into it and delete the other",
            ),
            false => (format!("in {place} and not in {dest}"), "move it there"),
        };
        match doubt.as_ref().filter(|_| missing.is_empty()) {
            Some(doubt) => Problem::new(format!("the save {name} {doubt}, so it is {place}"))
                .hint(format!("if it is whole, {if_whole}; if not, delete it")),
            None => {
                let nodes = if missing.is_empty() { "a node".into() } else { listed(missing) };
                Problem::new(format!("the save {name} may lack files from {nodes}, so it is {place}"))
                    .hint("it is completed if that node finishes its copy, or its kept results are fetched, before the next run begins; after that, delete it")
            }
        }
    }
}
