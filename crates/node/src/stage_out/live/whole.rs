//! Decides whether a save is whole, once every node has sent all that it has of it.

use std::collections::BTreeMap;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::messages::{Save, Share, Word};
use super::run_dir::RunDir;
use super::scan::series_in;
use super::{Target, upload};
use crate::stage_out::tree::{self, FileInfo};
use crate::stage_out::volume::Volume;
use sstage_base::message::{Problem, Result, shown};
use sstage_prune::saves::{self, Numbered, SaveFile, Wholeness};

/// What the files of one save add up to.
#[derive(Clone, Copy, Debug)]
struct Size {
    wholeness: Wholeness,
    files: usize,
    bytes: u64,
    /// An earlier run may have had more ranks, and so more files.
    is_of_this_run: bool,
}

#[derive(Clone, Copy, Debug)]
struct Facts {
    size: Size,
    /// The nearest save of its series at DEST.
    other: Option<Size>,
    is_one_file: bool,
    may_be_trainers: bool,
    is_beyond_tracker: bool,
    /// A node that writes to its series has no file of it.
    lacks_node: bool,
    has_several_nodes: bool,
    /// It replaces some files of a save at DEST, and brings no marker of its own.
    is_half_replaced: bool,
    /// The rest is what the nodes say, as in [`Share`].
    is_followed: bool,
    is_done: bool,
    was_killed: bool,
    is_cut_short: bool,
}

/// Each file of a save, by its path inside the save, with where it lies.
type Files = BTreeMap<PathBuf, (PathBuf, SaveFile)>;

/// Why the save that waits in `dir` may not be whole. The text follows "it".
pub fn doubt(
    target: &Target,
    dir: &RunDir,
    save: &Save,
    words: &[&Word],
    tracked: Option<(u64, u64)>,
) -> Result<Option<&'static str>> {
    let shares: Vec<&Share> = words.iter().filter_map(|word| word.saves.get(&save.name)).collect();
    let any = |test: fn(&Share) -> bool| shares.iter().any(|share| test(share));
    let files_of = |top: &Path, save: &Save| files_of(&target.volume, top, save);
    let (own, other) = at_dest(target, save)?;
    let (mut new, mut at_dest) = (files_of(&dir.tree(), save)?, files_of(&target.dest, &own)?);
    if target.volume.bucket().is_some() && (new.is_empty() || upload::is_flagged(target, save)?) {
        let leftovers = upload::leftovers(target, dir, save)?;
        at_dest.retain(|_, (path, _)| !leftovers.contains(path));
        // A marker gets the time of its upload, which says nothing of when it was written.
        new.values_mut().for_each(|(_, file)| file.modified = SystemTime::now());
        new = std::mem::take(&mut at_dest).into_iter().chain(new).collect();
    }
    at_dest.retain(|path, _| !path.iter().next().is_some_and(saves::is_temporary));
    let size = |save: &Save, files: &Files| size(target, save, files, dir.about.began);
    let only_adds = !at_dest.is_empty() && new.keys().all(|path| !at_dest.contains_key(path));
    let (alone, amends) = (size(save, &new), any(|share| share.amends));
    let other = match other {
        Some(other) => Some(size(&other, &files_of(&target.dest, &other)?)),
        None => (!at_dest.is_empty()).then(|| size(save, &at_dest)),
    };
    let lacks_share =
        |word: &&Word| word.series.contains(&save.series) && !word.saves.contains_key(&save.name);
    let facts = Facts {
        may_be_trainers: saves::may_be_trainers(last_name(save), new.keys().map(|path| &**path)),
        size: match only_adds || amends {
            true => size(save, &at_dest.into_iter().chain(new).collect()),
            false => alone,
        },
        other,
        is_one_file: save.is_one_file(),
        is_beyond_tracker: tracked.is_some_and(|tracked| save.number > tracked),
        lacks_node: !only_adds && words.iter().any(lacks_share),
        has_several_nodes: words.len() > 1,
        is_half_replaced: amends && !only_adds && alone.wholeness != Wholeness::Marked,
        is_followed: any(|share| share.is_followed),
        is_done: any(|share| share.is_done),
        was_killed: any(|share| share.was_killed),
        is_cut_short: any(|share| share.is_cut_short),
    };
    let doubt = facts.doubt();
    if doubt.is_none() && facts.has_fewer_files() && facts.size.wholeness != Wholeness::Marked {
        let cause = format!(
            "the save {} has fewer files than the one before it",
            shown(&target.at_dest(save.path()))
        );
        target.warn(Problem::new(cause).hint("if its program crashed while it saved, delete it"));
    }
    Ok(doubt)
}

impl Facts {
    fn has_fewer_files(&self) -> bool {
        self.other.is_some_and(|other| other.is_of_this_run && self.size.files < other.files)
    }

    fn doubt(&self) -> Option<&'static str> {
        const LACKS_MARKER: &str = "lacks a file that its framework writes";
        const KILLED: &str = "was being written when a task was killed";
        const LACKS_NODE: &str = "lacks the files of a node that wrote other saves";
        let (size, other) = (self.size, self.other);
        let than_other = |test: &dyn Fn(Size) -> bool| other.is_some_and(test);
        let has_fewer_files = self.has_fewer_files();
        let is_marked = size.wholeness == Wholeness::Marked;
        let is_unknown = size.wholeness == Wholeness::Unknown;
        let is_smaller = than_other(&|other| is_smaller(size.bytes, other.bytes));
        let is_much_smaller = than_other(&|other| saves::is_much_smaller(size.bytes, other.bytes));
        let is_over = self.is_done || self.is_followed;
        Some(if self.is_cut_short {
            "was not written to its end"
        } else if self.is_one_file {
            return (self.was_killed && is_smaller).then_some(KILLED);
        } else if size.wholeness == Wholeness::Unfinished
            || (is_unknown && than_other(&|other| other.wholeness == Wholeness::Marked))
            || (is_unknown && self.may_be_trainers && other.is_none() && !is_over)
        {
            LACKS_MARKER
        } else if self.was_killed
            && (self.is_half_replaced
                || is_much_smaller
                || (!is_marked && (has_fewer_files || is_smaller)))
        {
            KILLED
        } else if self.lacks_node
            && (has_fewer_files || !if other.is_some() { is_over } else { self.is_done })
        {
            LACKS_NODE
        } else if self.is_beyond_tracker && !self.is_done {
            "is newer than the one that its framework last recorded as finished"
        } else if (has_fewer_files || is_much_smaller)
            && (self.has_several_nodes || !is_marked)
            && !is_over
        {
            "is smaller than the save before it"
        } else {
            return None;
        })
    }
}

/// Whether `bytes` are fewer by more than a longer number or two would explain.
pub fn is_smaller(bytes: u64, other: u64) -> bool {
    other.saturating_sub(bytes) > (other / 1000).max(16)
}

fn last_name(save: &Save) -> &std::ffi::OsStr {
    save.members.first().and_then(|member| Path::new(&**member).file_name()).unwrap_or_default()
}

fn files_of(volume: &Volume, top: &Path, save: &Save) -> Result<Files> {
    let mut files = Files::new();
    for member in save.member_paths() {
        let within = if save.is_directory { &member } else { tree::parent(&member) };
        for (path, FileInfo { bytes, modified }) in volume.files(top, &member)? {
            let inside = path.strip_prefix(within).unwrap_or(&path).to_owned();

            let file = SaveFile { path: inside.clone(), bytes, disk_bytes: bytes, modified };
            files.insert(inside, (top.join(path), file));
        }
    }
    Ok(files)
}

fn size(target: &Target, save: &Save, files: &Files, began: SystemTime) -> Size {
    let listed: Vec<SaveFile> = files.values().map(|(_, file)| file.clone()).collect();
    let open = |path: &Path| target.volume.open(&files.get(path)?.0);
    Size {
        wholeness: saves::wholeness(
            last_name(save),
            save.is_directory,
            &target.patterns,
            &listed,
            open,
        ),
        is_of_this_run: listed.iter().any(|file| file.modified >= began),
        files: listed.len(),
        bytes: listed.iter().fold(0, |sum, file| file.bytes.saturating_add(sum)),
    }
}

/// `save` with the members that DEST has of it, and the nearest other save of its series, an earlier one first.
fn at_dest(target: &Target, save: &Save) -> Result<(Save, Option<Save>)> {
    let dir = tree::parent(save.path());
    let mut series: BTreeMap<(u64, u64), Save> = BTreeMap::new();
    let names = target.volume.names(&target.at_dest(dir))?;
    for name in &names {
        let found = saves::numbered(name.as_ref(), save.is_directory, &target.patterns, |_| true);
        let counts = |found: &Numbered| {
            series_in(dir, &found.series) == save.series
                && (found.number == save.number
                    || names.binary_search(&saves::flag_of(&found.stem).into()).is_err())
        };
        if let Some(found) = found.filter(counts) {
            let empty = || Save { members: Default::default(), ..save.clone() };
            series
                .entry(found.number)
                .or_insert_with(empty)
                .members
                .insert((&dir.join(name)).into());
        }
    }
    let own = series.remove(&save.number).unwrap_or_else(|| save.clone());
    let mut later = series.split_off(&save.number);
    let other = series.pop_last().or_else(|| later.pop_first());
    Ok((own, other.map(|(_, other)| other)))
}
