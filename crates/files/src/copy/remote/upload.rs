//! Copies files to a bucket. Each object appears whole or not at all.

use std::fs::File;
use std::path::Path;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::{LARGE_AT_ONCE, LARGEST_SMALL, SMALL_AT_ONCE, pool};
use crate::copy::control::Meter;
use crate::copy::{Control, Options, Report, Seen, Source, problems};
use crate::objects::messages::Upload;
use crate::objects::{Put, Store};
use crate::walk::FileKind;
use sstage_base::message::{Context, Problem, Result, shown};

const ATTEMPTS: usize = 4;

/// Uploads `file`, or only its first `bytes`, within the limits of `control`. `may_appear` is asked
/// last, if the upload has parts. False if the file changed meanwhile, and nothing was stored.
pub fn put_file(
    store: &Store,
    key: &str,
    (file, bytes): (File, Option<u64>),
    control: &Control,
    may_appear: impl Fn() -> Result<()>,
) -> Result<bool> {
    let size =
        bytes.map_or_else(|| file.metadata().map(|about| about.len()), Ok).doing("read a file")?;
    let (meter, mut counted) = (Meter::new(control, &()), 0);
    let mut count = |bytes: u64| {
        control.throttle(bytes);
        meter.count_bytes(bytes);
        counted += bytes;
        counted
    };
    let allow = |question: &Upload| match question {
        Upload::Part(bytes) => {
            count(*bytes);
            Ok(())
        }
        _ => may_appear(),
    };
    let is_stored = control.request(|| store.put(key, (file, bytes), false, allow))? == Put::Done;
    let so_far = count(0);
    if is_stored {
        count(size.saturating_sub(so_far));
        meter.count_file();
    } else {
        meter.discount_bytes(so_far);
    }
    Ok(is_stored)
}

/// Makes the store's URL the copy of `source`. A file lands below a URL that ends in a slash.
pub fn upload(
    source: &Source,
    store: &Store,
    options: &Options,
    control: &Control,
) -> Result<Report> {
    let (meter, url, before) = (Meter::new(control, &()), store.url(), control.progress());
    let put = |(key, file): (String, File)| {
        for _ in 0..ATTEMPTS {
            if put_file(
                store,
                &key,
                (file.try_clone().doing("read a file")?, None),
                control,
                || Ok(()),
            )? {
                return Ok(());
            }
        }
        Err(problems::changing(&sstage_sys::path_of(&file).read_link().unwrap_or_default()))
    };
    let open = |seen: &Seen| -> Result<Option<(String, File)>> {
        let path = match (seen.path.as_os_str().is_empty(), url.is_prefix) {
            (true, true) => Path::new(Path::new(seen.name).file_name().unwrap_or_default()),
            _ => seen.path,
        };
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let file = openat(seen.dir, seen.name, flags, Mode::empty()).map(File::from);
        let is_file =
            file.as_ref().is_ok_and(|file| file.metadata().is_ok_and(|about| about.is_file()));
        if FileKind::of_mode(seen.stat.st_mode) == FileKind::Link && !is_file {
            meter.warn(link_left_out(path));
            return Ok(None);
        }
        let file = file.map_err(|errno| problems::reading(&source.path.join(seen.path), errno))?;
        Ok(Some((url.key_below(as_key(path)?), file)))
    };
    pool::run(control, SMALL_AT_ONCE, put, |small| {
        pool::run(control, LARGE_AT_ONCE, put, |large| {
            let visit = |seen: &Seen| match FileKind::of_mode(seen.stat.st_mode) {
                FileKind::Directory => Ok(()),
                _ if seen.stat.st_size as u64 <= LARGEST_SMALL => open(seen)?.map_or(Ok(()), small),
                _ => open(seen)?.map_or(Ok(()), large),
            };
            // The walk is local, and must not wait for the uploads' share of the requests.
            let (local, roots) =
                (Control::default(), crate::copy::roots::roots(source, options, control)?);
            let walked = Meter::new(&local, &());
            crate::copy::survey::roots(&roots, options, &walked, &visit, None)?;
            walked.into_report().warnings.into_iter().for_each(|warning| meter.warn(warning));
            Ok(())
        })
    })?;
    let done = control.progress();
    Ok(Report {
        files: done.files - before.files,
        bytes: done.bytes - before.bytes,
        ..meter.into_report()
    })
}

/// A path as a part of a key.
pub fn as_key(path: &Path) -> Result<&str> {
    path.to_str().filter(|text| !text.contains(|c: char| c.is_ascii_control())).ok_or_else(|| {
        Problem::new(format!(
            "cannot upload {}: a key must be UTF-8 text with no control character",
            shown(path)
        ))
        .hint("rename it")
    })
}

pub fn link_left_out(path: &Path) -> Problem {
    Problem::new(format!("{} is a link that leads to no file, and was left out", shown(path)))
        .hint("a bucket has no links; one to a file has its content copied")
}
