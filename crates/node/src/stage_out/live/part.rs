//! Copies files from scratch into a part, which no other node touches until it is whole.

use std::collections::HashMap;
use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use super::journal::{SentFile, Stamp};
use super::messages::{Part, Pointer, Save, Sent};
use super::publish::TREE;
use super::run_dir::RunDir;
use super::scan::{Local, Scan};
use super::{Target, growing};
use crate::stage_out::entry::copy_options;
use crate::stage_out::paths::open_parent;
use crate::stage_out::tree;
use sstage_base::message::{Context, Result, shown};
use sstage_files::copy::{self, Excludes, FileStat, Hooks, Source};
use sstage_files::walk::lock;

/// It is removed when it is dropped, unless it was handed in.
pub struct NewPart<'a> {
    target: &'a Target<'a>,
    dir: &'a RunDir,
    name: String,
    is_handed_in: bool,
}

/// The version of each file that the engine has copied.
#[derive(Default)]
struct Copied(Mutex<HashMap<PathBuf, FileStat>>);

impl Hooks for Copied {
    fn copied(&self, path: &Path, stat: &FileStat) {
        lock(&self.0).insert(path.into(), *stat);
    }
}

fn has_changed(local: &Local) -> bool {
    let now = if local.about.is_symlink() {
        local.source.symlink_metadata()
    } else {
        local.source.metadata()
    };
    !now.is_ok_and(|now| Stamp::of(&now) == Stamp::of(&local.about))
}

impl<'a> NewPart<'a> {
    pub fn new(target: &'a Target<'a>, dir: &'a RunDir) -> Result<Self> {
        let name =
            format!("{:020}.{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos(), dir.node);
        target.volume.with_directories(|| {
            fs::create_dir(dir.part(&name)).on("write beside", &target.dest)
        })?;
        Ok(Self { target, dir, name, is_handed_in: false })
    }

    pub fn tree(&self) -> PathBuf {
        self.dir.part(&self.name).join(TREE)
    }

    fn place_of(&self, local: &Local) -> PathBuf {
        tree::below(&self.tree(), &local.path)
    }

    /// Returns those of `files` that it now has as they were in the scan. It is no failure if the
    /// program changed or deleted one meanwhile.
    pub fn copy<'s>(
        &self,
        scan: &Scan,
        files: &[&'s Local],
        scratch: &Path,
    ) -> Result<Vec<&'s Local>> {
        let (path, copied) = (self.dir.part(&self.name), Copied::default());
        let (parent, control) = (open_parent(&path)?, &self.target.context.control);
        let mut options = copy_options(scratch, &path)?;
        options.exclude = Excludes::all_but(files.iter().map(|local| local.path.clone()).collect());
        let (parent, name) = (parent.as_fd(), TREE.as_ref());
        let report = match &scan.roots[..] {
            [top] if top.path.file_name().is_none() => {
                copy::run(&Source::plain(&top.source), parent, name, &options, control, &copied)
            }
            roots => {
                let sources = roots.iter().map(|root| root.source.clone()).collect();
                copy::run_matches(sources, parent, name, &options, control, &copied)
            }
        };
        let copied = lock(&copied.0);
        let is_whole = |local: &&Local| match local.about.is_file() {
            true => copied
                .get(&local.path)
                .is_some_and(|stat| Stamp::of(&local.about).was_read_as(stat)),
            false => report.is_ok() && (local.about.is_dir() || !has_changed(local)),
        };
        let (whole, others): (Vec<&Local>, Vec<&Local>) = files.iter().copied().partition(is_whole);
        others.iter().try_for_each(|local| tree::remove(&self.place_of(local)))?;
        if !others.is_empty() {
            self.target.look_again_in(self.target.config.scratch.live_interval.0 / 4);
        }
        match report {
            Ok(report) => report.warnings.into_iter().for_each(|warning| self.target.warn(warning)),
            Err(_) if others.iter().any(|local| has_changed(local)) => {}
            Err(problem) => {
                let (own, dest) = (path.join(TREE), &self.target.dest);
                let cause =
                    problem.cause.replace(&shown(&own).to_string(), &shown(dest).to_string());
                return Err(problem.reworded(cause));
            }
        }
        Ok(whole)
    }

    /// For a file that is still being written.
    pub fn copy_so_far(&self, local: &Local) -> Result<Option<SentFile>> {
        let to = self.place_of(local);
        let dirs = to.ancestors().zip(local.source.ancestors()).skip(1);
        for (dir, model) in
            dirs.take(local.path.iter().count()).collect::<Vec<_>>().into_iter().rev()
        {
            let Ok(model) = model.metadata() else { return Ok(None) };
            tree::make_dir_like(dir, &model)?;
        }
        growing::begin(self.target, local, &to)
    }

    /// Returns its name.
    pub fn hand_in(
        mut self,
        rank: usize,
        save: Option<Save>,
        pointers: Vec<Pointer>,
    ) -> Result<String> {
        let (node, part) = (self.dir.node.clone(), self.name.clone());
        let note = Part { sender: Sent { node, rank, part }, save, pointers };
        self.dir.volume.write(&self.dir.note_on_part(&self.name), &note, &self.dir.node)?;
        self.is_handed_in = true;
        lock(&self.target.report).was_busy = true;
        Ok(self.name.clone())
    }
}

impl Drop for NewPart<'_> {
    fn drop(&mut self) {
        if !self.is_handed_in {
            let _ = self.dir.volume.remove(&self.dir.part(&self.name));
        }
    }
}
