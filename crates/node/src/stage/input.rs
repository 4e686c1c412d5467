//! One source of a copy: where it really is, how big it is, and how to read it.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::locate::{Locate, Location};
use crate::access::{Access, revision_file};
use crate::cache::{DirSums, Fingerprint, Inspection, Overlap, Overlaps, Reuse, Spare};
use crate::transfer::{JobLimits, Transfer, limits_of, one_for_each};
use sstage_base::amount::{Amount, Space};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Bytes;
use sstage_files::copy::listed::Stat;
use sstage_files::copy::{self, Excludes, FileStat, Hooks, Options, Seen, Share, Source, Totals};
use sstage_files::walk::lock;
use sstage_site::config::{Kind, Volume};
use sstage_site::image::ImageFormat;
use sstage_site::request::Item;
use sstage_site::volume::MountTable;
use sstage_state::Dir;
use sstage_sys::{Descriptor, Owner, path_of};
use sstage_worker::{VolumeLimits, Work, WorkerContext};

#[derive(Clone, Serialize, Deserialize)]
pub struct Input {
    pub item: Item,
    pub location: Location,
    pub wants_cache: bool,
    pub is_dataset: bool,
    pub is_immutable: bool,
    pub limits: Option<VolumeLimits>,
    /// Its number among the sources that the job's nodes pass among themselves.
    pub exchanged: Option<usize>,
    /// A file with this node's [`Share`], once a `split` source is divided.
    pub share: Option<Descriptor>,
    /// What it is, if it is to be mounted.
    pub format: Option<ImageFormat>,
    /// An image whose copy the kernel may mount. That is read from this very file, and from no other node.
    pub trusted_image: Option<Descriptor>,
    /// Of a DEST that is resumed: the paths below it that stay there.
    pub left_out: Vec<Bytes>,
    /// If the source is a URL.
    pub access: Option<Access>,
    /// An empty file, in which a survey for the cache leaves its [`DirSums`].
    pub dir_sums: Option<Descriptor>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub amount: Amount,
    pub space: Space,
    pub fingerprint: Fingerprint,
    pub is_public: bool,
    /// See [`version`].
    pub version: u64,
    /// The links whose content is copied, as they lead out of the tree.
    pub outside_links: u64,
}

/// What a worker tells of a finished copy.
#[derive(Serialize, Deserialize)]
pub struct Copied {
    pub amount: Amount,
    pub reused_bytes: u64,
    /// What the reused files take on the disk.
    pub linked: Space,
    pub from_source: u64,
    pub from_others: u64,
    /// What it took of scratch for archives that go when staging ends.
    pub packed: Space,
    /// See [`version`].
    pub version: u64,
    pub warnings: Vec<Problem>,
}

impl Input {
    /// Looks for all `sources`, which lie on one volume, and gives the outcome for each.
    pub fn locate(
        transfer: &mut Transfer,
        owner: &Owner,
        sources: Vec<(Item, Option<Access>)>,
        mounts: &MountTable,
    ) -> Result<Vec<Result<Self>>> {
        let config = &transfer.node.config;
        let named = sources.first().and_then(|(item, _)| {
            config.volume_of(&mounts.resolve_local_links(item.source.as_ref()), mounts)
        });
        let limits = named.and_then(limits_of);
        let work = Locate { sources: sources.clone(), limits, config: config.clone() };
        let locations = one_for_each(transfer.run(owner, work)?, sources.len())?;
        let inputs = sources.into_iter().zip(locations).map(|((item, access), location)| {
            let location = location?;
            // A link may lead off the volume, to what is not immutable.
            let volume =
                config.volume_of(&location.real, mounts).or(named.filter(|named| !named.immutable));
            Self::new(item, access, location, volume)
        });
        Ok(inputs.collect())
    }

    fn new(
        mut item: Item,
        mut access: Option<Access>,
        location: Location,
        volume: Option<&Volume>,
    ) -> Result<Self> {
        if let Some(Access { opening, .. }) = &mut access {
            opening.url.is_prefix |= location.is_dir;
        }
        // With a DEST of its own, a directory such as `run[1]` is no glob.
        item.glob &= location.is_pattern || item.dest.is_top();
        item.settle_dest(location.is_dir)?;
        if item.split.is_some() && !item.glob && (item.extract || !location.is_dir) {
            return Err(Problem::new(format!(
                "`split` shares out whole files, and {} is only one",
                shown(&*item.source)
            ))
            .hint("name a directory or a glob, or leave `split` out"));
        }
        let is = |test: fn(&Volume) -> bool| volume.is_some_and(test);
        Ok(Self {
            wants_cache: item.cache.unwrap_or(is(|volume| volume.cache)),
            is_dataset: is(|volume| volume.kind == Kind::Dataset),
            is_immutable: is(|volume| volume.immutable),
            limits: volume.and_then(limits_of),
            exchanged: None,
            share: None,
            format: None,
            trusted_image: None,
            left_out: Vec::new(),
            dir_sums: None,
            access,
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
        Ok(Self::measure_all([self], transfer, owner, for_cache)?.remove(0))
    }

    /// As [`Input::measure`], for one source or for several that [`Input::goes_with`] each other.
    pub fn measure_all<'a>(
        inputs: impl IntoIterator<Item = &'a Self>,
        transfer: &mut Transfer,
        owner: &Owner,
        for_cache: bool,
    ) -> Result<Vec<Measurement>> {
        let limits = transfer.reservation.limits();
        let work = |input: &Self| Measure { input: input.clone(), for_cache, limits };
        transfer.run_batch(owner, inputs.into_iter().map(work).collect())
    }

    /// Whether one worker may read both side by side. Each must be a small file that needs only
    /// a private copy, as any other source has use for all of a worker's threads.
    pub fn goes_with(&self, other: &Self) -> bool {
        let is_plain = |input: &Self| {
            let Item { extract, mount, glob, .. } = input.item;
            input.location.is_small_file
                && !(extract || mount || glob || input.wants_cache || input.is_common())
        };
        is_plain(self) && is_plain(other) && self.limits == other.limits
    }

    /// It stands for the whole of an immutable source.
    pub fn immutable_stamp(&self) -> Option<Fingerprint> {
        self.location.stamp.filter(|_| self.is_immutable)
    }

    /// Whether the job's nodes must agree on it.
    pub fn is_common(&self) -> bool {
        self.exchanged.is_some() || self.item.split.is_some() || self.location.commit.is_some()
    }

    /// Makes a revision on the Hub stand for `commit`, also in the job's later steps.
    pub fn pin(&mut self, commit: &str, transfer: &Transfer) -> Result<()> {
        let Some(Access { opening, .. }) = &mut self.access else { return Ok(()) };
        let commit = format!("{commit:.64}");
        transfer.job.dir.replace(&revision_file(&opening.url), &commit)?;
        (opening.commit, self.location.commit) = (Some(commit.clone()), Some(commit));
        Ok(())
    }

    pub fn reading(&self) -> String {
        format!("reading {}", shown(&*self.item.source))
    }

    /// The cache and the exchange go by the real path, since a link could be turned meanwhile.
    pub fn source(&self, for_cache: bool) -> Source {
        if let Some(image) = &self.trusted_image {
            return Source::plain(path_of(image));
        }
        let mut source = Source::plain(if for_cache || self.exchanged.is_some() {
            self.location.real.as_os_str()
        } else {
            &self.item.source
        });
        (source.glob, source.extract) = (self.item.glob, self.item.extract);
        source
    }

    /// Puts the source's name where a problem has the path of its descriptor.
    fn named<T>(&self, result: Result<T>) -> Result<T> {
        let Some(path) = self.trusted_image.as_ref().map(path_of) else { return result };
        result.map_err(|problem| {
            let cause = problem
                .cause
                .replace(&*path.to_string_lossy(), &shown(&*self.item.source).to_string());
            problem.reworded(cause)
        })
    }

    pub fn options(&self) -> Result<Options> {
        let patterns: Vec<_> = self.item.exclude.iter().map(|pattern| &pattern.0).collect();
        let mut options = Options::default();
        options.exclude = Excludes::new(&patterns)?
            .and_paths(self.left_out.iter().map(|path| path.0.clone().into()));
        options.parent_label = "scratch".into();
        options.store = self.access.as_ref().map(Access::open).transpose()?;
        (options.may_be_missing, options.follow) = (self.item.resume, self.item.follow);
        (options.subdirs, options.nested) = (self.item.subdirs, self.item.nested);
        options.archive_name = self.item.archive_name(&self.location.real).map(Into::into);
        if let Some(file) = &self.share {
            let mut bytes = vec![0; file.metadata().doing("read the share")?.len() as usize];
            file.read_exact_at(&mut bytes, 0).doing("read the share")?;
            options.share = Some(Share::from_bytes(&self.source(false), &bytes));
        }
        Ok(options)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measure {
    pub input: Input,
    pub for_cache: bool,
    pub limits: JobLimits,
}

pub type Visit<'a> = &'a (dyn Fn(&Seen) -> Result<()> + Sync);

impl Measure {
    /// `survey` shows each entry of the source to the visitor.
    pub fn by(
        &self,
        context: &WorkerContext,
        survey: impl FnOnce(&Source, &Options, Visit) -> Result<Totals>,
    ) -> Result<Measurement> {
        let (Self { input, for_cache, limits }, inspection) = (self, Inspection::default());
        let (sum, outside_links) = (AtomicU64::new(0), AtomicU64::new(0));
        let dir_sums = Mutex::new(DirSums::default());
        context.use_volume(input.limits.as_ref());
        let mut options = input.options()?;
        options.proves_access = *for_cache;
        let totals = survey(&input.source(*for_cache), &options, &|seen| {
            limits.check(Space { bytes: 0, inodes: context.note_file() })?;
            outside_links.fetch_add(seen.leaves_tree.into(), Relaxed);
            sum.fetch_add(version(&input.item, seen.path, seen.stat), Relaxed);
            if *for_cache {
                let (source, stable) = (Path::new(&*input.item.source), input.location.stable);
                let entry = inspection.see(seen, source, stable, context.as_user)?;
                if input.dir_sums.is_some() {
                    let FileStat { st_size, st_nlink, .. } = *seen.stat;
                    lock(&dir_sums).add(seen.path, entry, st_size as u64, st_nlink > 1);
                }
            }
            Ok(())
        });
        let totals = input.named(totals)?;
        input.dir_sums.iter().for_each(|file| lock(&dir_sums).write(file));
        let (fingerprint, is_public) = inspection.finish();
        Ok(Measurement {
            amount: Amount { files: totals.files, bytes: totals.bytes },
            space: Space { bytes: totals.disk_bytes, inodes: totals.inodes },
            fingerprint,
            is_public,
            version: sum.into_inner(),
            outside_links: outside_links.into_inner(),
        })
    }
}

/// Summed over a source, it is equal on nodes that have the same version of each file.
fn version(item: &Item, path: &Path, stat: &FileStat) -> u64 {
    let is_file = stat.st_mode & libc::S_IFMT == libc::S_IFREG;
    if is_file {
        Stat::from(stat).version(if item.extract { Path::new("") } else { path })
    } else {
        0
    }
}

impl Work for Measure {
    type Output = Measurement;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, context: &WorkerContext) -> Result<Measurement> {
        self.by(context, |source, options, visit| {
            copy::survey(source, options, &context.control, visit)
        })
    }
}

/// Makes the copy at `name` in `dir`.
#[derive(Clone, Serialize, Deserialize)]
pub struct CopyIn {
    pub input: Input,
    pub dir: Dir,
    pub name: String,
    /// For a version in the cache: the earlier ones, whose unchanged files it links.
    pub earlier: Option<Vec<Dir>>,
    /// One of those, out of which it may move whole directories.
    pub spare: Option<Spare>,
    pub overlaps: Vec<Overlap>,
}

impl CopyIn {
    pub fn with_hooks<T>(
        &self,
        context: &WorkerContext,
        copy: impl FnOnce(&dyn Hooks) -> Result<T>,
    ) -> Result<T> {
        let (source, stable) = (self.input.source(true), self.input.location.stable);
        let overlaps = Overlaps::new(&self.overlaps, &source, stable, &context.control);
        let (earlier, spare) = (self.earlier.as_deref(), self.spare.as_ref());
        copy(&Reuse::new(&self.dir, earlier, spare, overlaps, stable, context)?)
    }
}

impl Work for CopyIn {
    type Output = Copied;
    const FILLS_SCRATCH: bool = true;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, context: &WorkerContext) -> Result<Copied> {
        let (Self { input, dir, name, earlier, .. }, control) = (&self, &context.control);
        context.use_volume(input.limits.as_ref());
        let (source, options) = (input.source(earlier.is_some()), input.options()?);
        self.with_hooks(context, |hooks| {
            let hooks = Summing { hooks, item: &input.item, version: 0.into() };
            let copy::Report {
                files,
                bytes,
                reused_bytes,
                repeated_bytes,
                linked,
                packed,
                warnings,
                ..
            } = input.named(copy::run(
                &source,
                dir.as_fd(),
                name.as_ref(),
                &options,
                control,
                &hooks,
            ))?;
            // The report counts an archive's members, and the control a whole batch of files.
            let whole = if input.item.extract { control.progress().bytes } else { bytes };
            Ok(Copied {
                amount: Amount { files, bytes },
                reused_bytes,
                linked,
                from_source: whole.saturating_sub(reused_bytes + repeated_bytes),
                from_others: 0,
                packed,
                version: hooks.version.into_inner(),
                warnings,
            })
        })
    }
}

struct Summing<'a> {
    hooks: &'a dyn Hooks,
    item: &'a Item,
    version: AtomicU64,
}

impl Hooks for Summing<'_> {
    fn admit(&self, disk_bytes: u64, inodes: u64) -> Result<()> {
        self.hooks.admit(disk_bytes, inodes)
    }

    fn reuses(&self) -> bool {
        self.hooks.reuses()
    }

    fn earlier_copy(&self, path: &Path, stat: &FileStat) -> Option<BorrowedFd<'_>> {
        self.hooks.earlier_copy(path, stat)
    }

    fn local_copy(&self, path: &Path, stat: &FileStat) -> Option<copy::LocalCopy> {
        self.hooks.local_copy(path, stat)
    }

    fn spare_directory(&self, path: &Path) -> Option<copy::SpareDirectory<'_>> {
        self.hooks.spare_directory(path)
    }

    fn moved(&self, path: &Path) {
        self.hooks.moved(path);
    }

    fn copied(&self, path: &Path, stat: &FileStat) {
        self.version.fetch_add(version(self.item, path, stat), Relaxed);
        self.hooks.copied(path, stat);
    }
}
