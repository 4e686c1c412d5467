//! Archives are downloaded beside the destination and unpacked there, since a zip is read from its end.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::path::PathBuf;

use super::download::{self, Wanted};
use super::select::{self, Selected};
use crate::copy::archive::{self, Arriving};
use crate::copy::control::Meter;
use crate::copy::write::Writer;
use crate::copy::{FileStat, Hooks, Options, Report, Source};
use crate::objects::Store;
use crate::walk::lock;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Result};
use sstage_sys::path_of;

/// Counts the space that archives take while they wait to be unpacked.
pub struct Packed<'a> {
    pub limits: &'a dyn Hooks,
    pub space: std::sync::Mutex<Space>,
}

impl Hooks for Packed<'_> {
    fn admit(&self, bytes: u64, inodes: u64) -> Result<()> {
        self.limits.admit(bytes, inodes)?;
        let mut space = lock(&self.space);
        *space = *space + Space { bytes, inodes };
        Ok(())
    }
}

/// Each archive has its number as its name.
struct Downloaded(PathBuf);

impl Arriving for Downloaded {
    fn path(&self, archive: usize) -> PathBuf {
        self.0.join(archive.to_string())
    }

    fn stat(&self, archive: usize) -> Result<FileStat> {
        nix::sys::stat::stat(&self.path(archive)).doing("read a downloaded archive")
    }

    fn wait_for(&self, _: usize, _: u64, _: u64) -> Result<()> {
        Ok(())
    }
}

/// The report has the members' files and bytes, and the space that the archives took.
pub fn unpack(source: &Source, store: &Store, writer: &Writer) -> Result<Report> {
    let parent = writer.parent.place.open().map_err(writer.parent.failure(""))?;
    let name = format!(".sstage-{:016x}", RandomState::new().hash_one(()));
    let packed = Packed { limits: writer.meter.hooks, space: Default::default() };
    let options = Options { merge: false, flush: false, ..writer.options.clone() };
    let meter = Meter::new(writer.meter.control, &packed);
    let unpack = || {
        let (beside, mut urls) =
            (Writer::new(parent.as_fd(), name.as_ref(), &options, &meter)?, Vec::new());
        let folder = beside.top_directory(None)?;
        // Unpacking counts the same bytes again.
        let discount = |_: &Wanted, stat: &FileStat| meter.discount_bytes(stat.st_size as u64);
        download::objects(store, &beside, &discount, |copy| {
            select::each(source, store, &options, writer.meter, |Selected { object, .. }| {
                let Some(object) = object else { return Ok(()) };
                let name = urls.len().to_string().into();
                urls.push(PathBuf::from(store.url().with_key(&object.key)));
                copy(Wanted { folder: folder.clone(), name, path: String::new(), object })
            })
        })?;
        archive::extract(&urls, Some(&Downloaded(path_of(parent.as_fd()).join(&name))), writer)
    };
    let unpacked = unpack();
    let removed = crate::remove::tree(parent.as_fd(), name.as_ref());
    let (files, bytes) = unpacked.and_then(|counts| removed.map(|_| counts))?;
    Ok(Report { files, bytes, packed: *lock(&packed.space), ..Report::default() })
}
