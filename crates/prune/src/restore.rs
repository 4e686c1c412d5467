//! Lists what waits in the trash, and brings it back.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::log_removal;
use super::plan::KeepRules;
use super::survey::{self, open_top};
pub use super::trash::Trashed;
use super::trash::{self, Trash, TrashItem};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::walk::RequestLimiter;
use sstage_site::config::prune::DEFAULT_KEEP;
use sstage_sys::Unprivileged;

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
pub fn list(dir: &Path, warnings: &mut Vec<Problem>, _: Unprivileged) -> Result<Vec<Trashed>> {
    let mut trashes: Vec<PathBuf> = trash::above(dir).collect();
    if dir.exists() {
        let (top, path) = open_top(dir)?;
        let rules = KeepRules::keeping(DEFAULT_KEEP);
        trashes
            .extend(survey::read(top.as_fd(), &path, &rules, &RequestLimiter::default())?.trashes);
    }
    let mut found = trash::list(&trashes, warnings);
    found.retain(|trashed| trashed.path.starts_with(dir));
    found.sort_by(|a, b| (&a.path, a.trashed).cmp(&(&b.path, b.trashed)));
    Ok(found)
}

impl Trashed {
    pub fn restore(&self, _: Unprivileged) -> Result<()> {
        let (trash, id) = (Trash::open(&self.place.0)?, &self.place.1);
        // A sweep locks each item for a moment, so a second try may succeed.
        let claim = || TrashItem::claim(&trash, id)?.ok_or(Problem::new("it is being deleted"));
        let item = claim().or_else(|_| {
            std::thread::sleep(std::time::Duration::from_secs(1));
            claim()
        });
        let failed =
            |problem: Problem| problem.within(format!("cannot restore {}", shown(&self.path)));
        item.and_then(TrashItem::restore).map_err(failed)?;
        trash.remove_if_empty();
        // A restored run is touched so that it is not retired again at once. A single save keeps
        // its time, because that decides which saves are the newest.
        if self.whole_run
            && let Ok((dir, _)) = open_top(&self.path)
        {
            let _ = dir.set_modified(SystemTime::now());
        }
        log_removal("restored", &self.path, self.bytes, "asked for");
        Ok(())
    }
}
