//! Finds each source: one that may be missing, a URL, or the DEST that a job resumes.

use nix::errno::Errno;

use super::Staging;
use crate::access::{Access, revision_file};
use crate::stage::input::Input;
use crate::stage::reader::Reader;
use crate::stage_out::live::resume::{Resume, Resumed};
use crate::stage_out::{Caller, CopyOut, RunInfo};
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_base::url::{Url, is_url};
use sstage_site::config::{Config, Volume};
use sstage_site::request::{Item, Output};
use sstage_site::url_access::Variables;
use sstage_site::volume::MountTable;

/// Splits `items` into runs that one worker can look for.
pub(super) fn in_batches<'a>(
    items: &'a [Item],
    config: &Config,
    mounts: &MountTable,
) -> Vec<&'a [Item]> {
    // A URL may depend on the commit that an earlier one found, and a DEST is claimed first.
    let place = |item: &Item| {
        (!item.resume && !is_url(&*item.source)).then(|| {
            let source = mounts.resolve_local_links(item.source.as_ref());
            let volume = config.volume_of(&source, mounts).map(Volume::path);
            (volume, mounts.holding(&source).map(|mount| mount.id))
        })
    };
    let (places, mut rest) = (items.iter().map(place).collect::<Vec<_>>(), items);
    let runs = places.chunk_by(|one, next| one.is_some() && one == next);
    runs.filter_map(|run| rest.split_off(..run.len())).collect()
}

impl Staging<'_> {
    /// `items` is one of [`in_batches`]. An optional source that is missing gives `None`.
    pub(super) fn locate(
        &mut self,
        items: &[Item],
        mounts: &MountTable,
    ) -> Result<Vec<Option<Input>>> {
        let (mut sources, mut left_out) = (Vec::new(), Vec::new());
        for item in items {
            let output = item.resume.then(|| self.output_of(item)).transpose()?;
            left_out.push(output.as_ref().map(|output| self.claim_dest(output)).transpose()?);
            let of_step = self.step.map(|step| step.url_variables.clone()).unwrap_or_default();
            let access = self.access(item, &output.map_or(of_step, |output| output.settings))?;
            sources.push((item.clone(), access));
        }
        let Reader { transfer, user, .. } = &mut self.reader;
        let found = Input::locate(transfer, user, sources, mounts)?;
        let settle = |((item, found), left_out): ((&Item, Result<Input>), Option<_>)| {
            let mut input = match found {
                Err(problem) if item.optional && problem.is(Errno::ENOENT) => {
                    let source = shown(&*item.source);
                    self.summary.lines.push(format!("there is no {source}, which is optional"));
                    return Ok(None);
                }
                input => input?,
            };
            if let Some(commit) = input.location.commit.clone() {
                input.pin(&commit, transfer)?;
            }
            self.summary.warnings.extend(input.location.warning.clone());
            Ok(Some(Input { left_out: left_out.unwrap_or_default(), ..input }))
        };
        items.iter().zip(found).zip(left_out).map(settle).collect()
    }

    fn access(&self, item: &Item, variables: &Variables) -> Result<Option<Access>> {
        let (Some(mut url), transfer) = (Url::of(&*item.source)?, &self.reader.transfer) else {
            return Ok(None);
        };
        let lost = || {
            Problem::new(format!("the query of {} did not reach the node", shown(&*item.source)))
                .hint("leave the job's SLURM_SSTAGE_ variables alone, and start its steps from inside it")
        };
        url.query = item
            .query
            .as_ref()
            .map(|name| variables.get(name).cloned().ok_or_else(lost))
            .transpose()?;
        let mut access = Access::new(url, &transfer.node.config, variables);
        access.opening.commit = transfer.job.dir.text(&revision_file(&access.opening.url));
        Ok(Some(access))
    }

    fn output_of(&self, item: &Item) -> Result<Output> {
        let is_its = |output: &&Output| output.source == item.dest && *output.dest == *item.source;
        self.record.outputs.iter().find(is_its).cloned().ok_or_else(|| {
            Problem::new("the job's record on this node was damaged")
                .hint("submit the job again")
                .errno(Errno::EIO)
        })
    }

    /// Returns what stays at the DEST that is resumed.
    fn claim_dest(&mut self, output: &Output) -> Result<Vec<Bytes>> {
        let Reader { transfer, user, .. } = &mut self.reader;
        let all = CopyOut {
            config: transfer.node.config.clone(),
            run: RunInfo::of(self.record, None),
            outputs: vec![output.clone()],
            scratch: Some(Bytes::from(&self.record.scratch_path())),
            caller: Caller::Live,
        };
        let Resumed { left_out, line, warnings } = transfer.run(user, Resume(all))?;
        self.summary.lines.push(line);
        self.summary.warnings.extend(warnings);
        Ok(left_out)
    }
}
