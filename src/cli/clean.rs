//! `sstage clean`

use std::path::Path;
use std::process::ExitCode;

use super::Global;
use sstage_base::message::{Result, shown};
use sstage_node::Scratch;
use sstage_node::cache::Cache;
use sstage_node::clean::{self, Asking};
use sstage_state::Node;

/// Free what ended jobs left on this node
#[derive(clap::Args)]
pub struct Args {
    /// Only say what would be freed
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    super::require_root("sstage clean")?;
    sstage_sys::logging::init();
    let (mut freed, mut problems) = (Vec::new(), Vec::new());
    if let Some(node) = Node::existing(global.config()?)? {
        let scratch =
            Scratch::existing(&node.config.scratch.root, &node.config).unwrap_or_else(|problem| {
                problems.push(problem);
                None
            });
        let (leftovers, doubts) = clean::find(&node, scratch.as_ref(), Asking::AtOnce)?;
        problems.extend(doubts);
        freed.extend(leftovers.iter().map(|leftover| (leftover.path(), leftover.why())));
        if let Some(scratch) = &scratch {
            let surplus = Cache::open(&node, scratch)?.surplus(&node.lock()?)?;
            freed.extend(surplus.into_iter().map(|(version, why)| (version.path, why)));
            if scratch.has_trash() {
                freed.push((scratch.trash()?.path, "it is waiting to be deleted"));
            }
        }
        if !args.dry_run {
            problems.extend(clean::collect(&node, scratch.as_ref(), &leftovers));
            sstage_node::metrics::write_textfile(&node.config);
            let is_gone = |path: &Path| match path.read_dir() {
                Ok(mut entries) => entries.next().is_none(),
                Err(_) => true,
            };
            freed.retain(|(path, _)| is_gone(path));
        }
    }

    if args.json {
        let rows = freed.iter().map(
            |(path, why)| serde_json::json!({ "path": shown(path).to_string(), "reason": why }),
        );
        super::print(&sstage_base::message::json(&serde_json::Value::from_iter(rows)));
    } else if freed.is_empty() {
        super::print("Nothing to free.");
    } else {
        let verb = if args.dry_run { "would collect" } else { "collected" };
        freed
            .iter()
            .for_each(|(path, why)| super::print(&format!("{verb} {}: {why}", shown(path))));
    }
    problems.iter().for_each(|problem| eprintln!("{}", problem.as_error()));
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
