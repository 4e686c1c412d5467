//! `sstage metrics`

use std::process::ExitCode;

use super::Global;
use sstage_base::message;
use sstage_base::message::Result;

/// Print this node's figures, in the text format of Prometheus
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    super::require_root("sstage metrics")?;
    let metrics = sstage_node::metrics::gather(&global.config()?)?;
    let text = if args.json {
        message::json(&metrics)
    } else {
        metrics.iter().map(ToString::to_string).collect()
    };
    super::print(text.trim_end());
    Ok(ExitCode::SUCCESS)
}
