//! Before anything is copied: where each source really is, how big it is, and whether it is cached.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::watch::{Errand, Watch};
use super::worker::Desk;
use crate::cache::{Fingerprint, Inspection};
use sstage_base::amount::Amount;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Result, shown};
use sstage_base::stored;
use sstage_files::copy::{self, Excludes, Options, Source};
use sstage_site::request::Item;
use sstage_site::volume::{MountTable, Volume};
use sstage_sys::{Owner, Unprivileged};

pub struct Plan<'a> {
    pub item: Item,
    pub location: Location,
    pub volume: Option<&'a Volume>,
}

#[derive(Serialize, Deserialize)]
pub struct Location {
    /// With links resolved; in a glob, as far as its first wildcard.
    #[serde(with = "stored::path")]
    pub real: PathBuf,
    is_dir: bool,
    is_pattern: bool,
    /// Of the top alone, if the user may read it.
    pub stamp: Option<Fingerprint>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Survey {
    pub amount: Amount,
    pub room: Space,
    pub fingerprint: Fingerprint,
    pub is_public: bool,
}

impl<'a> Plan<'a> {
    pub fn locate(
        watch: &mut Watch<'a>,
        owner: &Owner,
        mut item: Item,
        mounts: &MountTable,
    ) -> Result<Self> {
        let errand = Errand {
            owner,
            doing: &format!("looking for {}", shown(&*item.source)),
            descriptors: &[],
        };
        let (config, source) = (&watch.node.config, Path::new(&*item.source));
        let named = config.volume_of(&mounts.resolve_local_links(source), mounts);
        let location =
            watch.reading(named, |watch| watch.run(&errand, |desk| locate(&item, desk.as_user)))?;
        // With a DEST of its own, a directory such as `run[1]` is no glob.
        item.glob &= location.is_pattern || item.dest.is_top();
        item.settle_dest(location.is_dir)?;
        // A link may lead off the volume, to what is not immutable.
        let volume =
            config.volume_of(&location.real, mounts).or(named.filter(|named| !named.immutable));
        Ok(Self { item, location, volume })
    }

    /// The cache goes by the real path, since the user could turn a link after it was checked.
    pub fn source(&self, for_cache: bool) -> Source {
        let path =
            if for_cache { self.location.real.clone() } else { self.item.source.0.clone().into() };
        let mut source = Source::plain(path);
        (source.glob, source.extract) = (self.item.glob, self.item.extract);
        source
    }

    pub fn options(&self) -> Result<Options> {
        let patterns: Vec<_> = self.item.exclude.iter().map(|pattern| &pattern.0).collect();
        let mut options = Options::default();
        options.exclude = Excludes::new(&patterns)?;
        options.parent_label = "scratch".into();
        Ok(options)
    }

    pub fn reading(&self) -> String {
        format!("reading {}", shown(&*self.item.source))
    }

    /// Walks the source as `owner`. For the cache, that also proves that they may read all of it.
    pub fn survey(&self, watch: &mut Watch<'a>, owner: &Owner, for_cache: bool) -> Result<Survey> {
        let (limits, errand) =
            (watch.limits, Errand { owner, doing: &self.reading(), descriptors: &[] });
        let walk = |desk: &Desk| {
            let inspection = Inspection::default();
            let totals =
                copy::survey(&self.source(for_cache), &self.options()?, &desk.control, &|seen| {
                    limits.check(Space { bytes: 0, inodes: desk.note_file() })?;
                    if for_cache {
                        inspection.see(seen, Path::new(&*self.item.source), desk.as_user)
                    } else {
                        Ok(())
                    }
                })?;
            let (fingerprint, is_public) = inspection.finish();
            let amount = Amount { files: totals.files, bytes: totals.bytes };
            Ok(Survey {
                amount,
                room: Space { bytes: totals.disk_bytes, inodes: totals.inodes },
                fingerprint,
                is_public,
            })
        };
        watch.reading(self.volume, |watch| watch.run(&errand, walk))
    }
}

fn locate(item: &Item, _: Unprivileged) -> Result<Location> {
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
    let stamp = access(&top, needed).ok().map(|()| Fingerprint::of_entry("".as_ref(), &stat));
    let rest = source.strip_prefix(known).unwrap_or(source);
    Ok(Location {
        real: top.components().chain(rest.components()).collect(),
        is_dir,
        is_pattern,
        stamp,
    })
}
