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
use sstage_base::url::{Scheme, Url, is_url, refuse_lost_slash};
use sstage_files::copy::remote::{self, Located};
use sstage_files::copy::{self, Control, Excludes, Options, Source};
use sstage_files::objects::{Opening, Store};
use sstage_site::config::Config;
use sstage_site::request::names_a_directory;
use sstage_site::url_access::own_groups;
use sstage_site::volume::MountTable;

/// Copy a file, a directory or a URL in parallel; DEST becomes the copy of SRC
///
/// Example: sstage copy /datasets/set $SSTAGE_DIR/set
#[derive(clap::Args)]
pub struct Args {
    /// The file, directory or URL to copy, or a quoted glob whose matches land inside DEST
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The copy's path or URL. An existing directory is added to; end DEST in / to put a file inside
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// Unpack SRC, an archive, into DEST
    #[arg(long)]
    extract: bool,
    #[command(flatten)]
    layout: Layout,
    /// Copy what absolute symbolic links point to, not the links, as a DVC store needs
    #[arg(long, conflicts_with = "extract")]
    follow: bool,
    /// Leave out names that match, such as '*.tmp'; a GLOB with a / matches paths below SRC
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<OsString>,
}

// Where the members of archives go. A doc comment would become the help of each command.
#[derive(clap::Args)]
pub(super) struct Layout {
    /// Unpack each archive into a directory of its own: a.tar into a/
    #[arg(long)]
    pub subdirs: bool,
    /// Also unpack the archives inside an archive, each into a directory named after it
    #[arg(long)]
    pub nested: bool,
}

impl Layout {
    pub fn apply(&self, source: &Source, options: &mut Options) -> Result<()> {
        (options.subdirs, options.nested) = (self.subdirs, self.nested);
        if source.extract || !(self.subdirs || self.nested) {
            return Ok(());
        }
        let flag = if self.subdirs { "--subdirs" } else { "--nested" };
        Err(Problem::new(format!("{flag} is for archives that are unpacked")).hint("add --extract"))
    }
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let (config, mut options) = (global.config()?, Options::default());
    (options.exclude, options.follow) = (Excludes::new(&args.exclude)?, args.follow);
    let source = source_of(args.source, args.extract, &config, &mut options)?;
    args.layout.apply(&source, &mut options)?;
    if let Some(mut url) = url_of(&args.destination)? {
        // A file lands inside a prefix that is there, as it does inside a directory.
        if !url.is_prefix && url.is_writable() && source.path.is_file() {
            let located = remote::locate(&open_store(url.clone(), &config)?, false);
            url.is_prefix = matches!(located, Ok((Located::Prefix, _)));
        }
        return upload(&source, &options, url, &config, "copied").map(|()| ExitCode::SUCCESS);
    }
    let control = limited(&config, &source.path)?;
    let (parent, name, merge) = locate(&path_of_copy(&source, &options, args.destination)?)?;
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let parent_fd = open(&Path::new(".").join(&parent), flags, Mode::empty())
        .on("write into", &parent)
        .map_err(|problem| problem.hint("make that directory first, or choose another DEST"))?;
    (options.merge, options.parent_label) = (merge, parent);

    let progress = CopyProgress::new("copying", &source, &options, &control);
    let report = progress
        .during(|| copy::run(&source, parent_fd.as_fd(), &name, &options, &control, &()))?;
    progress.conclude("copied", &report);
    Ok(ExitCode::SUCCESS)
}

/// As [`Url::of`], but a URL that has lost a slash is not taken for a path.
pub(super) fn url_of(path: &Path) -> Result<Option<Url>> {
    if path.iter().next().is_some_and(|first| !Path::new(first).exists()) {
        refuse_lost_slash(path.as_os_str().as_encoded_bytes())?;
    }
    Url::of(path)
}

fn open_store(url: Url, config: &Config) -> Result<Store> {
    Store::open(Opening::new(url, config.objects.instance_credentials), None)
}

/// If `path` is a URL, `options` gets its store.
pub(super) fn source_of(
    path: PathBuf,
    extract: bool,
    config: &Config,
    options: &mut Options,
) -> Result<Source> {
    let Some(url) = url_of(&path)? else { return Ok(Source::named(path, extract)) };
    // Its path is for messages, so it has no query.
    let source = Source::named(url.to_string().into(), extract);
    options.store = Some(open_store(url, config)?);
    Ok(source)
}

/// The name of the one file that `source` is.
pub(super) fn file_name(source: &Source, options: &Options) -> Result<Option<OsString>> {
    Ok(match &options.store {
        _ if source.glob => None,
        Some(store) if store.url().is_prefix && store.url().scheme != Scheme::Http => None,
        Some(store) => match remote::locate(store, false)?.0 {
            Located::Object(_) => {
                Some(store.url().last_name().unwrap_or("index.html".into()).into())
            }
            Located::Prefix => None,
        },
        None => source.path.file_name().filter(|_| source.path.is_file()).map(Into::into),
    })
}

/// `verb` is for the last line.
pub(super) fn upload(
    source: &Source,
    options: &Options,
    url: Url,
    config: &Config,
    verb: &str,
) -> Result<()> {
    config.require_writable(&url, &own_groups())?;
    if options.store.is_some() || source.extract {
        return Err(Problem::new("only files, as they are, can be copied to a URL")
            .hint("copy or unpack SRC to a directory first"));
    }
    let (control, store) = (limited(config, url.to_string().as_ref())?, open_store(url, config)?);
    let progress = CopyProgress::new("copying", source, options, &control);
    progress
        .conclude(verb, &progress.during(|| remote::upload(source, &store, options, &control))?);
    Ok(())
}

/// A control that keeps to the limits of the source's volume.
pub(super) fn limited(config: &Config, source: &Path) -> Result<Control> {
    let volume = if is_url(source) {
        config.volume_of_url(source)
    } else {
        let absolute = std::path::absolute(source).on("read", source)?;
        let resolved = absolute.ancestors().find_map(|path| path.canonicalize().ok());
        config.volume_of(&resolved.unwrap_or(absolute), &MountTable::read()?)
    };
    Ok(volume
        .map(|volume| Control::limited(volume.max_requests, volume.bandwidth()))
        .unwrap_or_default())
}

/// A file lands inside a DEST that is a directory, or whose final slash says that it should be.
fn path_of_copy(source: &Source, options: &Options, destination: PathBuf) -> Result<PathBuf> {
    let may_land_inside =
        !source.extract && (names_a_directory(destination.as_os_str()) || destination.is_dir());
    let Some(name) = may_land_inside.then(|| file_name(source, options)).transpose()?.flatten()
    else {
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
