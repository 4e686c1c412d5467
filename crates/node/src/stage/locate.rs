//! Looks at the top of each source, as the user.

use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use crate::access::Access;
use crate::cache::{Fingerprint, Stable};
use sstage_base::message::{Context, Problem, ProblemKind, Result, shown};
use sstage_base::stored;
use sstage_files::copy::remote::{self, Located};
use sstage_files::copy::{self, FileStat, Source};
use sstage_site::config::{self, Config};
use sstage_site::image::{HEAD_BYTES, ImageFormat};
use sstage_site::request::Item;
use sstage_site::volume::MountTable;
use sstage_sys::Unprivileged;
use sstage_worker::batch::{and_more, each};
use sstage_worker::{VolumeLimits, Work, WorkerContext};

const SMALL_FILE_BYTES: i64 = 4 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    /// With links resolved; in a glob, as far as its first wildcard.
    #[serde(with = "stored::path")]
    pub real: PathBuf,
    pub is_dir: bool,
    /// It is a regular file whose copy takes a few requests at most.
    #[serde(default)]
    pub is_small_file: bool,
    pub is_pattern: bool,
    /// Of the top alone, if the user may read it.
    pub stamp: Option<Fingerprint>,
    pub stable: Stable,
    /// The rest is for a URL. It can be read only whole, so nodes cannot share the work.
    pub is_stream: bool,
    /// What the Hub's revision stands for.
    pub commit: Option<String>,
    pub format: Option<ImageFormat>,
    pub warning: Option<Problem>,
}

/// The sources lie on one volume.
#[derive(Serialize, Deserialize)]
pub struct Locate {
    pub sources: Vec<(Item, Option<Access>)>,
    pub limits: Option<VolumeLimits>,
    #[serde(with = "config::as_text")]
    pub config: Config,
}

impl Work for Locate {
    /// Each has its own outcome, as an optional source may be missing.
    type Output = Vec<Result<Location>>;

    fn doing(&self) -> String {
        let first = self.sources.first().map(|(item, _)| shown(&*item.source).to_string());
        and_more(format!("looking for {}", first.unwrap_or_default()), self.sources.len())
    }

    fn run(self, context: &WorkerContext) -> Result<Self::Output> {
        context.use_volume(self.limits.as_ref());
        let found = each(&self.sources, |(item, access)| {
            let found = match access {
                Some(access) => locate_url(item, access).map(|location| (location, None)),
                None => locate_path(item, context).map(|(location, top)| (location, Some(top))),
            };
            match found {
                // A program of this worker's was killed, which says nothing of the source.
                Err(problem) if problem.is(Errno::ECHILD) => Err(problem),
                found => Ok(found),
            }
        })?;
        // This is read last, as a look may have had a volume mounted.
        let mounts = MountTable::read()?;
        let stamped = |(mut location, top): (Location, Option<Top>)| {
            if let Some(Top { path, stat, is_readable }) = top {
                if self.config.is_in_bucket(&path, &mounts) {
                    location.stable = Stable::AsInBucket;
                }
                location.stamp =
                    is_readable.then(|| Fingerprint::of_entry("".as_ref(), &stat, location.stable));
            }
            location
        };
        Ok(found.into_iter().map(|found| found.map(stamped)).collect())
    }
}

/// A source itself, or the part of a glob before its first wildcard.
struct Top {
    path: PathBuf,
    stat: FileStat,
    is_readable: bool,
}

fn locate_path(item: &Item, context: &WorkerContext) -> Result<(Location, Top)> {
    let (location, top) = context.control.request(|| look_at_top(item, context.as_user))?;
    if item.optional
        && location.is_pattern
        && copy::glob_matches(&location.real, &context.control)?.is_empty()
    {
        return Err(Problem::new("nothing matches it").errno(Errno::ENOENT));
    }
    Ok((location, top))
}

fn look_at_top(item: &Item, _: Unprivileged) -> Result<(Location, Top)> {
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
    let is_readable = access(&top, needed).is_ok();
    let is_file = stat.st_mode & libc::S_IFMT == libc::S_IFREG;
    let rest = source.strip_prefix(known).unwrap_or(source);
    let location = Location {
        real: top.components().chain(rest.components()).collect(),
        is_dir,
        is_small_file: is_file && !is_pattern && stat.st_size <= SMALL_FILE_BYTES,
        is_pattern,
        stamp: None,
        stable: Stable::All,
        is_stream: false,
        commit: None,
        format: None,
        warning: None,
    };
    Ok((location, Top { path: top, stat, is_readable }))
}

fn locate_url(item: &Item, access: &Access) -> Result<Location> {
    let store = access.open()?;
    let (located, warning) = match item.resume {
        true => (Located::Prefix, None),
        false => remote::locate(&store, item.glob)?,
    };
    let object = match located {
        Located::Object(object) => Some(object),
        Located::Prefix => None,
    };
    let mut head = Vec::new();
    if let Some(object) =
        object.as_ref().filter(|object| item.mount && (object.size > 0 || object.is_stream))
    {
        let range = (!object.is_stream).then(|| 0..object.size.min(HEAD_BYTES as u64));
        let read = store.read((&object.key, ""), range, |bytes| {
            head.extend(bytes);
            let enough = || Problem::new("that is enough").of_kind(ProblemKind::Interrupted);
            if head.len() > HEAD_BYTES { Err(enough()) } else { Ok(()) }
        });
        read.or_else(|problem| if problem.kind.is_some() { Ok(true) } else { Err(problem) })?;
    }
    Ok(Location {
        real: store.url().to_string().into(),
        is_dir: object.is_none(),
        is_small_file: false,
        is_pattern: item.glob,
        stamp: None,
        stable: Stable::AsOfUrl,
        is_stream: object.is_some_and(|object| object.is_stream),
        commit: store.commit().map(Into::into),
        format: item.mount.then(|| format_of(&head, &item.source)).transpose()?,
        warning,
    })
}

/// `head` is how the source begins.
pub fn format_of(head: &[u8], name: &std::ffi::OsStr) -> Result<ImageFormat> {
    ImageFormat::of_head(head).ok_or_else(|| {
        Problem::new(format!("{} is no squashfs or erofs image, so it cannot be mounted", shown(name)))
            .hint("make one with `sstage pack`; for an archive use the flag `extract`, and for anything else leave `mount` out")
    })
}
