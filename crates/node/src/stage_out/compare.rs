//! Looks at files and links at DEST, and compares them.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sstage_files::copy::At;
use sstage_sys::path_of;

/// How much of a file is compared with its supposed copy, beside its size and time.
pub const SAMPLE_BYTES: u64 = 64 << 10;

/// A path that leads there however deep the directory lies.
pub fn path(at: At) -> PathBuf {
    if at.dir.as_raw_fd() == libc::AT_FDCWD {
        at.name.into()
    } else {
        path_of(at.dir).join(at.name)
    }
}

/// `None` if nothing has that name.
pub fn look_at(at: At) -> io::Result<Option<Metadata>> {
    match path(at).symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

pub fn file_time(seconds: i64, nanoseconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32)
}

/// Whether it was made or written from `time` on. A copy keeps its source's modification time, so
/// that alone does not tell. The birth time does, and where there is none, the change time.
pub fn is_newer(file: &Metadata, time: SystemTime) -> bool {
    let born = file.created().ok().filter(|born| *born > SystemTime::UNIX_EPOCH);
    let born = born.unwrap_or_else(|| file_time(file.ctime(), file.ctime_nsec()));
    born.max(file_time(file.mtime(), file.mtime_nsec())) >= time
}

/// Whether they are links to one target, or files of one size whose first `limit` bytes are equal.
/// What cannot be read differs.
pub fn are_equal(one: &std::path::Path, other: &std::path::Path, limit: u64) -> bool {
    const PIECE: u64 = 1 << 20;
    let open = |path| {
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
    };
    let compare = || -> io::Result<bool> {
        if let Ok(target) = one.read_link() {
            return Ok(other.read_link()? == target);
        }
        let (one, other) = (open(one)?, open(other)?);
        let (about, about_other) = (one.metadata()?, other.metadata()?);
        if !about.is_file() || !about_other.is_file() || about.len() != about_other.len() {
            return Ok(false);
        }
        let (mut files, mut pieces) = ([one.take(limit), other.take(limit)], [vec![], vec![]]);
        loop {
            for (file, piece) in files.iter_mut().zip(&mut pieces) {
                piece.clear();
                file.take(PIECE).read_to_end(piece)?;
            }
            sstage_files::walk::note_step();
            if pieces[0] != pieces[1] || pieces[0].is_empty() {
                return Ok(pieces[0] == pieces[1]);
            }
        }
    };
    compare().unwrap_or(false)
}

/// Writing over the old file would have left it closed to those who could not read it.
pub fn keep_private(new: &std::path::Path, about: &Metadata, old: &Metadata) {
    let closed = [0o070, 0o007].into_iter().filter(|class| old.mode() & class & 0o444 == 0);
    let mode = about.mode() & !closed.sum::<u32>();
    if about.is_file() && old.is_file() && mode != about.mode() {
        // Object stores keep no modes.
        let _ = std::fs::set_permissions(new, Permissions::from_mode(mode));
    }
}
