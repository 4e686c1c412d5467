//! `sstage prune`

use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use nix::unistd::geteuid;

use super::Global;
use sstage_base::message::{self, Context, Problem, Result, bytes, counted, quoted, shown};
use sstage_prune::{Fate, KeepRules, LiveJobQuery, PruneOptions, PruneReport};
use sstage_site::config::Config;
use sstage_site::config::SavePattern;
use sstage_site::config::prune::DEFAULT_KEEP;
use sstage_sys::logging;

/// Move old checkpoints to the trash, and keep those that matter
///
/// A save is one checkpoint, and a series is the saves in one directory whose names differ only in
/// their numbers. `sstage restore` brings a pruned save back.
///
/// Example: sstage prune runs/gpt --keep 2 --dry-run
#[derive(clap::Args)]
pub struct Args {
    /// Prune every series of saves in and beneath this directory
    #[arg(required_unless_present = "policy")]
    dir: Option<PathBuf>,
    /// Keep the newest N whole saves of each series
    #[arg(long, value_name = "N", default_value_t = DEFAULT_KEEP, value_parser = keep)]
    keep: NonZeroU32,
    /// Also keep each save whose number is a multiple of N
    #[arg(long, value_name = "N")]
    every: Option<NonZeroU64>,
    #[arg(long = "pattern", value_name = "SHAPE", help = pattern_help())]
    patterns: Vec<SavePattern>,
    /// Also prune Lightning, NeMo and timm saves, of which an old one may be the best
    #[arg(long)]
    ranked: bool,
    /// Leave alone any run that was written to within this time, such as 2h
    #[arg(long, value_name = "TIME", value_parser = age)]
    min_age: Option<Duration>,
    /// Do not ask Slurm whether a queued or running job still uses the saves
    #[arg(long)]
    ignore_jobs: bool,
    /// Apply the site's policies and empty expired trash; as root, for every user
    #[arg(long, conflicts_with_all =
        ["dir", "keep", "every", "patterns", "ranked", "min_age", "ignore_jobs"])]
    policy: bool,
    /// Change nothing, and print each save with its size, its fate and the reason
    #[arg(long)]
    dry_run: bool,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

/// clap prints `{n}` as a line break, unless a style stands inside it.
fn pattern_help() -> String {
    let style = clap::builder::styling::Style::new().italic();
    format!(
        "Also prune names of this shape, where {{{style}n{style:#}}} is the number and * is any text"
    )
}

fn keep(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "give a whole number, at least 1: the newest save always stays")
}

fn age(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&text.to_ascii_lowercase())
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    if !config.enabled && !args.dry_run {
        let off = Problem::new("nothing is pruned, as sstage is switched off here")
            .hint("an admin can set enabled = true in sstage.toml");
        // The timer's unit must not fail just because sstage is switched off.
        if args.policy {
            eprintln!("{}", off.as_warning());
            return Ok(ExitCode::SUCCESS);
        }
        return Err(off);
    }
    let job = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
    logging::init();
    logging::about(job.unwrap_or_default(), geteuid().as_raw());
    let mut report = match &args.dir {
        None => sstage_prune::policy::apply_all(&config, args.dry_run),
        Some(dir) => {
            let rules = KeepRules {
                every: args.every,
                patterns: args.patterns.clone(),
                ranked: args.ranked,
                min_age: args.min_age.unwrap_or_default(),
                ..KeepRules::keeping(args.keep)
            };
            let live = LiveJobQuery { own_job: job, siblings: None };
            let top = std::path::absolute(dir).on("open", dir)?;
            let options = PruneOptions::new(top, rules, (!args.ignore_jobs).then_some(live));
            sstage_prune::owners::prune(
                &PruneOptions { dry_run: args.dry_run, job, ..options },
                &config,
            )
        }
    };
    if args.policy && geteuid().is_root() {
        // A controller has no prolog or epilog of root's that would.
        sstage_node::metrics::write_textfile(&config);
    }
    report.plans.sort_by(|a, b| a.path.cmp(&b.path));
    if let Some(dir) = &args.dir {
        let advice = report.unknown_names(dir, |patterns| {
            let options = patterns.iter().map(|pattern| format!("--pattern {}", quoted(pattern)));
            format!("add {}", options.collect::<Vec<_>>().join(" "))
        });
        report.warnings.extend(advice);
    }
    let printed = print(&report, &args, &config);
    report.warnings.iter().for_each(|problem| eprintln!("{}", problem.as_warning()));
    report.errors.iter().for_each(|problem| eprintln!("{}", problem.as_error()));
    super::unless_pipe_closed(printed)?;
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(report: &PruneReport, args: &Args, config: &Config) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    if args.json {
        let listing = serde_json::json!({ "dry_run": args.dry_run, "runs": report.plans });
        return writeln!(out, "{}", message::json(&listing)).and_then(|()| out.flush());
    }
    for plan in &report.plans {
        // The timer's log lists only the saves that were removed.
        let saves = plan.saves.iter().filter(|save| match (args.dry_run, args.policy) {
            (true, _) => true,
            (false, true) => save.fate == Fate::Remove,
            (false, false) => save.bytes.is_some(),
        });
        let saves: Vec<_> = saves.map(|save| (shown(&save.name).to_string(), save)).collect();
        let Some(width) = saves.iter().map(|(name, _)| name.chars().count()).max() else {
            continue;
        };
        writeln!(out, "{}", shown(&plan.path))?;
        for (name, save) in saves {
            let fate = if save.fate == Fate::Keep { "keep" } else { "remove" };
            let size = save.bytes.map_or("-".into(), bytes);
            let reason = shown(&save.reason.to_string()).to_string();
            writeln!(out, "  {fate:6} {size:>10}  {name:width$}  {reason}", width = width.min(60))?;
        }
    }
    let (count, total) = report.removed();
    let (what, grace) =
        (format!("{} ({})", counted(count, "save"), bytes(total)), config.prune.grace);
    match (args.dry_run, count == 0 || grace.0.is_zero()) {
        (true, _) => writeln!(out, "would remove {what}")?,
        (false, true) => writeln!(out, "deleted {what}")?,
        (false, false) => writeln!(
            out,
            "moved {what} to the trash, where `sstage restore` finds them for {grace}"
        )?,
    }
    out.flush()
}
