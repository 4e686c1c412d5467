//! Files that follow while they are still being written, such as logs. Only what was added is copied.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::Target;
use super::journal::{SentFile, Stamp};
use super::names::Names;
use super::scan::Local;
use crate::stage_out::tree;
use sstage_base::message::{Context, Result};
use sstage_files::walk::{note_step, while_flushing};
use sstage_prune::saves;

const PIECE: usize = 1 << 20;

fn has_ending(local: &Local, endings: &[&str]) -> bool {
    local.source.extension().is_some_and(|found| endings.iter().any(|ending| found == *ending))
}

/// Whether its name says that it is a log. A program may start that afresh and keep it open for days.
pub fn is_named_as_log(local: &Local) -> bool {
    has_ending(local, &["log", "out", "err", "wandb"])
        || local.name().to_string_lossy().contains(".tfevents.")
}

/// Whether its beginning is of use without its end.
pub fn may_grow(local: &Local) -> bool {
    let is_text = || {
        let mut head = Vec::new();
        let read =
            File::open(&local.source).and_then(|file| file.take(4096).read_to_end(&mut head));
        let is_utf8 =
            str::from_utf8(&head).map_or_else(|error| error.error_len().is_none(), |_| true);
        read.is_ok() && is_utf8 && !head.contains(&0)
    };
    local.about.is_file()
        && !saves::holds_weights(local.name())
        && !has_ending(local, &["json", "yaml", "yml", "toml", "xml"])
        && (is_named_as_log(local) || is_text())
}

/// Shows `visit` the bytes of `file` in `range`, with their offset. False if the file ends sooner.
pub fn read(
    file: &File,
    range: std::ops::Range<u64>,
    mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<bool> {
    let mut buffer = vec![0; PIECE.min((range.end - range.start) as usize)];
    for offset in range.clone().step_by(PIECE) {
        let piece = &mut buffer[..PIECE.min((range.end - offset) as usize)];
        match file.read_exact_at(piece, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
            read => read.and_then(|()| visit(piece, offset))?,
        }
        note_step();
    }
    Ok(true)
}

fn hash(file: &File, bytes: u64) -> Option<Xxh3> {
    let mut hasher = Xxh3::new();
    let add = |piece: &[u8], _| {
        hasher.update(piece);
        Ok(())
    };
    read(file, 0..bytes, add).ok()?.then_some(hasher)
}

/// The hash so far, if `source` begins with all of `copy`. `known` is the hash of that.
fn as_beginning(source: &File, copy: &Path, bytes: u64, known: Option<u64>) -> Option<Xxh3> {
    let known = known.or_else(|| Some(hash(&File::open(copy).ok()?, bytes)?.digest()))?;
    hash(source, bytes).filter(|hasher| hasher.digest() == known)
}

/// Copies the bytes from `start` to the size that `local` had in the scan. `None` if it has shrunk.
fn copy_rest(
    target: &Target,
    local: &Local,
    (source, copy): (&File, &File),
    (start, mut hasher): (u64, Xxh3),
) -> io::Result<Option<SentFile>> {
    let is_whole = read(source, start..local.about.len(), |piece, offset| {
        target.context.control.throttle(piece.len() as u64);
        hasher.update(piece);
        copy.write_all_at(piece, offset)
    })?;
    copy.set_modified(local.about.modified()?)?;
    while_flushing(|| copy.sync_all())?;
    Ok(is_whole.then(|| SentFile { stamp: Stamp::of(&local.about), hash: Some(hasher.digest()) }))
}

/// Adds what is new to this node's copy. `None` if the file was rewritten, or that copy is not there.
pub fn append(names: &Names, local: &Local, sent: &SentFile) -> Result<Option<SentFile>> {
    let bytes = sent.stamp.bytes;
    if sent.stamp.inode != local.about.ino() || bytes >= local.about.len() {
        return Ok(None);
    }
    let (Some(place), Ok(source)) = (names.own_copy(&local.path), File::open(&local.source)) else {
        return Ok(None);
    };
    let copy = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(&place).ok();
    let copy = copy.filter(|copy| copy.metadata().is_ok_and(|about| about.len() == bytes));
    let Some((copy, hasher)) = copy.zip(as_beginning(&source, &place, bytes, sent.hash)) else {
        return Ok(None);
    };
    // This comes after the open. A later run adds only to files that it has made itself, so the
    // open file is none of its own.
    if names.dir.is_gone() {
        return Ok(None);
    }
    let appended = copy_rest(names.target, local, (&source, &copy), (bytes, hasher));
    let about = copy.metadata().on("write", &place)?;
    names.note_place(&local.path, &names.dir.node, &place, &about)?;
    appended.on("write", &place)
}

/// Copies all that the file holds so far to `to`, unless that would cut short a file at DEST.
pub fn begin(target: &Target, local: &Local, to: &Path) -> Result<Option<SentFile>> {
    let (named, Ok(source)) = (target.at_dest(&local.path), File::open(&local.source)) else {
        return Ok(None);
    };
    let is_continued = |there: &fs::Metadata| {
        there.len() <= local.about.len()
            && as_beginning(&source, &named, there.len(), None).is_some()
    };
    if !is_named_as_log(local) && tree::look_at(&named)?.is_some_and(|there| !is_continued(&there))
    {
        return Ok(None);
    }
    let copy =
        File::options().write(true).create_new(true).mode(local.about.mode() & 0o777).open(to);
    let sent = copy.and_then(|copy| copy_rest(target, local, (&source, &copy), (0, Xxh3::new())));
    if !matches!(sent, Ok(Some(_))) {
        tree::remove(to)?;
    }
    sent.on("write", &named)
}
