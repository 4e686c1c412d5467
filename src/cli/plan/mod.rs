//! `sstage plan`: answers "should I stage this?".

mod advice;

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::Global;
use super::copy::limited;
use super::selection::Selection;
use advice::{Advice, Adviser};
use sstage_base::message::{Result, bytes, counted, shown};
use sstage_base::{message, stored};
use sstage_files::copy::{self, Forecast, Source};
use sstage_site::config::ScratchConfig;
use sstage_site::image::MANY_FILES;
use sstage_site::volume::MountTable;
use sstage_state::Dir;

/// Estimate the size of a source and the time to stage it, and suggest the job option to use
///
/// Example: sstage plan /datasets/set
#[derive(clap::Args)]
pub struct Args {
    /// Files, directories, URLs or quoted globs
    #[arg(value_name = "SRC", required = true)]
    sources: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Plan {
    sources: Vec<Part>,
    total: Need,
    /// The value for sbatch's `--tmp`.
    tmp: String,
    /// `None` on a machine without a scratch root of its own.
    scratch: Option<Room>,
    advice: Advice,
}

#[derive(Serialize)]
struct Part {
    #[serde(with = "stored::path")]
    path: PathBuf,
    #[serde(flatten)]
    need: Need,
    /// The number of files costs more time than their size.
    pack: bool,
    #[serde(skip)]
    is_glob: bool,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Need {
    files: u64,
    bytes: u64,
    inodes: u64,
    disk_bytes: u64,
    /// The counts were scaled up from a sample.
    estimated: bool,
    seconds: f64,
}

#[derive(Serialize)]
struct Room {
    #[serde(with = "stored::path")]
    root: PathBuf,
    /// Without the site's reserve.
    free_bytes: u64,
    /// Without the reserve, and within the site's limit for one job.
    free_inodes: u64,
    fits: bool,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    let mut sources = Vec::new();
    for path in &args.sources {
        let (source, options) = args.selection.open(path, &config)?;
        let forecast = copy::forecast(&source, &options, &limited(&config, &source.path)?)?;
        sources.push(Part::new(source, &forecast));
    }
    let total = sources.iter().fold(Need::default(), |sum, part| sum.plus(part.need));
    let scratch = Room::for_need(total, &config.scratch)?;
    let advice =
        Adviser::new(&config, &args.selection, scratch.as_ref(), total).advise(&sources)?;
    let plan = Plan { sources, total, tmp: tmp_option(total.disk_bytes), scratch, advice };
    let text = if args.json { message::json(&plan) } else { plan.to_string() };
    super::print(&text);
    Ok(ExitCode::SUCCESS)
}

impl Part {
    fn new(source: Source, forecast: &Forecast) -> Self {
        let &Forecast { totals, is_exact, seconds_for_files, seconds_for_bytes } = forecast;
        let copy::Totals { files, bytes, inodes, disk_bytes, .. } = totals;
        let seconds = ((seconds_for_files + seconds_for_bytes) * 1000.0).round() / 1000.0;
        let need = Need { files, bytes, inodes, disk_bytes, estimated: !is_exact, seconds };
        let pack = !source.extract && files >= MANY_FILES && seconds_for_files > seconds_for_bytes;
        Self { path: source.path, need, pack, is_glob: source.glob }
    }
}

impl Need {
    fn plus(self, other: Self) -> Self {
        Self {
            files: self.files.saturating_add(other.files),
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes.saturating_add(other.inodes),
            disk_bytes: self.disk_bytes.saturating_add(other.disk_bytes),
            estimated: self.estimated || other.estimated,
            seconds: self.seconds + other.seconds,
        }
    }
}

impl Room {
    fn for_need(need: Need, scratch: &ScratchConfig) -> Result<Option<Self>> {
        let mounts = MountTable::read()?;
        let root = mounts.resolve_local_links(&scratch.root);
        if !mounts.holding(&root).is_some_and(|mount| mount.is_local()) || !root.is_dir() {
            return Ok(None);
        }
        let free = sstage_node::Scratch::free_in(&Dir::open(&root)?, scratch.reserve)?;
        let (free_bytes, free_inodes) = (free.bytes, free.inodes.min(scratch.max_files));
        let fits = need.disk_bytes <= free_bytes && need.inodes <= free_inodes;
        Ok(Some(Self { root: scratch.root.to_path_buf(), free_bytes, free_inodes, fits }))
    }
}

/// A tenth more than the data, for the file system's own records, in a unit that Slurm takes.
fn tmp_option(disk_bytes: u64) -> String {
    match disk_bytes.saturating_add(disk_bytes / 10).div_ceil(1 << 20).max(1) {
        mebibytes @ ..10_240 => format!("{mebibytes}M"),
        mebibytes => format!("{}G", mebibytes.div_ceil(1024)),
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let about = if self.estimated { "about " } else { "" };
        let time =
            humantime::format_duration(Duration::from_secs(self.seconds.ceil().max(1.0) as u64));
        let (files, size) = (counted(self.files, "file"), bytes(self.bytes));
        write!(f, "{about}{files}, {size}, about {time} to read")
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for part in &self.sources {
            writeln!(f, "{}: {}", shown(&part.path), part.need)?;
        }
        if self.sources.len() > 1 {
            writeln!(f, "total: {}", self.total)?;
        }
        write!(f, "room: {} on disk; ", bytes(self.total.disk_bytes))?;
        match &self.scratch {
            None => writeln!(f, "this machine has no scratch to compare it with")?,
            Some(Room { root, free_bytes, free_inodes, fits: false })
                if self.total.disk_bytes <= *free_bytes =>
            {
                let files = counted(*free_inodes, "file");
                writeln!(
                    f,
                    "does not fit {} here, which takes {files} and directories",
                    shown(root)
                )?;
            }
            Some(Room { root, free_bytes, fits, .. }) => {
                let verdict = if *fits { "fits" } else { "does not fit" };
                writeln!(
                    f,
                    "{verdict} {} here, which has {} free",
                    shown(root),
                    bytes(*free_bytes)
                )?;
            }
        }
        let share = tmp_option(self.advice.disk_bytes_a_node);
        write!(f, "ask for: --tmp={share}, plus what the job writes")?;
        if self.total.bytes / 5 * 4 > self.total.disk_bytes {
            let whole = tmp_option(self.total.bytes);
            write!(
                f,
                "\nhint: it takes less room than its size; if that is because its storage compresses it, ask for --tmp={whole}"
            )?;
        }
        write!(f, "\n{}", self.advice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tmp_option_rounds_up_and_leaves_a_margin() {
        assert_eq!([0, 100 << 20, 100 << 30].map(tmp_option), ["1M", "110M", "110G"]);
    }

    #[test]
    fn packing_is_advised_when_many_files_cost_more_than_their_bytes() {
        let advises = |files, seconds_for_files, extract| {
            let mut totals = copy::Totals::default();
            totals.files = files;
            let forecast =
                Forecast { totals, is_exact: true, seconds_for_files, seconds_for_bytes: 5.0 };
            Part::new(Source::named("set".into(), extract), &forecast).pack
        };
        assert!(advises(50_000, 9.0, false));
        assert!(!advises(50_000, 1.0, false));
        assert!(!advises(50, 9.0, false));
        assert!(!advises(50_000, 9.0, true));
    }
}
