//! What a job asks of sstage. It is made at submission, and anyone can forge one.

mod options;
mod pattern;
mod scratch_path;

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::Level;
use crate::message::{Problem, Result, shown};
use crate::stored::{self, Bytes, Format};
pub use options::{JobOption, Place};
pub use pattern::{Fields, JobNames, Pattern};
pub use scratch_path::{ScratchPath, TMP_DIR};

/// Slurm carries at most 128 KiB in one variable.
pub const MAX_BYTES: usize = 96 << 10;
pub const MAX_ENTRIES: usize = 500;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub stage: Vec<Stage>,
    pub out: Vec<StageOut>,
    pub prune: Vec<Prune>,
    pub checks: Option<Level>,
    /// A step has added to what its job asked.
    pub of_step: bool,
    /// Set by the job's first step, so that `%x`, `%A` and `%a` mean the same in all the others.
    pub names: Option<JobNames>,
    /// The batch job's log, where the epilog tells of results that it could not copy out.
    pub log: Option<Pattern>,
}

impl Format for Request {
    const NAME: &str = "job's request";
    const VERSION: u32 = 1;
}

/// One entry of `--stage-to-scratch`: with patterns in a request, with paths on a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage<Source = Pattern, Dest = Pattern> {
    pub source: Source,
    pub dest: Dest,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub glob: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub extract: bool,
    /// `None` leaves it to the source's volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Bytes>,
}

/// A [`Stage`] with its patterns filled in for one job on one node.
pub type Item = Stage<Bytes, ScratchPath>;

/// One entry of `--stage-out`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageOut {
    pub source: Pattern,
    pub dest: Pattern,
    #[serde(default)]
    pub merge: bool,
}

/// A [`StageOut`] with its patterns filled in for one job on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub source: ScratchPath,
    #[serde(with = "stored::path")]
    pub dest: PathBuf,
}

/// One entry of `--prune-checkpoints`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prune {
    pub dir: Pattern,
    pub keep: NonZeroU32,
}

impl Request {
    /// Reads a request that came with a job, and repeats the checks made at submission.
    pub fn receive(text: &[u8]) -> Result<Self> {
        check_size(text.len())?;
        let request = Self::decode(text)?;
        request.validate()?;
        Ok(request)
    }

    pub fn asks_for_nothing(&self) -> bool {
        !self.needs_scratch() && self.prune.is_empty()
    }

    pub fn needs_scratch(&self) -> bool {
        !self.stage.is_empty() || !self.out.is_empty()
    }

    /// Adds what a step asks for to what its job did.
    pub fn merge(&mut self, later: Self) -> Result<()> {
        later.stage.into_iter().for_each(|entry| add_once(&mut self.stage, entry));
        later.out.into_iter().for_each(|entry| add_once(&mut self.out, entry));
        later.prune.into_iter().for_each(|entry| add_once(&mut self.prune, entry));
        self.checks = later.checks.or(self.checks);
        self.log = self.log.take().or(later.log);
        self.of_step |= later.of_step;
        self.validate()
    }

    /// Without the entries that use `%x`, `%A` or `%a`.
    pub fn without_named(mut self) -> Self {
        let is_named =
            |patterns: [&Pattern; 2]| patterns.iter().any(|pattern| pattern.needs_names());
        self.stage.retain(|entry| !is_named([&entry.source, &entry.dest]));
        self.out.retain(|entry| !is_named([&entry.source, &entry.dest]));
        Self { log: None, ..self }
    }

    fn validate(&self) -> Result<()> {
        let entries = self.stage.len() + self.out.len() + self.prune.len();
        if entries > MAX_ENTRIES {
            return Err(Problem::new(format!(
                "the job has {entries} entries, and the limit is {MAX_ENTRIES}"
            ))
            .hint("name a directory or a glob instead of each file"));
        }
        check_size(self.encode().len())?;
        let placeholders = Fields::placeholders();
        self.outputs(&placeholders, false)?;
        self.prune.iter().try_for_each(|prune| prune.dir.absolute(&placeholders).map(drop))?;
        refuse_collisions(&self.items(&placeholders)?)
    }

    /// The entries to stage, but for those that need a field which is not known yet.
    pub fn items(&self, fields: &Fields) -> Result<Vec<Item>> {
        let known = self
            .stage
            .iter()
            .filter(|entry| fields.fill(&entry.source) && fields.fill(&entry.dest));
        known
            .map(|Stage { source, dest, glob, extract, cache, exclude }| {
                Ok(Item {
                    source: Bytes(source.absolute(fields)?.into()),
                    dest: ScratchPath::for_staging(&dest.expand(fields))?,
                    glob: *glob,
                    extract: *extract,
                    cache: *cache,
                    exclude: exclude.clone(),
                })
            })
            .collect()
    }

    /// Where this node's results go, but for entries that need a field which is not known yet.
    pub fn outputs(&self, fields: &Fields, several_nodes: bool) -> Result<Vec<Output>> {
        let known =
            self.out.iter().filter(|entry| fields.fill(&entry.source) && fields.fill(&entry.dest));
        known
            .map(|entry| {
                let mut dest = entry.dest.absolute(fields)?;
                if several_nodes && !entry.merge && !entry.dest.uses(b"N") {
                    dest.push(&fields.node);
                }
                Ok(Output { source: ScratchPath::new(&entry.source.expand(fields))?, dest })
            })
            .collect()
    }
}

impl Item {
    /// Whether DEST holds what is staged, and may be shared, instead of being its copy.
    pub fn lands_inside(&self) -> bool {
        self.glob || self.extract || self.dest.is_top()
    }

    fn owns(&self, other: &Self) -> bool {
        !self.lands_inside() && other.dest.starts_with(&*self.dest)
    }
}

pub fn refuse_collisions(items: &[Item]) -> Result<()> {
    for (index, later) in items.iter().enumerate() {
        let collides =
            |earlier: &&Item| *earlier != later && (earlier.owns(later) || later.owns(earlier));
        if let Some(earlier) = items[..index].iter().find(collides) {
            let [first, second] = [earlier, later]
                .map(|item| format!("{} (DEST {})", shown(&*item.source), item.dest));
            return Err(Problem::new(format!("{first} and {second} collide in scratch"))
                .hint("give each a DEST of its own, as in SRC:DEST"));
        }
    }
    Ok(())
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(Problem::new(format!(
            "the job's request takes {bytes} bytes, and the limit is {MAX_BYTES}"
        ))
        .hint("name a directory or a glob instead of each file"));
    }
    Ok(())
}

pub fn add_once<T: PartialEq>(list: &mut Vec<T>, entry: T) {
    if !list.contains(&entry) {
        list.push(entry);
    }
}

#[cfg(test)]
mod tests;
