//! Sources and destinations that are URLs. `select` decides which objects belong to a source, so
//! that a survey, a listing and a `download` always agree.

mod archives;
mod download;
mod pattern;
mod pool;
mod sample;
mod select;
mod upload;

use std::path::Path;

use nix::fcntl::AT_FDCWD;
use xxhash_rust::xxh3::xxh3_64;

use super::control::Meter;
use super::listing::{Entry, EntryKind};
use super::write::Writer;
use super::{BLOCK, FileStat, Options, Report, Seen, Source, Totals, disk_bytes};
use crate::objects::{Object, Store};
pub use archives::Packed;
pub(super) use download::copy_object;
pub(super) use sample::forecast;
use select::Selected;
pub use select::{Located, locate};
use sstage_base::message::{Problem, Result, shown};
pub use upload::{as_key, link_left_out, put_file, upload};

/// For the Hub and for web servers that tell no time. Zip files cannot hold one before 1980.
const NO_TIME: i64 = 946_684_800;
/// Requests for small objects spend their time waiting, so many are made at once.
pub const SMALL_AT_ONCE: usize = 256;
/// Each of these holds buffers, in this process and in the store's.
pub const LARGE_AT_ONCE: usize = 24;
pub const LARGEST_SMALL: u64 = 256 << 10;

/// What a file with the object's content is like, or with `None` a directory. The fraction of its
/// time stands for its tag, so whatever tells versions of files apart does so for objects.
pub(super) fn stat_of(object: Option<&Object>) -> FileStat {
    let mut stat = sstage_sys::blank_stat();
    (stat.st_mode, stat.st_nlink, stat.st_mtime) = (libc::S_IFDIR | 0o755, 1, NO_TIME);
    if let Some(Object { size, modified, tag, .. }) = object {
        // With no tag, no two looks may seem to find the same content.
        let unique = || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        let hash = if tag.is_empty() { unique() } else { xxh3_64(tag.as_bytes()) };
        (stat.st_mode, stat.st_ino) = (libc::S_IFREG | 0o644, hash);
        (stat.st_size, stat.st_blocks) = (*size as i64, size.div_ceil(512) as i64);
        (stat.st_mtime, stat.st_mtime_nsec) =
            (modified.unwrap_or(NO_TIME), (hash % 1_000_000_000) as i64);
    }
    (stat.st_atime, stat.st_ctime, stat.st_ctime_nsec) =
        (stat.st_mtime, stat.st_mtime, stat.st_mtime_nsec);
    stat
}

pub(super) fn run(source: &Source, store: &Store, writer: &Writer) -> Result<Option<Report>> {
    match source.extract {
        true => archives::unpack(source, store, writer).map(Some),
        false => download::tree(source, store, writer).map(|()| None),
    }
}

/// `list` is given each entry as a listing has it.
pub(super) fn survey(
    source: &Source,
    store: &Store,
    (options, meter): (&Options, &Meter),
    visit: &(dyn Fn(&Seen) -> Result<()> + Sync),
    mut list: impl FnMut(Entry) -> Result<()>,
) -> Result<Totals> {
    let mut totals = Totals::default();
    // Leave to list is no leave to read, which a cached copy must be served under.
    let prove = |key: String| meter.control.request(|| store.head(&key)).map(drop);
    pool::run(meter.control, SMALL_AT_ONCE, prove, |prove| {
        select::each(source, store, options, meter, |Selected { path, object }| {
            let (stat, key) =
                (stat_of(object.as_ref()), object.as_ref().map_or("", |object| &object.key));
            let (name, is_file) = (store.url().with_key(key), object.is_some());
            if is_file && options.proves_access {
                prove(key.into())?;
            }
            let place =
                if source.extract { totals.files.to_string().into() } else { path.clone().into() };
            totals.inodes += 1;
            totals.files += u64::from(is_file);
            totals.bytes = totals.bytes.saturating_add(stat.st_size as u64);
            totals.disk_bytes =
                totals.disk_bytes.saturating_add(if is_file { disk_bytes(&stat) } else { BLOCK });
            let path = Path::new(if source.extract { &name } else { &path });
            visit(&Seen {
                dir: AT_FDCWD,
                name: name.as_ref(),
                path,
                stat: &stat,
                leaves_tree: false,
            })?;
            list(Entry {
                source: name.into(),
                path: place,
                kind: if is_file { EntryKind::File } else { EntryKind::Directory },
                stat: (&stat).into(),
                object: object.map(|object| (object.key, object.version)),
            })
        })
    })?;
    Ok(totals)
}

fn changing(store: &Store, key: &str) -> Problem {
    super::problems::changing(store.url().with_key(key).as_ref())
}

fn vanished(store: &Store, key: &str) -> Problem {
    let url = store.url().with_key(key);
    Problem::new(format!("{} was listed and is not there to be read", shown(&url)))
        .hint("it was deleted meanwhile, or its key begins or ends with a slash")
}
