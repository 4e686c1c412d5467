//! `DEST.conflicts/JOB/NODE`, for files whose name at DEST went to another. Nothing there is replaced.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::compare::are_equal;
use crate::message::{Context, Result};

/// The directory for all of one job's nodes.
pub fn of_job(dest: &Path, job: u32) -> PathBuf {
    with_ending(dest, ".conflicts".as_ref()).join(job.to_string())
}

/// Moves `file` to `name` below the node's directory, and returns where it is now.
pub fn take(file: &Path, of_job: &Path, node: &OsStr, name: &Path) -> Result<PathBuf> {
    let wanted = of_job.join(node).join(name);
    let make = |dir: Option<&Path>, mode| {
        dir.map_or(Ok(()), |dir| fs::DirBuilder::new().recursive(true).mode(mode).create(dir))
    };
    // A private directory at DEST may have been all that kept others from the file.
    make(of_job.parent(), 0o777)
        .and_then(|()| make(Some(of_job), 0o700))
        .and_then(|()| make(wanted.parent(), 0o777))
        .and_then(|()| move_to_free_name(file, &wanted))
        .on("write in", of_job)
}

/// Renames another node's `file`, which must give up its name and has no other place to go.
pub fn leave_beside(file: &Path, job: u32, node: &OsStr) -> io::Result<OsString> {
    let mut ending = OsString::from(format!(".conflict-{job}-"));
    ending.push(node);
    let moved = move_to_free_name(file, &with_ending(file, &ending))?;
    Ok(moved.file_name().unwrap_or_default().into())
}

/// Adds `.2`, `.3` and so on to a name that other bytes have.
fn move_to_free_name(file: &Path, wanted: &Path) -> io::Result<PathBuf> {
    let mut path = wanted.to_owned();
    for number in 2u64.. {
        // Few network file systems can rename without replacing, so the name is taken first.
        match File::create_new(&path).map(drop) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if are_equal(file, &path, u64::MAX) => return Ok(path),
            Err(_) => path = with_ending(wanted, format!(".{number}").as_ref()),
            Ok(()) => break,
        }
    }
    fs::rename(file, &path).inspect_err(|_| drop(fs::remove_file(&path))).map(|()| path)
}

fn with_ending(path: &Path, ending: &OsStr) -> PathBuf {
    [path.as_os_str(), ending].into_iter().collect::<OsString>().into()
}
