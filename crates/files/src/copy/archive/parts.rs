//! Tells which of a glob's matches are the parts of one archive. Their names suggest it, and the
//! first two decide, since whole archives may be numbered in the same way.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::compression::Budget;
use super::format::{ArchiveFormat, START_BYTES, no_archive};
use super::input::{ArchiveFile, Readers};
use super::member::{is_cut_short, naming};
use super::names::{self, PartName};
use super::{tar, zip};
use crate::copy::side_by_side::side_by_side;
use crate::walk::lock;
use sstage_base::message::{Problem, Result, quoted, shown};

/// One archive.
pub struct Parts<'a> {
    all: &'a [PathBuf],
    /// The places of its files among `all`, in their order.
    pub numbers: Vec<usize>,
}

type Run<'a> = [(PartName<'a>, usize)];

/// The archives that the readers' files make up, in the order of those.
pub fn group<'a>(readers: &Readers<'a>) -> Result<Vec<Parts<'a>>> {
    let all = readers.context.paths;
    let paths = || all.iter().map(PathBuf::as_path).zip(0..);
    let mut counted: Vec<_> =
        paths().filter_map(|(path, number)| Some((PartName::of(path)?, number))).collect();
    counted.sort_unstable();
    let has_zips = counted.iter().any(|(name, _)| name.last_of_zip().is_some());
    let numbers: HashMap<&Path, usize> = paths().filter(|_| has_zips).collect();
    let runs: Vec<&Run> = counted.chunk_by(|one, next| one.0.is_akin_to(&next.0)).collect();
    let joined = Mutex::new(Vec::new());
    side_by_side(&runs, Budget::archives_at_once(runs.len()), |_, run| {
        let last_of_zip = run[0].0.last_of_zip().and_then(|last| numbers.get(&*last).copied());
        let parts = join(run, last_of_zip, readers);
        let parts = parts.map_err(|problem| naming(&all[run[0].1], problem))?;
        lock(&joined).extend(parts);
        Ok(())
    })?;
    let (mut archives, mut is_part) = (std::mem::take(&mut *lock(&joined)), vec![false; all.len()]);
    archives.iter().flatten().for_each(|&number| is_part[number] = true);
    archives.extend((0..all.len()).filter(|&number| !is_part[number]).map(|number| vec![number]));
    archives.sort_unstable();
    Ok(archives.into_iter().map(|numbers| Parts { all, numbers }).collect())
}

/// `None` if each file of `run` stands for itself.
fn join(run: &Run, last_of_zip: Option<usize>, readers: &Readers) -> Result<Option<Vec<usize>>> {
    let first = run[0].0;
    let gap = run.windows(2).find(|pair| !pair[0].0.is_followed_by(&pair[1].0));
    let mut has_start = first.may_be_first();
    if last_of_zip.is_none() {
        let [(_, one), (_, other), ..] = *run else { return Ok(None) };
        let [one, other] = [one, other].map(|number| ArchiveFile::open(&[number], readers));
        // Whatever is wrong with one of them shows again when it is unpacked.
        let (Ok(one), Ok(other)) = (one, other) else { return Ok(None) };
        let format = match format_of(&one) {
            Err(problem) if problem == no_archive() => return Err(no_first_part(first, problem)),
            format => format?,
        };
        let is_whole = match format {
            ArchiveFormat::Zip => zip::ends(&one)?,
            ArchiveFormat::Tar => tar::ends(&one)? && format_of(&other).is_ok(),
            ArchiveFormat::Compressed(_) => format_of(&other).is_ok(),
        };
        if is_whole || (gap.is_some() && !has_start) {
            return Ok(None);
        }
        // Only a plain tar can seem to begin in the middle.
        has_start |= format != ArchiveFormat::Tar;
    }
    match first.previous().filter(|_| !has_start).or(gap.map(|pair| pair[0].0.next())) {
        Some(path) => {
            Err(Problem::new(format!("its part {} is missing", shown(&path))).hint(FETCH))
        }
        None => Ok(Some(run.iter().map(|(_, number)| *number).chain(last_of_zip).collect())),
    }
}

const FETCH: &str = "fetch that part too, and see that SRC matches all of them";

fn format_of(input: &ArchiveFile) -> Result<ArchiveFormat> {
    ArchiveFormat::of(&input.bytes_at(0, START_BYTES)?, input)
}

fn no_first_part(name: PartName, problem: Problem) -> Problem {
    let Some(previous) = name.previous() else { return problem };
    let cause = format!("{problem}, or its part {} is missing", shown(&previous));
    Problem::new(cause).hint(format!("{FETCH}; or to copy them as they are, leave out `extract`"))
}

impl Parts<'_> {
    fn first(&self) -> &Path {
        &self.all[self.numbers[0]]
    }

    /// The last part, if there are several.
    fn last(&self) -> Option<&Path> {
        self.numbers[1..].last().map(|&number| self.all[number].as_path())
    }

    /// The file name that the archive has, or had before it was split.
    pub fn name(&self) -> OsString {
        let name = names::last(self.first());
        if self.last().is_some() { names::joined(&name) } else { name }
    }

    /// What messages call it.
    pub fn label(&self) -> PathBuf {
        let mut label = self.first().as_os_str().to_owned();
        label.extend(self.last().into_iter().flat_map(|last| [" to ".into(), names::last(last)]));
        label.into()
    }

    /// Names the part whose lack may have caused `problem`.
    pub fn explain(&self, problem: Problem) -> Problem {
        match self.last().and_then(PartName::of) {
            Some(last) if is_cut_short(&problem) => {
                let next = last.last_of_zip().unwrap_or_else(|| last.next());
                let cause = format!("{problem}: its part {} is missing", shown(&next));
                Problem::new(format!("{cause}, or the one before is not whole")).hint(FETCH)
            }
            _ if self.last().is_none() => explain_alone(self.first(), problem),
            _ => problem,
        }
    }
}

/// Says so if `problem` is what a part gives without the others.
pub fn explain_alone(path: &Path, problem: Problem) -> Problem {
    let name = path.file_name().unwrap_or_default();
    match names::whole(name).filter(|_| is_cut_short(&problem) || problem == no_archive()) {
        Some(whole) => {
            let shared = whole.as_encoded_bytes().iter().zip(name.as_encoded_bytes());
            let shared = shared.take_while(|(one, other)| one == other).count();
            let start = String::from_utf8_lossy(&name.as_encoded_bytes()[..shared]);
            let glob = quoted(&path.with_file_name(format!("{start}*")));
            let cause = format!("{problem}, and its name is that of a part of {}", shown(&whole));
            Problem::new(cause).hint(format!("see that all parts are there, and name them: {glob}"))
        }
        None => problem,
    }
}
