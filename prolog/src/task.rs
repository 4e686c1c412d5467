//! A task's helper: root's child of a task that has yet to start. It sees that the task's data
//! is there and its mounts are right, and tells the plugin what to print and when to go.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};

use crate::relay::Relay;
use crate::resume;
use sstage_base::message::{Context, Problem, ProblemKind, Result, listed, shown};
use sstage_base::stored::Bytes;
use sstage_node::Scratch;
use sstage_node::stage::{self, Barrier, Step};
use sstage_node::stage_out::job_log::JobLog;
use sstage_node::transfer::{CopyDir, State, Summary};
use sstage_node::{cache, clean, sync};
use sstage_site::request::{Pattern, Request};
use sstage_slurm::controller;
use sstage_slurm::host_list::distinct_nodes;
use sstage_state::task::{Event, Task};
use sstage_state::{AskedBy, Job, Mark, Node, Record, Relation, usable_config};
use sstage_sys::cgroup::TaskCgroup;
use sstage_sys::channel::Channel;
use sstage_sys::{Descriptor, command, logging, process};

const PROGRESS_EVERY: Duration = Duration::from_millis(200);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(20);
const WITHIN_MAX_KEPT: &str = "within-max-kept";

pub fn run() -> Result<()> {
    let mut plugin = Channel::of(std::io::stdin())?;
    let task: Task =
        plugin.wait().ok_or_else(|| Problem::new("no task came: this is for the plugin to run"))?;
    logging::about(task.job.id, task.job.uid);
    // Where this is forbidden, the plugin could not make a namespace either.
    let mounts = File::open(format!("/proc/{}/ns/mnt", task.pid)).ok();
    // Slurm waits for this process, so a hung volume must not keep it past its task.
    if !process::end_with(task.pid) || !plugin.send(&Event::Arrived) {
        return Ok(());
    }
    if task.awaits_barrier && plugin.wait::<()>().is_none() {
        return Ok(());
    }
    let prepared = prepare(&task, mounts, &mut plugin)
        .map_err(|problem| problem.within(format_args!("node {}", shown(&*task.job.node))));
    plugin.send(&prepared.map_or_else(Event::Fail, |()| Event::Go));
    Ok(())
}

/// Slurm moves the task there only after it has started this helper.
fn cgroup_of(task: &Task) -> Option<TaskCgroup> {
    let began = Instant::now();
    while !process::is_cancellable(task.pid) {
        std::thread::sleep(command::poll_interval(began));
    }
    TaskCgroup::of(task.pid).inspect_err(|problem| log::warn!("{problem}")).ok()?
}

fn prepare(task: &Task, mounts: Option<File>, plugin: &mut Channel) -> Result<()> {
    let request = task
        .request
        .as_ref()
        .map(|text| Request::receive(text.as_bytes()))
        .transpose()?
        .unwrap_or_default();
    let mut staged = None;
    if request.needs_scratch() {
        let node = Node::for_hook()?;
        if node.config.enabled || task.scratch.is_some() || node.job(task.job.id)?.is_some() {
            let outcome = stage_for(task, &request, &node, plugin);
            staged = Some((outcome.map_err(|problem| fail(problem, task, &request, &node))?, node));
        } else if let Some(fault) = node.config_fault {
            return Err(fault);
        } else {
            plugin.send(&Event::Line(
                Problem::new("sstage is switched off on this node, and staged nothing")
                    .as_warning(),
            ));
        }
    }
    let is_apart = mounts.map_or(Ok(false), enter)?;
    if let Some(((record, summary), node)) = staged.filter(|_| is_apart) {
        node.outwait(|| cache::show(&node, &record, &summary.views))?;
    }
    if task.is_isolated && is_apart {
        let groups = task.job.owner().map(|owner| owner.groups).unwrap_or_default();
        for problem in usable_config().protect_datasets(&groups) {
            log::warn!("a dataset stays writable: {problem}");
        }
    }
    Ok(())
}

fn fail(problem: Problem, task: &Task, request: &Request, node: &Node) -> Problem {
    if let Ok(Some(job)) = node.job(task.job.id) {
        job.mark(Mark::StagingFailed);
    }
    resume::requeue_after(clean::say_what_fills(node, problem), task, request, node)
}

/// The sources that the step names, and that a copy had brought before it asked.
fn staged_before(copy: &CopyDir, step: &Step, request: &Request, record: &Record) -> Vec<String> {
    const BATCH_STEP: u32 = 0xffff_fffb;
    // The barrier of a step comes after that step.
    let is_older =
        copy.first_listener().is_some_and(|first| first < step.id || first == BATCH_STEP);
    let of_job = record.request.iter().flat_map(|request| &request.stage);
    let is_old =
        |source: &&Pattern| is_older || of_job.clone().any(|entry| entry.source == **source);
    let (items, fields) =
        (copy.status().map(|status| status.items).unwrap_or_default(), record.fields(request));
    let sources = request.named_by_step.iter().filter(is_old).map(|source| source.expand(&fields));
    let sources = sources.filter(|source| items.iter().any(|item| *item.source == **source));
    sources.map(|source| shown(&source).to_string()).collect()
}

fn stage_for(
    task: &Task,
    request: &Request,
    node: &Node,
    plugin: &mut Channel,
) -> Result<(Record, Summary)> {
    let (mut relay, barrier) = Relay::new(task.gathers)?;
    let (job, record, step, copies) = begin(task, request, node, barrier)?;
    if task.is_batch {
        let earlier = JobLog::of(&record).of_earlier_runs(&record.outputs);
        for line in earlier.iter().flat_map(|note| note.lines()) {
            plugin.send(&Event::Line(shown(line).to_string()));
        }
    }
    // Only once, so that what another job leaves cannot fail a later step of this one.
    if !request.out.is_empty() && !job.dir.has(WITHIN_MAX_KEPT) {
        clean::require_within_max_kept(node, &record)?;
        job.dir.mark(WITHIN_MAX_KEPT)?;
    }
    if resume::is_asked(request) {
        resume::warn_of_kept_results(node, &job, &record)
            .unwrap_or_else(|problem| log::warn!("{problem}"));
    }
    let (mut whole, mut news, mut old) = (Summary::default(), None::<Summary>, Vec::new());
    let mut last_report = Instant::now();
    for copy in &copies {
        let outcome = stage::wait(node, &job, copy, Some(&step), |state| {
            relay.pass_on(plugin);
            let is_due = last_report.elapsed() >= PROGRESS_EVERY;
            if is_due {
                last_report = Instant::now();
            }
            match !is_due || task.defers || plugin.send(&progress(state)) {
                true => Ok(()),
                false => Err(Problem::new("the task is gone").of_kind(ProblemKind::Interrupted)),
            }
        });
        let has_listener = !task.defers
            && !outcome.as_ref().is_err_and(|problem| problem.has_kind(ProblemKind::Interrupted));
        let is_news = has_listener && copy.is_news_to(&job, step.id).unwrap_or(true);
        let summary = outcome?;
        if is_news {
            news.get_or_insert_default().absorb(summary.clone());
        }
        whole.absorb(summary);
        if !request.named_by_step.is_empty() && !task.gathers {
            old.extend(staged_before(copy, &step, request, &record));
        }
    }
    for (source, division) in whole.divisions.iter().filter(|_| task.gathers) {
        plugin.send(&Event::Divided(source.clone(), *division));
    }
    if let Some(news) = news {
        for line in &news.lines {
            plugin.send(&Event::Line(format!("sstage: {}", shown(line))));
        }
        for warning in &news.warnings {
            plugin.send(&Event::Line(warning.as_warning()));
        }
        plugin.send(&Event::Line(format!("sstage: {news}")));
    }
    if !old.is_empty() {
        let cause = format!(
            "already staged for this job, and not read again: {}",
            listed(old.iter().map(String::as_str).collect())
        );
        let hint = "to get what has changed since, stage it to another DEST, as in SRC:NAME";
        plugin.send(&Event::Line(Problem::new(cause).hint(hint).as_warning()));
    }
    node.outwait(|| cache::show(node, &record, &whole.views))?;
    if !task.gathers {
        job.mark(Mark::Started);
    }
    if task.is_batch && resume::is_asked(request) {
        JobLog::of(&record).forget_faults();
    }
    Ok((record, whole))
}

/// Does again what the prolog did, for a prolog that failed and for what only this step asks.
fn begin(
    task: &Task,
    request: &Request,
    node: &Node,
    barrier: Option<Descriptor>,
) -> Result<(Job, Record, Step, Vec<CopyDir>)> {
    let mut info = task.job.clone();
    if node.job(info.id)?.is_none() {
        // Slurm skips the prolog of a job that restarts within its credential's lifetime. Only the
        // controller then knows which run this is, and all of the job's nodes must agree on that.
        let known = controller::look_up(&node.config, info.id, CONTROLLER_TIMEOUT);
        let known = known.inspect_err(|problem| log::warn!("{problem}")).ok().flatten();
        info.restarts = known.map_or(info.restarts, |job| job.restarts);
    }
    let (job, _) = node.outwait(|| node.register(&info))?;
    let is_ram = Scratch::inspect(&node.config.scratch.root, &node.config).unwrap_or(false);
    let step = Step {
        id: task.step,
        memory: task.memory,
        url_variables: task.url_variables.clone(),
        cgroup: is_ram.then(|| cgroup_of(task)).flatten(),
    };
    let locked = node.outwait(|| job.lock())?;
    let mut record = node.record_or_rebuild(&job, Some(&task.job))?;
    if record.relation_to(&task.job, AskedBy::Task)? != Relation::ThisRun || job.is_ending() {
        return Err(Problem::new("an earlier run of this job still holds its scratch")
            .hint("submit the job again"));
    }
    if record.rebuilt {
        locked.save(&record)?;
    }
    if let Some(fault) = node.config_fault.clone().filter(|_| record.scratch_inode.is_none()) {
        return Err(fault);
    }
    if task.scratch != Some(Bytes::from(&record.scratch_path())) {
        return Err(Problem::new("sstage's config changed while the job was starting")
            .hint("submit the job again"));
    }
    locked.note(&mut record, &task.job, request, &task.step_nodes)?;
    Scratch::provide(node, &locked, &mut record)?.back_up(&record);
    let barrier = barrier.map(|channel| Barrier {
        channel,
        nodes: distinct_nodes(&task.step_nodes),
        sources_by_node: request.sources_by_node(&record.fields(request)),
    });
    let items = record.items(request, Some(&task.step_nodes))?;
    let copies = stage::begin(node, &locked, &items, Some(&step), barrier)?;
    if !record.outputs.is_empty() {
        sync::begin(node, &locked, &record);
    }
    drop(locked);
    Ok((job, record, step, copies))
}

fn progress(state: &State) -> Event {
    let part = match state {
        State::Copying { done, total }
            if done.bytes <= total.bytes && done.files <= total.files =>
        {
            Some(done.bytes as f64 / total.bytes.max(1) as f64)
        }
        _ => None,
    };
    Event::Progress { text: state.to_string(), part }
}

/// Says whether the task's mount namespace was another than ours.
fn enter(theirs: File) -> Result<bool> {
    let doing = "enter the task's mount namespace";
    let is_apart = theirs.metadata().doing(doing)?.ino()
        != std::fs::metadata("/proc/self/ns/mnt").doing(doing)?.ino();
    if is_apart {
        setns(theirs, CloneFlags::CLONE_NEWNS).doing(doing)?;
    }
    Ok(is_apart)
}
