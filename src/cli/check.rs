//! `sstage check`, and the hidden command through which the plugin runs the same checks.

use std::ffi::OsString;
use std::io::Read;
use std::process::ExitCode;

use super::Global;
use crate::doctor::Release;
use sstage_base::message::{self, Context, Result, shown};
use sstage_base::stored::Format;
use sstage_check::read_options;
use sstage_site::config::Config;
use sstage_site::submission::{CheckFinding, Client, DEADLINE, Submission, Word};
use sstage_sys::command;

/// Run the checks made at submission, without submitting
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sstage check job.sh
  sstage check job.sh -- --chdir=/pfs/run
  sstage check -- srun --container-image=./image.sqsh python train.py")]
pub struct Args {
    /// The batch script
    #[arg(required_unless_present = "command")]
    script: Option<OsString>,
    /// A whole srun, sbatch or salloc command, or sbatch's options for SCRIPT
    #[arg(last = true)]
    command: Vec<OsString>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let (json, lines) = (args.json, args.command_lines());
    let gather = move |config: &Config| {
        let slurm_release = slurm_release(config);
        let read = |(client, arguments)| {
            read_options(Submission { slurm_release, ..Submission::here(client, arguments) })
        };
        Ok(lines.into_iter().map(read).collect::<Result<Vec<_>>>()?.concat())
    };
    let mut findings = Vec::new();
    sstage_check::within_deadline(global.config()?, gather, |said| {
        findings.extend(said.finding())
    })?;
    if json {
        let listed = findings.iter().map(|CheckFinding { level, problem }| {
            let (cause, hint) =
                (problem.to_string(), problem.hint.as_ref().map(|hint| shown(hint).to_string()));
            serde_json::json!({"level": level, "rule": problem.rule, "cause": cause, "hint": hint})
        });
        println!("{}", message::json(&listed.collect::<Vec<_>>()));
    } else {
        findings.iter().for_each(|finding| eprintln!("{}", finding.message()));
    }
    Ok(if findings.iter().any(CheckFinding::refuses) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// Reads a submission from standard input, and prints a line of JSON for each report.
pub fn run_for_plugin(global: &Global) -> Result<ExitCode> {
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input).doing("read standard input")?;
    let gather = move |_: &Config| Ok(vec![Submission::decode(&input)?]);
    sstage_check::within_deadline(global.config()?, gather, |said| {
        println!("{}", message::json(&said))
    })?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn command_lines(self) -> Vec<(Client, Vec<Word>)> {
        let mut words: Vec<Word> = self.command.into_iter().map(Word::lossy).collect();
        let named = words.first().and_then(|name| Client::named(name));
        words.drain(..usize::from(named.is_some()));
        match (self.script.map(Word::lossy), named) {
            (None, client) => vec![(client.unwrap_or(Client::Srun), words)],
            (Some(script), None | Some(Client::Sbatch)) => {
                vec![(Client::Sbatch, [words, vec!["--".into(), script]].concat())]
            }
            (Some(script), Some(client)) => {
                vec![(Client::Sbatch, vec!["--".into(), script]), (client, words)]
            }
        }
    }
}

fn slurm_release(config: &Config) -> Option<(u32, u32)> {
    let said =
        command::run(config.slurm_command("sbatch").arg("--version"), b"", DEADLINE / 2).ok()?;
    Release::parse(&String::from_utf8_lossy(&said.stdout)).map(|Release(year, month)| (year, month))
}
