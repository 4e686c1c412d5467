//! Copies objects while they are still being listed: small ones whole, and big ones in ranges.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::select::{self, Selected};
use super::{LARGE_AT_ONCE, LARGEST_SMALL, SMALL_AT_ONCE, changing, pool, stat_of, vanished};
use crate::copy::write::{Attributes, Folder, NewFile, Writer};
use crate::copy::{BLOCK, FileStat, Source, disk_bytes};
use crate::objects::{Object, Store};
use sstage_base::message::Result;

const ATTEMPTS: usize = 4;
const SHORTEST_RANGE: u64 = 8 << 20;
const LONGEST_RANGE: u64 = 64 << 20;

/// An object, and the place of its copy.
pub struct Wanted {
    pub folder: Folder,
    pub name: OsString,
    /// Below the destination name; empty for the top.
    pub path: String,
    pub object: Object,
}

/// A file that several threads write. The last to let go of it finishes it.
struct Shared {
    wanted: Wanted,
    file: NewFile,
    has_changed: AtomicBool,
    counted: AtomicU64,
}

enum Job {
    Whole(Wanted),
    Range(Arc<Shared>, Range<u64>),
}

/// Objects have no modes, so their copies get those of new files.
fn attributes(stat: &FileStat) -> Attributes {
    static UMASK: std::sync::LazyLock<u32> =
        std::sync::LazyLock::new(|| sstage_sys::umask().unwrap_or(0o022));
    let all = if stat.st_mode & libc::S_IFMT == libc::S_IFDIR { 0o777 } else { 0o666 };
    Attributes { mode: all & !*UMASK, ..stat.into() }
}

pub fn tree(source: &Source, store: &Store, writer: &Writer) -> Result<()> {
    let (meter, mut folders) = (writer.meter, HashMap::<String, Folder>::new());
    let count = |wanted: &Wanted, stat: &FileStat| {
        meter.count_file();
        meter.hooks.copied(wanted.path.as_ref(), stat);
    };
    objects(store, writer, &count, |copy| {
        select::each(source, store, writer.options, meter, |Selected { path, object }| {
            let (above, name) = path.rsplit_once('/').unwrap_or(("", &path));
            if source.glob && folders.is_empty() {
                folders.insert(String::new(), writer.top_directory(None)?);
            }
            let (folder, name) = match folders.get(above) {
                Some(folder) => (folder.clone(), OsStr::new(name)),
                None => (writer.parent.clone(), writer.name),
            };
            let stat = stat_of(object.as_ref());
            let Some(object) = object else {
                let made = match path.is_empty() {
                    true => writer.top_directory(Some(attributes(&stat)))?,
                    false => writer.directory(&folder, name, attributes(&stat))?,
                };
                folders.insert(path, made);
                return Ok(());
            };
            let earlier =
                meter.hooks.reuses().then(|| meter.hooks.earlier_copy(path.as_ref(), &stat));
            let is_linked = earlier
                .flatten()
                .is_some_and(|dir| writer.link_earlier(dir, path.as_ref(), &folder, name));
            let wanted = Wanted { name: name.into(), folder, path, object };
            if !is_linked {
                return copy(wanted);
            }
            meter.count_reused(wanted.object.size);
            meter.count_bytes(wanted.object.size);
            count(&wanted, &stat);
            Ok(())
        })
    })?;
    // A share of a glob may be empty.
    if source.glob && folders.is_empty() { writer.top_directory(None).map(drop) } else { Ok(()) }
}

/// Copies what `feed` hands to the function that it gets, and shows `copied` each file that is whole.
pub fn objects(
    store: &Store,
    writer: &Writer,
    copied: &(dyn Fn(&Wanted, &FileStat) + Sync),
    feed: impl FnOnce(&dyn Fn(Wanted) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let meter = writer.meter;
    let whole = |wanted: &Wanted, object: Option<Object>| {
        let stat =
            object.map(|object| copy_object(store, writer, (&wanted.folder, &wanted.name), object));
        match stat.transpose()?.flatten() {
            Some(stat) => copied(wanted, &stat),
            None if wanted.path.is_empty() => return Err(vanished(store, &wanted.object.key)),
            None => meter.warn(vanished(store, &wanted.object.key)),
        }
        Ok(())
    };
    let finish = |shared: Arc<Shared>| {
        let Some(Shared { wanted, file, has_changed, counted }) = Arc::into_inner(shared) else {
            return Ok(());
        };
        let counted = counted.into_inner();
        if has_changed.into_inner() {
            drop(file);
            meter.discount_bytes(counted);
            return whole(&wanted, store.head(&wanted.object.key)?);
        } else if counted == wanted.object.size {
            writer.finish_file(file, None)?;
            copied(&wanted, &stat_of(Some(&wanted.object)));
        }
        Ok(())
    };
    let work = |job| match job {
        Job::Whole(wanted) => whole(&wanted, Some(wanted.object.clone())),
        Job::Range(shared, range) => {
            let Shared { wanted, file, has_changed, counted } = &*shared;
            let (is_same, bytes) = match has_changed.load(Relaxed) {
                true => (false, 0),
                false => read_into(store, writer, &wanted.object, Some(range), file)?,
            };
            counted.fetch_add(bytes, Relaxed);
            has_changed.fetch_or(!is_same, Relaxed);
            finish(shared)
        }
    };
    pool::run(meter.control, SMALL_AT_ONCE, work, |small| {
        pool::run(meter.control, LARGE_AT_ONCE, work, |large| {
            feed(&|wanted| {
                let (size, stat) = (wanted.object.size, stat_of(Some(&wanted.object)));
                if size <= LARGEST_SMALL {
                    return small(Job::Whole(wanted));
                } else if size <= SHORTEST_RANGE || wanted.object.is_stream {
                    return large(Job::Whole(wanted));
                }
                meter.hooks.admit(disk_bytes(&stat), 1)?;
                let file = writer.file(&wanted.folder, &wanted.name, attributes(&stat))?;
                file.allocate(0, size);
                let shared =
                    Arc::new(Shared { wanted, file, has_changed: false.into(), counted: 0.into() });
                let length =
                    size.div_ceil(2 * LARGE_AT_ONCE as u64).clamp(SHORTEST_RANGE, LONGEST_RANGE);
                for start in (0..size).step_by(length as usize) {
                    large(Job::Range(shared.clone(), start..size.min(start + length)))?;
                }
                finish(shared)
            })
        })
    })
}

/// Returns whether the object was still that version, and how many bytes were written.
fn read_into(
    store: &Store,
    writer: &Writer,
    object: &Object,
    range: Option<Range<u64>>,
    file: &NewFile,
) -> Result<(bool, u64)> {
    let (meter, Range { start, end }) = (writer.meter, range.clone().unwrap_or(0..object.size));
    let mut offset = start;
    let write = |bytes: &[u8]| {
        let (length, admitted) =
            (bytes.len() as u64, offset.max(object.size).next_multiple_of(BLOCK));
        meter.control.throttle(length);
        // A web server need not tell the size.
        if let more @ 1.. = (offset + length).next_multiple_of(BLOCK).saturating_sub(admitted) {
            meter.hooks.admit(more, 0)?;
        }
        file.write_at(bytes, offset)?;
        meter.count_bytes(length);
        meter.count_filled(length);
        offset += length;
        Ok(())
    };
    let is_same =
        meter.control.request(|| store.read((&object.key, &object.version), range, write))?;
    Ok((is_same && (offset == end || object.is_stream), offset - start))
}

/// Copies one object whole, and again if it changes meanwhile. `None` if it is gone.
pub fn copy_object(
    store: &Store,
    writer: &Writer,
    (folder, name): (&Folder, &OsStr),
    mut object: Object,
) -> Result<Option<FileStat>> {
    let mut admitted = None::<u64>;
    for _ in 0..ATTEMPTS {
        let mut stat = stat_of(Some(&object));
        let more = disk_bytes(&stat).saturating_sub(admitted.unwrap_or(0));
        writer.meter.hooks.admit(more, admitted.is_none().into())?;
        admitted = Some(admitted.unwrap_or(0) + more);
        let file = writer.file(folder, name, attributes(&stat))?;
        let (is_same, bytes) = match object.size > 0 || object.is_stream {
            true => read_into(store, writer, &object, None, &file)?,
            false => (true, 0),
        };
        if is_same {
            stat.st_size = bytes as i64;
            return writer.finish_file(file, None).map(|_| Some(stat));
        }
        writer.meter.discount_bytes(bytes);
        let Some(now) = writer.meter.control.request(|| store.head(&object.key))? else {
            return Ok(None);
        };
        object = now;
    }
    Err(changing(store, &object.key))
}
