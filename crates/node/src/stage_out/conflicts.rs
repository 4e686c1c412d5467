//! `DEST.conflicts/JOB/NODE`, for files whose name at DEST went to another. Nothing there is replaced.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::compare::are_equal;
use super::{paths, private};
use sstage_base::JobId;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_site::request::Output;

pub const HINT: &str = "compare them; to avoid this, give each result a name or a DEST of its own";

/// `why` completes "NAME is ...".
pub fn warning(name: &Path, why: &str, node: &OsStr, moved: &Path) -> Problem {
    let (name, node, moved) = (shown(name), shown(node), shown(moved));
    Problem::new(format!("{name} is {why}; a different one from {node} is in {moved}"))
}

/// The directory for all of one job's nodes. `dest` is that of `output`, with or without its links.
pub fn of_job(output: &Output, dest: &Path, job: JobId) -> PathBuf {
    let as_written = dest.parent().filter(|_| output.per_node).unwrap_or(dest);
    paths::beside(as_written, ".conflicts").join(job.to_string())
}

/// Moves `file` to `name` below the node's directory, and returns where it is now.
pub fn take(file: &Path, of_job: &Path, node: &OsStr, name: &Path) -> Result<PathBuf> {
    let wanted = of_job.join(node).join(name);
    let make = |dir: Option<&Path>| dir.map_or(Ok(()), fs::create_dir_all);
    // A private directory at DEST may have been all that kept others from the file.
    make(of_job.parent())
        .and_then(|()| private::make_dir(of_job))
        .and_then(|()| make(wanted.parent()))
        .and_then(|()| move_to_free_name(file, &wanted))
        .on("write in", of_job)
}

/// Renames another node's `file`, which must give up its name and has no other place to go.
pub fn leave_beside(file: &Path, job: JobId, node: &OsStr) -> io::Result<OsString> {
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
