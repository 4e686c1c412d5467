//! Tells from a few of its bytes whether a file can never be unpacked.

use std::path::{Path, PathBuf};

use super::format::{ArchiveFormat, START_BYTES};
use super::input::{ArchiveFile, ReadContext, Readers};
use super::member::{is_cut_short, naming};
use super::names::{self, PartName};
use super::parts::explain_alone;
use super::zip;
use crate::copy::Control;
use crate::copy::control::Meter;
use sstage_base::message::Result;

/// How many of a glob's matches are opened.
const MOST_FILES: usize = 4;

/// Fails as unpacking `matches` would, if a look at a few of them shows that. A file that is empty
/// or cut short passes, since it may still be on its way. So does one that may be a part.
///
/// Unless the caller `wants_all` members, one that cannot be read may be excluded.
pub fn glance(matches: &[PathBuf], wants_all: bool) -> Result<()> {
    let may_be_part = |path: &Path| {
        let is_last_of_zip = || matches.contains(&path.with_extension("z01"));
        let others = matches.iter().filter(|other| *other != path);
        let mut names = others.filter_map(|other| PartName::of(other));
        match PartName::of(path) {
            Some(name) => names.any(|other| other.is_akin_to(&name) || name.is_akin_to(&other)),
            None => is_last_of_zip(),
        }
    };
    // What has no archive's ending is the likeliest to be none.
    let mut suspects: Vec<_> = matches.iter().collect();
    suspects.sort_by_key(|path| names::has_ending(path.file_name().unwrap_or_default()));
    for path in suspects.into_iter().filter(|path| !may_be_part(path)).take(MOST_FILES) {
        match refusal(path, wants_all) {
            Err(problem) if problem.errno.is_none() && !is_cut_short(&problem) => {
                return Err(naming(path, explain_alone(path, problem)));
            }
            _ => {}
        }
    }
    Ok(())
}

fn refusal(path: &PathBuf, wants_all: bool) -> Result<()> {
    // Opening a file that has no blocks could call it back from tape.
    let stat = super::input::stat(path)?;
    if stat.st_size == 0 || (stat.st_blocks <= 1 && stat.st_size > 64 << 10) {
        return Ok(());
    }
    let control = Control::default();
    let meter = Meter::new(&control, &());
    let context = ReadContext::new(std::slice::from_ref(path), None, &meter);
    let input = ArchiveFile::open(&[0], &Readers::without_threads(&context))?;
    if ArchiveFormat::of(&input.bytes_at(0, START_BYTES)?, &input)? != ArchiveFormat::Zip
        || !zip::ends(&input)?
    {
        return Ok(());
    }
    zip::require_readable(&input, wants_all)
}
