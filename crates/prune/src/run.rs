//! What a directory of saves holds, as plain values for the planner.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::contents::{Evidence, SaveFile, SaveFiles};
use super::layouts::{Layout, Quirk, shows_a_framework};
use super::name::{self, SaveName, Series};
use super::pointer::{ORBAX_METRICS, PointerRole, TRAINER_STATE};
use sstage_site::config::SavePattern;

/// A directory that holds at least one save.
#[derive(Clone, Debug)]
pub struct RunDir {
    pub path: PathBuf,
    /// Ordered by series, then by number.
    pub saves: Vec<Save>,
    /// The names in the directory that are not saves.
    pub others: Vec<OsString>,
    pub pointers: Vec<Pointer>,
    /// Why nothing here may be pruned.
    pub fault: Option<String>,
    /// When any file in or beneath it was last written.
    pub touched: SystemTime,
    /// When a name in it last came or went, or it was itself copied or moved here.
    pub changed: SystemTime,
    pub bytes: u64,
    pub disk_bytes: u64,
    /// All of it is the owner's and was read, and no other run lies inside.
    pub self_contained: bool,
}

/// A link, or one target in a pointer file.
#[derive(Clone, Debug)]
pub struct Pointer {
    pub file: PathBuf,
    /// It may name saves in and beneath this directory by their last name alone.
    pub scope: PathBuf,
    pub role: PointerRole,
    pub text: PathBuf,
    /// Where `text` leads, if that exists here. A container's path does not.
    pub resolved: Option<PathBuf>,
}

/// A file or directory in a run.
#[derive(Clone, Debug)]
pub struct RunEntry {
    pub name: OsString,
    pub is_directory: bool,
    /// A link, a device or a directory of runs is no save, whatever its name.
    pub may_be_save: bool,
    pub modified: SystemTime,
    pub files: Vec<SaveFile>,
    pub obstacle: Option<Obstacle>,
}

/// Why a save must stay, however old it is. Where several apply, the first is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    NotOwned,
    /// Part of it could not be read, or is another mount.
    Unread,
    /// Part of it vanished while it was read, or belongs to stage-out.
    Unfinished,
    HardLinked,
}

#[derive(Clone, Debug)]
pub struct Save {
    pub name: OsString,
    /// The files and directories that go or stay together.
    pub members: Vec<OsString>,
    pub layout: &'static Layout,
    pub series: Series,
    pub number: (u64, u64),
    pub bytes: u64,
    pub disk_bytes: u64,
    pub modified: SystemTime,
    pub evidence: Evidence,
    pub resumes: bool,
    pub exported: bool,
    pub obstacle: Option<Obstacle>,
    pub scores: Vec<(String, f64)>,
    /// The small file inside it that says which save is best.
    pub record: Option<&'static str>,
}

/// Sorts a directory's entries into saves and other names.
pub fn gather(entries: &[RunEntry], patterns: &[SavePattern]) -> (Vec<Save>, Vec<OsString>) {
    let mut groups = BTreeMap::new();
    let mut others = Vec::new();
    for (entry, name) in entries.iter().zip(read_names(entries, patterns)) {
        match name {
            Some(name) => {
                let key = (name.series, name.number, name.save);
                groups.entry(key).or_insert((name.layout, Vec::new())).1.push(entry);
            }
            None => others.push(entry.name.clone()),
        }
    }
    others.sort();
    // Orbax writes this file last in one of its modes, and never in the other.
    let committed = |entry: &RunEntry| SaveFiles(&entry.files).has("commit_success.txt");
    let commits = entries.iter().any(committed);
    let saves = groups.into_iter().map(|((series, number, stem), (layout, members))| {
        let mut save = Save::of(stem, layout, series, number, &members);
        let marker = OsStr::from_bytes(&[stem, b"-unfinished"].concat()).to_owned();
        if others.binary_search(&marker).is_ok() || (commits && !committed(members[0])) {
            save.evidence = Evidence::Unfinished;
        }
        save
    });
    (saves.collect(), others)
}

/// A directory such as `step_5` may have a framework's name and none of its files. A pattern takes
/// such a series over, unless a framework wrote any of its saves.
fn read_names<'a>(entries: &'a [RunEntry], patterns: &[SavePattern]) -> Vec<Option<SaveName<'a>>> {
    let parse = |entry: &'a RunEntry| {
        name::parse(entry.name.as_bytes(), entry.is_directory, patterns)
            .filter(|_| entry.may_be_save)
    };
    let names: Vec<_> = entries.iter().map(parse).collect();
    let of_frameworks: BTreeSet<Series> = (entries.iter().zip(&names))
        .filter(|_| !patterns.is_empty())
        .filter_map(|(entry, name)| name.as_ref().filter(|name| !is_home_made(entry, name.layout)))
        .map(|name| name.series.clone())
        .collect();
    let settle = |(entry, name): (&'a RunEntry, Option<SaveName<'a>>)| {
        let name = name?;
        let is_free = !of_frameworks.contains(&name.series);
        let by_pattern = is_free.then(|| name::by_pattern(entry.name.as_bytes(), patterns));
        let has_needs = name.layout.needs.is_none_or(|file| SaveFiles(&entry.files).has(file));
        by_pattern.flatten().or(has_needs.then_some(name))
    };
    entries.iter().zip(names).map(settle).collect()
}

/// Whether `entry` has only its name in common with the saves of `layout`.
pub fn is_home_made(entry: &RunEntry, layout: &Layout) -> bool {
    let files = SaveFiles(&entry.files);
    entry.is_directory
        && layout.quirk != Some(Quirk::Ranked)
        && (layout.whole)(files) == Evidence::Unfinished
        && !shows_a_framework(files)
}

impl Save {
    fn of(
        stem: &[u8],
        layout: &'static Layout,
        series: Series,
        number: (u64, u64),
        entries: &[&RunEntry],
    ) -> Self {
        let files: Vec<SaveFile> = entries.iter().flat_map(|entry| &entry.files).cloned().collect();
        let contents = SaveFiles(&files);
        let mut members: Vec<_> = entries.iter().map(|entry| entry.name.clone()).collect();
        // An index is removed first, so that a half-removed save never looks whole.
        members.sort_by_key(|name| (!name.as_bytes().ends_with(b".index"), name.clone()));
        let obstacle = entries.iter().filter_map(|entry| entry.obstacle).min();
        let unfinished = contents.being_written()
            || obstacle == Some(Obstacle::Unfinished)
            || entries.iter().any(|entry| entry.files.is_empty());
        Self {
            name: match &members[..] {
                [only] => only.clone(),
                _ => OsStr::from_bytes(stem).into(),
            },
            members,
            layout,
            series,
            number,
            bytes: files.iter().fold(0, |sum, file| file.bytes.saturating_add(sum)),
            disk_bytes: files.iter().fold(0, |sum, file| file.disk_bytes.saturating_add(sum)),
            modified: files.iter().map(|file| file.modified).max().unwrap_or(entries[0].modified),
            evidence: if unfinished { Evidence::Unfinished } else { (layout.whole)(contents) },
            resumes: (layout.resumes)(contents),
            exported: (layout.exported)(contents),
            obstacle,
            scores: name::scores(stem),
            record: [TRAINER_STATE, ORBAX_METRICS].into_iter().find(|file| contents.has(file)),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &OsString> {
        self.members.iter().chain([&self.name])
    }

    /// Whether a pointer in this save's own directory means it.
    pub fn is_named_by(&self, text: &Path) -> bool {
        text.to_str().and_then(|text| text.parse().ok()) == Some(self.number.1)
            || text.iter().any(|part| self.names().any(|name| name == part))
    }
}
