//! The archive readers, through the whole engine.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::is_harmless;
use sstage_base::message::{Problem, Result};
use sstage_files::copy::{self, BLOCK, Control, Hooks, Options, Source};

const ROOM: u64 = 4 << 20;

#[derive(Default)]
struct Room(AtomicU64);

impl Hooks for Room {
    fn admit(&self, bytes: u64, inodes: u64) -> Result<()> {
        let more = bytes.min(ROOM + 1) + inodes * BLOCK;
        let fits = self.0.fetch_add(more, Relaxed) + more <= ROOM;
        if fits { Ok(()) } else { Err(Problem::new("it does not fit")) }
    }
}

/// A line of file names, and then the bytes that are divided evenly among those files. Unpacking
/// them makes nothing beside the destination, and no more in it than was admitted.
pub fn archive(input: &[u8]) {
    unpack(input).map_or_else(is_harmless, drop);
}

/// Returns how many files there are.
fn unpack(input: &[u8]) -> Result<u64> {
    let top = tempfile::tempdir().expect("a directory");
    let (packed, parent) = (top.path().join("in"), File::open(top.path()).expect("it is there"));
    write_files(&packed, input);
    let mut options = Options::default();
    (options.subdirs, options.nested) = (true, true);
    let (source, room) = (Source::named(packed.join("*"), true), Room::default());
    let report =
        copy::run(&source, parent.as_fd(), "out".as_ref(), &options, &Control::default(), &room);
    if let Ok(matches) = copy::glob_matches(&source.path, &Control::default()) {
        // The check at submission refuses only what is certain to fail.
        let refusal = copy::glance_at_archives(&matches, true).map_err(is_harmless);
        assert!(refusal.is_ok() || report.is_err());
    }
    assert!(names(top.path()).all(|path| path == packed || path == top.path().join("out")));
    assert!(report.is_err() || disk_bytes(&top.path().join("out")) <= room.0.into_inner());
    // An archive may hold read-only directories, and deeper ones than a path can name.
    sstage_files::remove::tree(parent.as_fd(), "out".as_ref()).ok();
    let report = report?;
    report.warnings.into_iter().for_each(is_harmless);
    Ok(report.files)
}

fn write_files(dir: &Path, input: &[u8]) {
    let mut lines = input.splitn(2, |&byte| byte == b'\n');
    let names = lines.next().unwrap_or_default().split(|byte| b" /\0".contains(byte));
    let names: Vec<_> = names.filter(|name| !name.is_empty()).take(8).collect();
    let mut content = lines.next().unwrap_or_default().to_vec();
    content.chunks_exact_mut(512).for_each(mend_checksum);
    fs::create_dir(dir).expect("a directory");
    let each = content.len().div_ceil(names.len().max(1)).max(1);
    for (name, part) in names.iter().zip(content.chunks(each)) {
        // Not every name is one that a file can have.
        let _ = fs::write(dir.join(OsStr::from_bytes(name)), part);
    }
}

/// Without this, hardly any changed tar header would get past its checksum.
fn mend_checksum(block: &mut [u8]) {
    if block[257..].starts_with(b"ustar") {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().map(|&byte| u32::from(byte)).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
}

fn names(dir: &Path) -> impl Iterator<Item = std::path::PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Of the regular files, each of which counts once whatever names it has.
fn disk_bytes(dir: &Path) -> u64 {
    let of = |path: std::path::PathBuf| match path.symlink_metadata() {
        Ok(found) if found.is_dir() => disk_bytes(&path),
        Ok(found) if found.is_file() => found.len().min(found.blocks() * 512) / found.nlink(),
        _ => 0,
    };
    names(dir).map(of).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_is_a_sound_archive() {
        for seed in names(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds/archive")) {
            let files = unpack(&fs::read(&seed).unwrap());
            assert!(files.as_ref().is_ok_and(|files| *files > 0), "{}: {files:?}", seed.display());
        }
    }
}
