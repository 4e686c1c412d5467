//! What the nodes of a run leave for each other in its directory. Paths are below DEST.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use sstage_base::JobId;
use sstage_base::stored::{Bytes, Format};

/// Which run a directory is of.
#[derive(Clone, Serialize, Deserialize)]
pub struct About {
    pub job: JobId,
    pub restarts: u32,
    /// A host list of those that write to this DEST.
    pub nodes: String,
    pub began: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Save {
    /// The directory that holds it, and its name without an ending or a rank.
    pub name: Bytes,
    /// Its directory, or its files.
    pub members: BTreeSet<Bytes>,
    pub is_directory: bool,
    /// It is equal for the saves of one directory whose names have one shape.
    pub series: String,
    pub number: (u64, u64),
}

impl Save {
    pub fn path(&self) -> &Path {
        self.name.as_ref()
    }

    pub fn member_paths(&self) -> Vec<PathBuf> {
        self.members.iter().map(|member| member.0.clone().into()).collect()
    }

    /// No other node can have a piece of it.
    pub fn is_one_file(&self) -> bool {
        !self.is_directory && self.members.iter().eq([&self.name])
    }
}

/// A link, or a file such as `latest`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pointer {
    pub path: Bytes,
    /// What must be at DEST before it.
    pub awaits: Vec<Bytes>,
    /// The series and number of the save beyond which its framework takes none for finished.
    pub tracks: Option<(String, (u64, u64))>,
}

/// Files that one node has copied. It is written once they are whole.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub sender: Sent,
    /// The save that all its files belong to.
    pub save: Option<Save>,
    pub pointers: Vec<Pointer>,
}

/// Where a file came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sent {
    pub node: String,
    pub rank: usize,
    /// The names of one node's parts are in the order of their making.
    pub part: String,
}

/// What a node found when it last looked.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Word {
    /// The saves that it has written and that are not yet at DEST.
    pub saves: BTreeMap<Bytes, Share>,
    /// The series that it has written to in this run.
    pub series: BTreeSet<String>,
}

/// One node's files of a save.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The last part that brought some. `None` while there are more to send.
    pub part: Option<String>,
    /// The program has deleted them.
    pub is_gone: bool,
    /// The program has gone on to a later save.
    pub is_followed: bool,
    /// The program has ended well, or has run `sstage sync`.
    pub is_done: bool,
    /// A task failed or was killed at about the time of the last write.
    pub was_killed: bool,
    /// They are known not to be whole.
    pub is_cut_short: bool,
    /// Others of the save's files were at DEST already.
    pub amends: bool,
}

impl Share {
    /// For a save that is not whole: the program has gone on without it.
    pub fn is_given_up(&self) -> bool {
        self.is_followed || self.is_gone
    }
}

/// How publishing stands. Only the node whose turn it is changes it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    /// It rises with each part of a save, and when `sstage sync` asks about one again.
    /// A word counts for the saves that had come when it was read.
    pub epoch: u64,
    pub saves: BTreeMap<Bytes, WaitingSave>,
    /// Oldest first, with each version of a file, as the save that a later one names may never come.
    pub pointers: Vec<WaitingPointer>,
    /// By series, the number that its tracker last named.
    pub trackers: BTreeMap<String, (u64, u64)>,
    /// The save that is being moved to DEST. Whoever finds one here finishes that.
    pub moving: Option<Save>,
    /// What waits has been moved to `DEST.unfinished`, as a node did not finish.
    pub is_set_aside: bool,
    /// Files and directories of saves that newer ones at DEST have replaced.
    pub superseded: Vec<Bytes>,
    /// The log has said that another job holds up pruning.
    #[serde(default)]
    pub has_told_of_live_job: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WaitingSave {
    pub save: Save,
    /// That of its last part, or of the last question about it.
    pub epoch: u64,
    /// Why it is not whole, once every node has sent all that it has.
    pub doubt: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WaitingPointer {
    pub pointer: Pointer,
    pub sender: Sent,
    /// Its name among the run's pointers.
    pub file: String,
}

impl Progress {
    pub fn has_waiting(&self) -> bool {
        !self.saves.is_empty() || !self.pointers.is_empty()
    }
}

impl Format for About {
    const NAME: &str = "note on a run's saves";
    const VERSION: u32 = 1;
}

impl Format for Part {
    const NAME: &str = "note on a node's results";
    const VERSION: u32 = 1;
}

impl Format for Word {
    const NAME: &str = "note on a node's saves";
    const VERSION: u32 = 1;
}

impl Format for Progress {
    const NAME: &str = "list of waiting saves";
    const VERSION: u32 = 1;
}
