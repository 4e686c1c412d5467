//! The `sstage` command. Each subcommand has a file with its `Args` and its `run`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Stage Slurm jobs' data to node-local disks, check storage at submission, and clean up
#[derive(Parser)]
#[command(name = "sstage", version)]
struct Cli {
    /// Read this config instead of /etc/slurm/sstage.toml
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
