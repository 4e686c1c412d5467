//! `sstage cache`

mod warm;

use std::process::ExitCode;

use serde::Serialize;

use super::Global;
use sstage_base::JobId;
use sstage_base::message::{Result, bytes, counted, shown};
use sstage_node::Scratch;
use sstage_node::cache::Cache;
use sstage_site::config::Config;
use sstage_state::Node;

/// Show, fill or empty the nodes' caches of staged data
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the copies in this node's cache; root sees everyone's
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// As root: delete every cached copy on this node that no job uses and that is not pinned
    Clear,
    Warm(warm::Warm),
    Unpin(warm::Unpin),
}

#[derive(Serialize)]
struct Row {
    source: String,
    uid: Option<u32>,
    shared: bool,
    whole: bool,
    pinned: bool,
    files: u64,
    bytes: u64,
    last_used: String,
    jobs: Vec<JobId>,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    match args.action {
        Action::List { json } => {
            let rows = in_cache(&config, |_, cache| rows(cache))?;
            super::print(&if json { sstage_base::message::json(&rows) } else { render(&rows) });
        }
        Action::Clear => {
            super::require_root("sstage cache clear")?;
            let (evicted, used, pinned) = in_cache(&config, clear)?;
            let pinned = if pinned > 0 { format!(", {pinned} pinned") } else { String::new() };
            super::print(&format!("Evicted {evicted} from the cache; {used} in use{pinned}."));
        }
        Action::Warm(args) => return args.run(&config),
        Action::Unpin(args) => return args.run(&config),
    }
    Ok(ExitCode::SUCCESS)
}

/// The default, where no job has run yet.
fn in_cache<T: Default>(
    config: &Config,
    work: impl FnOnce((&Node, &Scratch), &Cache) -> Result<T>,
) -> Result<T> {
    let Some(node) = Node::existing(config.clone())? else { return Ok(T::default()) };
    let Some(scratch) = Scratch::existing(&config.scratch.root, config)? else {
        return Ok(T::default());
    };
    work((&node, &scratch), &Cache::open(&node, &scratch)?)
}

/// How many were evicted, how many are in use, and how many are pinned.
fn clear((node, scratch): (&Node, &Scratch), cache: &Cache) -> Result<(usize, usize, usize)> {
    sstage_sys::logging::init();
    let lock = node.lock()?;
    let idle = cache.idle(&lock)?;
    idle.iter().try_for_each(|version| cache.evict(version, "the cache was cleared", &lock))?;
    let stay = cache.versions()?;
    let pinned = stay.iter().filter(|version| cache.is_pinned(version)).count();
    drop(lock);
    let problems = scratch.empty_trash()?;
    sstage_node::metrics::write_textfile(&node.config);
    problems.into_iter().next().map_or(Ok((idle.len(), stay.len() - pinned, pinned)), Err)
}

fn rows(cache: &Cache) -> Result<Vec<Row>> {
    let (mut versions, uses, boot) = (cache.versions()?, cache.uses()?, sstage_state::boot_id()?);
    versions.sort_by_cached_key(|version| std::cmp::Reverse(version.last_used()));
    let rows = versions.iter().map(|version| {
        let amount = version.contents(&boot).map(|contents| contents.amount);
        Row {
            source: shown(version.source()).to_string(),
            uid: version.about.as_ref().map(|about| about.uid),
            shared: version.about.as_ref().is_some_and(|about| about.shared),
            whole: amount.is_some(),
            pinned: cache.is_pinned(version),
            files: amount.unwrap_or_default().files,
            bytes: amount.unwrap_or_default().bytes,
            last_used: humantime::format_rfc3339_seconds(version.last_used()).to_string(),
            jobs: uses
                .iter()
                .filter(|(used, _)| *used == version.id.to_string())
                .map(|(_, job)| *job)
                .collect(),
        }
    });
    Ok(rows.collect())
}

fn render(rows: &[Row]) -> String {
    let line = |row: &Row| {
        let owner =
            row.uid.filter(|_| !row.shared).map_or("shared".into(), |uid| format!("uid {uid}"));
        let size = if row.whole {
            format!("{}, {}", counted(row.files, "file"), bytes(row.bytes))
        } else {
            "unfinished".into()
        };
        let used = match row.jobs.len() {
            0 => format!("last used {}", row.last_used),
            jobs => format!("in use by {}", counted(jobs as u64, "job")),
        };
        format!(
            "{} ({owner}): {size}, {used}{}",
            row.source,
            if row.pinned { ", pinned" } else { "" }
        )
    };
    if rows.is_empty() {
        "The cache is empty.".into()
    } else {
        rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}
