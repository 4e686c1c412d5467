//! Frees staged data beside kept results. It is safe at its source, and may fill the disk.

use std::os::fd::AsFd;
use std::path::Path;

use crate::message::Result;
use crate::node::{Dir, Record, Scratch};
use crate::remove::{self, Facts, Kind};
use crate::request::ScratchPath;
use crate::stage::{CopyDir, Period, State};
use crate::walk::{Missing, open_beneath};

/// A tree that a copy put in scratch whole, so that the job could not write there until it ended.
pub struct Input {
    place: ScratchPath,
    staged: Period,
}

impl Input {
    /// Those of a job's `copies` that no `--stage-out` covers.
    pub fn all(copies: &[CopyDir], record: &Record) -> Vec<Self> {
        let is_result = |place: &ScratchPath| {
            record.rebuilt || record.outputs.iter().any(|output| output.source.overlaps(place))
        };
        let of_copy = |copy: &CopyDir| {
            let status =
                copy.status().ok().filter(|status| matches!(status.state, State::Ready { .. }))?;
            let staged = copy.period()?;
            let items = status
                .items
                .into_iter()
                .filter(|item| !item.lands_inside() && !is_result(&item.dest));
            Some(items.map(move |item| Self { place: item.dest, staged: staged.clone() }))
        };
        copies.iter().filter_map(of_copy).flatten().collect()
    }

    /// Jobs write into what they staged, so only what the copy made and nobody changed goes.
    fn may_go(&self, entry: &Facts) -> bool {
        entry.kind == Kind::Directory
            || (entry.born.is_some_and(|born| self.staged.contains(&born))
                && entry.modified < self.staged.end)
    }

    fn free(&self, job_dir: &Dir) -> Result<()> {
        let Some((parent, name)) = self.place.parent().zip(self.place.file_name()) else {
            return Ok(());
        };
        let Ok(parent) = open_beneath(job_dir.as_fd(), parent, Missing::Fail) else {
            return Ok(());
        };
        remove::tree_where(parent.as_fd(), name, &|_, entry| self.may_go(entry)).map(drop)
    }
}

/// Returns at once. `kept` is the job's directory, under a parent that only root can change.
pub fn free_later(scratch: &Scratch, kept: &Path, inputs: &[Input]) -> Result<()> {
    if inputs.is_empty() {
        return Ok(());
    }
    scratch.delete_later(|| {
        let job_dir = Dir::open(kept)?;
        inputs.iter().try_for_each(|input| input.free(&job_dir))
    })
}
