//! The `sstage` command. Each subcommand has a file with its `Args` and its `run`.

mod cache;
mod check;
mod clean;
mod copied;
mod copy;
mod doctor;
mod fetch;
mod manual;
mod metrics;
mod on_nodes;
mod pack;
mod plan;
mod progress;
mod prune;
mod restore;
mod selection;
mod status;
mod sync;
mod table;
mod volumes;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use sstage_base::message::{Context, Problem, Result};
use sstage_site::config::Config;

/// Stage Slurm jobs' data to node-local disks, check storage at submission, and clean up
///
/// A job needs none of these commands. It asks for its data with an option of sbatch, salloc or
/// srun, such as --stage-to-scratch=/datasets/set, and finds the copy in $SSTAGE_DIR. `man
/// sstage-options` describes those options.
#[derive(Parser)]
#[command(name = "sstage", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
pub struct Global {
    /// Read this config instead of /etc/slurm/sstage.toml
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Global {
    pub fn config(&self) -> Result<Config> {
        Config::load(self.config.as_deref())
    }
}

#[derive(Subcommand)]
enum Command {
    Copy(copy::Args),
    Plan(plan::Args),
    Pack(pack::Args),
    Status(status::Args),
    Sync(sync::Args),
    Fetch(fetch::Args),
    Clean(clean::Args),
    Cache(cache::Args),
    Metrics(metrics::Args),
    Check(check::Args),
    Prune(prune::Args),
    Restore(restore::Args),
    /// Show where data can live on this cluster, and how each volume stands
    Volumes(volumes::Args),
    /// Check how sstage is set up on this machine or on all, and say how to mend each fault
    Doctor(doctor::Args),
    /// Write the man pages and shell completions, for `make install`
    #[command(hide = true)]
    WriteManual(manual::Args),
}

pub fn main() -> ExitCode {
    let programs = [
        sstage_node::clean::PROGRAMS,
        sstage_prune::owners::PROGRAMS,
        crate::doctor::PROGRAMS,
        crate::volume_survey::PROGRAMS,
    ];
    sstage_sys::spawn::run_if_child(&programs);
    // Every job waits for this command, so it does not pay for building the parser of all the others.
    let outcome = match std::env::args_os().skip(1).eq(["check-submission"]) {
        true => check::run_for_plugin(&Global { config: None }),
        false => run(Cli::parse()),
    };
    outcome.unwrap_or_else(|problem| {
        eprintln!("{}", problem.as_error());
        ExitCode::FAILURE
    })
}

fn run(Cli { global, command }: Cli) -> Result<ExitCode> {
    match command {
        Command::Copy(args) => copy::run(args, &global),
        Command::Pack(args) => pack::run(args, &global),
        Command::Plan(args) => plan::run(args, &global),
        Command::Status(args) => status::run(args, &global),
        Command::Sync(args) => sync::run(args),
        Command::Fetch(args) => fetch::run(args, &global),
        Command::Clean(args) => clean::run(args, &global),
        Command::Cache(args) => cache::run(args, &global),
        Command::Metrics(args) => metrics::run(args, &global),
        Command::Check(args) => check::run(args, &global),
        Command::Prune(args) => prune::run(args, &global),
        Command::Restore(args) => restore::run(args),
        Command::Volumes(args) => volumes::run(args, &global),
        Command::Doctor(args) => doctor::run(args, &global),
        Command::WriteManual(args) => manual::run(args),
    }
}

/// One line of output. A reader that has left, such as `head`, is no error.
fn print(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn unless_pipe_closed(printed: std::io::Result<()>) -> Result<()> {
    match printed {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.doing("print the listing"),
    }
}

fn require_root(command: &str) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Problem::new(format!("{command} needs root")).hint("run it with sudo"));
    }
    Ok(())
}
