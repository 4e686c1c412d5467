//! One entry of `--stage-out`: what it finds in scratch, and where that lands.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::claims::{Claims, ClaimsByPath, Precedence};
use super::paths::{open_parent, real_path};
use super::placer::{Destination, EntryPlacer};
use super::unswept::Unswept;
use super::{CopyOut, conflicts};
use crate::transfer::limits_of;
use sstage_base::amount::Amount;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::copy::{self, Control, Excludes, Options, Source};
use sstage_files::walk::lock;
use sstage_site::request::{Output, TMP_DIR};
use sstage_site::volume::MountTable;
use sstage_state::absent_is_none;
use sstage_worker::WorkerContext;

pub struct Entry<'a> {
    pub output: &'a Output,
    /// Its place among the job's entries.
    pub index: usize,
    pub found: Result<Found>,
    /// The real path of what all nodes' DESTs have in common.
    pub top: PathBuf,
}

pub enum Found {
    Nothing,
    File(PathBuf),
    Directory(PathBuf),
    Matches(Vec<PathBuf>),
}

impl<'a> Entry<'a> {
    pub fn find(index: usize, output: &'a Output, scratch: Option<&Path>) -> Self {
        let found =
            scratch.map_or(Ok(Found::Nothing), |scratch| find(scratch.join(&*output.source)));
        let top = real_path(output.common.as_ref().map_or(&output.dest, |top| top.as_ref()));
        Self { output, index, found, top }
    }

    /// What cannot be looked at may be there.
    pub fn has_source(&self) -> bool {
        !matches!(self.found, Ok(Found::Nothing))
    }

    pub fn copy(
        &self,
        all: &CopyOut,
        context: &WorkerContext,
        claims: &ClaimsByPath,
        fetchers: Option<Claims>,
        may_replace_newer: &(dyn Fn() -> bool + Sync),
        warnings: &mut Vec<Problem>,
    ) -> Result<Amount> {
        let (found, job) = (self.found.as_ref().map_err(Problem::clone)?, &all.run.job);
        let dest = real_path(&self.output.dest);
        require_lasting(&dest, all)?;
        let path = match found {
            Found::File(file) if self.output.inside || dest.is_dir() => dest.join(last_name(file)),
            _ => dest.clone(),
        };
        let top = if path == dest && matches!(found, Found::File(_)) {
            dest.with_file_name("")
        } else {
            dest.clone()
        };
        let real_source = |source: &OsStr| real_path(&copy::glob_top(source.as_ref()));
        let to = Destination {
            run: &all.run,
            claims,
            fetchers,
            is_alone: all.outputs.len() == 1 && !matches!(found, Found::Matches(_)),
            precedence: Precedence {
                is_unchanged: false,
                rank: job.rank(),
                node: job.node.clone(),
                entry: self.index,
                round: 0,
            },
            conflicts: (conflicts::of_job(self.output, &dest, job.id), top),
            staged: (all.run.staged.iter())
                .filter(|staged| self.output.may_overlap(&staged.place))
                .map(|staged| (staged, real_source(&staged.source)))
                .collect(),
            may_replace_newer,
            unswept: Unswept::new(&all.config),
            findings: Mutex::default(),
            path,
        };
        let copied = self.run_engine(all, context, found, &to, warnings);
        warnings.extend(to.take_warnings());
        let amount = copied?;
        lock(&to.findings).failure.take().map_or(Ok(amount), Err)
    }

    fn run_engine(
        &self,
        all: &CopyOut,
        context: &WorkerContext,
        found: &Found,
        to: &Destination,
        warnings: &mut Vec<Problem>,
    ) -> Result<Amount> {
        let (Some(parent), Some(name), Some(scratch)) =
            (to.path.parent(), to.path.file_name(), all.scratch())
        else {
            return Err(Problem::new(format!("cannot copy onto {}", shown(&to.path))));
        };
        to.unswept.add(&to.path)?;
        fs::create_dir_all(parent).on("make", parent)?;
        let tmp = self.output.source.is_top().then(|| format!("/{TMP_DIR}"));
        let mut options = copy_options(scratch, parent)?;
        options.exclude = Excludes::new(tmp.as_slice())?;
        options.merge = true;
        let volume = all.config.volume_of(&to.path, &MountTable::read()?);
        context.use_volume(volume.and_then(limits_of).as_ref());
        let (control, parent) = (&context.control, open_parent(parent)?);
        let mut amount = Amount::default();
        let mut count = |report: copy::Report| {
            amount = amount + Amount { files: report.files, bytes: report.bytes };
            warnings.extend(report.warnings);
        };
        match found {
            Found::Nothing => {}
            Found::File(path) | Found::Directory(path) => {
                let placer = EntryPlacer {
                    to,
                    round: 0,
                    in_scratch: &|below| self.output.source.join(below),
                };
                count(copy::run(
                    &Source::plain(path),
                    parent.as_fd(),
                    name,
                    &options,
                    control,
                    &placer,
                )?);
            }
            Found::Matches(matches) => {
                for (number, round) in with_distinct_names(matches).into_iter().enumerate() {
                    let in_scratch = |below: &Path| {
                        let above =
                            below.iter().next().and_then(|first| round.get(first)?.parent());
                        above
                            .and_then(|above| above.strip_prefix(scratch).ok())
                            .unwrap_or("".as_ref())
                            .join(below)
                    };
                    let placer = EntryPlacer { to, round: number, in_scratch: &in_scratch };
                    let matches = round.values().map(|path| path.to_path_buf()).collect();
                    count(copy::run_matches(
                        matches,
                        parent.as_fd(),
                        name,
                        &options,
                        control,
                        &placer,
                    )?);
                }
            }
        }
        Ok(amount)
    }
}

/// For a copy of results from `scratch` into the directory `parent`.
pub fn copy_options(scratch: &Path, parent: &Path) -> Result<Options> {
    let mut options = Options::default();
    (options.flush, options.confined, options.obeys_default_acl) = (true, true, true);
    options.doomed = Some(scratch.canonicalize().on("read", scratch)?);
    options.parent_label = parent.into();
    Ok(options)
}

fn find(path: PathBuf) -> Result<Found> {
    if Source::named(path.clone(), false).glob {
        let matches = copy::glob_matches(&path, &Control::default())?;
        return Ok(if matches.is_empty() { Found::Nothing } else { Found::Matches(matches) });
    }
    Ok(match absent_is_none(path.metadata().on("read", &path))? {
        None => Found::Nothing,
        Some(about) if about.is_dir() => Found::Directory(path),
        Some(_) => Found::File(path),
    })
}

/// Matches that share a last name are copied one after the other, so that the first keeps it.
fn with_distinct_names(matches: &[PathBuf]) -> Vec<BTreeMap<&OsStr, &Path>> {
    let (mut rounds, mut seen) = (Vec::new(), HashMap::new());
    for path in matches {
        let round = *seen.entry(last_name(path)).and_modify(|count| *count += 1).or_insert(0);
        rounds.resize_with(rounds.len().max(round + 1), BTreeMap::new);
        rounds[round].insert(last_name(path), path.as_path());
    }
    rounds
}

fn last_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

/// Refuses a DEST in a directory that sstage itself will delete.
pub fn require_lasting(dest: &Path, all: &CopyOut) -> Result<()> {
    let below_root = dest.strip_prefix(real_path(&all.config.scratch.root)).ok();
    let is_ours = |name: &OsStr| name == ".sstage" || name.to_string_lossy().parse::<u32>().is_ok();
    let whose = if all.scratch().is_some_and(|scratch| dest.starts_with(real_path(scratch))) {
        "the job's"
    } else if below_root.and_then(|below| below.iter().next()).is_some_and(is_ours) {
        "another job's"
    } else {
        return Ok(());
    };
    Err(Problem::new(format!("cannot copy results to {}: it is in {whose} scratch", shown(dest))))
}
