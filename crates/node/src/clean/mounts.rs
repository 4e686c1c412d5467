//! Takes away what was mounted in a job's directory, and what was behind those mounts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cache::{self, View};
use crate::scratch::{MOUNTED, Scratch};
use crate::transfer::{CopyDir, State};
use sstage_base::message::Result;
use sstage_site::request::ScratchPath;
use sstage_state::{Dir, Job, noted};
use sstage_sys::channel::{Channel, Received};
use sstage_sys::spawn::{self, Program};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct Mounts {
    job_dir: Dir,
    views: Vec<View>,
    /// The places of images and of sources, also those of a copy that was killed.
    others: Vec<ScratchPath>,
    has_source: bool,
}

impl Mounts {
    pub(super) fn of(job_dir: &Dir, copies: &[CopyDir]) -> Self {
        let (mut views, mut others, mut has_source) = (Vec::new(), Vec::new(), false);
        for status in copies.iter().filter_map(|copy| copy.status().ok()) {
            for item in status.settled_items().iter().filter(|item| item.background || item.mount) {
                others.push(item.dest.clone());
                has_source |= item.background;
            }
            if let State::Ready { summary } = status.state {
                views.extend(summary.views);
            }
        }
        Self { job_dir: job_dir.clone(), views, others, has_source }
    }

    pub(super) fn places(&self) -> impl Iterator<Item = &ScratchPath> {
        self.views.iter().map(|view| &view.dest).chain(&self.others)
    }

    /// Whoever drops the last mount of a hung volume waits for it, beyond the reach of any signal.
    pub(super) fn hide(&self) -> Result<()> {
        if !self.has_source {
            return cache::hide(&self.job_dir, &self.views, &self.others);
        }
        match spawn::detach(self)?.receive(TIMEOUT) {
            Received::Message(hidden) => hidden,
            Received::Nothing | Received::Closed => {
                log::warn!("a source that does not answer is still being unmounted");
                Ok(())
            }
        }
    }
}

impl Program for Mounts {
    fn main(self, epilog: Channel) -> Result<()> {
        epilog.send(&cache::hide(&self.job_dir, &self.views, &self.others));
        Ok(())
    }
}

/// It comes after the results are copied, as links among them may lead into these.
pub(super) fn free(job: &Job, scratch: &Scratch) -> Result<()> {
    noted::kill_all(job);
    scratch.discard_work(&format!("{MOUNTED}{}.", job.id))
}
