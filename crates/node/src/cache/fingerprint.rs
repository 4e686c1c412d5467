//! Telling from metadata alone whether a source is still what was copied.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use nix::fcntl::AtFlags;
use nix::sys::stat::FileStat;
use nix::unistd::{AccessFlags, faccessat};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use sstage_base::message::{Context, Result};
use sstage_base::stored::{self, Bytes};
use sstage_files::copy::Seen;
use sstage_files::walk::{lock, retry};
use sstage_site::request::Item;
use sstage_sys::{Owner, Unprivileged};

/// Names an entry: who owns it, what its source is, and how that is copied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key(pub(super) String);

impl Key {
    pub fn new(
        owner: &Owner,
        groups: Option<&[u32]>,
        is_shared: bool,
        real: &Path,
        item: &Item,
        is_trusted_image: bool,
    ) -> Self {
        let facts = (
            owner.uid,
            groups,
            is_shared,
            Bytes::from(real),
            item.glob,
            item.extract,
            &item.exclude,
        );
        let share = item.split.map(|share| stored::json(&share)).unwrap_or_default();
        // Any other entry of the same file may hold bytes that came from another node.
        let query = item.query.as_deref().unwrap_or_default();
        let trust = if is_trusted_image { "trusted" } else { "" };
        let follow = if item.follow { "follow" } else { "" };
        let layout =
            (item.subdirs, item.nested, item.archive_name(real).map(|name| Bytes(name.into())));
        let layout =
            if layout == Default::default() { String::new() } else { stored::json(&layout) };
        Self(
            Fingerprint::of_digest(Sha256::new_with_prefix(
                stored::json(&facts) + &share + &layout + trust + query + follow,
            ))
            .into(),
        )
    }
}

/// Of one entry, or summed over a tree, so that the order of the walk does not matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fingerprint(pub(super) u128);

/// Which of an entry's metadata stay the same for as long as the entry does.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stable {
    All,
    /// All of them stand for an object's tag. Its survey proves that the user may read it.
    AsOfUrl,
    /// A mounted bucket numbers inodes as it meets them, and makes up its directories' times.
    AsInBucket,
}

impl Stable {
    fn part_of(self, stat: &FileStat) -> FileStat {
        let mut stat = *stat;
        if self == Self::AsInBucket {
            stat.st_ino = 0;
            if stat.st_mode & libc::S_IFMT == libc::S_IFDIR {
                (stat.st_size, stat.st_mtime, stat.st_mtime_nsec) = (0, 0, 0);
                (stat.st_ctime, stat.st_ctime_nsec) = (0, 0);
            }
        }
        stat
    }
}

impl Fingerprint {
    /// The change time is in it because, unlike size and modification time, nobody can set it back.
    pub fn of_entry(path: &Path, stat: &FileStat, stable: Stable) -> Self {
        let (mut digest, stat) = (Sha256::new(), stable.part_of(stat));
        let FileStat { st_size, st_mtime, st_mtime_nsec, st_ctime, st_ctime_nsec, .. } = stat;
        for number in [
            stat.st_ino as i64,
            stat.st_mode.into(),
            st_size,
            st_mtime,
            st_mtime_nsec,
            st_ctime,
            st_ctime_nsec,
        ] {
            digest.update(number.to_le_bytes());
        }
        Self::of_digest(digest.chain_update(path.as_os_str().as_bytes()))
    }

    fn of_digest(digest: Sha256) -> Self {
        Self(digest.finalize()[..16].iter().fold(0, |sum, &byte| sum << 8 | u128::from(byte)))
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        format!("{:032x}", fingerprint.0)
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = std::num::ParseIntError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&hex, 16).map(Self)
    }
}

/// Gathers what the cache must know from a walk of the source.
#[derive(Default)]
pub struct Inspection(Mutex<Findings>);

#[derive(Default)]
struct Findings {
    sum: u128,
    has_private: bool,
    /// When the clock of the source will have moved on from its latest change.
    settled: Duration,
}

impl Inspection {
    /// Returns the entry's own fingerprint.
    pub fn see(
        &self,
        seen: &Seen,
        source: &Path,
        stable: Stable,
        _: Unprivileged,
    ) -> Result<Fingerprint> {
        let mode = seen.stat.st_mode;
        if mode & libc::S_IFMT == libc::S_IFREG && stable != Stable::AsOfUrl {
            retry(|| faccessat(seen.dir, seen.name, AccessFlags::R_OK, AtFlags::empty()))
                .on("read", source.join(seen.path).components().as_path())
                .map_err(|problem| {
                    problem.hint("ask its owner for access, or leave it out with --stage-exclude")
                })?;
        }
        let for_all = if mode & libc::S_IFMT == libc::S_IFDIR { 0o555 } else { 0o444 };
        // Lustre and some others keep whole seconds only.
        let FileStat { st_ctime, st_ctime_nsec, .. } = stable.part_of(seen.stat);
        let tick = Duration::from_millis(if st_ctime_nsec == 0 { 1100 } else { 20 });
        let changed = Duration::new(st_ctime.max(0) as u64, st_ctime_nsec as u32);
        let fingerprint = Fingerprint::of_entry(seen.path, seen.stat, stable);

        let mut findings = lock(&self.0);
        findings.sum = findings.sum.wrapping_add(fingerprint.0);
        // Who may read an object shows in no mode, so its copy is never shared.
        findings.has_private |= mode & for_all != for_all || stable == Stable::AsOfUrl;
        findings.settled = findings.settled.max(changed + tick);
        Ok(fingerprint)
    }

    /// The tree's fingerprint, and whether everyone may read it. It returns only once a further
    /// change would get a new change time, so none can hide behind this fingerprint.
    pub fn finish(&self) -> (Fingerprint, bool) {
        let findings = lock(&self.0);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        std::thread::sleep(findings.settled.saturating_sub(now).min(Duration::from_millis(1100)));
        (Fingerprint(findings.sum), !findings.has_private)
    }
}
