//! The hidden directory in which the nodes of one run put their saves together.
//!
//! | Name | Holds |
//! |---|---|
//! | `about` | Which run it is. A later run removes it. |
//! | `turn` | The name of the node that publishes now |
//! | `progress` | What waits to be published |
//! | `parts/TIME.NODE/`, `parts/TIME.NODE.json` | Files from one node, and the note that they are whole |
//! | `words/EPOCH.NODE`, `words/last.NODE` | What a node found when it last looked |
//! | `journals/NODE` | What a node has sent |
//! | `tree`, `pointers/`, `old` | Saves and pointers that wait, and a save that is being replaced |
//! | `names/` | Whose file has each name |

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::messages::{About, Progress, Word};
use super::{Target, tree};
use crate::stage_out::paths::unfinished_of_run;
use crate::stage_out::{Caller, RunInfo, conflicts, peers, private};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored;
use sstage_site::request::Output;
use sstage_slurm::host_list::distinct_nodes;

pub const ABOUT: &str = "about";
const TURN: &str = "turn";
const PROGRESS: &str = "progress";
const LAST: &str = "last";
/// Stands for the epoch of a node whose tasks are over, so that its word holds for all that comes.
pub const LAST_EPOCH: u64 = u64::MAX;

pub struct RunDir {
    pub path: PathBuf,
    pub dest: PathBuf,
    pub about: About,
    /// This node.
    pub node: String,
}

/// The right to publish. It is given back when this is dropped.
pub struct Turn<'a>(&'a RunDir);

/// For each node that takes part, the epoch of its word. `None` if it has left none.
pub type Epochs = BTreeMap<String, Option<u64>>;

/// The directory that holds those of all the runs that write to `dest`. It lies beside DEST, unless
/// a file made there could not be renamed into DEST or would get another group or ACL.
pub fn base(dest: &Path) -> PathBuf {
    let name = format!(".sstage-saves-{:.8}", stored::digest(dest.file_name().unwrap_or_default()));
    let (beside, inside) = (tree::parent(dest).join(&name), dest.join(&name));
    let inherited = |dir: &Path| {
        let group = dir.metadata().ok().filter(|dir| dir.mode() & libc::S_ISGID != 0);
        let mut acl = [0; 1024];
        let length = rustix::fs::getxattr(dir, "system.posix_acl_default", &mut acl).unwrap_or(0);
        (group.map(|dir| dir.gid()), acl[..length].to_vec())
    };
    let must_be_inside = || {
        inside.exists()
            || peers::has_no_place_beside(dest)
            || (dest.is_dir() && inherited(dest) != inherited(tree::parent(dest)))
    };
    if !beside.exists() && must_be_inside() { inside } else { beside }
}

/// Others may read it, to learn which job resumes DEST.
pub fn make_base(dest: &Path) -> Result<PathBuf> {
    fs::create_dir_all(tree::parent(dest)).on("make", tree::parent(dest))?;
    let base = base(dest);
    private::make_dir_with_mode(&base, 0o755).on("write beside", dest).map(|()| base)
}

impl RunDir {
    pub fn join(target: &Target, run: &RunInfo, caller: Caller) -> Result<Self> {
        let (job, output, dest) = (&run.job, target.output, &target.dest);
        let node = job.node.to_string_lossy().into_owned();
        let name = |restarts: u32| {
            format!("{}.{restarts}.{:.8}", job.id, stored::digest(output.source.as_os_str()))
        };
        let (base, mut restarts) = (base(dest), job.restarts);
        let is_there = |restarts| base.join(name(restarts)).join(ABOUT).exists();
        // After a requeue, Slurm may give an epilog the restart count of the run that is to come.
        if caller == Caller::EpilogWithoutProlog && restarts > 0 && !is_there(restarts) {
            restarts -= 1;
            if !is_there(restarts) {
                return Err(Problem::new("no other node has begun to copy results out"));
            }
        }
        if let Some(joined) = Self::open(&base.join(name(restarts)), dest, &node)? {
            private::make_dir(&base).on("write beside", dest)?;
            return Ok(joined);
        }
        if caller == Caller::Live && !(target.is_current)() {
            return Err(Problem::new(format!(
                "Slurm no longer counts this run of the job, or does not answer, so nothing more goes to {}",
                shown(dest)
            )));
        }
        let path = make_base(dest)?.join(name(restarts));
        private::make_dir(&path).on("write beside", dest)?;
        for name in ["parts", "words", "journals", "pointers", "names"] {
            private::make_dir(&path.join(name)).on("write beside", dest)?;
        }
        let nodes = match output.is_merged() {
            true => output.step_nodes.as_ref().unwrap_or(&job.nodes),
            false => &node,
        };
        let about = About { job: job.id, restarts, nodes: nodes.clone(), began: run.began };
        tree::write(&path.join(ABOUT), &about, &node)?;
        Ok(Self { path, dest: dest.clone(), about, node })
    }

    /// `None` if it is not there, or a later run has taken it over.
    pub fn open(path: &Path, dest: &Path, node: &str) -> Result<Option<Self>> {
        let about = tree::read(&path.join(ABOUT))?;
        Ok(about.map(|about| Self {
            path: path.into(),
            dest: dest.into(),
            about,
            node: node.into(),
        }))
    }

    pub fn unfinished(&self) -> PathBuf {
        unfinished_of_run(&self.dest, self.about.job, self.about.restarts)
    }

    pub fn conflicts(&self, output: &Output) -> PathBuf {
        conflicts::of_job(output, &self.dest, self.about.job)
    }

    /// Where saves wait, by their paths below DEST.
    pub fn tree(&self) -> PathBuf {
        self.path.join("tree")
    }

    pub fn part(&self, name: &str) -> PathBuf {
        self.path.join("parts").join(name)
    }

    pub fn note_on_part(&self, name: &str) -> PathBuf {
        self.part(&format!("{name}.json"))
    }

    /// Each part's name and whether it is whole, oldest first.
    pub fn parts(&self) -> Result<BTreeMap<String, bool>> {
        let mut parts = BTreeMap::new();
        for name in self.names_in("parts")? {
            let whole = name.strip_suffix(".json");
            *parts.entry(whole.unwrap_or(&name).to_owned()).or_default() |= whole.is_some();
        }
        Ok(parts)
    }

    pub fn own_parts(&self) -> Result<BTreeMap<String, bool>> {
        let mut parts = self.parts()?;
        parts.retain(|name, _| name.split_once('.').is_some_and(|(_, node)| node == self.node));
        Ok(parts)
    }

    fn names_in(&self, dir: &str) -> Result<Vec<String>> {
        let names = tree::names(&self.path.join(dir))?.into_iter();
        let names = names.filter_map(|name| name.into_os_string().into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }

    pub fn progress(&self) -> Result<Progress> {
        // Opening a directory makes an NFS client ask its server what is in it now.
        let _ = File::open(&self.path);
        Ok(tree::read(&self.path.join(PROGRESS))?.unwrap_or_default())
    }

    pub fn save_progress(&self, progress: &Progress, _: &Turn) -> Result<()> {
        tree::write(&self.path.join(PROGRESS), progress, &self.node)
    }

    /// One listing tells them all, so that a thousand nodes need not read each other's words.
    pub fn epochs(&self) -> Result<Epochs> {
        let nodes = distinct_nodes(&self.about.nodes).into_iter();
        let mut epochs: Epochs = nodes.map(|node| (node, None)).collect();
        for name in self.names_in("words")? {
            if let Some((epoch, node)) = name.split_once('.') {
                let epoch = if epoch == LAST { Some(LAST_EPOCH) } else { epoch.parse().ok() };
                let known = epochs.entry(node.into()).or_default();
                *known = epoch.max(*known);
            }
        }
        Ok(epochs)
    }

    fn word_file(&self, node: &str, epoch: u64) -> PathBuf {
        let epoch = if epoch == LAST_EPOCH { LAST.into() } else { epoch.to_string() };
        self.path.join("words").join(format!("{epoch}.{node}"))
    }

    /// `None` if the node has just replaced it.
    pub fn word(&self, node: &str, epoch: u64) -> Result<Option<Word>> {
        tree::read(&self.word_file(node, epoch))
    }

    /// Says whether that changed anything.
    pub fn leave_word(&self, word: &Word, epoch: u64) -> Result<bool> {
        if self.word(&self.node, epoch)?.as_ref() == Some(word) {
            return Ok(false);
        }
        let earlier = self.epochs()?.remove(&self.node).flatten();
        tree::write(&self.word_file(&self.node, epoch), word, &self.node)?;
        let earlier = earlier.filter(|earlier| *earlier != epoch);
        earlier.map_or(Ok(()), |earlier| tree::remove(&self.word_file(&self.node, earlier)))?;
        Ok(true)
    }

    pub fn withdraw_word(&self) -> Result<()> {
        let epoch = self.epochs()?.remove(&self.node).flatten();
        epoch.map_or(Ok(()), |epoch| tree::remove(&self.word_file(&self.node, epoch)))
    }

    /// Whether there is news that this node has yet to answer.
    pub fn awaits_word(&self) -> Result<bool> {
        Ok(tree::look_at(&self.word_file(&self.node, self.progress()?.epoch))?.is_none())
    }

    /// A turn that this node holds already is that of a process which was killed.
    pub fn try_turn(&self) -> Result<Result<Turn<'_>, String>> {
        let path = self.path.join(TURN);
        let made = File::create_new(&path).and_then(|mut file| {
            let written = file.write_all(self.node.as_bytes()).and_then(|()| file.sync_all());
            written.inspect_err(|_| drop(fs::remove_file(&path)))
        });
        match made {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let holder = fs::read_to_string(&path).unwrap_or_default();
                if holder != self.node {
                    return Ok(Err(holder));
                }
            }
            made => made.on("write in", &self.path)?,
        }
        let turn = Turn(self);
        match tree::look_at(&self.path.join(ABOUT))? {
            Some(_) => Ok(Ok(turn)),
            None => Err(Problem::new(format!("a later run has taken over {}", shown(&self.dest)))),
        }
    }

    /// For when `holder` is known to be gone. Only one node gets its turn, and none if it gave that back.
    pub fn take_turn_of(&self, holder: &str) -> Result<Option<Turn<'_>>> {
        let is_first = File::create_new(self.path.join(format!("seized.{holder}"))).is_ok();
        let is_held = fs::read_to_string(self.path.join(TURN)).is_ok_and(|now| now == holder);
        (is_first && is_held).then(|| self.seize_turn()).transpose()
    }

    /// For a run that is over.
    pub fn seize_turn(&self) -> Result<Turn<'_>> {
        fs::write(self.path.join(TURN), &self.node).on("write in", &self.path).map(|()| Turn(self))
    }

    pub fn remove(&self) -> Result<()> {
        if tree::walk(&self.tree(), Path::new(""))?.iter().any(|(_, about)| !about.is_dir()) {
            let cause = format!("some results are still in {}", shown(&self.tree()));
            return Err(Problem::new(cause).hint("move them away"));
        }
        tree::remove(&self.path.join(ABOUT))?;
        // A node that is on its way out may still leave a file there.
        tree::remove(&self.path).or_else(|_| tree::remove(&self.path))?;
        let _ = fs::remove_dir(tree::parent(&self.path));
        Ok(())
    }

    pub fn is_gone(&self) -> bool {
        matches!(tree::look_at(&self.path.join(ABOUT)), Ok(None))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0.path.join(TURN));
    }
}

/// The nodes whose word is older than `epoch`.
pub fn behind(epochs: &Epochs, epoch: u64) -> BTreeSet<&str> {
    let behind = epochs.iter().filter(|(_, theirs)| theirs.is_none_or(|theirs| theirs < epoch));
    behind.map(|(node, _)| node.as_str()).collect()
}
