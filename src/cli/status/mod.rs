//! `sstage status`

mod node;
mod queue;
mod text;

use std::process::ExitCode;

use super::Global;
use node::Listing;
use sstage_base::message::{Result, counted};
use sstage_base::{JobId, message};
use sstage_state::Node;

/// Show how a job's staging and results stand, or what each job holds on this node
///
/// With JOB, it asks that job's nodes, from any host. Without JOB, it shows all your jobs on a
/// login node, and what each job holds on a compute node.
#[derive(clap::Args)]
pub struct Args {
    /// The job's id as squeue shows it: 42, 42_7 in an array, or 42+1 in a heterogeneous job
    #[arg(value_parser = job_name)]
    job: Option<String>,
    /// For a job that Slurm has forgotten: the nodes to ask for its kept results
    #[arg(long, value_name = "LIST", requires = "job")]
    nodes: Option<String>,
    /// Show each node, however many the job has
    #[arg(long)]
    all: bool,
    /// Give up on a node that has not answered in this time
    #[arg(long, value_name = "TIME", default_value = "15s")]
    timeout: humantime::Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// For the tasks that another host starts: this job on this node, as JSON.
    #[arg(long, hide = true, value_name = "JOB")]
    here: Option<JobId>,
}

fn job_name(text: &str) -> Result<String, &'static str> {
    let is_job = text.splitn(2, ['_', '+']).all(|number| number.parse::<u32>().is_ok());
    is_job.then(|| text.into()).ok_or("give the job's number, as squeue shows it")
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    let node = Node::existing(config.clone())?;
    if args.here.is_some() || (node.is_some() && args.job.is_none()) {
        let listing =
            node.map(|node| Listing::of(&node, args.here)).transpose()?.unwrap_or_default();
        super::print(&match args.here {
            Some(_) => {
                message::json(&queue::Answer { node: super::on_nodes::this_node(), listing })
            }
            None if args.json => message::json(&listing),
            None => text::of_node(&listing),
        });
        return Ok(ExitCode::SUCCESS);
    }
    let asking = queue::Asking { config: &config, limit: *args.timeout };
    let jobs = match &args.job {
        Some(job) => asking.named(job, args.nodes.as_deref())?,
        // A host with no Slurm has no jobs either, and that has always been no error.
        None => asking
            .own()
            .inspect_err(|problem| eprintln!("{}", problem.as_warning()))
            .unwrap_or_default(),
    };
    let unasked = jobs.iter().filter(|job| job.is_left_out).count();
    super::print(&match (args.json, jobs.is_empty()) {
        (true, _) => message::json(&queue::Whole::of(&jobs)),
        (false, true) => {
            "No job holds anything on this node, and you have none in the queue.".into()
        }
        (false, false) => {
            jobs.iter().map(|job| text::of_job(job, args.all)).collect::<Vec<_>>().join("\n")
        }
    });
    if unasked > 0 {
        eprintln!(
            "sstage: the nodes of {} were not asked; name one to see it",
            counted(unasked as u64, "more job")
        );
    }
    let is_whole = args.job.is_none() || jobs.iter().all(|job| job.unanswered.is_empty());
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
