//! Frees staged data beside kept results. It is safe at its source, and may fill the disk.

use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};

use crate::Scratch;
use crate::stage_out::Staged;
use sstage_base::message::Result;
use sstage_files::remove::{self, Facts};
use sstage_files::walk::{FileKind, Missing, open_beneath};
use sstage_state::{Dir, Record};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

/// Returns at once.
pub fn free_later(
    scratch: &Scratch,
    job_dir: &Dir,
    record: &Record,
    staged: &[Staged],
) -> Result<()> {
    let is_result = |input: &Staged| {
        record.rebuilt || record.outputs.iter().any(|output| output.may_overlap(&input.place))
    };
    let inputs: Vec<Staged> =
        staged.iter().filter(|input| !input.shares_place && !is_result(input)).cloned().collect();
    if inputs.is_empty() {
        return Ok(());
    }
    spawn::detach(&FreeInputs { scratch: scratch.clone(), job_dir: job_dir.clone(), inputs })
        .map(drop)
}

#[derive(Serialize, Deserialize)]
pub struct FreeInputs {
    scratch: Scratch,
    job_dir: Dir,
    inputs: Vec<Staged>,
}

impl Program for FreeInputs {
    fn main(self, _: Channel) -> Result<()> {
        let _lock = self.scratch.lock_for_deleting()?;
        self.inputs.iter().try_for_each(|input| free(input, &self.job_dir))
    }
}

/// Jobs write into what they staged, so only what the copy made and nobody changed goes.
fn free(input: &Staged, job_dir: &Dir) -> Result<()> {
    let Some((parent, name)) = input.place.parent().zip(input.place.file_name()) else {
        return Ok(());
    };
    let Ok(parent) = open_beneath(job_dir.as_fd(), parent, Missing::Fail) else { return Ok(()) };
    let may_go = |entry: &Facts| {
        entry.kind == FileKind::Directory
            || input.is_unchanged(&input.place, entry.changed, entry.modified)
    };
    remove::tree_where(parent.as_fd(), name, &|_, entry| may_go(entry)).map(drop)
}
