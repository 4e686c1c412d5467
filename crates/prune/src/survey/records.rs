//! Opens the only files that pruning reads: pointers, pins and the records of which save is best.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, fstat};
use nix::unistd::geteuid;

use crate::contents::Evidence;
use crate::plan::KeepRules;
use crate::pointer::{self, ORBAX_METRICS, PointerRole, TRAINER_STATE, Targets};
use crate::references::{References, surroundings};
use crate::run::{Pointer, Save};
use sstage_base::message::{Problem, shown};
use sstage_files::walk::{DirHandle, FileKind, note_step};

pub const PIN: &str = ".sstage.keep";
const MAX_POINTER_BYTES: u64 = 1 << 20;
const MAX_RECORD_BYTES: u64 = 256 << 20;

/// Returns `None` if the file is larger than `limit`.
fn read(dir: BorrowedFd, name: &Path, limit: u64) -> nix::Result<Option<Vec<u8>>> {
    let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let file = openat(dir, name, flags, Mode::empty())?;
    let size = fstat(&file)?.st_size as u64;
    let (mut text, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
    while size.max(text.len() as u64) <= limit {
        note_step();
        match nix::unistd::read(&file, &mut buffer) {
            Ok(0) => return Ok(Some(text)),
            Err(Errno::EINTR) => {}
            count => text.extend(&buffer[..count?]),
        }
    }
    Ok(None)
}

/// Words the outcome of [`read`] for the user.
fn text_of(file: &Path, read: nix::Result<Option<Vec<u8>>>) -> Result<Vec<u8>, String> {
    let text = read.map_err(|errno| unreadable(file, errno))?;
    text.ok_or_else(|| format!("cannot read {}: File too large", shown(file)))
}

fn unreadable(file: &Path, errno: Errno) -> String {
    Problem::io(format_args!("read {}", shown(file)), errno).cause
}

fn resolve(file: &Path, scope: &Path, targets: Targets) -> Result<Vec<Pointer>, String> {
    let targets = targets.map_err(|why| format!("{} {why}", shown(file)))?;
    let pointers = targets.into_iter().inspect(|_| note_step()).map(|(role, text)| Pointer {
        resolved: (role != PointerRole::Listed)
            .then(|| scope.join(&text).canonicalize().ok())
            .flatten(),
        file: file.into(),
        scope: scope.into(),
        role,
        text,
    });
    Ok(pointers.collect())
}

/// What the entry at `path` in `dir` points at, if it is a link or a pointer file.
pub fn pointers(dir: &Arc<DirHandle>, path: &Path, kind: FileKind) -> Result<Vec<Pointer>, String> {
    let (scope, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
    let reader = pointer::reader(name);
    let failed = |errno| unreadable(path, errno);
    let read = |name: &Path| text_of(path, dir.with(|dir| read(dir, name, MAX_POINTER_BYTES)));
    match (kind, reader) {
        (FileKind::File, Some(reader)) => resolve(path, scope, reader(&read(name.as_ref())?)),
        (FileKind::Link, _) => {
            let text = dir.with(|dir| readlinkat(dir, name)).map_err(failed)?;
            let mut pointers = resolve(path, scope, Ok(vec![(PointerRole::Target, text.into())]))?;
            // `latest` may be a link to a pointer file, as well as to a save.
            let small =
                |file: &PathBuf| file.metadata().is_ok_and(|f| f.is_file() && f.len() < 256);
            if let (Some(reader), Some(file)) = (reader, pointers[0].resolved.clone().filter(small))
                && !file.starts_with(scope)
            {
                pointers.extend(resolve(path, scope, reader(&read(&file)?))?);
            }
            Ok(pointers)
        }
        _ => Ok(Vec::new()),
    }
}

/// Reads the records inside the newest saves. Those of older saves name a best save that is out of
/// date.
pub fn inside_saves(
    dir: &Arc<DirHandle>,
    path: &Path,
    saves: &mut [Save],
    rules: &KeepRules,
    pointers: &mut Vec<Pointer>,
) -> Result<(), String> {
    let read = |save: &Save, record| {
        let name = Path::new(&save.name).join(record);
        let text = dir.with(|dir| read(dir, &name, MAX_RECORD_BYTES));
        let file = path.join(name);
        match text {
            // The trainer is removing this save.
            Err(Errno::ENOENT) => Ok(None),
            text => text_of(&file, text).map(|text| Some((file, text))),
        }
    };
    let finished = |save: &Save| save.evidence != Evidence::Unfinished;
    for save in saves.iter_mut().filter(|s| s.record == Some(ORBAX_METRICS) && finished(s)) {
        let Some((file, text)) = read(save, ORBAX_METRICS)? else {
            save.evidence = Evidence::Unfinished;
            continue;
        };
        save.scores = (pointer::metrics(&text))
            .ok_or_else(|| format!("{} holds more than plain numbers", shown(&file)))?;
    }
    let mut by_number: Vec<usize> = (0..saves.len()).rev().collect();
    by_number.retain(|&index| saves[index].record == Some(TRAINER_STATE));
    let mut by_time = by_number.clone();
    by_time.sort_by_key(|&index| Reverse(saves[index].modified));
    let mut seen = HashSet::new();
    for order in [by_number, by_time] {
        let mut whole = 0;
        for index in order {
            let save = &mut saves[index];
            if seen.insert((index, whole == 0)) {
                let Some((file, text)) = read(save, TRAINER_STATE)? else {
                    save.evidence = Evidence::Unfinished;
                    continue;
                };
                match pointer::trainer_state(&text) {
                    targets if whole == 0 => pointers.extend(resolve(&file, path, targets)?),
                    Err(_) => save.evidence = Evidence::Unfinished,
                    Ok(_) => {}
                }
            }
            whole += u32::from(finished(save));
            if whole == rules.keep.get() {
                break;
            }
        }
    }
    Ok(())
}

pub fn is_gone(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// The owner of `file`, unless that is this user or root.
fn other_author(file: &Path) -> Option<u32> {
    let author = file.symlink_metadata().ok()?.uid();
    (author != 0 && author != geteuid().as_raw()).then_some(author)
}

/// Whether another user left `file` in a sticky directory. Such a file is ignored, because anyone
/// can make one and nobody else can remove it.
pub fn is_stray(file: &Path) -> bool {
    other_author(file).is_some_and(|author| {
        let directory = file.parent().and_then(|directory| directory.metadata().ok());
        directory.is_some_and(|about| about.mode() & libc::S_ISVTX != 0 && about.uid() != author)
    })
}

/// Notes an unreadable pointer, which may name a save of any run beside it.
pub fn fault(file: &Path, why: &str, references: &mut References) {
    if !is_stray(file) {
        references.fault(file.parent().unwrap_or(file), why.into());
    }
}

/// A pin file keeps the paths on its lines. One that has none, or a line that names nothing,
/// keeps the whole of its directory. Another user's reaches no further than that.
pub fn pin(file: &Path, references: &mut References) {
    if is_stray(file) {
        return;
    }
    let directory = file.parent().unwrap_or(file);
    let foreign = other_author(file).is_some();
    // Root never opens a user's file, so it must assume that the file protects everything.
    let text = match foreign && geteuid().is_root() {
        true => Vec::new(),
        false => read(AT_FDCWD, file, MAX_POINTER_BYTES).ok().flatten().unwrap_or_default(),
    };
    let targets: Option<Vec<PathBuf>> = (pointer::lines(&text))
        .inspect(|_| note_step())
        .map(|line| directory.join(OsStr::from_bytes(line)).canonicalize().ok())
        .filter(|path| !foreign || path.as_ref().is_none_or(|path| path.starts_with(directory)))
        .collect();
    let targets = targets.filter(|targets| !targets.is_empty());
    for path in targets.unwrap_or_else(|| vec![directory.into()]) {
        references.pin(path, file);
    }
    references.pin(file.into(), file);
}

pub fn pins_above(top: &Path, references: &mut References) {
    let files = top.ancestors().skip(1).map(|ancestor| ancestor.join(PIN));
    files.filter(|file| file.symlink_metadata().is_ok()).for_each(|file| pin(&file, references));
}

/// The links and pointers that stand beside `top`, as `best` may beside `checkpoints`.
pub fn pointers_above(top: &Path, references: &mut References) {
    for entry in surroundings(top).flat_map(Path::read_dir).flatten().flatten() {
        note_step();
        let path = entry.path();
        let resolve = |targets| resolve(&path, path.parent().unwrap_or(top), targets);
        let pointers = match (entry.file_type(), pointer::reader(&entry.file_name())) {
            (Ok(kind), _) if kind.is_symlink() => resolve(Ok(path
                .read_link()
                .into_iter()
                .map(|text| (PointerRole::Target, text))
                .collect())),
            (Ok(kind), Some(reader)) if kind.is_file() => {
                let text = text_of(&path, read(AT_FDCWD, &path, MAX_POINTER_BYTES));
                text.and_then(|text| resolve(reader(&text)))
            }
            _ => continue,
        };
        match pointers {
            Ok(pointers) => pointers.iter().for_each(|pointer| references.add(pointer)),
            Err(_) if is_gone(&path) => {}
            Err(why) => fault(&path, &why, references),
        }
    }
}
