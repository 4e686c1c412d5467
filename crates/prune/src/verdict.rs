//! What the planner decides about one name, and why.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use sstage_base::JobId;
use sstage_base::message::shown;
use sstage_base::stored::{self, Bytes};

/// The plan for one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunPlan {
    #[serde(with = "stored::path")]
    pub path: PathBuf,
    /// Why nothing here is pruned, where the owner should put something right.
    pub stopped: Option<String>,
    /// The whole directory goes, as the one entry of `saves`.
    pub retire: bool,
    pub saves: Vec<Verdict>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    #[serde(with = "stored::path")]
    pub name: OsString,
    /// Not measured for names that are not saves.
    pub bytes: Option<u64>,
    /// Its size on disk, which holes and compression make less than `bytes`.
    pub disk_bytes: Option<u64>,
    pub fate: Fate,
    #[serde(flatten)]
    pub reason: Reason,
    #[serde(skip)]
    pub members: Vec<OsString>,
    /// In seconds since 1970.
    pub modified: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Keep,
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "reason", content = "detail")]
pub enum Reason {
    Newest,
    NewestByNumber,
    NewestByTime,
    Pointer(Bytes),
    Best(String),
    Resumes,
    Unfinished,
    AboveTracker,
    Short,
    Pinned(Bytes),
    Milestone(u64),
    Seed,
    Special,
    Export,
    Unlisted,
    Ranked,
    HardLinked,
    NotOwned,
    Unread,
    Unknown,
    LiveJob(JobId),
    Recent,
    EnoughRoom,
    Changed,
    Stopped,
    Superseded(u32),
    Untouched(String),
}

impl Reason {
    pub fn fate(&self) -> Fate {
        match self {
            Self::Superseded(_) | Self::Untouched(_) => Fate::Remove,
            _ => Fate::Keep,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Newest => "among the newest",
            Self::NewestByNumber => "among the newest by number; the order by time disagrees",
            Self::NewestByTime => "among the newest by time; the order by number disagrees",
            Self::Pointer(file) => return write!(f, "named by {}", shown(&**file)),
            Self::Best(metric) => return write!(f, "highest or lowest by {}", shown(metric)),
            Self::Resumes => "the newest that training can resume from",
            Self::Unfinished => "unfinished, or still being written",
            Self::AboveTracker => "beyond what the tracker names, so perhaps unfinished",
            Self::Short => "smaller than earlier saves, so perhaps unfinished",
            Self::Pinned(file) => return write!(f, "pinned by {}", shown(&**file)),
            Self::Milestone(every) => return write!(f, "a multiple of {every}"),
            Self::Seed => "the seed of the run",
            Self::Special => "its name marks it as best, last or final",
            Self::Export => "holds an exported model",
            Self::Unlisted => "not listed in `checkpoint`, so perhaps kept on purpose",
            Self::Ranked => "its framework keeps saves by a metric (see --ranked)",
            Self::HardLinked => "has another hard link",
            Self::NotOwned => "belongs to another user",
            Self::Unread => "cannot be read whole, or holds a mount",
            Self::Unknown => "not a save that sstage knows",
            Self::LiveJob(job) => return write!(f, "live job {job} names this run"),
            Self::Recent => "the run was touched too recently",
            Self::EnoughRoom => "the volume has room enough",
            Self::Changed => "the run changed while it was being pruned",
            Self::Stopped => "pruning stopped here",
            Self::Superseded(1) => "older than the newest",
            Self::Superseded(keep) => return write!(f, "older than the newest {keep}"),
            Self::Untouched(age) => return write!(f, "the whole run was untouched for {age}"),
        })
    }
}

impl RunPlan {
    pub fn removals(&self) -> impl Iterator<Item = &Verdict> {
        self.saves.iter().filter(|verdict| verdict.fate == Fate::Remove)
    }

    /// Keeps what would have gone, where `spare` says so.
    pub fn spare(&mut self, reason: &Reason, spare: impl Fn(&Verdict) -> bool) {
        for verdict in &mut self.saves {
            if verdict.fate == Fate::Remove && spare(verdict) {
                (verdict.fate, verdict.reason) = (Fate::Keep, reason.clone());
            }
        }
    }
}
