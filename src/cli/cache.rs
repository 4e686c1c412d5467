//! `sstage cache`

use std::process::ExitCode;

use serde::Serialize;

use super::Global;
use sstage_base::JobId;
use sstage_base::message::{Result, bytes, counted, shown};
use sstage_node::Scratch;
use sstage_node::cache::Cache;
use sstage_state::Node;

/// Show or empty this node's cache
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the cached copies: for root, all
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Evict every cached copy that no job uses
    Clear,
}

#[derive(Serialize)]
struct Row {
    source: String,
    uid: Option<u32>,
    shared: bool,
    whole: bool,
    files: u64,
    bytes: u64,
    last_used: String,
    jobs: Vec<JobId>,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let node = Node::existing(global.config()?)?;
    let scratch = node
        .as_ref()
        .map(|node| Scratch::existing(&node.config.scratch.root, &node.config))
        .transpose()?
        .flatten();
    let here = node.as_ref().zip(scratch.as_ref());
    match args.action {
        Action::List { json } => {
            let rows = here
                .map(|(node, scratch)| rows(&Cache::open(node, scratch)?))
                .transpose()?
                .unwrap_or_default();
            super::print(&if json { sstage_base::stored::json(&rows) } else { render(&rows) });
        }
        Action::Clear => {
            super::require_root("sstage cache clear")?;
            let (evicted, stay) =
                here.map(|(node, scratch)| clear(node, scratch)).transpose()?.unwrap_or_default();
            super::print(&format!("Evicted {evicted} from the cache; {stay} in use."));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn clear(node: &Node, scratch: &Scratch) -> Result<(usize, usize)> {
    sstage_sys::logging::init();
    let (cache, lock) = (Cache::open(node, scratch)?, node.lock()?);
    let idle = cache.idle(&lock)?;
    idle.iter().try_for_each(|version| cache.evict(version, "the cache was cleared", &lock))?;
    let stay = cache.versions()?.len();
    drop(lock);
    scratch.empty_trash()?.into_iter().next().map_or(Ok((idle.len(), stay)), Err)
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
        format!("{} ({owner}): {size}, {used}", row.source)
    };
    if rows.is_empty() {
        "The cache is empty.".into()
    } else {
        rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}
