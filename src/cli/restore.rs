//! `sstage restore`

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use nix::unistd::geteuid;

use super::unless_pipe_closed;
use sstage_base::JobId;
use sstage_base::message::{self, Context, Problem, Result, bytes, quoted, shown};
use sstage_prune::restore::{self, Trashed};
use sstage_prune::{PIN, owners};
use sstage_sys::{Unprivileged, logging};

/// List pruned checkpoints that are still in the trash, or bring one back
///
/// Example: `sstage restore runs/gpt` lists them, and `sstage restore runs/gpt checkpoint-20`
/// brings that one back
#[derive(clap::Args)]
pub struct Args {
    /// The directory that was pruned
    dir: PathBuf,
    /// The save to bring back, as the listing shows it
    name: Option<PathBuf>,
    /// Bring back all that the listing shows
    #[arg(long, conflicts_with = "name")]
    all: bool,
    /// Print the listing as JSON
    #[arg(long, conflicts_with_all = ["name", "all"])]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let dir = restore::locate(&args.dir)?;
    let as_user = match Unprivileged::already() {
        Some(as_user) => as_user,
        // Root acts as the directory's owner, who may be root.
        None => {
            let nearest = dir.ancestors().find_map(|dir| dir.metadata().ok());
            owners::look_up(nearest.map_or(0, |dir| dir.uid()))?.assume()?
        }
    };
    logging::init();
    logging::about(JobId(0), geteuid().as_raw());
    let mut warnings = Vec::new();
    let mut found = restore::list(&dir, &mut warnings, as_user)?;
    warnings.iter().for_each(|problem| eprintln!("{}", problem.as_warning()));
    if found.is_empty() {
        dir.metadata().on("open", &args.dir)?;
        if geteuid().is_root() {
            eprintln!(
                "hint: each user has their own trash: name a directory of theirs, or run this as them"
            );
        }
    }
    if args.name.is_none() && !args.all {
        return unless_pipe_closed(print(&found, &dir, args.json)).map(|()| ExitCode::SUCCESS);
    }
    // If two saves had the same path, the one that was pruned later is restored.
    found.reverse();
    found.dedup_by(|a, b| a.path == b.path);
    found.reverse();
    let chosen = match &args.name {
        Some(name) => vec![choose(&found, &dir, name)?],
        None => found.iter().collect(),
    };
    let mut code = ExitCode::SUCCESS;
    for trashed in &chosen {
        match trashed.restore(as_user) {
            Ok(()) => _ = writeln!(io::stdout(), "restored {}", shown(&trashed.path)),
            Err(problem) => {
                eprintln!("{}", problem.as_error());
                code = ExitCode::FAILURE;
            }
        }
    }
    if code == ExitCode::SUCCESS && !chosen.is_empty() {
        eprintln!("hint: the next prune will take it again, unless a file named {PIN} pins it");
    }
    Ok(code)
}

fn choose<'a>(found: &'a [Trashed], dir: &Path, name: &Path) -> Result<&'a Trashed> {
    let exact = found.iter().find(|trashed| trashed.path == dir.join(name));
    let ending: Vec<_> = found.iter().filter(|trashed| trashed.path.ends_with(name)).collect();
    let listing = format!("`sstage restore {}` lists what is there", quoted(dir));
    match (exact, &ending[..]) {
        (Some(only), _) | (None, &[only]) => Ok(only),
        (None, []) => {
            Err(Problem::new(format!("{} is not in the trash", shown(name))).hint(listing))
        }
        (None, [one, other, ..]) => {
            let [one, other] = [one, other].map(|trashed| shown(relative(trashed, dir)));
            let cause = format!("{} could be {one} or {other}", shown(name));
            Err(Problem::new(cause).hint("give the path from the listing"))
        }
    }
}

fn relative<'a>(trashed: &'a Trashed, dir: &Path) -> &'a Path {
    let within = trashed.path.strip_prefix(dir).ok().filter(|path| !path.as_os_str().is_empty());
    within.unwrap_or(Path::new("."))
}

fn print(found: &[Trashed], dir: &Path, json: bool) -> io::Result<()> {
    const LAST_PRINTABLE_SECOND: u64 = 253_402_300_799;
    let mut out = io::BufWriter::new(io::stdout().lock());
    if json {
        writeln!(out, "{}", message::json(&serde_json::json!({ "trash": found })))?;
    } else if found.is_empty() {
        writeln!(out, "nothing from {} is in the trash", shown(dir))?;
    }
    for trashed in found.iter().filter(|_| !json) {
        let time = UNIX_EPOCH + Duration::from_secs(trashed.trashed.min(LAST_PRINTABLE_SECOND));
        let (time, size) = (humantime::format_rfc3339_seconds(time), bytes(trashed.bytes));
        let (name, reason) = (shown(relative(trashed, dir)), shown(&trashed.reason));
        writeln!(out, "{time} {size:>10}  {name}  {reason}")?;
    }
    out.flush()
}
