//! How a copy stands: what its supervisor writes, and what tasks and `sstage status` read.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::cache::View;
use sstage_base::amount::Amount;
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result, bytes, counted, listed};
use sstage_base::stored::Format;
use sstage_site::request::{Item, ScratchPath};
use sstage_state::{Dir, Job, Lock, LockedJob};

const STATUS: &str = "status.json";
const ALIVE: &str = "alive";
const LISTENER: &str = "first-listener";

/// The copy that brings results home has this number, and a name that sets it apart on the disk.
const STAGE_OUT: u32 = u32::MAX;
const STAGE_OUT_NAME: &str = "out";

pub type Period = std::ops::Range<SystemTime>;

/// One copy's directory, inside its job's.
#[derive(Clone, Serialize, Deserialize)]
pub struct CopyDir {
    pub number: u32,
    dir: Dir,
}

impl CopyDir {
    /// Those that stage data in.
    pub fn all(job: &Job) -> Result<Vec<Self>> {
        job.dir.numbers()?.into_iter().map(|number| Self::open(job, number)).collect()
    }

    pub(crate) fn open(job: &Job, number: u32) -> Result<Self> {
        let name = if number == STAGE_OUT { STAGE_OUT_NAME.into() } else { number.to_string() };
        Ok(Self { number, dir: job.dir.child(name)? })
    }

    pub(crate) fn add_stage_out(job: &Job) -> Result<Self> {
        Ok(Self { number: STAGE_OUT, dir: job.dir.ensure(STAGE_OUT_NAME, 0o755)? })
    }

    pub fn running_stage_out(job: &Job) -> Option<Self> {
        Self::open(job, STAGE_OUT).ok().filter(Self::is_alive)
    }

    /// How much of the job's results is home, while they are being copied.
    pub fn stage_out_progress(job: &Job) -> Option<Amount> {
        let copy = Self::open(job, STAGE_OUT).ok()?;
        // Only root can try the lock. A running copy writes its status several times a second.
        let age = copy.period().and_then(|period| period.end.elapsed().ok());
        let is_fresh = age.is_some_and(|age| age < Duration::from_secs(1));
        match Some(copy).filter(|copy| is_fresh || copy.is_alive())?.status().ok()?.state {
            State::Copying { done, .. } => Some(done),
            _ => Some(Amount::default()),
        }
    }

    pub(crate) fn add(job: &LockedJob) -> Result<Self> {
        let number = job.dir.numbers()?.last().map_or(0, |last| last + 1);
        Ok(Self { number, dir: job.dir.ensure(&number.to_string(), 0o755)? })
    }

    pub fn status(&self) -> Result<Status> {
        self.dir.read(STATUS)?.ok_or_else(|| Problem::new("the copy's status is missing"))
    }

    /// Its maker may have been killed before it wrote one.
    pub(crate) fn has_status(&self) -> bool {
        self.dir.has(STATUS)
    }

    pub(crate) fn save(&self, status: &Status) -> Result<()> {
        self.dir.write(STATUS, status)
    }

    pub(crate) fn lock(&self) -> Result<Lock> {
        self.dir.lock(ALIVE)
    }

    pub fn is_alive(&self) -> bool {
        self.dir.is_locked(ALIVE)
    }

    /// From its start to its last status, by the clock that stamps files.
    pub fn period(&self) -> Option<Period> {
        let written = |name| self.dir.about_entry(name)?.modified().ok();
        Some(written(ALIVE)?..written(STATUS)?)
    }

    /// The first step that learned how the copy ended.
    pub fn first_listener(&self) -> Option<u32> {
        self.dir.text(LISTENER)?.parse().ok()
    }

    /// Notes that `step` has learned how the copy ended, and says whether it is the first.
    pub fn is_news_to(&self, job: &Job, step: u32) -> Result<bool> {
        if self.first_listener().is_none() {
            let _lock = job.lock()?;
            if self.first_listener().is_none() {
                self.dir.replace(LISTENER, &step.to_string())?;
            }
        }
        Ok(self.first_listener() == Some(step))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub items: Vec<Item>,
    /// How often a supervisor has been started.
    pub attempts: u32,
    /// No task waits for it. Another copy has shown the sources of its items in their places.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_background: bool,
    /// While it copies, also when it waits meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub done: Amount,
    pub total: Amount,
    /// When the copying began, after the sizing.
    pub since: SystemTime,
}

impl Progress {
    /// On average so far.
    pub fn bytes_a_second(&self) -> u64 {
        (self.done.bytes as f64 / self.seconds()) as u64
    }

    /// `None` before anything is done, and past the total, as in a source that grows.
    pub fn seconds_left(&self) -> Option<u64> {
        let (done, total) = match self.total.bytes {
            0 => (self.done.files, self.total.files),
            total => (self.done.bytes, total),
        };
        let left = total.checked_sub(done).filter(|_| done > 0)?;
        Some((self.seconds() * left as f64 / done as f64).ceil() as u64)
    }

    fn seconds(&self) -> f64 {
        self.since.elapsed().unwrap_or_default().as_secs_f64().max(0.001)
    }
}

impl Format for Status {
    const NAME: &str = "copy's status";
    const VERSION: u32 = 1;
}

impl Status {
    /// With the places and flags that they got, once the copy is whole.
    pub fn settled_items(&self) -> &[Item] {
        match &self.state {
            State::Ready { summary } if !summary.settled.is_empty() => &summary.settled,
            _ => &self.items,
        }
    }

    pub(crate) fn new(items: Vec<Item>) -> Self {
        let state = State::Sizing { found: 0 };
        Self { items, attempts: 1, in_background: false, progress: None, state }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum State {
    Sizing {
        found: u64,
    },
    Waiting {
        reason: String,
    },
    Copying {
        done: Amount,
        total: Amount,
    },
    /// Moving the whole copy into the job's directory.
    Publishing,
    Ready {
        summary: Summary,
    },
    Failed {
        problem: Problem,
    },
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sizing { found } => {
                write!(f, "sizing the sources: {} so far", counted(*found, "file"))
            }
            Self::Waiting { reason } => write!(f, "waiting for {reason}"),
            Self::Copying { done, total }
                if done.files > total.files || done.bytes > total.bytes =>
            {
                write!(f, "staging: {done} so far")
            }
            Self::Copying { done, total } => write!(f, "staging: {done} of {total}"),
            Self::Publishing => f.write_str("moving the copy into place"),
            Self::Ready { summary } => summary.fmt(f),
            Self::Failed { problem } => write!(f, "failed: {problem}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub staged: Amount,
    /// The part that the cache already had.
    pub reused_bytes: u64,
    #[serde(rename = "room")]
    pub space: Space,
    pub seconds: f64,
    pub warnings: Vec<Problem>,
    /// The cached trees that must be mounted for a task to see them.
    pub views: Vec<View>,
    /// The entries with the places that they got, if looking at the sources changed any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settled: Vec<Item>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exchanged: Option<Exchanged>,
    /// For each `split` source, a digest of it and one of how it was divided.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub divisions: Vec<(String, u64)>,
    /// The places that show their source, while another copy is made in the background.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub showing_source: Vec<ScratchPath>,
    /// What was resumed, and which optional sources are missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<String>,
    /// What private copies take that lie outside the job's directory, and are mounted in it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub mounted_bytes: u64,
    /// This node's own bytes, for its counters.
    #[serde(skip)]
    pub from_source: u64,
    #[serde(skip)]
    pub from_others: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// The bytes that all the nodes got which staged together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchanged {
    pub nodes: usize,
    pub from_source: u64,
    pub from_others: u64,
}

impl Summary {
    pub fn absorb(&mut self, other: Self) {
        self.staged = self.staged + other.staged;
        self.reused_bytes += other.reused_bytes;
        self.space = self.space + other.space;
        self.seconds = self.seconds.max(other.seconds);
        self.warnings.extend(other.warnings);
        self.views.extend(other.views);
        self.lines.extend(other.lines);
        self.divisions.extend(other.divisions);
        self.showing_source.extend(other.showing_source);
        self.exchanged = self.exchanged.or(other.exchanged);
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places: Vec<String> = self.showing_source.iter().map(ToString::to_string).collect();
        if !places.is_empty() {
            write!(
                f,
                "{} will be read from the source until the copy is whole",
                listed(places.iter().map(String::as_str).collect())
            )?;
            if self.staged == Amount::default() {
                return Ok(());
            }
            f.write_str("; ")?;
        }
        let rate = bytes((self.staged.bytes as f64 / self.seconds.max(0.001)) as u64);
        write!(f, "staged {} in {:.2} s ({rate}/s)", self.staged, self.seconds)?;
        if !self.views.is_empty() || self.reused_bytes > 0 {
            let read = bytes(self.staged.bytes.saturating_sub(self.reused_bytes));
            write!(f, ", reused {} from the cache, read {read}", bytes(self.reused_bytes))?;
        }
        if let Some(Exchanged { nodes, from_source, from_others }) = self.exchanged {
            let (source, others) = (bytes(from_source), bytes(from_others));
            match nodes {
                1 => write!(f, "; it got {source} from the source and {others} from other nodes")?,
                _ => write!(
                    f,
                    "; {nodes} nodes got {source} from the source and {others} from each other"
                )?,
            }
        }
        Ok(())
    }
}
