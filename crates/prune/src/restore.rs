//! Lists what waits in the trash, and brings it back.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::errno::Errno;
use serde::Serialize;

use super::pass::open_top;
use super::plan::Rules;
use super::trash::{self, Item, Record, Trash};
use super::{log_removal, survey};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored;
use sstage_files::walk::Gauge;
use sstage_site::config::prune::DEFAULT_KEEP;

/// A save, or a retired run, that can be brought back.
#[derive(Clone, Debug, Serialize)]
pub struct Trashed {
    /// Where it was.
    #[serde(with = "stored::path")]
    pub path: PathBuf,
    pub whole_run: bool,
    pub bytes: u64,
    /// In seconds since 1970.
    pub trashed: u64,
    pub job: Option<u32>,
    pub reason: String,
    #[serde(skip)]
    place: (PathBuf, OsString),
}

/// Where `dir` really is. It may have been retired, and so not exist.
pub fn locate(dir: &Path) -> Result<PathBuf> {
    match (dir.canonicalize(), std::path::absolute(dir)) {
        (Ok(real), _) => Ok(real),
        (Err(error), absolute) => {
            let gone = absolute.ok().filter(|_| error.kind() == std::io::ErrorKind::NotFound);
            let real =
                gone.and_then(|d| Some(d.parent()?.canonicalize().ok()?.join(d.file_name()?)));
            real.ok_or(error).on("open", dir)
        }
    }
}

/// What was pruned from the real path `dir` or beneath it, by path and then oldest first.
pub fn list(dir: &Path, warnings: &mut Vec<Problem>) -> Result<Vec<Trashed>> {
    let mut trashes: Vec<PathBuf> = trash::above(dir).collect();
    if dir.exists() {
        let (top, path) = open_top(dir)?;
        let rules = Rules::keeping(DEFAULT_KEEP);
        trashes.extend(survey::read(top.as_fd(), &path, &rules, &Gauge::default())?.trashes);
    }
    let mut found = records(&trashes, warnings);
    found.retain(|trashed| trashed.path.starts_with(dir));
    found.sort_by(|a, b| (&a.path, a.trashed).cmp(&(&b.path, b.trashed)));
    Ok(found)
}

pub(super) fn records(trashes: &[PathBuf], warnings: &mut Vec<Problem>) -> Vec<Trashed> {
    let mut found = Vec::new();
    for path in trashes {
        let (ids, trash) = match Trash::open(path).and_then(|trash| Ok((trash.ids()?, trash))) {
            Ok(opened) => opened,
            Err(problem) => {
                warnings.extend((!problem.is(Errno::ENOENT)).then_some(problem));
                continue;
            }
        };
        for id in ids {
            match Record::of(&trash, &id) {
                Ok(Some(Record { from, name, whole_run, bytes, trashed, job, reason, .. })) => {
                    let (place, path) = ((path.clone(), id), trash.site_path.join(from).join(name));
                    found.push(Trashed { path, whole_run, bytes, trashed, job, reason, place });
                }
                Ok(None) => {}
                Err(problem) => warnings.push(problem),
            }
        }
    }
    found
}

impl Trashed {
    pub fn restore(&self) -> Result<()> {
        let (trash, id) = (Trash::open(&self.place.0)?, &self.place.1);
        // A sweep holds each lock for a moment.
        let claim = || Item::claim(&trash, id)?.ok_or(Problem::new("it is being deleted"));
        let item = claim().or_else(|_| {
            std::thread::sleep(std::time::Duration::from_secs(1));
            claim()
        });
        let failed =
            |problem: Problem| problem.within(format!("cannot restore {}", shown(&self.path)));
        item.and_then(Item::restore).map_err(failed)?;
        trash.vanish_if_empty();
        // A run must not be retired again at once. A save keeps its time, which orders rotation.
        if self.whole_run
            && let Ok((dir, _)) = open_top(&self.path)
        {
            let _ = dir.set_modified(SystemTime::now());
        }
        log_removal("restored", &self.path, self.bytes, "asked for");
        Ok(())
    }
}
