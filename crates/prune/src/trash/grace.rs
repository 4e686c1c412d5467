//! How long a save waits in the trash.
//!
//! A config that is empty or missing while it is being replaced reads as the defaults, and their
//! grace may be shorter than the site's. So each save notes a longer one beside its record.

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use nix::fcntl::OFlag;

use super::open_file;
use sstage_site::config::prune::PruneConfig;

/// Holds a number of seconds.
const NOTE: &str = "grace";

#[derive(Clone, Copy)]
pub struct Grace {
    seconds: u64,
    /// Something in `[prune]` is not a default, so the site's config was really read.
    is_stated: bool,
}

impl Grace {
    pub fn of(config: &PruneConfig) -> Self {
        let default = PruneConfig::default();
        let is_stated = config.grace != default.grace
            || config.timeout != default.timeout
            || *config.state_dir != *default.state_dir
            || !config.policies.is_empty();
        Self { seconds: config.grace.0.as_secs(), is_stated }
    }

    /// The seconds that the save in `item` waits.
    pub fn for_item(self, item: BorrowedFd) -> u64 {
        if self.is_stated { self.seconds } else { noted(item).max(self.seconds) }
    }

    /// Brings the note in `item` up to date. The caller holds the item's lock.
    pub fn note_in(self, item: BorrowedFd) -> io::Result<()> {
        let default = PruneConfig::default().grace.0.as_secs();
        if !self.is_stated || noted(item).max(default) == self.seconds.max(default) {
            return Ok(());
        }
        let mut note = open_file(item, NOTE, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC)?;
        note.write_all(format!("{}\n", self.seconds).as_bytes())
    }
}

fn noted(item: BorrowedFd) -> u64 {
    let mut text = String::new();
    let Ok(note) = open_file(item, NOTE, OFlag::O_RDONLY) else { return 0 };
    let read = note.take(32).read_to_string(&mut text);
    read.ok().and_then(|_| text.trim().parse().ok()).unwrap_or(0)
}
