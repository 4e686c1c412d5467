//! Reads a tree into plain values: names, sizes, times, and the few small files that point at saves.

mod records;
mod suggest;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, fstat, fstatat};
use nix::unistd::{AccessFlags, faccessat, geteuid};

use super::contents::{SaveFile, SaveFiles};
use super::layouts::Quirk;
use super::plan::KeepRules;
use super::references::References;
use super::run::{self, Obstacle, Pointer, RunDir, RunEntry};
use super::{name, pointer, trash};
pub use records::{PIN, is_gone, pins_above, pointers_above};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::walk::{DirHandle, FileKind, RequestLimiter, Visitor, Walk, WalkDir, Way, lock};
pub use suggest::Suggestions;

const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub struct TreeSurvey {
    /// Ordered by path.
    pub runs: Vec<RunDir>,
    pub references: References,
    /// This user's trashes.
    pub trashes: Vec<PathBuf>,
    /// The other users who own something that was met.
    pub owners: BTreeSet<u32>,
    pub problems: Vec<Problem>,
    pub disk_bytes: u64,
    /// Patterns for the names that may be saves, and that nothing matched.
    pub suggestions: Suggestions,
}

/// Opens a directory that a user named, and says where it really is.
pub fn open_top(path: &Path) -> Result<(std::fs::File, PathBuf)> {
    let hint =
        |problem: Problem| problem.hint("check the path, and that its volume is mounted here");
    let real = path.canonicalize().on("open", path).map_err(hint)?;
    let mut options = std::fs::File::options();
    let top = options.read(true).custom_flags(libc::O_DIRECTORY).open(&real);
    Ok((top.on("open", path).map_err(hint)?, real))
}

/// `path` is where `top` lies, with no link in it.
pub fn read(
    top: BorrowedFd,
    path: &Path,
    rules: &KeepRules,
    limiter: &RequestLimiter,
) -> Result<TreeSurvey> {
    let reader = Reader { rules, uid: geteuid().as_raw(), survey: Mutex::default() };
    let about = fstat(top).on("read", path)?;
    let name = name::parse(path.file_name().unwrap_or_default().as_bytes(), true, &rules.patterns);
    let in_named_save = name.is_some_and(|name| name.layout.needs.is_none());
    let state = DirState { path: path.into(), in_named_save, ..DirState::above(about) };
    let start = WalkDir::start(DirHandle::top(top, path).on("read", path)?, DirState::above(about));
    Walk::run(&reader, limiter, &start, state)?;
    let mut survey = std::mem::take(&mut *lock(&reader.survey));
    survey.runs = std::mem::take(&mut lock(&start.note.found).runs);
    survey.disk_bytes = lock(&start.note.found).disk_bytes;
    survey.runs.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(survey)
}

struct Reader<'a> {
    rules: &'a KeepRules,
    uid: u32,
    survey: Mutex<TreeSurvey>,
}

/// The outcome of trying to enter a directory.
enum Access {
    Opened(Arc<DirHandle>),
    /// It is a mount, or another user's.
    Skipped,
    Gone,
    Failed(Problem),
}

struct DirState {
    path: PathBuf,
    about: FileStat,
    depth: usize,
    /// It, or a directory above it, has the name of a save.
    in_save: bool,
    /// The same, where a bare number does not count as such a name.
    in_named_save: bool,
    found: Mutex<Found>,
}

impl DirState {
    fn above(about: FileStat) -> Self {
        let (path, found) = Default::default();
        Self { path, about, depth: 0, in_save: false, in_named_save: false, found }
    }
}

/// What is known of one directory so far.
#[derive(Default)]
struct Found {
    entries: Vec<RunEntry>,
    pointers: Vec<Pointer>,
    fault: Option<String>,
    /// The subdirectories that have weights directly in them, and no run.
    with_weights: BTreeSet<OsString>,
    /// This field and those below also cover its subdirectories.
    runs: Vec<RunDir>,
    touched: Option<SystemTime>,
    bytes: u64,
    disk_bytes: u64,
    obstacle: Option<Obstacle>,
    holds_trash: bool,
}

impl Found {
    fn add_obstacle(&mut self, obstacle: Option<Obstacle>) {
        self.obstacle = self.obstacle.into_iter().chain(obstacle).min();
    }
}

fn modified(about: &FileStat) -> SystemTime {
    time(about.st_mtime, about.st_mtime_nsec)
}

fn time(seconds: i64, nanoseconds: i64) -> SystemTime {
    let seconds = seconds.clamp(0, i64::from(u32::MAX) << 4) as u64;
    UNIX_EPOCH + Duration::new(seconds, nanoseconds as u32)
}

/// `mv` and `cp -a` keep every mtime, and `mv` changes the ctime of the topmost directory alone.
/// Where the two times are equal, the last change was only a name that came or went.
fn arrived(run: &WalkDir<DirState>) -> Option<SystemTime> {
    let below_top = run.ancestors().map(|dir| &dir.note).take_while(|state| state.depth > 0);
    let moved = |DirState { about, .. }: &DirState| {
        Some(time(about.st_ctime, about.st_ctime_nsec)).filter(|&time| time != modified(about))
    };
    below_top.filter_map(moved).max()
}

impl Visitor for Reader<'_> {
    type Note = DirState;
    type Job = DirState;

    fn job(&self, walk: &Walk<Self>, start: &Arc<WalkDir<DirState>>, top: DirState) -> Result<()> {
        let place = start.place.child(".".as_ref(), Way::Direct).on("read", &top.path)?;
        walk.descend(start, place, top);
        Ok(())
    }

    fn entry(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<DirState>>,
        name: OsString,
        _: Option<FileKind>,
    ) -> Result<()> {
        if let Err(errno) = self.visit(walk, dir, name.clone()) {
            self.cannot_read(dir, &dir.note.path.join(name), errno);
        }
        Ok(())
    }

    fn unlistable(&self, dir: &WalkDir<DirState>, errno: Errno) -> Result<()> {
        self.cannot_read(dir, &dir.note.path, errno);
        Ok(())
    }

    fn leave(&self, dir: &WalkDir<DirState>) -> Result<()> {
        let Some(parent) = dir.parent() else { return Ok(()) };
        let mut found = std::mem::take(&mut *lock(&dir.note.found));
        found.add_obstacle((dir.note.about.st_uid != self.uid).then_some(Obstacle::NotOwned));
        self.note_run(dir, &mut found);
        let is_weights = |entry: &RunEntry| suggest::has_weights_ending(entry.name.as_bytes());
        let has_weights = found.runs.is_empty() && found.entries.iter().any(is_weights);
        let entry = self.as_entry(dir, &mut found);
        let mut above = lock(&parent.note.found);
        above.with_weights.extend(has_weights.then(|| entry.name.clone()));
        above.entries.push(entry);
        above.runs.append(&mut found.runs);
        above.touched = above.touched.max(found.touched);
        above.bytes = above.bytes.saturating_add(found.bytes);
        above.disk_bytes = above.disk_bytes.saturating_add(found.disk_bytes);
        above.holds_trash |= found.holds_trash;
        above.add_obstacle(found.obstacle);
        Ok(())
    }
}

impl Reader<'_> {
    fn visit(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<DirState>>,
        name: OsString,
    ) -> nix::Result<()> {
        if name::is_arriving(name.as_bytes()) {
            lock(&dir.note.found).add_obstacle(Some(Obstacle::Unfinished));
            return Ok(());
        }
        let about = dir.place.with(|dir| fstatat(dir, &*name, AtFlags::AT_SYMLINK_NOFOLLOW))?;
        let (kind, path) = (FileKind::of_mode(about.st_mode), dir.note.path.join(&name));
        let mut obstacle = (about.st_uid != self.uid).then_some(Obstacle::NotOwned);
        if obstacle.is_some() {
            lock(&self.survey).owners.insert(about.st_uid);
        }
        let (bytes, modified) = (about.st_size as u64, modified(&about));
        // Root never opens a user's file, so it must assume that the file protects everything.
        let closed = self.uid == 0 && obstacle.is_some();
        if name == PIN {
            records::pin(&path, &mut lock(&self.survey).references);
        } else if kind == FileKind::Directory && trash::is_trash(&name) {
            lock(&dir.note.found).holds_trash = true;
            lock(&self.survey).trashes.extend((name == trash::name()).then_some(path));
            return Ok(());
        } else if kind == FileKind::Directory && name::is_set_aside(name.as_bytes()) {
            lock(&dir.note.found).add_obstacle(Some(Obstacle::Unfinished));
            return Ok(());
        } else if kind == FileKind::Directory {
            match self.enter(dir, &name, &about) {
                Access::Opened(place) => {
                    let save = name::parse(name.as_bytes(), true, &self.rules.patterns);
                    let in_save = dir.note.in_save || save.is_some();
                    let in_named_save = dir.note.in_named_save
                        || save.is_some_and(|save| save.layout.needs.is_none());
                    let depth = dir.note.depth + 1;
                    walk.descend(
                        dir,
                        place,
                        DirState { path, depth, in_save, in_named_save, ..DirState::above(about) },
                    );
                    return Ok(());
                }
                Access::Skipped => {}
                Access::Gone => return Err(Errno::ENOENT),
                // Nobody expects to read another user's directory.
                Access::Failed(_) if obstacle.is_some() => {}
                Access::Failed(problem) => lock(&self.survey).problems.push(problem),
            }
            obstacle = obstacle.or(Some(Obstacle::Unread));
        }
        let pointers = match closed && (kind == FileKind::Link || pointer::reader(&name).is_some())
        {
            true => Err(format!("{} is another user's, and may name a save", shown(&path))),
            false => records::pointers(&dir.place, &path, kind),
        };
        if let Err(fault) = &pointers {
            if is_gone(&path) {
                return Err(Errno::ENOENT);
            }
            records::fault(&path, fault, &mut lock(&self.survey).references);
        }
        let mut found = lock(&dir.note.found);
        match pointers {
            Ok(pointers) => found.pointers.extend(pointers),
            Err(fault) => found.fault = Some(fault),
        }
        found.add_obstacle(obstacle);
        let is_directory = kind == FileKind::Directory;
        let mut files = Vec::new();
        if !is_directory && name != PIN {
            found.touched = found.touched.max(Some(modified));
            found.bytes = found.bytes.saturating_add(bytes);
            // Hard links share their blocks.
            let disk_bytes = (about.st_blocks as u64).saturating_mul(512)
                / (about.st_nlink as u128).max(1) as u64;
            found.disk_bytes = found.disk_bytes.saturating_add(disk_bytes);
            files.push(SaveFile { path: name.clone().into(), bytes, disk_bytes, modified });
        }
        let obstacle = obstacle.or((about.st_nlink > 1).then_some(Obstacle::HardLinked));
        let may_be_save = is_directory || kind == FileKind::File;
        found.entries.push(RunEntry { name, is_directory, may_be_save, modified, files, obstacle });
        Ok(())
    }

    /// Another user's directory holds none of our runs, unless it is root's or we can write to it.
    fn enter(&self, dir: &WalkDir<DirState>, name: &OsString, about: &FileStat) -> Access {
        let can_write = || {
            let access =
                |dir: BorrowedFd| faccessat(dir, &**name, AccessFlags::W_OK, AtFlags::empty());
            self.uid != 0 && about.st_mode & 0o022 != 0 && dir.place.with(access).is_ok()
        };
        if about.st_uid != self.uid && about.st_uid != 0 && !can_write() {
            return Access::Skipped;
        }
        let doing = || reading(&dir.note.path.join(name));
        if dir.note.depth >= MAX_DEPTH {
            return Access::Failed(Problem::new(format!("cannot {}: File name too long", doing())));
        }
        match dir.place.child(name, Way::SameMount) {
            Ok(place) => Access::Opened(place),
            Err(Errno::EXDEV) => Access::Skipped,
            Err(Errno::ENOENT) => Access::Gone,
            Err(errno) => Access::Failed(Problem::io(doing(), errno)),
        }
    }

    /// Stops pruning around `dir`, because what could not be read may be a pointer to a save.
    fn cannot_read(&self, dir: &WalkDir<DirState>, path: &Path, errno: Errno) {
        // Trainers remove their own saves. A name that vanishes matters only inside a save, which
        // is then being written or removed.
        if errno == Errno::ENOENT {
            lock(&dir.note.found).add_obstacle(dir.note.in_save.then_some(Obstacle::Unfinished));
            return;
        }
        let problem = Problem::io(reading(path), errno);
        lock(&self.survey).references.fault(&dir.note.path, problem.cause.clone());
        let mut found = lock(&dir.note.found);
        found.add_obstacle(Some(Obstacle::Unread));
        found.fault = Some(problem.cause.clone());
        lock(&self.survey).problems.push(problem);
    }

    fn note_run(&self, dir: &WalkDir<DirState>, found: &mut Found) {
        let DirState { path, about, .. } = &dir.note;
        // torchtitan's fault-tolerant replicas save steps that belong with the run's own.
        let replica = path.file_name().unwrap_or_default().as_bytes().starts_with(b"ft-replicat-");
        let (mut saves, mut others) = run::gather(&found.entries, &self.rules.patterns);
        if dir.note.in_named_save {
            let parts = saves.extract_if(.., |save| save.layout.quirk == Some(Quirk::Everyday));
            others.extend(parts.flat_map(|save| save.members));
        } else {
            let unknown = suggest::candidates(&found.entries, &found.with_weights, &saves, &others);
            if unknown.len() > 1 {
                let suggestions = Suggestions::for_names(path, &unknown);
                lock(&self.survey).suggestions.absorb(suggestions);
            }
        }
        let mut pointers = std::mem::take(&mut found.pointers);
        let read = records::inside_saves(&dir.place, path, &mut saves, self.rules, &mut pointers);
        if !pointers.is_empty() {
            let references = &mut lock(&self.survey).references;
            pointers.iter().for_each(|pointer| references.add(pointer));
        }
        if saves.is_empty() || replica {
            return;
        }
        let changed = modified(about);
        found.runs.push(RunDir {
            path: path.clone(),
            saves,
            others,
            pointers,
            fault: found.fault.take().or(read.err()),
            touched: found.touched.unwrap_or(changed),
            changed: arrived(dir).map_or(changed, |arrived| arrived.max(changed)),
            bytes: found.bytes,
            disk_bytes: found.disk_bytes,
            self_contained: found.obstacle.is_none() && found.runs.is_empty() && !found.holds_trash,
        });
    }

    /// The directory as its parent sees it. If it is a save, it goes or stays as one.
    fn as_entry(&self, dir: &WalkDir<DirState>, found: &mut Found) -> RunEntry {
        let name = dir.place.name().to_owned();
        let mut files = Vec::new();
        for entry in found.entries.drain(..).filter(|_| dir.note.in_save) {
            let within = Path::new(if entry.is_directory { &*entry.name } else { "".as_ref() });
            let moved = |file: SaveFile| SaveFile { path: within.join(&file.path), ..file };
            files.extend(entry.files.into_iter().map(moved));
        }
        let may_be_save = name::parse(name.as_bytes(), true, &self.rules.patterns)
            .filter(|name| name.layout.needs.is_none_or(|file| SaveFiles(&files).has(file)))
            .or_else(|| name::by_pattern(name.as_bytes(), &self.rules.patterns))
            .is_some_and(|name| found.runs.iter().all(|run| is_part_of_save(run, name.number)));
        if may_be_save {
            found.runs.clear();
        }
        let (modified, obstacle) = (modified(&dir.note.about), found.obstacle);
        RunEntry { name, is_directory: true, may_be_save, modified, files, obstacle }
    }
}

/// DeepSpeed saves inside a Hugging Face save. Any other series in, say, `step_2` makes that a
/// stage of someone's pipeline.
fn is_part_of_save(run: &RunDir, number: (u64, u64)) -> bool {
    matches!(&run.saves[..], [only]
        if only.number == number || only.name.as_bytes().starts_with(b"global_step"))
}

fn reading(path: &Path) -> String {
    format!("read {}", shown(path))
}
