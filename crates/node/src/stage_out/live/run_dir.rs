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
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Target;
use super::messages::{About, Progress, Word};
use crate::stage_out::paths::unfinished_of_run;
use crate::stage_out::tree;
use crate::stage_out::volume::Volume;
use crate::stage_out::{Caller, RunInfo, bucket, conflicts, peers, private};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::{JobId, stored};
use sstage_site::request::Output;
use sstage_slurm::host_list::distinct_nodes;

pub const ABOUT: &str = "about";
pub const TURN: &str = "turn";
const PROGRESS: &str = "progress";
const LAST: &str = "last";
/// Stands for the epoch of a node whose tasks are over, so that its word holds for all that comes.
pub const LAST_EPOCH: u64 = u64::MAX;

pub struct RunDir {
    pub path: PathBuf,
    pub dest: PathBuf,
    pub volume: Volume,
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
pub fn base(volume: &Volume, dest: &Path) -> PathBuf {
    if let Volume::Bucket(bucket) = volume {
        return base_in(&bucket.home, dest);
    }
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

fn base_in(home: &Path, dest: &Path) -> PathBuf {
    home.join(format!(".sstage-saves-{:.8}", stored::digest(dest)))
}

fn name(job: JobId, restarts: u32, output: &Output) -> String {
    format!("{job}.{restarts}.{:.8}", stored::digest(output.source.as_os_str()))
}

/// Others may read it, to learn which job resumes DEST.
pub fn make_base(volume: &Volume, dest: &Path) -> Result<PathBuf> {
    volume.make_dirs(tree::parent(dest))?;
    let base = base(volume, dest);
    volume
        .with_directories(|| private::make_dir_with_mode(&base, 0o755).on("write beside", dest))?;
    Ok(base)
}

pub fn not_current(dest: &Path) -> Problem {
    Problem::new(format!(
        "Slurm no longer counts this run of the job, or does not answer, so nothing more goes to {}",
        shown(dest)
    ))
    .hint("if the job was requeued, its new run carries on; if not, sstage keeps trying")
}

impl RunDir {
    pub fn join(target: &Target, run: &RunInfo, caller: Caller) -> Result<Self> {
        let (job, Target { output, dest, volume, .. }) = (&run.job, target);
        let node = job.node.to_string_lossy().into_owned();
        let name = |restarts: u32| name(job.id, restarts, output);
        let (base, mut restarts) = (base(volume, dest), job.restarts);
        let is_there = |restarts| {
            matches!(volume.look_at(&base.join(name(restarts)).join(ABOUT)), Ok(Some(_)))
        };
        // After a requeue, Slurm may give an epilog the restart count of the run that is to come.
        if caller == Caller::EpilogWithoutProlog && restarts > 0 && !is_there(restarts) {
            restarts -= 1;
            if !is_there(restarts) {
                return Err(Problem::new("no other node has begun to copy results out"));
            }
        }
        let open = |path, about| Self {
            path,
            dest: dest.clone(),
            volume: volume.clone(),
            about,
            node: node.clone(),
        };
        if let Some(about) = volume.read(&base.join(name(restarts)).join(ABOUT))? {
            volume.make_private_dir(&base, dest)?;
            return Ok(open(base.join(name(restarts)), about));
        }
        if caller == Caller::Live && !(target.is_current)() {
            return Err(not_current(dest));
        }
        let path = make_base(volume, dest)?.join(name(restarts));
        volume.make_private_dir(&path, dest)?;
        for name in ["parts", "words", "journals", "pointers", "names"] {
            volume.make_private_dir(&path.join(name), dest)?;
        }
        let nodes = match output.is_merged() {
            true => output.step_nodes.as_ref().unwrap_or(&job.nodes),
            false => &node,
        };
        let about = About { job: job.id, restarts, nodes: nodes.clone(), began: run.began };
        volume.write(&path.join(ABOUT), &about, &node)?;
        Ok(open(path, about))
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

    /// The directory that this run has for another entry whose DEST is in a bucket.
    pub fn of_entry(&self, output: &Output) -> PathBuf {
        base_in(&bucket::home(output), &output.dest).join(name(
            self.about.job,
            self.about.restarts,
            output,
        ))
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
        let names = self.volume.names(&self.path.join(dir))?.into_iter();
        let names = names.filter_map(|name| name.into_os_string().into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }

    pub fn progress(&self) -> Result<Progress> {
        self.volume.refresh(&self.path);
        Ok(self.volume.read(&self.path.join(PROGRESS))?.unwrap_or_default())
    }

    pub fn save_progress(&self, progress: &Progress, _: &Turn) -> Result<()> {
        self.volume.write(&self.path.join(PROGRESS), progress, &self.node)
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
        self.volume.read(&self.word_file(node, epoch))
    }

    /// Says whether that changed anything.
    pub fn leave_word(&self, word: &Word, epoch: u64) -> Result<bool> {
        if self.word(&self.node, epoch)?.as_ref() == Some(word) {
            return Ok(false);
        }
        let earlier = self.epochs()?.remove(&self.node).flatten();
        self.volume.write(&self.word_file(&self.node, epoch), word, &self.node)?;
        let earlier = earlier.filter(|earlier| *earlier != epoch);
        earlier.map_or(Ok(()), |earlier| {
            self.volume.remove_file(&self.word_file(&self.node, earlier))
        })?;
        Ok(true)
    }

    pub fn withdraw_word(&self) -> Result<()> {
        let epoch = self.epochs()?.remove(&self.node).flatten();
        epoch.map_or(Ok(()), |epoch| self.volume.remove_file(&self.word_file(&self.node, epoch)))
    }

    /// Whether there is news that this node has yet to answer.
    pub fn awaits_word(&self) -> Result<bool> {
        Ok(self.volume.look_at(&self.word_file(&self.node, self.progress()?.epoch))?.is_none())
    }

    /// A turn that this node holds already is that of a process which was killed.
    pub fn try_turn(&self) -> Result<Result<Turn<'_>, String>> {
        let path = self.path.join(TURN);
        if !self.volume.put_new(&path, &self.node)? {
            let holder = self.volume.text(&path).unwrap_or_default();
            if holder != self.node {
                return Ok(Err(holder));
            }
        }
        let turn = Turn(self);
        self.require_own().map(|()| Ok(turn))
    }

    /// For when `holder` is known to be gone. Only one node gets its turn, and none if it gave that back.
    pub fn take_turn_of(&self, holder: &str) -> Result<Option<Turn<'_>>> {
        let is_first = self.volume.put_new(&self.path.join(format!("seized.{holder}")), "")?;
        let is_held = self.volume.text(&self.path.join(TURN)).is_some_and(|now| now == holder);
        (is_first && is_held).then(|| self.seize_turn()).transpose()
    }

    /// For a run that is over.
    pub fn seize_turn(&self) -> Result<Turn<'_>> {
        self.volume.put(&self.path.join(TURN), &self.node).map(|()| Turn(self))
    }

    pub fn remove(&self) -> Result<()> {
        // In a bucket, an upload that was cut off leaves files there that no part speaks of.
        if self.volume.bucket().is_none()
            && !self.volume.files(&self.tree(), Path::new(""))?.is_empty()
        {
            let cause = format!("some results are still in {}", shown(&self.tree()));
            return Err(Problem::new(cause).hint("move them away"));
        }
        self.volume.remove_file(&self.path.join(ABOUT))?;
        // A node that is on its way out may still leave a file there.
        self.volume.remove(&self.path).or_else(|_| self.volume.remove(&self.path))?;
        self.volume.remove_if_empty(tree::parent(&self.path));
        Ok(())
    }

    /// An error once a later run has taken it over.
    pub fn require_own(&self) -> Result<()> {
        let lost = || {
            Problem::new(format!("a later run has taken over {}", shown(&self.dest)))
                .hint("that run's results count, so cancel this one if it is still running")
        };
        self.volume.look_at(&self.path.join(ABOUT))?.map(drop).ok_or_else(lost)
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.volume.look_at(&self.path.join(ABOUT)), Ok(None))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = self.0.volume.remove_file(&self.0.path.join(TURN));
    }
}

/// The nodes whose word is older than `epoch`.
pub fn behind(epochs: &Epochs, epoch: u64) -> BTreeSet<&str> {
    let behind = epochs.iter().filter(|(_, theirs)| theirs.is_none_or(|theirs| theirs < epoch));
    behind.map(|(node, _)| node.as_str()).collect()
}
