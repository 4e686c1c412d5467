//! An entry of `--stage-out`, as it is asked for and as it stands on one node.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Fields, Pattern, Prune, Request, ScratchPath, TMP_DIR};
use crate::url_access::{self, Variables};
use crate::volume::MountTable;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::{self, Bytes};
use sstage_base::url::is_url;
use sstage_base::wildcards::{has_wildcards, name_may_match};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageOut {
    pub source: Pattern,
    pub dest: Pattern,
    #[serde(default)]
    pub merge: bool,
    /// DEST ends in a slash, so a SRC that turns out to be a file lands inside it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inside: bool,
    /// A step asked for it, so some of the job's nodes may not know of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub of_step: bool,
    /// SRC starts as what DEST holds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resume: bool,
    /// Results go home while the job runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub live: bool,
    /// With `resume`: where DEST's volume was mounted at submission.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_point: Option<Bytes>,
    /// For a URL: the submitter's variables that say where credentials and servers are.
    #[serde(default, skip_serializing_if = "Variables::is_empty")]
    pub settings: Variables,
}

/// A [`StageOut`] with its patterns filled in for one job on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// It is a glob if it has wildcards and nothing has that very name.
    pub source: ScratchPath,
    #[serde(with = "stored::path")]
    pub dest: PathBuf,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inside: bool,
    /// `dest` is the user's DEST with the node's name added.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub per_node: bool,
    /// In a job on several nodes: as much of `dest` as is the same on all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub common: Option<Bytes>,
    /// For a step's own entry: the step's nodes as a host list, or empty until a task has told them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_nodes: Option<String>,
    /// In a job on several nodes: the name by which they all know this entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resume: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub live: bool,
    /// With `resume` or `live`: the job's `--prune-checkpoints`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pruned: Vec<Prune<Bytes>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_point: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Variables::is_empty")]
    pub settings: Variables,
}

impl StageOut {
    pub(super) fn refuse_contradictions(&self) -> Result<()> {
        let (cause, fix) = if self.resume && has_wildcards(self.source.as_path().as_os_str()) {
            (
                "`resume` fills a directory, and SRC is a glob",
                "name the directory that holds the saves",
            )
        } else if self.resume && (self.source.uses(b"N") || self.dest.uses(b"N")) {
            (
                "`resume` cannot go by %N, as the next run may get other nodes",
                "leave %N out: every node gets all of DEST",
            )
        } else if self.resume && !self.merge {
            ("`resume` needs `merge`", "submit the job again")
        } else {
            return Ok(());
        };
        Err(Problem::new(cause).hint(fix))
    }

    pub(super) fn on_node(
        &self,
        fields: &Fields,
        several_nodes: bool,
        pruned: &[Prune<Bytes>],
    ) -> Result<Output> {
        let mut dest = self.dest.absolute(fields)?;
        let per_node = several_nodes && !self.merge && !self.dest.uses(b"N");
        if per_node {
            dest.push(&fields.node);
        }
        Ok(Output {
            source: ScratchPath::new(&self.source.expand(fields))?,
            dest,
            inside: self.inside,
            per_node,
            common: several_nodes.then(|| Bytes::from(&self.dest.above_node().expand(fields))),
            step_nodes: self.of_step.then(String::new),
            entry: several_nodes.then(|| {
                format!("{:.16}", stored::digest(stored::json(&(&self.source, &self.dest))))
            }),
            resume: self.resume,
            live: self.live,
            mount_point: self.mount_point.clone(),
            settings: self.settings.clone(),
            pruned: if self.resume || self.live { pruned.into() } else { Vec::new() },
        })
    }
}

impl Request {
    /// `tasks` is the value of `--array`.
    pub fn refuse_in_array(&self, tasks: &str) -> Result<()> {
        let is_shared = |entry: &&StageOut| entry.resume && !entry.dest.uses(b"aj");
        match self.out.iter().find(is_shared).filter(|_| tasks.contains([',', '-'])) {
            Some(entry) => Err(Problem::new(format!("the array's tasks would all resume {}", shown(entry.dest.as_path())))
                .hint("put %a in DEST; for a chain of runs, submit single jobs with --dependency=singleton")),
            None => Ok(()),
        }
    }

    /// Notes how this process reaches each DEST. An epilog has none of the job's variables, and a
    /// node must tell a DEST that is new from one whose volume it has not mounted.
    pub fn note_ways_to_dests(&mut self) -> Result<()> {
        for entry in &mut self.out {
            if is_url(entry.dest.as_path()) {
                entry.settings =
                    url_access::variables(url_access::names(), |name| std::env::var_os(name));
                entry.settings.retain(|name, value| url_access::is_setting(name, value));
            } else if entry.resume {
                let mounts = MountTable::read()?;
                let mount = mounts.holding(&mounts.resolve_local_links(entry.dest.as_path()));
                entry.mount_point = mount.map(|mount| Bytes::from(&mount.point));
            }
        }
        Ok(())
    }
}

impl Output {
    pub fn new(source: ScratchPath, dest: PathBuf) -> Self {
        Self {
            source,
            dest,
            inside: false,
            per_node: false,
            common: None,
            step_nodes: None,
            entry: None,
            resume: false,
            live: false,
            pruned: Vec::new(),
            mount_point: None,
            settings: Variables::new(),
        }
    }

    /// Whether its saves must reach DEST whole or not at all.
    pub fn has_saves(&self) -> bool {
        self.resume || self.live
    }

    /// Whether SRC, which may be a glob, can lie inside `place` or hold it.
    pub fn may_overlap(&self, place: &Path) -> bool {
        self.source.iter().zip(place).all(|(ours, theirs)| name_may_match(ours, theirs))
    }

    /// Whether it takes results from the job's `TMPDIR`, which `.` and `*` leave out.
    pub fn reaches_tmp(&self) -> bool {
        self.source.as_os_str().as_encoded_bytes().starts_with(b".")
            && self.may_overlap(TMP_DIR.as_ref())
    }

    /// Whether both copy one SRC to one DEST.
    pub fn is_repeat_of(&self, other: &Self) -> bool {
        (&self.source, &self.dest) == (&other.source, &other.dest)
    }

    /// Whether other nodes write to the very same DEST.
    pub fn is_merged(&self) -> bool {
        self.common.as_ref().is_some_and(|common| Path::new(&**common) == self.dest)
    }

    /// The same entry with another DEST.
    pub fn redirected(&self, dest: &Path, inside: bool, node: &Bytes) -> Self {
        let per_node = self.common.is_some() && !self.is_merged();
        Self {
            dest: if per_node { dest.join(&node.0) } else { dest.into() },
            inside,
            per_node,
            common: self.common.as_ref().map(|_| dest.into()),
            resume: false,
            live: self.has_saves(),
            ..self.clone()
        }
    }
}
