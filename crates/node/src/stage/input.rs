//! One source of a copy: where it really is, how big it is, and how to read it.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use crate::cache::{Fingerprint, Inspection, Stable};
use crate::transfer::{JobLimits, Transfer, limits_of};
use sstage_base::amount::{Amount, Space};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored;
use sstage_files::copy::{self, Excludes, Hooks, Options, Source};
use sstage_site::config::{self, Config, Kind, Volume};
use sstage_site::request::Item;
use sstage_site::volume::MountTable;
use sstage_state::Dir;
use sstage_sys::{Owner, Unprivileged};
use sstage_worker::{VolumeLimits, Work, WorkerContext};

#[derive(Clone, Serialize, Deserialize)]
pub struct Input {
    pub item: Item,
    pub location: Location,
    pub wants_cache: bool,
    pub is_dataset: bool,
    pub is_immutable: bool,
    limits: Option<VolumeLimits>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    /// With links resolved; in a glob, as far as its first wildcard.
    #[serde(with = "stored::path")]
    pub real: PathBuf,
    is_dir: bool,
    is_pattern: bool,
    /// Of the top alone, if the user may read it.
    pub stamp: Option<Fingerprint>,
    pub stable: Stable,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub amount: Amount,
    pub space: Space,
    pub fingerprint: Fingerprint,
    pub is_public: bool,
}

/// What a worker tells of a finished copy.
#[derive(Serialize, Deserialize)]
pub struct Copied {
    pub amount: Amount,
    pub reused_bytes: u64,
    pub warnings: Vec<Problem>,
}

impl Input {
    pub fn locate(
        transfer: &mut Transfer,
        owner: &Owner,
        mut item: Item,
        mounts: &MountTable,
    ) -> Result<Self> {
        let (config, source) = (&transfer.node.config, Path::new(&*item.source));
        let named = config.volume_of(&mounts.resolve_local_links(source), mounts);
        let work = Locate {
            item: item.clone(),
            limits: named.and_then(limits_of),
            config: config.clone(),
        };
        let location = transfer.run(owner, work)?;
        // With a DEST of its own, a directory such as `run[1]` is no glob.
        item.glob &= location.is_pattern || item.dest.is_top();
        item.settle_dest(location.is_dir)?;
        // A link may lead off the volume, to what is not immutable.
        let volume =
            config.volume_of(&location.real, mounts).or(named.filter(|named| !named.immutable));
        let is = |test: fn(&Volume) -> bool| volume.is_some_and(test);
        Ok(Self {
            wants_cache: item.cache.unwrap_or(is(|volume| volume.cache)),
            is_dataset: is(|volume| volume.kind == Kind::Dataset),
            is_immutable: is(|volume| volume.immutable),
            limits: volume.and_then(limits_of),
            item,
            location,
        })
    }

    /// Walks the source as `owner`. For the cache, that also proves that they may read all of it.
    pub fn measure(
        &self,
        transfer: &mut Transfer,
        owner: &Owner,
        for_cache: bool,
    ) -> Result<Measurement> {
        let limits = transfer.reservation.limits();
        transfer.run(owner, Measure { input: self.clone(), for_cache, limits })
    }

    pub fn reading(&self) -> String {
        format!("reading {}", shown(&*self.item.source))
    }

    /// Makes the copy at `name` in `dir`.
    pub fn copy(
        &self,
        for_cache: bool,
        dir: &Dir,
        name: &str,
        context: &WorkerContext,
        hooks: &dyn Hooks,
    ) -> Result<Copied> {
        context.use_volume(self.limits.as_ref());
        let (source, options) = (self.source(for_cache), self.options()?);
        let copy::Report { files, bytes, reused_bytes, warnings, .. } =
            copy::run(&source, dir.as_fd(), name.as_ref(), &options, &context.control, hooks)?;
        Ok(Copied { amount: Amount { files, bytes }, reused_bytes, warnings })
    }

    /// The cache goes by the real path, since the user could turn a link after it was checked.
    fn source(&self, for_cache: bool) -> Source {
        let mut source = Source::plain(if for_cache {
            self.location.real.as_os_str()
        } else {
            &self.item.source
        });
        (source.glob, source.extract) = (self.item.glob, self.item.extract);
        source
    }

    fn options(&self) -> Result<Options> {
        let patterns: Vec<_> = self.item.exclude.iter().map(|pattern| &pattern.0).collect();
        let mut options = Options::default();
        options.exclude = Excludes::new(&patterns)?;
        options.parent_label = "scratch".into();
        Ok(options)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Locate {
    item: Item,
    limits: Option<VolumeLimits>,
    #[serde(with = "config::as_text")]
    config: Config,
}

impl Work for Locate {
    type Output = Location;

    fn doing(&self) -> String {
        format!("looking for {}", shown(&*self.item.source))
    }

    fn run(self, context: &WorkerContext) -> Result<Location> {
        context.use_volume(self.limits.as_ref());
        locate(&self.item, &self.config, context.as_user)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Measure {
    input: Input,
    for_cache: bool,
    limits: JobLimits,
}

impl Work for Measure {
    type Output = Measurement;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, context: &WorkerContext) -> Result<Measurement> {
        let (Self { input, for_cache, limits }, inspection) = (self, Inspection::default());
        context.use_volume(input.limits.as_ref());
        let totals =
            copy::survey(&input.source(for_cache), &input.options()?, &context.control, &|seen| {
                limits.check(Space { bytes: 0, inodes: context.note_file() })?;
                match for_cache {
                    true => inspection.see(
                        seen,
                        Path::new(&*input.item.source),
                        input.location.stable,
                        context.as_user,
                    ),
                    false => Ok(()),
                }
            })?;
        let (fingerprint, is_public) = inspection.finish();
        Ok(Measurement {
            amount: Amount { files: totals.files, bytes: totals.bytes },
            space: Space { bytes: totals.disk_bytes, inodes: totals.inodes },
            fingerprint,
            is_public,
        })
    }
}

/// A private copy, made at `name` in the work directory.
#[derive(Serialize, Deserialize)]
pub struct CopyIn {
    pub input: Input,
    pub work_dir: Dir,
    pub name: String,
}

impl Work for CopyIn {
    type Output = Copied;
    const FILLS_SCRATCH: bool = true;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, context: &WorkerContext) -> Result<Copied> {
        self.input.copy(false, &self.work_dir, &self.name, context, context)
    }
}

fn locate(item: &Item, config: &Config, _: Unprivileged) -> Result<Location> {
    let source = Path::new(&*item.source);
    let missing = "check the path, and that you may read it on the compute nodes";
    let is_pattern = item.glob && Source::named(source.into(), false).glob;
    let (known, top) = if is_pattern || (item.glob && item.dest.is_top()) {
        let resolved =
            source.ancestors().skip(1).find_map(|above| Some((above, above.canonicalize().ok()?)));
        resolved.unwrap_or((source, source.into()))
    } else {
        (source, source.canonicalize().on("read", source).map_err(|problem| problem.hint(missing))?)
    };
    let stat =
        nix::sys::stat::stat(&top).on("read", source).map_err(|problem| problem.hint(missing))?;
    let is_dir = stat.st_mode & libc::S_IFMT == libc::S_IFDIR;
    let needed = if is_dir { AccessFlags::R_OK | AccessFlags::X_OK } else { AccessFlags::R_OK };
    let is_bucket = config.is_in_bucket(&top, &MountTable::read()?);
    let stable = if is_bucket { Stable::AsInBucket } else { Stable::All };
    let stamp =
        access(&top, needed).ok().map(|()| Fingerprint::of_entry("".as_ref(), &stat, stable));
    let rest = source.strip_prefix(known).unwrap_or(source);
    Ok(Location {
        real: top.components().chain(rest.components()).collect(),
        is_dir,
        is_pattern,
        stamp,
        stable,
    })
}
