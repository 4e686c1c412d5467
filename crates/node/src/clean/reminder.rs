//! Tells users of their kept results, late if need be.
//!
//! Whatever kept results from DEST, such as a server that is down, a full quota or an expired
//! ticket, often keeps the job's log from being written too.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::kept::Kept;
use crate::Scratch;
use sstage_base::message::{Context, Result};
use sstage_state::{Dir, Node};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};

/// Lies beside the note on kept results until their owner has been told.
const UNTOLD: &str = "untold";
const LOCK: &str = "reminder";
const POLL: Duration = Duration::from_secs(1);
/// Tries grow rarer, since a hung volume may hold the process of each one.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// Tries once, and leaves the rest to [`remind_later`].
pub fn tell(node: &Node, kept: &Kept) {
    let Ok(run) = kept.run() else { return };
    let is_told = run.log().tell_later_runs_too(&kept.problem().as_error());
    let noted = notes_of(node, kept).and_then(|notes| match is_told {
        true if notes.has(UNTOLD) => {
            std::fs::remove_file(notes.entry(UNTOLD)).doing("note that the user was told")
        }
        true => Ok(()),
        false => notes.mark(UNTOLD),
    });
    noted.unwrap_or_else(|problem| log::warn!("{problem}"));
}

/// Returns at once.
pub fn remind_later(node: &Node, scratch: &Scratch) -> Result<()> {
    if untold(node, scratch)?.is_empty() {
        return Ok(());
    }
    spawn::detach(&Reminder { node: node.clone(), scratch: scratch.clone() }).map(drop)
}

fn notes_of(node: &Node, kept: &Kept) -> Result<Dir> {
    node.state.child("kept")?.child(&kept.name)
}

fn untold(node: &Node, scratch: &Scratch) -> Result<Vec<Kept>> {
    let mut all = Kept::waiting_for(0, node, scratch)?;
    all.retain(|kept| {
        notes_of(node, kept).is_ok_and(|notes| notes.has(UNTOLD)) && !kept.has_expired()
    });
    Ok(all)
}

/// The one process on a node that tries again, for as long as some user is still to be told.
#[derive(Serialize, Deserialize)]
pub struct Reminder {
    node: Node,
    scratch: Scratch,
}

impl Program for Reminder {
    fn main(self, _: Channel) -> Result<()> {
        let Self { node, scratch } = &self;
        let mut first_and_last_try = HashMap::new();
        // The lock is free whenever this looks, so that no mark is made unseen just as it leaves.
        while let waiting @ [_, ..] = &untold(node, scratch)?[..] {
            let Some(_lock) = node.state.try_lock(LOCK)? else { break };
            for kept in waiting {
                let now = Instant::now();
                let (first, last) =
                    first_and_last_try.entry(kept.name.clone()).or_insert((now, now));
                let is_due =
                    last.elapsed() > (first.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                if is_due {
                    tell(node, kept);
                    *last = Instant::now();
                }
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}
