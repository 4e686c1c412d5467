//! Questions put to the file system. None walks a tree, and any can block on a hung volume.

use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use sstage_base::message::nearest;
use sstage_base::ranges::Ranges;
use sstage_base::wildcards::compile;
use sstage_site::submission::Word;

/// How many names are read for one question, so that a huge directory does not delay a submission.
pub const MAX_NAMES: usize = 2000;

pub struct FreeSpace {
    pub free_bytes: u64,
    pub bytes: u64,
    pub free_inodes: u64,
    pub inodes: u64,
}

/// Whether access(2) denies `on_dir` for a directory, or `on_file` for anything else.
pub fn denies(path: &Path, on_dir: AccessFlags, on_file: AccessFlags) -> bool {
    access(path, if path.is_dir() { on_dir } else { on_file }) == Err(Errno::EACCES)
}

/// Whether it is a directory in which we may make something.
pub fn may_fill(dir: &Path) -> bool {
    dir.is_dir() && !denies(dir, AccessFlags::W_OK | AccessFlags::X_OK, AccessFlags::W_OK)
}

/// `path`, with the nearest existing name in place of its first missing one.
pub fn nearest_path(path: &Path, first_missing: &Path) -> Option<PathBuf> {
    let names =
        names(first_missing.parent()?).take(MAX_NAMES).filter(|name| Word::lossy(name).is_known());
    let name = nearest(first_missing.file_name()?.to_str()?, names)?;
    let rest = path.strip_prefix(first_missing).ok()?;
    Some(first_missing.with_file_name(name).iter().chain(rest).collect())
}

/// What a plain file of at most `most` bytes holds.
pub fn small_file(path: &Path, most: usize) -> Option<Vec<u8>> {
    path.metadata().ok().filter(|about| about.is_file() && about.len() <= most as u64)?;
    let mut text = Vec::new();
    fs::File::open(path).ok()?.take(most as u64).read_to_end(&mut text).ok()?;
    Some(text)
}

pub fn names(dir: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(dir).into_iter().flatten().map_while(Result::ok);
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// Whether `pattern` is sure to match nothing under `dir`. In doubt, something may match.
pub fn matches_nothing(dir: &Path, pattern: &Path) -> bool {
    fn search(dir: &Path, pattern: &Path, budget: &mut usize) -> Option<()> {
        let mut rest = pattern.iter();
        let first = rest.next()?;
        let is_any_depth = first == "**";
        if is_any_depth {
            search(dir, rest.as_path(), budget)?;
        }
        let glob = compile(first.to_str()?).ok()?;
        let entries = match fs::read_dir(dir) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Some(()),
            entries => entries.ok()?,
        };
        for entry in entries {
            *budget = budget.checked_sub(1)?;
            let name = entry.ok()?.file_name();
            if name == first || glob.is_match(&name) {
                *budget = budget.checked_sub(MAX_NAMES / 50)?;
                search(
                    &dir.join(name),
                    if is_any_depth { pattern } else { rest.as_path() },
                    budget,
                )?;
            }
        }
        Some(())
    }
    !pattern.iter().any(|name| name == "..") && search(dir, pattern, &mut { MAX_NAMES }).is_some()
}

/// A name that a range in `pattern` stands for, and that is not in `dir`. Slips are mostly at a
/// range's ends, so a long one is looked at only there.
pub fn missing_from_range(dir: &Path, pattern: &Path) -> Option<PathBuf> {
    const AT_EACH_END: usize = 20;
    let is_missing =
        |path: &PathBuf| path.symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound);
    let ranges = Ranges::of(pattern).ok()??;
    let names = ranges.plain_names().iter();
    let ends = names.clone().take(AT_EACH_END).chain(names.rev().take(AT_EACH_END));
    let is_pattern = is_missing(&dir.join(pattern.iter().next()?));
    ends.filter(|_| is_pattern).map(|name| dir.join(name)).find(is_missing)
}

/// The space on the file system that holds `path`, or would hold it.
pub fn space(path: &Path) -> Option<FreeSpace> {
    let about = path.ancestors().find_map(|above| nix::sys::statvfs::statvfs(above).ok())?;
    Some(FreeSpace {
        free_bytes: about.blocks_available().saturating_mul(about.fragment_size()),
        bytes: about.blocks().saturating_mul(about.fragment_size()),
        free_inodes: about.files_available(),
        inodes: about.files(),
    })
}
