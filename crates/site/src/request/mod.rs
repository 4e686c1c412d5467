//! What a job asks of sstage. It is made at submission, and anyone can forge one.

mod feature;
mod fields;
mod options;
mod output;
mod pattern;
mod scratch_path;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroU32;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::config::{Level, SavePattern};
use crate::url_access::{self, Variables};
pub use feature::Feature;
pub use fields::escape;
pub use options::{JobOption, Place, names_a_directory};
pub use output::{Output, StageOut};
pub use pattern::{Fields, JobNames, Pattern};
pub use scratch_path::{ScratchPath, TMP_DIR, without_scratch_variable};
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::{Bytes, Format};
use sstage_base::url::{Url, is_url};

/// Slurm carries at most 128 KiB in one variable.
pub const MAX_BYTES: usize = 96 << 10;
pub const MAX_ENTRIES: usize = 500;
/// For all paths together, once their fields are filled in.
const MAX_EXPANDED_BYTES: usize = 4 << 20;
/// The request's name for `job_control_setenv`.
pub const CONTROL_VARIABLE: &str = "SSTAGE_REQUEST";
/// The name under which prologs and epilogs get it.
pub const HOOK_VARIABLE: &str = "SPANK_SSTAGE_REQUEST";
/// Marks a step of `sstage status`, which must not wait for its job's data.
pub const STATUS_VARIABLE: &str = "SLURM_SSTAGE_STATUS";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    /// What a node must be able to do, or else refuse the job.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub needs: BTreeSet<Feature>,
    pub stage: Vec<Stage>,
    pub out: Vec<StageOut>,
    pub prune: Vec<Prune>,
    pub checks: Option<Level>,
    /// A step has added to what its job asked.
    pub of_step: bool,
    /// Set by the job's first step, so that `%x`, `%A` and `%a` mean the same in all the others.
    pub names: Option<JobNames>,
    /// The job's log, where the epilog tells of results that it could not copy out.
    pub log: Option<Pattern>,
    /// The submitter's, for the directories that are made for results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub umask: Option<u32>,
    /// A task follows the prolog at once, as it does for sbatch and srun but not for salloc.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_task: bool,
    /// The sources that the step itself names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub named_by_step: Vec<Pattern>,
    /// By variable, the queries of http(s) sources. They may be signatures, so they are never encoded.
    #[serde(skip)]
    pub queries: Variables,
}

impl Format for Request {
    const NAME: &str = "job's request";
    const VERSION: u32 = 2;

    /// Readers of version 1 would ignore `needs`.
    fn lowest_version(&self) -> u32 {
        if self.needs.is_empty() { 1 } else { 2 }
    }

    fn has_feature(name: &str) -> bool {
        Feature::exists(name)
    }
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
    /// Each archive lands in a directory named after it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub subdirs: bool,
    /// Members that are archives are unpacked too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nested: bool,
    /// DEST ends in a slash, so a SRC that turns out to be a file lands inside it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inside: bool,
    /// `None` leaves it to the source's volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<Split>,
    /// DEST shows the source until the copy is whole.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub background: bool,
    /// The source is an image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mount: bool,
    /// A missing source is no error.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// Absolute links bring their content.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follow: bool,
    /// It is only brought into the cache, for `sstage cache warm`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub warm: bool,
    /// The source is the DEST of a `--stage-out` with this flag. No entry of a request has it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resume: bool,
    /// The variable that holds the query of an http(s) source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
}

impl<Source, Dest> Stage<Source, Dest> {
    /// With no flag.
    pub fn new(source: Source, dest: Dest) -> Self {
        let (glob, extract, inside, background, mount, optional, resume) = Default::default();
        let (subdirs, nested, cache, exclude, split, query, follow, warm) = Default::default();
        Self {
            source,
            dest,
            glob,
            extract,
            subdirs,
            nested,
            inside,
            cache,
            exclude,
            split,
            background,
            mount,
            optional,
            follow,
            warm,
            resume,
            query,
        }
    }
}

impl Stage {
    fn refuse_contradictions(&self) -> Result<()> {
        let (cause, fix) = match self {
            Self { split: Some(_), background: true, .. } => (
                "`split` and `background` do not go together, as the source cannot stand in for a share",
                "leave out one of them",
            ),
            Self { split: Some(_), mount: true, .. } => {
                ("`split` cannot divide the one image that `mount` takes", "leave out one of them")
            }
            Self { extract: true, mount: true, .. } => (
                "`mount` and `extract` do not go together",
                "use `mount` for a squashfs or erofs image, and `extract` for an archive",
            ),
            Self { follow: true, .. } if self.extract || self.mount => (
                "`follow` is for a directory, and the links in an archive or an image stay links",
                "leave it out",
            ),
            Self { subdirs: true, extract: false, .. } => {
                ("`subdirs` is for archives that are unpacked", "write extract+subdirs")
            }
            Self { nested: true, extract: false, .. } => {
                ("`nested` is for archives that are unpacked", "write extract+nested")
            }
            Self { warm: true, .. } if self.background || self.cache != Some(true) => {
                ("`warm` is a flag that only `sstage cache warm` gives", "run that command")
            }
            Self { resume: true, .. } => {
                ("`resume` is a flag of --stage-out", "write --stage-out=SRC:DEST:resume")
            }
            Self { query: Some(name), .. } if !url_access::is_query_variable(name) => {
                ("a source's query is not where it belongs", "submit the job again")
            }
            _ => return Ok(()),
        };
        Err(Problem::new(cause).hint(fix))
    }
}

/// Whose nodes a source is divided among.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    Job,
    Step,
    /// On a node, one of the others becomes this.
    Share {
        rank: usize,
        nodes: usize,
    },
}

/// A [`Stage`] with its patterns filled in for one job on one node.
pub type Item = Stage<Bytes, ScratchPath>;

/// One entry of `--prune-checkpoints`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prune<Dir = Pattern> {
    pub dir: Dir,
    pub keep: NonZeroU32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<SavePattern>,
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

    /// Whether a DEST will be a mount that a copy's supervisor makes.
    pub fn has_mounts(&self) -> bool {
        self.stage.iter().any(|entry| entry.background || entry.mount)
    }

    /// Whether every node must have the job's directory before any task starts.
    pub fn needs_all_nodes(&self) -> bool {
        !self.stage.is_empty() || self.out.iter().any(|entry| entry.resume || entry.live)
    }

    /// The entries to stage, with one for each DEST that is resumed.
    pub fn sources(&self) -> Vec<Stage> {
        let resumed = self.out.iter().filter(|entry| entry.resume).map(|entry| Stage {
            cache: Some(false),
            resume: true,
            ..Stage::new(entry.dest.clone(), entry.source.clone())
        });
        self.stage.iter().cloned().chain(resumed).collect()
    }

    /// The job's variables that its sources need, if any is a URL.
    pub fn url_variables(&self, get: impl Fn(&str) -> Option<OsString>) -> Variables {
        let has_url = self.stage.iter().any(|entry| is_url(entry.source.as_path()));
        let queries = self.stage.iter().filter_map(|entry| entry.query.clone());
        url_access::variables(url_access::names().filter(|_| has_url).chain(queries), get)
    }

    pub fn needs_scratch(&self) -> bool {
        !self.stage.is_empty() || !self.out.is_empty()
    }

    /// Adds what a step asks for to what its job did.
    pub fn merge(&mut self, later: Self) -> Result<()> {
        later.stage.into_iter().for_each(|entry| self.add_stage(entry));
        later.out.into_iter().for_each(|entry| add_once(&mut self.out, entry));
        later.prune.into_iter().for_each(|entry| add_once(&mut self.prune, entry));
        self.needs.extend(later.needs);
        self.checks = later.checks.or(self.checks);
        self.log = self.log.take().or(later.log);
        self.umask = self.umask.or(later.umask);
        self.of_step |= later.of_step;
        later.named_by_step.into_iter().for_each(|entry| add_once(&mut self.named_by_step, entry));
        self.validate()
    }

    /// The same request, as a step makes it.
    pub fn of_a_step(mut self) -> Self {
        self.out.iter_mut().for_each(|entry| entry.of_step = true);
        self.stage.iter_mut().for_each(|entry| entry.split = entry.split.and(Some(Split::Step)));
        let named_by_step = self.stage.iter().map(|entry| entry.source.clone()).collect();
        Self { of_step: self.needs_scratch(), named_by_step, ..self }
    }

    /// A repeat counts as one with or without the slash after DEST, and from the job or a step.
    fn add_stage(&mut self, entry: Stage) {
        let plain = |entry: &Stage| Stage {
            inside: false,
            split: entry.split.and(Some(Split::Job)),
            ..entry.clone()
        };
        let wanted = plain(&entry);
        if !self.stage.iter().any(|known| known.source == entry.source && plain(known) == wanted) {
            self.stage.push(entry);
        }
    }

    /// Refuses what collides once it is known which sources are directories. `is_dir` gives `None`
    /// where that cannot be told.
    pub fn refuse_collisions_given(&self, is_dir: impl Fn(&Path) -> Option<bool>) -> Result<()> {
        let mut items = self.items(&Fields::placeholders())?;
        for item in items.iter_mut().filter(|item| item.inside) {
            is_dir(Path::new(&*item.source)).map_or(Ok(()), |is_dir| item.settle_dest(is_dir))?;
        }
        refuse_collisions(&items)
    }

    /// Whether some result's place, or the log that tells of it, depends on `%x`, `%A` or `%a`.
    pub fn results_need_names(&self) -> bool {
        let mut places = self.out.iter().flat_map(|entry| [&entry.source, &entry.dest]);
        places.any(Pattern::needs_names) || self.log.iter().any(Pattern::needs_names_as_log)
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
        self.check_expanded_size()?;
        self.stage.iter().try_for_each(Stage::refuse_contradictions)?;
        self.out.iter().try_for_each(StageOut::refuse_contradictions)?;
        let placeholders = Fields::placeholders();
        self.outputs(&placeholders, false)?;
        self.prune.iter().try_for_each(|prune| prune.dir.absolute(&placeholders).map(drop))?;
        refuse_collisions(&self.items(&placeholders)?)
    }

    /// Root's helpers fill in the fields, and a few bytes of `%x` can stand for a thousand.
    fn check_expanded_size(&self) -> Result<()> {
        let longest = |pattern: &Pattern| pattern.longest(self.names.as_ref());
        let staged = self.stage.iter().flat_map(|entry| [&entry.source, &entry.dest]);
        let out = self.out.iter().flat_map(|entry| [&entry.source, &entry.dest]);
        let paths: usize =
            staged.chain(out).chain(&self.log).chain(&self.named_by_step).map(longest).sum();
        // Each such entry holds its own list of the directories to prune.
        let lists = 1 + self.out.iter().filter(|entry| entry.live || entry.resume).count();
        let pruned: usize = self.prune.iter().map(|prune| longest(&prune.dir)).sum();
        if paths + lists * pruned > MAX_EXPANDED_BYTES {
            return Err(Problem::new(
                "with their fields filled in, the job's paths may take over 4 MiB",
            )
            .hint("use fewer entries, or fewer fields such as %x"));
        }
        Ok(())
    }

    /// The entries to stage, but for those that need a field which is not known yet.
    pub fn items(&self, fields: &Fields) -> Result<Vec<Item>> {
        let mut known = self.sources();
        known.retain(|entry| fields.fill(&entry.source) && fields.fill(&entry.dest));
        let on_node = |entry: Stage| {
            Ok(Item {
                source: Bytes(entry.source.absolute(fields)?.into()),
                dest: ScratchPath::for_staging(&entry.dest.expand(fields))?,
                glob: entry.glob,
                extract: entry.extract,
                subdirs: entry.subdirs,
                nested: entry.nested,
                inside: entry.inside,
                cache: entry.cache,
                exclude: entry.exclude,
                split: entry.split,
                background: entry.background,
                mount: entry.mount,
                optional: entry.optional,
                follow: entry.follow,
                warm: entry.warm,
                resume: entry.resume,
                query: entry.query,
            })
        };
        known.into_iter().map(on_node).collect()
    }

    /// The sources that have `%N`, and so differ from node to node.
    pub fn sources_by_node(&self, fields: &Fields) -> Vec<Bytes> {
        let by_node = self.stage.iter().filter(|entry| entry.source.uses(b"N"));
        by_node.map(|entry| Bytes(entry.source.expand(fields).into())).collect()
    }

    /// Where this node's results go, but for entries that need a field which is not known yet.
    pub fn outputs(&self, fields: &Fields, several_nodes: bool) -> Result<Vec<Output>> {
        let known =
            self.out.iter().filter(|entry| fields.fill(&entry.source) && fields.fill(&entry.dest));
        let pruned = self.prune.iter().filter(|prune| fields.fill(&prune.dir));
        let pruned = pruned.map(|Prune { dir, keep, pattern }| {
            Ok(Prune {
                dir: Bytes::from(&dir.absolute(fields)?),
                keep: *keep,
                pattern: pattern.clone(),
            })
        });
        let pruned = pruned.collect::<Result<Vec<_>>>()?;
        known.map(|entry| entry.on_node(fields, several_nodes, &pruned)).collect()
    }
}

impl Item {
    /// Whether DEST holds what is staged, and may be shared, instead of being its copy.
    pub fn lands_inside(&self) -> bool {
        self.glob || self.extract || self.inside || self.dest.is_top()
    }

    /// Makes DEST the copy's own path, once it is known whether the source is a directory.
    pub fn settle_dest(&mut self, source_is_dir: bool) -> Result<()> {
        let is_one_file = !(self.glob || self.extract || source_is_dir);
        let name = match Url::of(&*self.source)? {
            Some(url) => url.last_name().map(OsString::from),
            None => Path::new(&*self.source).file_name().map(OsString::from),
        };
        if let Some(name) = name.filter(|_| is_one_file && self.lands_inside()) {
            self.dest = ScratchPath::for_staging(&self.dest.join(name))?;
        }
        self.inside = false;
        Ok(())
    }

    /// The name of an archive that is a link to `real`, which has another. What it holds may be
    /// named after it.
    pub fn archive_name(&self, real: &Path) -> Option<&OsStr> {
        let name = Path::new(&*self.source).file_name();
        name.filter(|_| self.extract && !is_url(real) && name != real.file_name())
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
