//! `sstage copy`: the copy engine alone.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use super::Global;
use super::progress::CopyProgress;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::copy::{self, Control, Excludes, Options, Source};
use sstage_site::config::Config;
use sstage_site::request::names_a_directory;
use sstage_site::volume::MountTable;

/// Copy a file or a tree with the staging engine; DEST becomes the copy of SRC
#[derive(clap::Args)]
pub struct Args {
    /// The file or directory to copy, or a quoted glob whose matches land inside DEST
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The copy's path; a directory that is there is merged into, and a file lands inside DEST/
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// Unpack SRC, an archive, into DEST
    #[arg(long)]
    extract: bool,
    /// Leave out names that match, or with a / in GLOB, paths below SRC
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let source = Source::named(args.source, args.extract);
    let control = limited(&global.config()?, &source.path)?;
    let (parent, name, merge) = locate(&path_of_copy(&source, args.destination)?)?;
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let parent_fd = open(&Path::new(".").join(&parent), flags, Mode::empty())
        .on("write into", &parent)
        .map_err(|problem| problem.hint("make that directory first, or choose another DEST"))?;
    let exclude = Excludes::new(&args.exclude)?;
    let mut options = Options::default();
    (options.exclude, options.merge, options.parent_label) = (exclude, merge, parent);

    let progress = CopyProgress::new("copying", &source, &options, &control);
    let report = progress
        .during(|| copy::run(&source, parent_fd.as_fd(), &name, &options, &control, &()))?;
    for warning in &report.warnings {
        eprintln!("{}", warning.as_warning());
    }
    eprintln!("sstage: copied {}", progress.summary(report.files, report.bytes));
    Ok(ExitCode::SUCCESS)
}

/// A control that keeps to the limits of the source's volume.
pub(super) fn limited(config: &Config, source: &Path) -> Result<Control> {
    let absolute = std::path::absolute(source).on("read", source)?;
    let resolved = absolute.ancestors().find_map(|path| path.canonicalize().ok());
    let volume = config.volume_of(&resolved.unwrap_or(absolute), &MountTable::read()?);
    Ok(volume
        .map(|volume| Control::limited(volume.max_requests, volume.bandwidth()))
        .unwrap_or_default())
}

/// A file lands inside a DEST that is a directory, or whose final slash says that it should be.
fn path_of_copy(source: &Source, destination: PathBuf) -> Result<PathBuf> {
    let is_one_file = !source.glob && !source.extract && source.path.is_file();
    let Some(name) = source.path.file_name().filter(|_| is_one_file) else {
        return Ok(destination);
    };
    if names_a_directory(destination.as_os_str()) && !destination.is_dir() {
        let made = std::fs::create_dir(destination.components().as_path());
        made.on("make the directory", &destination)
            .map_err(|problem| problem.hint("make that directory first, or choose another DEST"))?;
    }
    Ok(if destination.is_dir() { destination.join(name) } else { destination })
}

/// The destination's directory, its name there, and whether it exists.
fn locate(destination: &Path) -> Result<(PathBuf, OsString, bool)> {
    let existing = destination.canonicalize().ok();
    if existing.as_ref().is_some_and(|path| !path.is_dir() && !path.is_file()) {
        let cause = format!("cannot replace {}: it is not a regular file", shown(destination));
        return Err(Problem::new(cause).hint("choose another DEST"));
    }
    let path = existing.as_deref().unwrap_or(destination);
    let name = path.file_name().unwrap_or(".".as_ref());
    Ok((path.parent().unwrap_or(path).into(), name.into(), existing.is_some()))
}
