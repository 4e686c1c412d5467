//! `sstage fetch`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::Global;
use super::copied::{Row, report};
use super::on_nodes::{self, Patience, Worker};
use sstage_base::JobId;
use sstage_base::message::{self, Context, Problem, Result, quoted};
use sstage_base::url::Url;
use sstage_node::Scratch;
use sstage_node::clean::Kept;
use sstage_site::config::Config;
use sstage_slurm::{controller, host_list};
use sstage_state::Node;

/// Copy out the results that stayed on a job's nodes because its --stage-out failed
///
/// The job's log gives the command to run. It works from any host, and frees the nodes' copies once
/// the results have arrived.
///
/// Example: sstage fetch 42 --nodes n1
#[derive(clap::Args)]
pub struct Args {
    /// The job's number, as in the command that its log gives
    job: JobId,
    /// Copy the results here, not to where the job said
    dest: Option<PathBuf>,
    /// The nodes that keep the results; each of them but this machine gets a short job
    #[arg(long, value_name = "LIST")]
    nodes: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// For the job that another host submits: only this node, and failures only in the JSON.
    #[arg(long, hide = true)]
    here: bool,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    let whole = |dest: &Path| match Url::of(dest)? {
        Some(_) => Ok(dest.to_owned()),
        None => std::path::absolute(dest).on("find", dest),
    };
    let dest = args.dest.as_deref().map(whole).transpose()?;
    let named = args.nodes.as_deref().map(host_list::expand).transpose()?;
    let is_named = |kept: &Kept| {
        named.as_ref().is_none_or(|named| named.iter().any(|node| **node == *kept.note.node))
    };
    let mut rows = fetch_here(&config, args.job, dest.as_deref(), is_named)?;
    if args.here {
        super::print(&message::json(&rows));
        return Ok(ExitCode::SUCCESS);
    }
    let nodes = match named {
        Some(nodes) => nodes,
        None if rows.is_empty() => nodes_of(&config, args.job)?,
        None => Vec::new(),
    };
    let this_node = on_nodes::this_node();
    let is_elsewhere =
        |node: &&String| this_node != **node && !rows.iter().any(|row| row.node == **node);
    let others: Vec<String> = nodes.iter().filter(is_elsewhere).cloned().collect();
    rows.extend(fetch_on(&others, &config, args.job, dest.as_deref())?);
    if rows.is_empty() {
        let place = args.nodes.unwrap_or_else(|| nodes.join(","));
        return Err(Problem::new(format!(
            "no results of yours from job {} are kept on {place}",
            args.job
        ))
        .hint(
            "they may be home already; the job's log names the node that kept any, and until when",
        ));
    }
    Ok(report(&rows, args.json, "fetched"))
}

fn fetch_here(
    config: &Config,
    job: JobId,
    dest: Option<&Path>,
    is_named: impl Fn(&Kept) -> bool,
) -> Result<Vec<Row>> {
    let Some(node) = Node::existing(config.clone())? else { return Ok(Vec::new()) };
    let Some(scratch) = Scratch::existing(&config.scratch.root, config)? else {
        return Ok(Vec::new());
    };
    let caller = nix::unistd::geteuid();
    let mut runs = Kept::waiting_for(caller.as_raw(), &node, &scratch)?;
    runs.retain(|kept| kept.job() == Some(job) && is_named(kept));
    // The newest run goes first, so that its files get the names.
    runs.sort_by_key(|kept| std::cmp::Reverse(kept.run().map(|run| run.began).ok()));
    let fetch = |kept: &Kept| {
        let mut fetched = kept.fetch(config, dest);
        if let Some(fetched) =
            fetched.as_mut().ok().filter(|_| caller.is_root() && kept.is_fetched())
        {
            fetched
                .warnings
                .extend(kept.discard(&node, &scratch).and_then(|()| scratch.empty_trash()).err());
        }
        Row::new(&kept.note.node, fetched)
    };
    Ok(runs.iter().map(fetch).collect())
}

fn nodes_of(config: &Config, job: JobId) -> Result<Vec<String>> {
    let known = controller::look_up(config, job, Duration::from_secs(60))?;
    let nodes = host_list::expand(&known.map(|job| job.nodes).unwrap_or_default())?;
    if nodes.is_empty() {
        return Err(Problem::new(format!("Slurm does not know where job {job} ran"))
            .hint("name the nodes with --nodes, as the command in the job's log does"));
    }
    Ok(nodes)
}

fn fetch_on(
    nodes: &[String],
    config: &Config,
    job: JobId,
    dest: Option<&Path>,
) -> Result<Vec<Row>> {
    let mut arguments: Vec<OsString> = vec!["fetch".into(), job.to_string().into()];
    arguments.extend(dest.map(Into::into));
    let by_hand: Vec<String> = arguments.iter().map(quoted).collect();
    arguments.push("--here".into());
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    let nodes = on_nodes::look_up(config, Some(&nodes.join(",")))?;
    // Results outlast a node's repair, so the job waits for that too.
    let answers =
        on_nodes::ask_each(config, &nodes, Worker::require_known, &arguments, Patience::ENDLESS)?;
    let mut rows = Vec::new();
    for (Worker { name, .. }, answer) in nodes.iter().zip(answers) {
        rows.extend(answer.unwrap_or_else(|mut problem| {
            let command = format!("srun --nodelist={} sstage {}", quoted(name), by_hand.join(" "));
            problem
                .hint
                .get_or_insert(format!("add the options that your site needs to: {command}"));
            vec![Row::new(name.as_ref(), Err(problem))]
        }));
    }
    Ok(rows)
}
