//! Reads an entry's SRC, and sorts what it holds into saves and other files. Paths are below DEST.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Target;
use super::messages::Save;
use crate::stage_out::compare::file_time;
use crate::stage_out::entry::{Entry, Found};
use crate::stage_out::paths::real_path;
use crate::stage_out::tree;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::{self, Bytes};
use sstage_prune::saves::{self, Numbered};
use sstage_site::config::SavePattern;
use sstage_site::request::TMP_DIR;
use sstage_site::volume::MountTable;

/// Names the save whose shards lie in SRC itself, or among other files.
pub const LOOSE_SHARDS: &str = "*.distcp";

/// A file, link or directory in scratch.
pub struct Local {
    /// Where it goes.
    pub path: PathBuf,
    pub source: PathBuf,
    pub about: Metadata,
    /// The last change to any directory between SRC and it.
    pub way_changed: SystemTime,
    children: Vec<Local>,
}

pub struct LocalSave<'a> {
    pub save: Save,
    pub members: Vec<&'a Local>,
    /// Its name, or one in it or beside it, says that it is being written.
    pub is_being_written: bool,
    pub is_followed: bool,
}

#[derive(Default)]
pub struct Contents<'a> {
    /// By series and number.
    pub saves: Vec<LocalSave<'a>>,
    /// The files, links and empty directories that belong to no save.
    pub others: Vec<&'a Local>,
    /// The same, under a name that a program uses while it writes.
    pub temporary: Vec<&'a Local>,
}

pub struct Scan {
    /// SRC itself, or else the files and directories that land inside DEST.
    pub roots: Vec<Local>,
}

impl Local {
    pub fn name(&self) -> &OsStr {
        self.source.file_name().unwrap_or_default()
    }

    pub fn changed(&self) -> SystemTime {
        file_time(self.about.ctime(), self.about.ctime_nsec())
    }

    /// Itself, and all beneath it.
    pub fn all(&self) -> Vec<&Self> {
        let mut all = vec![self];
        for next in 0.. {
            let Some(local) = all.get(next) else { break };
            all.extend(&local.children);
        }
        all
    }

    fn numbered(&self, patterns: &[SavePattern]) -> Option<Numbered> {
        let holds = |name: &str| self.children.iter().any(|child| child.name() == name);
        let may_be_one = !self.about.is_symlink() && self.path.file_name().is_some();
        saves::numbered(self.name(), self.about.is_dir(), patterns, holds).filter(|_| may_be_one)
    }

    /// A directory such as `step_2` that holds other saves is a stage of someone's pipeline.
    /// DeepSpeed's own save inside a Hugging Face one is none.
    fn holds_other_saves(&self, own: &Numbered, patterns: &[SavePattern]) -> bool {
        self.all().into_iter().filter(|local| local.about.is_dir()).any(|dir| {
            !dir.name().as_encoded_bytes().starts_with(b"global_step")
                && dir.numbered(patterns).is_some_and(|other| other.number != own.number)
        })
    }

    fn is_temporary_save(&self) -> bool {
        let is_weights = |local: &&Local| {
            saves::holds_weights(local.name())
                || local.source.file_stem().is_some_and(saves::holds_weights)
        };
        let name = self.name().to_string_lossy();
        ["checkpoint", "ckpt", "-unfinished"].iter().any(|word| name.contains(word))
            || self.all().iter().any(is_weights)
    }
}

impl LocalSave<'_> {
    /// Its files and links.
    pub fn files(&self) -> Vec<&Local> {
        let all = self.members.iter().flat_map(|member| member.all());
        all.filter(|local| !local.about.is_dir()).collect()
    }

    pub fn changed(&self) -> SystemTime {
        let all = self.members.iter().flat_map(|member| member.all());
        all.map(Local::changed).max().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Making or renaming a file stamps that file too, so a later change to a directory is a deletion.
    pub fn is_shrinking(&self) -> bool {
        let files = self.files().into_iter().map(Local::changed).max();
        let dirs = self.members.iter().flat_map(|member| member.all());
        let dirs = dirs.filter(|local| local.about.is_dir());
        dirs.filter_map(|dir| dir.about.modified().ok()).max() > files
    }
}

impl Scan {
    /// What cannot be read is noted as a failure, and left out.
    pub fn of(target: &Target, entry: &Entry, scratch: Option<&Path>) -> Result<Self> {
        let mounts = MountTable::read()?;
        let mut left_out: HashSet<PathBuf> =
            mounts.iter().map(|mount| mount.point.clone()).collect();
        if let Some(scratch) = scratch.filter(|_| target.output.source.is_top()) {
            left_out.insert(scratch.join(TMP_DIR));
        }
        let named = |path: &PathBuf| (path.file_name().unwrap_or_default().into(), path.clone());
        let sources: Vec<(PathBuf, PathBuf)> = match entry.found.as_ref().map_err(Problem::clone)? {
            Found::Nothing => Vec::new(),
            Found::File(file) if target.is_directory() => vec![named(file)],
            Found::File(path) | Found::Directory(path) => vec![(PathBuf::new(), path.clone())],
            Found::Matches(matches) => matches.iter().map(named).collect(),
        };
        let (mut roots, mut names) = (Vec::new(), HashSet::new());
        let scratch = scratch.filter(|_| target.volume.bucket().is_some()).map(real_path);
        for (path, source) in sources {
            let Ok(about) = source.metadata().or_else(|_| source.symlink_metadata()) else {
                continue;
            };
            if !names.insert(path.clone()) {
                let cause = format!("{} has the name of another match", shown(&source));
                target.note::<()>(Err(Problem::new(cause).hint("give it an entry of its own")));
                continue;
            }
            let way_changed = SystemTime::UNIX_EPOCH;
            let mut root = Local { path, source, about, way_changed, children: Vec::new() };
            let links =
                Links { scratch: scratch.as_deref(), copied: vec![real_path(&root.source)] };
            read_children(target, &mut root, &left_out, &links);
            roots.push(root);
        }
        Ok(Self { roots })
    }

    pub fn contents(&self, target: &Target) -> Contents<'_> {
        let mut contents = Contents::default();
        if !target.output.has_saves() {
            let all = self.roots.iter().flat_map(Local::all);
            contents.others.extend(all.filter(|local| local.children.is_empty()));
            return contents;
        }
        contents.sort(&self.roots, &target.patterns);
        contents
            .saves
            .sort_by(|a, b| (&a.save.series, a.save.number).cmp(&(&b.save.series, b.save.number)));
        for next in 1..contents.saves.len() {
            contents.saves[next - 1].is_followed =
                contents.saves[next - 1].save.series == contents.saves[next].save.series;
        }
        contents
    }
}

/// A bucket has no links. One to a file is sent as that file, and again whenever that changes.
/// A directory that one leads to elsewhere in scratch would else be lost with scratch.
struct Links<'a> {
    /// Set for a bucket.
    scratch: Option<&'a Path>,
    /// What is being copied already, so that a loop ends.
    copied: Vec<PathBuf>,
}

impl Links<'_> {
    /// `Some` if the link at `source` is read as what it leads to.
    fn follow(&self, source: &Path) -> Option<(Metadata, Self)> {
        let (scratch, real) = (self.scratch?, source.canonicalize().ok()?);
        let is_new = real.starts_with(scratch)
            && !self
                .copied
                .iter()
                .any(|copied| real.starts_with(copied) || copied.starts_with(&real));
        let about = real.metadata().ok().filter(|about| is_new || about.is_file())?;
        Some((about, Self { copied: [&self.copied[..], &[real]].concat(), ..*self }))
    }
}

fn read_children(target: &Target, dir: &mut Local, left_out: &HashSet<PathBuf>, links: &Links) {
    if !dir.about.is_dir() {
        return;
    }
    let is_top = dir.path.as_os_str().is_empty();
    let way_changed = if is_top { dir.way_changed } else { dir.way_changed.max(dir.changed()) };
    let real = sstage_state::absent_is_none(dir.source.canonicalize().on("read", &dir.source));
    let Some(real) = target.note(real).flatten() else { return };
    for name in target.note(tree::names(&dir.source)).unwrap_or_default() {
        let source = dir.source.join(&name);
        if left_out.contains(&source) || left_out.contains(&real.join(&name)) {
            continue;
        }
        let about = target.note(tree::look_at(&source)).flatten();
        let followed =
            about.as_ref().filter(|about| about.is_symlink()).and_then(|_| links.follow(&source));
        // A new link makes what it leads to new at this place.
        let link = about.as_ref().filter(|_| followed.is_some());
        let way_changed = link.map_or(way_changed, |link| {
            way_changed.max(file_time(link.ctime(), link.ctime_nsec()))
        });
        let (about, links) =
            followed.as_ref().map_or((about, links), |(about, links)| (Some(about.clone()), links));
        let is_copied = |about: &Metadata| about.is_dir() || about.is_file() || about.is_symlink();
        if let Some(about) = about.filter(is_copied) {
            let path = dir.path.join(name);
            let mut child = Local { path, source, about, way_changed, children: Vec::new() };
            read_children(target, &mut child, left_out, links);
            dir.children.push(child);
        }
    }
}

impl<'a> Contents<'a> {
    /// `entries` lie in one directory.
    fn sort(&mut self, entries: &'a [Local], patterns: &[SavePattern]) {
        let is_shard = |local: &Local| local.about.is_file() && saves::is_shard(local.name());
        let has_shards = entries.iter().any(is_shard);
        let mut found: BTreeMap<Bytes, LocalSave> = BTreeMap::new();
        for entry in entries {
            let (dir, is_top) = (tree::parent(&entry.path), entry.path.file_name().is_none());
            let is_temporary = !is_top && saves::is_temporary(entry.name());
            let unnumbered = |stem: &OsStr| {
                let series = stem.to_string_lossy().into_owned();
                Numbered { stem: stem.into(), series, number: (0, 0) }
            };
            let numbered = match entry.numbered(patterns) {
                _ if is_top => None,
                _ if is_temporary => entry.is_temporary_save().then(|| unnumbered(entry.name())),
                Some(own) => Some(own).filter(|own| !entry.holds_other_saves(own, patterns)),
                None if entry
                    .children
                    .iter()
                    .any(|child| is_shard(child) || saves::is_of_rank(child.name())) =>
                {
                    Some(unnumbered(entry.name()))
                }
                None if has_shards && (is_shard(entry) || entry.name() == ".metadata") => {
                    Some(unnumbered(LOOSE_SHARDS.as_ref()))
                }
                None => None,
            };
            let Some(Numbered { stem, series, number }) = numbered else {
                if is_temporary {
                    let leaves = entry.all().into_iter().filter(|local| local.children.is_empty());
                    self.temporary.extend(leaves);
                } else if entry.children.is_empty() {
                    self.others.push(entry);
                }
                self.sort(if is_temporary { &[] } else { &entry.children }, patterns);
                continue;
            };
            let marker = saves::flag_of(&stem);
            let name = Bytes::from(&dir.join(&*stem));
            let local = found.entry(name.clone()).or_insert_with(|| LocalSave {
                save: Save {
                    name,
                    members: Default::default(),
                    is_directory: entry.about.is_dir(),
                    series: series_in(dir, &series),
                    number,
                },
                members: Vec::new(),
                is_being_written: entries.binary_search_by(|e| e.name().cmp(&marker)).is_ok(),
                is_followed: false,
            });
            local.save.members.insert(Bytes::from(&entry.path));
            local.members.push(entry);
            local.is_being_written |= entry.all().iter().any(|one| saves::is_temporary(one.name()));
        }
        // Every rank makes the save's directory, also where only one writes into it.
        self.saves.extend(found.into_values().filter(|local| !local.files().is_empty()));
    }
}

/// A short name for one series of the directory `dir`.
pub fn series_in(dir: &Path, series: &str) -> String {
    format!("{:.16}", stored::digest(dir.join(series)))
}
