//! Results that could not be copied out. They stay on the node, for their owner to fetch.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::message::{Context, Problem, Result, quoted, shown};
use crate::node::{Dir, Node, Record, Scratch, absent_is_none};
use crate::request::{Output, TMP_DIR};
use crate::stored::{Bytes, Format};
use crate::sys::{self, path_of};
use crate::walk::{Missing, open_beneath};

const NOTE: &str = "note.json";

/// Why results were kept. It lies with the node's state, as scratch may be full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub node: Bytes,
    pub until: SystemTime,
    pub reason: Problem,
    pub outputs: Vec<Output>,
}

impl Format for Note {
    const NAME: &str = "note on kept results";
    const VERSION: u32 = 1;
}

pub struct Kept {
    /// `JOB.N`, where N counts the runs of that job whose results are kept.
    pub name: String,
    pub uid: u32,
    pub path: PathBuf,
    pub note: Note,
}

impl Kept {
    pub fn keep(node: &Node, scratch: &Scratch, record: &Record, reason: Problem) -> Result<Self> {
        let (id, shelf) = (record.job.id, scratch.kept()?);
        let name = (0..)
            .map(|run| format!("{id}.{run}"))
            .find(|name| !shelf.has(name))
            .unwrap_or_default();
        let until = SystemTime::now() + node.config.scratch.keep_failed.0;
        let note =
            Note { node: record.job.node.clone(), until, reason, outputs: record.outputs.clone() };
        let noted = node.state.ensure("kept", 0o755).and_then(|notes| {
            let _ = fs::remove_dir_all(notes.entry(&name));
            notes.make(&name, 0, record.job.gid, 0o750)?.write(NOTE, &note)
        });
        noted.unwrap_or_else(|problem| log::warn!("{problem}"));
        sys::rename_new(&scratch.root, id.to_string(), &shelf, &name)
            .on("keep", record.scratch_path())?;
        let kept = Self { path: shelf.path.join(&name), name, uid: record.job.uid, note };
        log::error!("{}", kept.problem());
        Ok(kept)
    }

    pub fn all(node: &Node, scratch: &Scratch) -> Result<Vec<Self>> {
        let shelf = scratch.kept()?;
        let describe = |name: String| {
            let about = shelf.about_entry(&name)?;
            let note = node.state.child("kept").and_then(|notes| notes.child(&name)?.read(NOTE));
            let note = note.ok().flatten().unwrap_or_else(|| Note {
                node: Bytes(nix::unistd::gethostname().unwrap_or_default()),
                // The rename set this time.
                until: SystemTime::UNIX_EPOCH
                    + Duration::from_secs(about.ctime().max(0) as u64)
                    + node.config.scratch.keep_failed.0,
                reason: Problem::new("the results were not copied out"),
                outputs: Vec::new(),
            });
            Some(Self { uid: about.uid(), path: shelf.path.join(&name), name, note })
        };
        Ok(shelf.names()?.into_iter().filter_map(describe).collect())
    }

    pub fn job(&self) -> Option<u32> {
        self.name.split_once('.')?.0.parse().ok()
    }

    pub fn discard(&self, node: &Node, scratch: &Scratch) -> Result<()> {
        scratch.discard(scratch.kept()?, &self.name)?;
        let note = node.state.entry("kept").join(&self.name);
        absent_is_none(fs::remove_dir_all(note).doing("remove the note on kept results")).map(drop)
    }

    /// Root asks too, so no link is followed: what lies behind one counts as there.
    fn may_hold(&self, source: &Path) -> bool {
        let Ok(dir) = Dir::open(&self.path) else { return true };
        open_beneath(dir.as_fd(), source, Missing::Fail).err() != Some(Errno::ENOENT)
    }

    /// What happened, where the results are, and how to fetch them.
    pub fn problem(&self) -> Problem {
        let Note { node, until, reason, outputs } = &self.note;
        let until = humantime::format_rfc3339_seconds(*until);
        let on_node = format!("srun --nodes=1 --nodelist={}", quoted(&**node));
        let fetches: Vec<String> = outputs
            .iter()
            .filter(|output| self.may_hold(&output.source))
            .map(|Output { source, dest }| {
                let source: PathBuf = self.path.join(&**source).components().collect();
                format!("{on_node} sstage copy {} {}", quoted(&source), quoted(dest))
            })
            .collect();
        let hint = match &fetches[..] {
            [] => format!("to see what is there, run: {on_node} ls -A {}", quoted(&self.path)),
            _ => format!("mend the cause or choose another DEST, then run: {}", fetches.join("; ")),
        };
        Problem::new(format!(
            "{reason}; the results stay on {} in {} until {until}",
            shown(&**node),
            shown(&self.path)
        ))
        .hint(hint)
    }
}

/// Whether there is more than temporary files. When that cannot be told, there is.
pub fn holds_anything(job_dir: &Dir, record: &Record) -> bool {
    let tmp_counts = record.outputs.iter().any(|output| output.source.starts_with(TMP_DIR));
    let is_tmp = |entry: std::io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name() == TMP_DIR)
    };
    tmp_counts || !fs::read_dir(path_of(job_dir)).is_ok_and(|mut entries| entries.all(is_tmp))
}
