//! What a task's helper does for a job that resumes a DEST.

use nix::errno::Errno;

use sstage_base::message::{Problem, Result, shown};
use sstage_node::Scratch;
use sstage_node::clean::Kept;
use sstage_node::stage_out::job_log::{JobLog, MAX_REQUEUES};
use sstage_site::request::Request;
use sstage_state::task::Task;
use sstage_state::{Job, Mark, Node, Record};

const TOLD_OF_KEPT: &str = "told-of-kept";

pub fn is_asked(request: &Request) -> bool {
    request.out.iter().any(|entry| entry.resume)
}

/// Any of the job's nodes may keep such results, so each writes to the log itself.
pub fn warn_of_kept_results(node: &Node, job: &Job, record: &Record) -> Result<()> {
    if job.dir.has(TOLD_OF_KEPT) {
        return Ok(());
    }
    job.dir.mark(TOLD_OF_KEPT)?;
    let scratch = Scratch::open(&record.scratch_root, &node.config)?;
    let mut kept = Kept::waiting_for(record.job.uid, node, &scratch)?;
    kept.retain(|kept| kept.uid == record.job.uid);
    for output in record.outputs.iter().filter(|output| output.resume) {
        let is_for_it =
            |kept: &&Kept| kept.note.outputs.iter().any(|other| other.dest == output.dest);
        for kept in kept.iter().filter(is_for_it) {
            let (dest, node, path) =
                (shown(&output.dest), shown(&*kept.note.node), shown(&kept.path));
            let cause = format!(
                "{node} keeps results in {path} that never reached {dest}, and may be newer than what this job resumes"
            );
            let hint = format!(
                "to resume from those, cancel this job, run `{}`, and submit it again",
                kept.fetch_command(false)
            );
            JobLog::of(record).tell(&Problem::new(cause).hint(hint).as_warning());
        }
    }
    Ok(())
}

/// Another node, or this one a little later, may not have the fault.
fn is_fault_of_node(problem: &Problem, node: &Node) -> bool {
    let errors = [
        Errno::ENOSPC,
        Errno::EIO,
        Errno::ENODEV,
        Errno::ESTALE,
        Errno::ENOTCONN,
        Errno::ETIMEDOUT,
    ];
    node.config_fault.is_some() || errors.into_iter().any(|errno| problem.is(errno))
}

/// Requeues a job whose staging failed through a fault of the node. Returns what its log should say.
pub fn requeue_after(problem: Problem, task: &Task, request: &Request, node: &Node) -> Problem {
    let job = node.job(task.job.id).ok().flatten();
    let has_started = job.as_ref().is_some_and(|job| job.time_of(Mark::Started).is_some());
    if !is_asked(request) || request.of_step || has_started || !is_fault_of_node(&problem, node) {
        return problem;
    }
    // A node whose disk is full may have no record of the job.
    let record = job.map_or_else(
        || node.new_record(task.job.clone()),
        |job| node.record_or_rebuild(&job, Some(&task.job)),
    );
    let Ok(record) =
        record.and_then(|mut record| record.add(&task.job, request, "").map(|()| record))
    else {
        return problem;
    };
    let note = problem.clone().within(format_args!(
        "the job was requeued, as staging failed on node {}",
        shown(&*task.job.node)
    ));
    let ending = match JobLog::of(&record).requeue(
        &node.config,
        request.names.clone(),
        &note.as_warning(),
    ) {
        Ok(true) => "the job is requeued".into(),
        Ok(false) => {
            format!("the job was requeued {MAX_REQUEUES} times for such faults, and is not again")
        }
        Err(refusal) => format!("the job could not be requeued ({refusal})"),
    };
    problem.clone().reworded(format!("{}; {ending}", problem.cause))
}
