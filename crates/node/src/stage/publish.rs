//! Moves a whole copy into the job's directory, as the user and without replacing anything.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::worker::Desk;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::remove::unseal;
use sstage_files::walk::{Missing, open_beneath};
use sstage_site::request::ScratchPath;
use sstage_sys::path_of;

/// A tree in the work directory, and its place in the job's.
pub struct Parcel {
    pub name: String,
    pub dest: ScratchPath,
    /// Its directories may join those that are already there.
    pub merges: bool,
}

/// `from` and `to` are paths below the work directory and the job's.
struct Move {
    from: PathBuf,
    to: PathBuf,
}

/// Publishes all of `parcels`, or takes back what it had moved.
pub fn publish(
    parcels: &[Parcel],
    work: BorrowedFd,
    job_dir: BorrowedFd,
    desk: &Desk,
) -> Result<()> {
    let mut done = Vec::new();
    let result =
        parcels.iter().try_for_each(|parcel| {
            let mut pending =
                vec![Move { from: parcel.name.clone().into(), to: parcel.dest.to_path_buf() }];
            while let Some(next) = pending.pop() {
                desk.note_file();
                match shift(work, &next.from, job_dir, &next.to) {
                    Ok(()) => done.push(next),
                    Err(Errno::EEXIST) if parcel.merges && both_are_dirs(work, job_dir, &next) => {
                        let inside = names_in(work, &next.from).on("list the copy of", &next.to)?;
                        pending.extend(inside.iter().map(|name| Move {
                            from: next.from.join(name),
                            to: next.to.join(name),
                        }));
                    }
                    Err(Errno::EEXIST | Errno::ENOTDIR) => {
                        return Err(Problem::new(format!(
                            "`{}` collides with what is already in scratch",
                            shown(&next.to)
                        ))
                        .hint("give each source a DEST of its own, as in SRC:DEST"));
                    }
                    Err(errno) => {
                        return Err(Problem::io(
                            format_args!("put `{}` in scratch", shown(&next.to)),
                            errno,
                        )
                        .hint("give another DEST, as in SRC:DEST"));
                    }
                }
            }
            Ok(())
        });
    if result.is_err() {
        for Move { from, to } in done.iter().rev() {
            let _ = shift(job_dir, to, work, from);
        }
    }
    result
}

fn both_are_dirs(work: BorrowedFd, job_dir: BorrowedFd, both: &Move) -> bool {
    open_beneath(work, &both.from, Missing::Fail).is_ok()
        && open_beneath(job_dir, &both.to, Missing::Fail).is_ok()
}

fn names_in(top: BorrowedFd, path: &Path) -> std::io::Result<Vec<OsString>> {
    let dir = open_beneath(top, path, Missing::Fail)?;
    fs::read_dir(path_of(&dir))?.map(|entry| entry.map(|entry| entry.file_name())).collect()
}

fn shift(from_top: BorrowedFd, from: &Path, to_top: BorrowedFd, to: &Path) -> nix::Result<()> {
    let (Some(from_name), Some(to_name)) = (from.file_name(), to.file_name()) else {
        return Err(Errno::EEXIST);
    };
    let from_dir = open_beneath(from_top, from.parent().unwrap_or(from), Missing::Fail)?;
    let to_dir = open_beneath(to_top, to.parent().unwrap_or(to), Missing::Create(0o755))?;
    let rename = || sstage_sys::rename_new(&from_dir, from_name, &to_dir, to_name);
    match rename() {
        // Datasets often lack write bits, and moving a directory writes to it and to both parents.
        Err(Errno::EACCES) => {
            let dirs =
                [(&from_dir, OsStr::new(".")), (&to_dir, OsStr::new(".")), (&from_dir, from_name)];
            let [from_mode, to_mode, own_mode] =
                dirs.map(|(dir, name)| unseal(dir.as_fd(), name).ok());
            let renamed = rename();
            let own = if renamed.is_ok() {
                path_of(&to_dir).join(to_name)
            } else {
                path_of(&from_dir).join(from_name)
            };
            for (path, mode) in [
                (own, own_mode),
                (path_of(from_dir.as_fd()), from_mode),
                (path_of(to_dir.as_fd()), to_mode),
            ] {
                let _ = mode.map(|mode| fs::set_permissions(path, mode));
            }
            renamed
        }
        renamed => renamed,
    }
}
