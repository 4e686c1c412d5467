//! Finishes the stage-out of results that were kept on this node, and frees them.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use nix::unistd::User;
use serde::{Deserialize, Serialize};

use super::kept::Kept;
use super::results::{Unfinished, judge};
use crate::stage_out::{
    Caller, CopyOut, Outcome, Outcomes, RunInfo, mend_links, real_path, unswept,
};
use sstage_base::amount::Amount;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_files::{copy, remove};
use sstage_site::config::{self, Config};
use sstage_site::request::{Output, ScratchPath, TMP_DIR, names_a_directory};
use sstage_slurm::JobInfo;
use sstage_state::Dir;
use sstage_sys::{Owner, Unprivileged};
use sstage_worker::{Timeouts, Unshared, Work, WorkerContext};

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    /// Each SRC that was copied, with its DEST.
    pub copied: Vec<(Output, Amount)>,
    pub warnings: Vec<Problem>,
    /// Why some results are not home.
    pub failure: Option<Problem>,
}

impl Fetched {
    /// `word` words the failure, if there is one.
    pub(crate) fn new(
        run: &RunInfo,
        outcomes: Vec<(&Output, Outcome)>,
        warnings: Vec<Problem>,
        word: impl FnOnce(Unfinished) -> Problem,
    ) -> Self {
        let copied = outcomes.iter().filter_map(|(output, outcome)| match outcome {
            Outcome::Copied(amount) => Some(((*output).clone(), *amount)),
            _ => None,
        });
        Self {
            copied: copied.collect(),
            warnings,
            failure: judge(run, outcomes.into_iter()).map(word),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Fetch {
    #[serde(with = "config::as_text")]
    config: Config,
    kept: Kept,
    run: RunInfo,
    dest: Option<Bytes>,
    caller: Caller,
}

impl Work for Fetch {
    type Output = Fetched;

    fn doing(&self) -> String {
        "writing to DEST".into()
    }

    fn run(self, context: &WorkerContext) -> Result<Fetched> {
        self.kept.fetch_as_owner(
            &self.config,
            &self.run,
            self.dest.as_deref().map(Path::new),
            self.caller,
            context,
        )
    }
}

impl Kept {
    /// Root does it as the owner. `dest` is absolute, and stands in for the job's own.
    pub fn fetch(&self, config: &Config, dest: Option<&Path>) -> Result<Fetched> {
        let run = self.run()?;
        let job = JobInfo { uid: self.uid, ..run.job.clone() };
        let (as_user, dest) = (Unprivileged::already(), dest.map(Into::into));
        let caller = if as_user.is_some() { Caller::Fetch } else { Caller::FetchByRoot };
        let work = Fetch { config: config.clone(), kept: self.clone(), run, dest, caller };
        match as_user {
            Some(as_user) => work.run(&WorkerContext::unsupervised(as_user)),
            None => {
                let timeouts = Timeouts::stall(config.scratch.stall_timeout.0);
                // The user may have left a group since, which only a directory can tell.
                let owner = match User::from_uid(job.uid.into()) {
                    Ok(None) => job.owner()?,
                    _ => Owner::look_up(job.uid, job.gid)?,
                };
                sstage_worker::run(&owner, work, timeouts, &mut Unshared).map_err(|problem| {
                    match problem.kind {
                        Some(_) => self.with_hint(problem, self.needs_dest()),
                        None => problem,
                    }
                })
            }
        }
    }

    fn fetch_as_owner(
        &self,
        config: &Config,
        run: &RunInfo,
        dest: Option<&Path>,
        caller: Caller,
        context: &WorkerContext,
    ) -> Result<Fetched> {
        let as_user = context.as_user;
        let dir = File::open(&self.path).on("open", &self.path)?;
        if dir.try_lock().is_err() {
            return Err(Problem::new(format!("{} is being fetched already", shown(&self.path)))
                .hint("wait for that to finish"));
        }
        let former = config.scratch.root.join(run.job.id.to_string());
        mend_links(run, &former, &self.path, as_user)?;
        let outputs = &match dest {
            Some(dest) => self.redirected(run, dest)?,
            None if self.note.outputs.is_empty() => {
                return Err(self.with_hint(
                    Problem::new("it is not known where the job's results should go"),
                    true,
                ));
            }
            None => self.note.outputs.clone(),
        };
        let scratch = Some(Bytes::from(&self.path));
        let copy = CopyOut {
            config: config.clone(),
            run: run.clone(),
            outputs: outputs.clone(),
            scratch,
            caller,
        };
        let Outcomes { outcomes, warnings } = copy.run(context)?;
        let Fetched { copied, mut warnings, failure } =
            Fetched::new(run, outputs.iter().zip(outcomes).collect(), warnings, |unfinished| {
                self.with_hint(unfinished.reason, unfinished.lacks_source)
            });
        // A job may have a /tmp of its own, which ends with it.
        let swept = unswept::swept_dirs(config);
        let is_temporary =
            |output: &&Output| swept.iter().any(|dir| real_path(&output.dest).starts_with(dir));
        match (&failure, outputs.iter().find(is_temporary)) {
            (Some(_), _) => {}
            (None, Some(Output { dest, .. })) => {
                let cause = format!(
                    "{} is temporary, so the results also stay in {}",
                    shown(dest),
                    shown(&self.path)
                );
                warnings
                    .push(Problem::new(cause).hint("fetch them to shared storage to free them"));
            }
            (None, None) => {
                run.log().withdraw(as_user);
                warnings.extend(self.empty(as_user).err());
            }
        }
        Ok(Fetched { copied, warnings, failure })
    }

    /// One entry goes to `dest` as it would have to its own. Several keep their paths below it.
    /// If a SRC is missing, nobody knows which files are the results, so all of them go.
    fn redirected(&self, run: &RunInfo, dest: &Path) -> Result<Vec<Output>> {
        let (outputs, node) = (&self.note.outputs, &run.job.node);
        let has_slash = names_a_directory(dest.as_os_str());
        let dest = dest.components().as_path();
        let has_source = |output| crate::stage_out::has_source(output, &self.path);
        if outputs.is_empty() || !outputs.iter().all(has_source) {
            let per_node = run.job.several_nodes;
            let dest = if per_node { dest.join(&node.0) } else { dest.into() };
            let whole = Output::new(ScratchPath::new("".as_ref())?, dest.clone());
            let tmp = Output::new(ScratchPath::new(TMP_DIR.as_ref())?, dest.join(TMP_DIR));
            let tmp_counts = (outputs.is_empty() || outputs.iter().any(Output::reaches_tmp))
                && self.path.join(TMP_DIR).read_dir().is_ok_and(|mut names| names.next().is_some());
            let mut all = vec![Output { per_node, ..whole }];
            all.extend(tmp_counts.then_some(tmp));
            return Ok(all);
        }
        let redirect = |output: &Output| {
            let output = output.redirected(dest, has_slash || output.inside, node);
            if outputs.len() == 1 {
                return output;
            }
            let top = copy::glob_top(&self.path.join(&*output.source));
            let mut dest = output.dest.clone();
            dest.extend(top.strip_prefix(&self.path).unwrap_or(&top));
            let common =
                if output.is_merged() { Some(Bytes::from(&dest)) } else { output.common.clone() };
            Output { dest, common, inside: false, per_node: false, ..output }
        };
        Ok(outputs.iter().map(redirect).collect())
    }

    /// Only root can remove the directory itself, which the mark lets the collector do.
    fn empty(&self, _: Unprivileged) -> Result<()> {
        let (dir, mark) = (Dir::open(&self.path)?, self.fetched_mark());
        let is_marked = dir.mark(&mark).is_ok();
        for entry in std::fs::read_dir(&self.path).on("list", &self.path)? {
            let name = entry.on("list", &self.path)?.file_name();
            if name != *mark {
                // The collector removes what a container left under another uid.
                let _ = remove::tree(dir.as_fd(), &name);
            }
        }
        // A full disk has room for it now.
        if is_marked || self.is_fetched() { Ok(()) } else { dir.mark(&mark) }
    }
}
