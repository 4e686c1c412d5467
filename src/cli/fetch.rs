//! `sstage fetch`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Global, on_nodes};
use sstage_base::JobId;
use sstage_base::amount::Amount;
use sstage_base::message::{Context, Problem, Result, quoted, shown};
use sstage_base::stored;
use sstage_files::copy::side_by_side;
use sstage_files::walk::lock;
use sstage_node::Scratch;
use sstage_node::clean::{Fetched, Kept};
use sstage_site::config::Config;
use sstage_slurm::short_host_name;
use sstage_slurm::{controller, host_list};
use sstage_state::Node;

const JOBS_AT_ONCE: usize = 32;

/// Finish a stage-out that failed, and free the results that were kept on the node
#[derive(clap::Args)]
pub struct Args {
    /// The job's number, as in the command that its log gives
    job: JobId,
    /// Copy the results here, not to where the job said
    dest: Option<PathBuf>,
    /// The nodes that keep them; a job is submitted to each but this one
    #[arg(long, value_name = "LIST")]
    nodes: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// For the job that another host submits: only this node, and failures only in the JSON.
    #[arg(long, hide = true)]
    here: bool,
}

/// One run's results on one node.
#[derive(Default, Serialize, Deserialize)]
struct Row {
    node: String,
    copied: Vec<Copied>,
    warnings: Vec<Problem>,
    /// With none, the results are home.
    error: Option<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Copied {
    source: String,
    dest: String,
    #[serde(flatten)]
    amount: Amount,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    let dest =
        args.dest.as_deref().map(|dest| std::path::absolute(dest).on("find", dest)).transpose()?;
    let named = args.nodes.as_deref().map(host_list::expand).transpose()?;
    let is_named = |kept: &Kept| {
        named.as_ref().is_none_or(|named| named.iter().any(|node| **node == *kept.note.node))
    };
    let mut rows = fetch_here(&config, args.job, dest.as_deref(), is_named)?;
    if args.here {
        super::print(&stored::json(&rows));
        return Ok(ExitCode::SUCCESS);
    }
    let nodes = match named {
        Some(nodes) => nodes,
        None if rows.is_empty() => nodes_of(&config, args.job)?,
        None => Vec::new(),
    };
    let this_node = std::env::var_os("SLURMD_NODENAME").unwrap_or_else(short_host_name);
    let is_elsewhere =
        |node: &&String| this_node != ***node && !rows.iter().any(|row| row.node == **node);
    let others: Vec<&String> = nodes.iter().filter(is_elsewhere).collect();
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
    report(&rows, args.json);
    Ok(if rows.iter().all(|row| row.error.is_none()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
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
        let row = Row { node: shown(&*kept.note.node).to_string(), ..Row::default() };
        let Fetched { copied, mut warnings, failure } = match kept.fetch(config, dest) {
            Ok(fetched) => fetched,
            Err(problem) => return Row { error: Some(problem), ..row },
        };
        if caller.is_root() && kept.is_fetched() {
            warnings
                .extend(kept.discard(&node, &scratch).and_then(|()| scratch.empty_trash()).err());
        }
        let copied = copied.into_iter().map(|(output, amount)| Copied {
            source: output.source.to_string(),
            dest: shown(&output.dest).to_string(),
            amount,
        });
        Row { copied: copied.collect(), warnings, error: failure, ..row }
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
    nodes: &[&String],
    config: &Config,
    job: JobId,
    dest: Option<&Path>,
) -> Result<Vec<Row>> {
    let mut arguments: Vec<OsString> = vec!["fetch".into(), job.to_string().into()];
    arguments.extend(dest.map(Into::into));
    let by_hand: Vec<String> = arguments.iter().map(quoted).collect();
    arguments.push("--here".into());
    let rows = Mutex::new(Vec::new());
    side_by_side(nodes, JOBS_AT_ONCE, |_, node| {
        let answer = on_nodes::ask(config, node, &arguments).unwrap_or_else(|mut problem| {
            let command = format!("srun --nodelist={} sstage {}", quoted(node), by_hand.join(" "));
            problem
                .hint
                .get_or_insert(format!("add the options that your site needs to: {command}"));
            vec![Row { node: node.to_string(), error: Some(problem), ..Row::default() }]
        });
        lock(&rows).extend(answer);
        Ok(())
    })?;
    let mut rows: Vec<Row> = std::mem::take(&mut lock(&rows));
    rows.sort_by_key(|row| nodes.iter().position(|node| **node == row.node));
    Ok(rows)
}

fn report(rows: &[Row], as_json: bool) {
    if as_json {
        super::print(&stored::json(&rows));
    }
    for Row { node, copied, warnings, error } in rows {
        for Copied { source, dest, amount } in copied.iter().filter(|_| !as_json) {
            super::print(
                &shown(&format!("fetched `{source}` from {node} to {dest}: {amount}")).to_string(),
            );
        }
        warnings.iter().for_each(|warning| eprintln!("{}", warning.as_warning()));
        error.iter().for_each(|error| eprintln!("{}", error.as_error()));
    }
}
