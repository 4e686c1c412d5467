//! What the jobs hold on this node.

use std::time::Duration;

use nix::unistd::{Uid, User, geteuid};
use serde::{Deserialize, Serialize};

use sstage_base::JobId;
use sstage_base::amount::Amount;
use sstage_base::message::{Problem, Result, shown};
use sstage_node::clean::Kept;
use sstage_node::transfer::{CopyDir, State, Status};
use sstage_node::{Scratch, disk_usage_within};
use sstage_state::{Job, Node, Record};

/// For all the directories together.
const TIME_TO_MEASURE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub jobs: Vec<JobRow>,
    pub kept: Vec<KeptRow>,
}

#[derive(Serialize, Deserialize)]
pub struct JobRow {
    pub job: JobId,
    pub node: String,
    pub uid: u32,
    pub user: String,
    pub scratch: Option<String>,
    pub ending: bool,
    #[serde(flatten)]
    pub size: Size,
    pub copies: Vec<CopyRow>,
    /// How much of its results is home, while they are being copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage_out: Option<Amount>,
    /// `None` for a job with no `--stage-out`.
    pub results: Option<Results>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Size {
    pub disk_bytes: u64,
    /// There were too many files to count them all in time.
    pub at_least: bool,
}

#[derive(Serialize, Deserialize)]
pub struct CopyRow {
    pub sources: Vec<String>,
    pub state: String,
    #[serde(flatten)]
    pub done: Amount,
    pub total: Option<Amount>,
    pub bytes_a_second: Option<u64>,
    pub seconds_left: Option<u64>,
    pub waiting_for: Option<String>,
    /// No task waits for it.
    pub background: bool,
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub state: String,
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
pub struct KeptRow {
    pub job: Option<JobId>,
    pub node: String,
    pub uid: u32,
    pub user: String,
    pub path: String,
    #[serde(flatten)]
    pub size: Size,
    pub until: String,
    pub reason: String,
    pub hint: Option<String>,
}

impl Listing {
    /// The caller's own, or for root all. With `only`, of that job.
    pub fn of(node: &Node, only: Option<JobId>) -> Result<Self> {
        let caller = geteuid().as_raw();
        let scratch = Scratch::existing(&node.config.scratch.root, &node.config).ok().flatten();
        let kept = scratch.as_ref().map(|scratch| Kept::waiting_for(caller, node, scratch));
        let (mut jobs, mut kept) = (node.jobs()?, kept.transpose()?.unwrap_or_default());
        jobs.retain(|job| only.is_none_or(|only| job.id == only));
        kept.retain(|kept| only.is_none() || kept.job() == only);

        let time = TIME_TO_MEASURE / (jobs.len() + kept.len()).max(1) as u32;
        let row = |job: &Job| {
            let record = job.record()?;
            // An earlier release let the job's whole group read its record.
            [0, record.job.uid].contains(&caller).then(|| job_row(job, &record, time)).transpose()
        };
        let warn = |problem: &Problem| eprintln!("{}", problem.as_warning());
        Ok(Self {
            jobs: jobs.iter().filter_map(|job| row(job).inspect_err(warn).ok()?).collect(),
            kept: kept.iter().map(|kept| kept_row(kept, time)).collect(),
        })
    }
}

impl Size {
    fn of(path: &std::path::Path, time: Duration) -> Self {
        let parent = path.parent().and_then(|parent| sstage_state::Dir::open(parent).ok());
        let place = parent.zip(path.file_name().and_then(|name| name.to_str()));
        let (disk_bytes, is_whole) =
            place.map_or((0, false), |(parent, name)| disk_usage_within(parent, name, time));
        Self { disk_bytes, at_least: !is_whole }
    }
}

fn job_row(job: &Job, record: &Record, time: Duration) -> Result<JobRow> {
    let copies = CopyDir::all(job)?.iter().map(CopyDir::status).collect::<Result<Vec<_>>>()?;
    let scratch = record.scratch_inode.map(|_| record.scratch_path());
    let mut size = scratch.as_ref().map(|path| Size::of(path, time)).unwrap_or_default();
    // These lie outside the job's directory, where its user cannot look.
    let outside = copies.iter().map(|copy| match &copy.state {
        State::Ready { summary } => summary.mounted_bytes,
        _ => copy.progress.map_or(0, |progress| progress.done.bytes),
    });
    size.disk_bytes = outside.fold(size.disk_bytes, u64::saturating_add);
    let stage_out = CopyDir::stage_out_progress(job);
    Ok(JobRow {
        job: job.id,
        node: shown(&*record.job.node).to_string(),
        uid: record.job.uid,
        user: shown(&*record.job.user).to_string(),
        scratch: scratch.map(|path| shown(&path).to_string()),
        ending: job.is_ending(),
        size,
        copies: copies.into_iter().map(copy_row).collect(),
        stage_out,
        results: results(job, record, stage_out),
    })
}

fn results(job: &Job, record: &Record, stage_out: Option<Amount>) -> Option<Results> {
    let dests: Vec<_> =
        record.outputs.iter().map(|output| shown(&output.dest).to_string()).collect();
    let dests = dests.join(", ");
    let (state, detail) = match (job.live_failure(), stage_out) {
        (Some(cause), _) => ("failing", format!("results are not getting home: {cause}")),
        (_, Some(done)) => ("copying-out", format!("copying results out: {done} so far")),
        _ if record.outputs.is_empty() => return None,
        _ if record.outputs.iter().any(|output| output.live) => {
            ("live", format!("results go to {dests} as they are finished"))
        }
        _ => ("at-end", format!("results go to {dests} when the job ends")),
    };
    Some(Results { state: state.into(), detail })
}

fn copy_row(Status { items, state, progress, in_background, .. }: Status) -> CopyRow {
    let (name, staged) = match &state {
        State::Sizing { .. } => ("sizing", None),
        State::Waiting { .. } => ("waiting", None),
        State::Copying { done, .. } => ("copying", Some(*done)),
        State::Publishing => ("publishing", None),
        State::Ready { summary } => ("ready", Some(summary.staged)),
        State::Failed { .. } => ("failed", None),
    };
    CopyRow {
        sources: items.iter().map(|item| shown(&*item.source).to_string()).collect(),
        state: name.into(),
        done: staged.or(progress.map(|progress| progress.done)).unwrap_or_default(),
        total: progress.map(|progress| progress.total).or(staged),
        bytes_a_second: progress.map(|progress| progress.bytes_a_second()),
        seconds_left: progress.and_then(|progress| progress.seconds_left()),
        waiting_for: if let State::Waiting { reason } = &state {
            Some(reason.clone())
        } else {
            None
        },
        background: in_background,
        detail: state.to_string(),
    }
}

fn kept_row(kept: &Kept, time: Duration) -> KeptRow {
    let user = User::from_uid(Uid::from_raw(kept.uid)).ok().flatten();
    KeptRow {
        job: kept.job(),
        node: shown(&*kept.note.node).to_string(),
        uid: kept.uid,
        user: user.map_or_else(|| format!("uid {}", kept.uid), |user| user.name),
        path: shown(&kept.path).to_string(),
        size: Size::of(&kept.path, time),
        until: humantime::format_rfc3339_seconds(kept.note.until).to_string(),
        reason: kept.note.reason.to_string(),
        hint: kept.problem().hint,
    }
}
