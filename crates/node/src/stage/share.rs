//! Finds this node's share of a `split` source.

use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::input::Input;
use crate::transfer::JobLimits;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Result};
use sstage_files::copy::{self, Divider, Division};
use sstage_sys::Descriptor;
use sstage_worker::{Work, WorkerContext};

/// Writes the share to `file`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Divide {
    pub input: Input,
    pub rank: usize,
    pub nodes: usize,
    pub limits: JobLimits,
    pub file: Descriptor,
}

impl Divide {
    /// `fill` tells the divider of every entry of the source.
    pub fn by(&self, fill: impl FnOnce(&Divider) -> Result<()>) -> Result<Division> {
        let source = self.input.source(false);
        let divider = Divider::new(&source);
        fill(&divider)?;
        let (share, division) = divider.share(self.rank, self.nodes);
        self.file.write_all_at(&share.to_bytes(), 0).doing("note the share").map(|()| division)
    }
}

impl Work for Divide {
    type Output = Division;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, context: &WorkerContext) -> Result<Division> {
        context.use_volume(self.input.limits.as_ref());
        let (source, options) = (self.input.source(false), self.input.options()?);
        self.by(|divider| {
            let add = |seen: &copy::Seen| {
                divider.add(if source.extract { seen.name.as_ref() } else { seen.path }, seen.stat);
                self.limits.check(Space { bytes: 0, inodes: context.note_file() })
            };
            copy::survey(&source, &options, &context.control, &add).map(drop)
        })
    }
}
