//! `sstage pack`: makes an image for the flag `mount`. The format's own program lays it out, from a
//! tar that the copy engine's readers feed to it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::BufWriter;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use nix::errno::Errno;

use super::Global;
use super::copy::{Layout, file_name, limited, source_of, upload, url_of};
use super::progress::CopyProgress;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::copy::{self, Control, Excludes, Options, Report, Seen, Source, listed};
use sstage_files::remove;
use sstage_site::image::{ImageFormat, how_to_mount};
use sstage_site::url_access::own_groups;
use sstage_slurm::short_host_name;
use sstage_sys::command;

/// Pack a directory into one image, which a job stages and mounts with the flag `mount`
///
/// Example: run `sstage pack /datasets/set set.sqsh` once, and then give jobs
/// --stage-to-scratch=set.sqsh::mount
#[derive(clap::Args)]
pub struct Args {
    /// A directory, an archive, a URL of either, or a quoted glob whose matches land in the top of the image
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The path or URL of the image to make or replace; its ending, .sqsh or .erofs, picks the format
    #[arg(value_name = "IMAGE")]
    image: PathBuf,
    /// Pack the members of the archives that the glob matches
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

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let format =
        ImageFormat::of_name(&args.image).filter(|_| !args.image.is_dir()).ok_or_else(|| {
            Problem::new(format!("{} is not the name of an image", shown(&args.image)))
                .hint("name a file that ends in .sqsh or .erofs")
        })?;
    let (config, mut options) = (global.config()?, Options::default());
    let mut source = source_of(args.source, args.extract, &config, &mut options)?;
    source.extract |= file_name(&source, &options)?.is_some();
    args.layout.apply(&source, &mut options)?;
    // The format's program needs a file, so an image for a bucket is made in TMPDIR.
    let url = url_of(&args.image)?;
    url.iter().try_for_each(|url| config.require_writable(url, &own_groups()))?;
    let made_here = url.as_ref().map(|_| Unpacked::new()).transpose()?;
    let image = made_here.as_ref().map_or(args.image.clone(), |dir| dir.0.path().join("image"));
    (options.exclude, options.follow) = (Excludes::new(&args.exclude)?, args.follow);
    options.parent_label = "$TMPDIR".into();
    let (partial, control) = (Partial::begin(&image)?, limited(&config, &source.path)?);
    let progress = CopyProgress::new("packing", &source, &options, &control);
    let report = match source.extract {
        false => progress.during(|| pack(&source, &options, &control, format, &partial))?,
        true => {
            let unpacked = Unpacked::new()?;
            let (place, name) =
                (File::open(unpacked.0.path()).on("open", unpacked.0.path())?, "members");
            let warnings = progress
                .during(|| {
                    copy::run(&source, place.as_fd(), name.as_ref(), &options, &control, &())
                })?
                .warnings;
            let (tree, options, control) =
                (Source::plain(unpacked.0.path().join(name)), confined(), Control::default());
            let mut report = CopyProgress::new("packing", &tree, &options, &control)
                .during(|| pack(&tree, &options, &control, format, &partial))?;
            report.warnings = warnings;
            report
        }
    };
    partial.finish(&source)?;
    progress.conclude("packed", &report);
    if let Some(url) = url {
        upload(&Source::plain(image), &Options::default(), url, &config, "uploaded")?;
    }
    eprintln!("hint: stage it with {}", how_to_mount(&args.image));
    Ok(ExitCode::SUCCESS)
}

/// An archive's links stay links, wherever they lead.
fn confined() -> Options {
    let mut options = Options::default();
    options.confined = true;
    options
}

fn pack(
    source: &Source,
    options: &Options,
    control: &Control,
    format: ImageFormat,
    partial: &Partial,
) -> Result<Report> {
    let mut words = format.pack_command().split(' ');
    let program = words.next().unwrap_or_default();
    let needs = format!("it needs {}", format.tools_package());
    let said = command::memory_file().doing("make a file in memory")?;
    let copy_of_said = || said.try_clone().doing("make a file in memory");
    let mut child = command::dependent(Command::new(program).args(words).arg(&partial.image))
        .stdin(Stdio::piped())
        .stdout(copy_of_said()?)
        .stderr(copy_of_said()?)
        .spawn()
        .on("run", program)
        .map_err(|problem| problem.hint(&needs))?;
    let write = |input| {
        let file = tempfile::tempfile().on("make a file in", std::env::temp_dir())?;
        let (listing, totals, warnings) =
            listed::list(source, options, control, file, &|seen| partial.refuse(seen))?;
        let mut report = listed::write_tar(
            &listing,
            totals.bytes,
            (options, control),
            BufWriter::with_capacity(256 << 10, input),
        )?;
        report.warnings = warnings;
        Ok(report)
    };
    let written: Result<Report> =
        child.stdin.take().map_or_else(|| Err(Errno::EPIPE).on("feed", program), write);
    let is_our_fault = written.as_ref().is_err_and(|problem| !problem.is(Errno::EPIPE));
    if is_our_fault {
        let _ = child.kill();
    }
    if child.wait().on("wait for", program)?.success() || is_our_fault {
        return written;
    }
    let said = command::contents(said).unwrap_or_default();
    let said = String::from_utf8_lossy(&said);
    let cause = said.lines().find(|line| !line.trim().is_empty()).unwrap_or("it was killed");
    Err(Problem::new(format!("{program} failed: {cause}"))
        .hint(format!("check the room for the image; {needs}")))
}

/// The image until it is whole. What a killed run left is removed by the next.
struct Partial {
    whole: PathBuf,
    dir: PathBuf,
    /// Its name is this run's alone, as not every file system has locks that other machines see.
    image: PathBuf,
    lock: Option<File>,
    /// The device and inode of the directory, and of an older image.
    own: Vec<(u64, u64)>,
}

impl Partial {
    fn begin(whole: &Path) -> Result<Self> {
        let mut dir = std::path::absolute(whole).on("write", whole)?.into_os_string();
        dir.push(".partial");
        let dir = PathBuf::from(dir);
        let made = fs::DirBuilder::new()
            .mode(0o700)
            .create(&dir)
            .or_else(|error| if dir.is_dir() { Ok(()) } else { Err(error) });
        let lock = made.and_then(|()| File::create(dir.join("lock"))).on("write", whole);
        let lock = lock
            .map_err(|problem| problem.hint("make its directory first, or choose another IMAGE"))?;
        if matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Err(Problem::new(format!("another `sstage pack` is making {}", shown(whole)))
                .hint("wait for it to end"));
        }
        let left = dir.read_dir().into_iter().flatten().flatten();
        for entry in
            left.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"image."))
        {
            let _ = fs::remove_file(entry.path());
        }
        let image =
            dir.join(format!("image.{}.{}", short_host_name().display(), std::process::id()));
        let own = [&dir, whole]
            .into_iter()
            .filter_map(|path| path.metadata().ok())
            .map(|found| (found.dev(), found.ino()))
            .collect();
        Ok(Self { whole: whole.into(), dir, image, lock: Some(lock), own })
    }

    fn refuse(&self, seen: &Seen) -> Result<()> {
        if !self.own.contains(&(seen.stat.st_dev, seen.stat.st_ino)) {
            return Ok(());
        }
        Err(Problem::new(format!(
            "{} lies in SRC, and would be packed into itself",
            shown(&self.whole)
        ))
        .hint("put it in another directory"))
    }

    /// It gets the access of the image that it replaces, or else no more readers than its source has.
    fn finish(self, source: &Source) -> Result<()> {
        let finish = || {
            let file = File::open(&self.image)?;
            let made = file.metadata()?.mode();
            let mode = match self.whole.metadata() {
                Ok(old) => chown(&self.image, None, Some(old.gid()))
                    .map_or(old.mode() & !0o070, |()| old.mode()),
                Err(_) => source.path.metadata().map_or(made, |top| made & (top.mode() | 0o600)),
            };
            // Buckets keep no modes.
            let _ = file.set_permissions(fs::Permissions::from_mode(mode & 0o666));
            file.sync_all().and_then(|()| fs::rename(&self.image, &self.whole))
        };
        finish().on("write", &self.whole)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        // NFS keeps a name for a deleted file while it is open.
        self.lock = None;
        let _ = [
            fs::remove_file(&self.image),
            fs::remove_file(self.dir.join("lock")),
            fs::remove_dir(&self.dir),
        ];
    }
}

/// Its directories may lack write bits, which the usual clean-up stumbles over.
struct Unpacked(tempfile::TempDir);

impl Unpacked {
    fn new() -> Result<Self> {
        tempfile::Builder::new()
            .prefix("sstage-pack-")
            .tempdir()
            .map(Self)
            .on("make a directory in", std::env::temp_dir())
    }
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        let _ = File::open(self.0.path()).map(|dir| remove::tree(dir.as_fd(), "members".as_ref()));
    }
}
