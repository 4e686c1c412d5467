//! Moves a whole copy into the job's directory, as the user and without replacing anything.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::remove::unseal;
use sstage_files::walk::{Missing, open_beneath};
use sstage_site::request::ScratchPath;
use sstage_state::Dir;
use sstage_sys::path_of;
use sstage_worker::{Work, WorkerContext};

/// A tree in the work directory, and its place in the job's.
#[derive(Serialize, Deserialize)]
pub struct StagedTree {
    pub name: String,
    pub dest: ScratchPath,
    /// Its directories may join those that are already there.
    pub merges: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Publish {
    pub trees: Vec<StagedTree>,
    pub work_dir: Dir,
    pub job_dir: Dir,
}

impl Work for Publish {
    type Output = ();

    fn doing(&self) -> String {
        "moving the copy into place".into()
    }

    fn run(mut self, context: &WorkerContext) -> Result<()> {
        // Those that must be new go first, so that what merges cannot take their place.
        self.trees.sort_by_key(|tree| tree.merges);
        publish(&self.trees, self.work_dir.as_fd(), self.job_dir.as_fd(), context)
    }
}

/// `from` and `to` are paths below the work directory and the job's.
struct Move {
    from: PathBuf,
    to: PathBuf,
}

/// Publishes all of `trees`, or takes back what it had moved.
fn publish(
    trees: &[StagedTree],
    work: BorrowedFd,
    job_dir: BorrowedFd,
    context: &WorkerContext,
) -> Result<()> {
    let mut done = Vec::new();
    let result =
        trees.iter().try_for_each(|tree| {
            let mut pending =
                vec![Move { from: tree.name.clone().into(), to: tree.dest.to_path_buf() }];
            while let Some(next) = pending.pop() {
                context.note_file();
                match shift(work, &next.from, job_dir, &next.to) {
                    Ok(()) => done.push(next),
                    Err(Errno::EEXIST) if tree.merges && both_are_dirs(work, job_dir, &next) => {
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
