//! In a step's slurmstepd: the environment that its tasks start with.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use slurm_spank::SpankHandle;
use sstage_base::JobId;
use sstage_base::message::Result;
use sstage_base::stored::Format;
use sstage_site::request::{JobNames, Request, STATUS_VARIABLE, TMP_DIR};
use sstage_state::task::KnownJob;
use sstage_sys::Anchor;

use crate::slurm::{failed, is_batch, variable};
use crate::{carry, client, container};

const EXTERN_STEP: u32 = 0xffff_fffc;
const SCRATCH_VARIABLES: [&str; 2] = ["SSTAGE_DIR", "SLURM_TMPDIR"];

/// Where the step's variables say that scratch is. Its tasks inherit this.
pub static SCRATCH: OnceLock<PathBuf> = OnceLock::new();

/// Made before the tasks are forked, for the mount namespaces that they make.
pub static ANCHOR: OnceLock<Anchor> = OnceLock::new();

pub fn begin(_: &SpankHandle) -> Result<()> {
    // SAFETY: slurmstepd has just started, and its own descriptors are the lowest free ones.
    #[allow(unsafe_code)]
    let closed = unsafe { crate::leaked_pipes::close() };
    client::accept_options().and(closed)?;
    Anchor::new().map(|anchor| _ = ANCHOR.set(anchor))
}

pub fn set_environment(spank: &SpankHandle) -> Result<()> {
    if spank.job_stepid().map_err(failed)? == EXTERN_STEP {
        return Ok(());
    }
    let job = spank.job_id().map_err(failed)?;
    let uid = spank.job_uid().map_err(failed)?;
    sstage_sys::logging::about(JobId(job), uid);
    let known = KnownJob::of(JobId(job), uid);
    let recorded = known.request().filter(|_| variable(spank, STATUS_VARIABLE).is_none());
    let request = settle_request(spank, JobId(job), recorded)?;
    let has_room_for_tmp = known.has_room_for_tmp();
    let scratch = known.scratch(request.is_some_and(|request| request.needs_scratch()));
    point_at_scratch(spank, scratch.as_deref(), has_room_for_tmp)?;
    scratch.iter().for_each(|path| _ = SCRATCH.set(path.clone()));
    container::set_environment(spank, scratch.as_deref());
    Ok(())
}

/// Leaves this node's request, with the job's names filled in, where tasks and later steps look.
/// One that cannot be read is left as it came, for the task to fail on.
fn settle_request(
    spank: &SpankHandle,
    job: JobId,
    recorded: Option<Request>,
) -> Result<Option<Request>> {
    let get = |name: &str| variable(spank, name);
    let text =
        get(carry::REQUEST).or_else(|| get(&carry::control_copy()).filter(|_| is_batch(spank)));
    let groups =
        (1..).map_while(|group| Some((group, get(&format!("SLURM_JOB_ID_HET_GROUP_{group}"))?)));
    let own_group = groups.take(128).find(|(_, id)| *id == *job.to_string());
    let of_group = own_group.and_then(|(group, _)| get(&carry::request_of_group(group)));
    // A step from outside the job, or on a later component of a batch job, lacks the job's request.
    // From outside it also lacks the job's name, so entries that need it are left to other steps.
    let recorded = recorded.map(|request| {
        if text.is_some() || request.names.is_some() || is_batch(spank) {
            request
        } else {
            request.without_named()
        }
    });
    let mut texts =
        text.into_iter().chain(of_group).chain(recorded.map(|request| request.encode().into()));
    let Some(first) = texts.next() else { return Ok(None) };

    let merged = Request::receive(first.as_bytes()).and_then(|mut request| {
        texts.try_for_each(|text| request.merge(Request::receive(text.as_bytes())?))?;
        request.names.get_or_insert_with(|| JobNames::from_env(get));
        Ok(request)
    });
    let text = merged.as_ref().map_or(first, |request| request.encode().into());
    spank.setenv(carry::REQUEST, text, true).map_err(failed)?;
    Ok(merged.ok())
}

fn point_at_scratch(
    spank: &SpankHandle,
    scratch: Option<&Path>,
    has_room_for_tmp: bool,
) -> Result<()> {
    // An enclosing job's TMPDIR is no choice of the user's.
    let inherited = variable(spank, SCRATCH_VARIABLES[0]).map(|dir| Path::new(&dir).join(TMP_DIR));
    let chosen = variable(spank, "TMPDIR")
        .filter(|dir| !dir.is_empty() && inherited.as_deref() != Some(dir.as_ref()));
    let tmp = scratch.map(|scratch| scratch.join(TMP_DIR));
    let mut values: Vec<(&str, Option<&Path>)> =
        SCRATCH_VARIABLES.map(|name| (name, scratch)).into();
    values.extend(
        chosen.is_none().then_some(("TMPDIR", tmp.as_deref().filter(|_| has_room_for_tmp))),
    );
    let passed = tmp.as_ref().map(|tmp| tmp.join(".sstage-barriers"));
    if is_batch(spank) && variable(spank, carry::REQUEST).is_some() {
        values.push((carry::PASSED, passed.as_deref()));
    }
    for (name, value) in values {
        match value {
            Some(value) => spank.setenv(name, value, true).map_err(failed)?,
            None if inherited.is_some() => spank.unsetenv(name).map_err(failed)?,
            None => {}
        }
    }
    Ok(())
}
