//! Decides, for each file of one entry, whether it is copied and whether it gets its name at DEST.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::claims::{Claim, Claims, ClaimsByPath, Precedence};
use super::compare::{self, SAMPLE_BYTES, are_equal, file_time, is_newer, keep_private, look_at};
use super::unswept::Unswept;
use super::{RunInfo, Staged, conflicts, peers};
use sstage_base::message::{Context, Problem, Result, counted, shown};
use sstage_files::copy::{self, At, Hooks, Origin};
use sstage_files::walk::lock;
use sstage_sys::path_of;

/// A claim lasts for two renames. Past this, its node is taken for dead.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONFLICTS_SHOWN: usize = 10;

/// Where one entry's files go, and by what rules.
pub struct Destination<'a> {
    pub run: &'a RunInfo,
    /// What the copy is made at.
    pub path: PathBuf,
    pub claims: &'a ClaimsByPath<'a>,
    /// Fetches of different runs share no claims, so they take turns at each name by these.
    pub fetchers: Option<Claims<'a>>,
    /// No other entry or match of this node can want its names.
    pub is_alone: bool,
    pub precedence: Precedence,
    /// The job's directory of conflicts, and the directory whose paths are repeated in it.
    pub conflicts: (PathBuf, PathBuf),
    /// Each staged source, with its real path.
    pub staged: Vec<(&'a Staged, PathBuf)>,
    /// Whether this run may replace what reached DEST after it began.
    pub may_replace_newer: &'a (dyn Fn() -> bool + Sync),
    pub unswept: Unswept,
    pub findings: Mutex<Findings>,
}

#[derive(Default)]
pub struct Findings {
    first_conflicts: Vec<Problem>,
    conflicts: u64,
    /// Why some file is neither at DEST nor among the conflicts. The others are still copied.
    pub failure: Option<Problem>,
}

/// One run of the copy engine.
pub struct EntryPlacer<'a> {
    pub to: &'a Destination<'a>,
    /// See [`Precedence::round`].
    pub round: usize,
    /// From the path below the copy to that below scratch.
    pub in_scratch: &'a (dyn Fn(&Path) -> PathBuf + Sync),
}

enum Verdict {
    TakeName,
    /// The file that has the name moves to the conflicts first.
    TakeNameFrom(Precedence),
    /// Its bytes are there already, or it is a stale copy of what was staged.
    Drop,
    /// It goes to the conflicts. The text completes "NAME is ...".
    GiveWay(String),
}

impl Hooks for EntryPlacer<'_> {
    fn placer(&self) -> Option<&dyn copy::Placer> {
        Some(self)
    }
}

impl EntryPlacer<'_> {
    /// The staged sources that this may be an unchanged file of.
    fn staged_as(
        &self,
        Origin { path, stat }: &Origin,
    ) -> impl Iterator<Item = &(&Staged, PathBuf)> {
        let changed = file_time(stat.st_ctime, stat.st_ctime_nsec);
        let (modified, path) =
            (file_time(stat.st_mtime, stat.st_mtime_nsec), (self.in_scratch)(path));
        self.to
            .staged
            .iter()
            .filter(move |(staged, _)| staged.is_unchanged(&path, changed, modified))
    }
}

impl copy::Placer for EntryPlacer<'_> {
    /// An unchanged file is not copied back over its own source, nor again after `sstage sync`.
    fn wants(&self, origin: &Origin, source: At, target: At) -> bool {
        let path = self.to.path_of_file(&origin.path);
        let own = self.staged_as(origin).find(|(_, real)| path.starts_with(real));
        let changed = file_time(origin.stat.st_ctime, origin.stat.st_ctime_nsec);
        let is_synced = self.to.run.synced.is_some_and(|synced| changed < synced);
        let there = (own.is_some() || is_synced).then(|| look_at(target).ok().flatten());
        let Some(there) = there.flatten() else { return true };
        // Renaming a directory leaves the files in it unchanged, so this one may be another's copy.
        let is_its_copy = || {
            (there.mtime(), there.mtime_nsec()) == (origin.stat.st_mtime, origin.stat.st_mtime_nsec)
                && are_equal(&compare::path(source), &compare::path(target), SAMPLE_BYTES)
        };
        if let Some((staged, _)) = own {
            return !(is_newer(&there, staged.period.start) || is_its_copy());
        } else if !is_its_copy() {
            return true;
        }
        // Claims in memory ended with the sync, and another entry must still find the name taken.
        if let (made @ Claims::InMemory(_), _) = self.to.claims.of(&path, self.to.is_alone) {
            let precedence = Precedence { round: self.round, ..self.to.precedence.clone() };
            let _ = made.add(&path, 0, &Claim::new(precedence, Default::default(), &there));
        }
        false
    }

    fn place(
        &self,
        origin: &Origin,
        new: At,
        target: At,
        rename: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let (to, path) = (self.to, self.to.path_of_file(&origin.path));
        let (made, are_all_claimed) = to.claims.of(&path, to.is_alone);
        let is_unchanged = self.staged_as(origin).next().is_some();
        let about = compare::path(new).symlink_metadata().on("write", &path)?;
        let mine = Claim::new(
            Precedence { is_unchanged, round: self.round, ..to.precedence.clone() },
            new.name.into(),
            &about,
        );
        to.unswept.add(&path)?;
        let has_turn = to.wait_for_fetchers(&path, target, &mine).on("write", &path)?;
        let began = Instant::now();
        loop {
            let claims = to.finished_claims(made, &path, target).on("write", &path)?;
            let Some(claims) = claims.filter(|_| has_turn) else {
                to.give_way(new, &path, "claimed by a node that does not answer");
                return Ok(());
            };
            let there = look_at(target).on("write", &path)?;
            let verdict = there.as_ref().map_or(Verdict::TakeName, |there| {
                to.judge(&mine.precedence, there, &claims, are_all_claimed, || {
                    are_equal(&compare::path(new), &compare::path(target), u64::MAX)
                })
            });
            // The verdict holds only if nobody has claimed the name since.
            let holds = match verdict {
                Verdict::TakeName | Verdict::TakeNameFrom(_) => {
                    made.add(&path, claims.len(), &mine)
                }
                _ => made.on(&path).map(|now| now.is_some_and(|now| now.len() == claims.len())),
            };
            if !holds.on("write", &path)? {
                peers::pause(began);
                made.refresh();
                continue;
            }
            match verdict {
                Verdict::Drop => return Ok(()),
                Verdict::GiveWay(why) => {
                    to.give_way(new, &path, &why);
                    return Ok(());
                }
                Verdict::TakeNameFrom(loser) => to.move_away(target, &path, &loser)?,
                Verdict::TakeName => {}
            }
            there.inspect(|old| keep_private(&compare::path(new), &about, old));
            return rename();
        }
    }
}

impl Destination<'_> {
    fn path_of_file(&self, below: &Path) -> PathBuf {
        self.path.iter().chain(below).collect()
    }

    /// The turn lasts until the temporary file is gone. False if the wait takes too long.
    fn wait_for_fetchers(&self, path: &Path, target: At, mine: &Claim) -> std::io::Result<bool> {
        let Some(turns) = self.fetchers else { return Ok(true) };
        while let Some(earlier) = self.finished_claims(turns, path, target)? {
            if turns.add(path, earlier.len(), mine)? {
                return Ok(true);
            }
            turns.refresh();
        }
        Ok(false)
    }

    /// The claims on `path`, once the last has been carried out. `None` if that takes too long.
    fn finished_claims(
        &self,
        made: Claims,
        path: &Path,
        target: At,
    ) -> std::io::Result<Option<Vec<Claim>>> {
        let began = Instant::now();
        while began.elapsed() < CLAIM_TIMEOUT {
            if let Some(claims) = made.on(path)? {
                let last =
                    claims.last().filter(|last| last.precedence.node != self.precedence.node);
                let Some(last) = last else { return Ok(Some(claims)) };
                // Opening a directory makes an NFS client ask its server what is in it now.
                let _ = File::open(path_of(target.dir));
                if look_at(At { name: &last.temporary, ..target })?.is_none() {
                    return Ok(Some(claims));
                }
            }
            peers::pause(began);
        }
        Ok(None)
    }

    fn judge(
        &self,
        mine: &Precedence,
        there: &Metadata,
        claims: &[Claim],
        are_all_claimed: bool,
        is_equal: impl Fn() -> bool,
    ) -> Verdict {
        if there.is_dir() {
            return Verdict::GiveWay("a directory".into());
        }
        let holder = claims.iter().rfind(|claim| claim.is_for(there));
        match holder.map(|claim| &claim.precedence) {
            Some(theirs) if theirs.is_unchanged != mine.is_unchanged => {
                if mine.is_unchanged {
                    Verdict::Drop
                } else {
                    Verdict::TakeName
                }
            }
            // `sstage sync` brought an earlier version of this very file.
            Some(theirs) if mine == theirs => Verdict::TakeName,
            Some(theirs) if mine < theirs => {
                if is_equal() {
                    Verdict::TakeName
                } else {
                    Verdict::TakeNameFrom(theirs.clone())
                }
            }
            None if !is_newer(there, self.run.began) => Verdict::TakeName,
            None if claims.is_empty() && are_all_claimed && (self.may_replace_newer)() => {
                Verdict::TakeName
            }
            _ if is_equal() => Verdict::Drop,
            Some(theirs) => Verdict::GiveWay(self.held_by(theirs, mine)),
            None => Verdict::GiveWay("a file that came after this run began".into()),
        }
    }

    fn held_by(&self, winner: &Precedence, loser: &Precedence) -> String {
        match winner.node == loser.node {
            true => "another of the job's results".into(),
            false => format!("the file from {}", shown(&*winner.node)),
        }
    }

    fn move_to_conflicts(&self, file: At, path: &Path, from: &Precedence) -> Result<PathBuf> {
        let (of_job, top) = &self.conflicts;
        self.unswept.add(of_job)?;
        conflicts::take(
            &compare::path(file),
            of_job,
            &from.node,
            path.strip_prefix(top).unwrap_or(path),
        )
    }

    fn give_way(&self, new: At, path: &Path, why: &str) {
        match self.move_to_conflicts(new, path, &self.precedence) {
            Ok(moved) => self.note_conflict(path, why, &self.precedence, &moved),
            Err(problem) => {
                let problem = problem.within(format_args!("{} is {why}", shown(path)));
                lock(&self.findings).failure.get_or_insert(problem);
            }
        }
    }

    /// The other node may have freed its scratch by now, so its file must stay on this volume.
    fn move_away(&self, file: At, path: &Path, loser: &Precedence) -> Result<()> {
        let moved = self.move_to_conflicts(file, path, loser).or_else(|_| {
            let name = conflicts::leave_beside(&compare::path(file), self.run.job.id, &loser.node);
            name.map(|name| path.with_file_name(name)).on("move", path)
        })?;
        self.note_conflict(path, &self.held_by(&self.precedence, loser), loser, &moved);
        Ok(())
    }

    fn note_conflict(&self, path: &Path, why: &str, loser: &Precedence, moved: &Path) {
        let mut findings = lock(&self.findings);
        findings.conflicts += 1;
        if findings.first_conflicts.len() < MAX_CONFLICTS_SHOWN {
            findings.first_conflicts.push(conflicts::warning(path, why, &loser.node, moved));
        }
    }

    pub fn take_warnings(&self) -> Vec<Problem> {
        let mut findings = lock(&self.findings);
        let mut warnings = std::mem::take(&mut findings.first_conflicts);
        if let more @ 1.. = findings.conflicts - warnings.len() as u64 {
            let (more, place) = (counted(more, "more file"), shown(&self.conflicts.0));
            warnings
                .push(Problem::new(format!("{more} lost the name in the same way: see {place}")));
        }
        if let Some(last) = warnings.last_mut() {
            last.hint = Some(conflicts::HINT.into());
        }
        warnings
    }
}
