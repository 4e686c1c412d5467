//! Writes that will fail.

use super::made::may_be_made;
use super::scope::Scope;
use super::staged::read_only_copy;
use super::violation::Violation;
use super::wording::{described, why_read_only, write_elsewhere};
use crate::files;
use crate::resolve::HostPath;
use crate::site::{Presence, StorageClass};
use crate::text::{is_literal, pasted};
use crate::uses::{PathUse, Purpose, WRITES};
use sstage_base::message::{bytes, counted, shown};

/// The first Slurm that makes a log's directory.
const MAKES_LOG_DIRECTORIES: (u32, u32) = (23, 2);
/// A volume is nearly full with less than 1/50 free, unless that is still plenty.
const FREE_DIVISOR: u64 = 50;
const PLENTY_OF_BYTES: u64 = 1 << 40;
const PLENTY_OF_INODES: u64 = 1_000_000;

pub fn to_read_only(scope: &Scope) -> Vec<Violation> {
    let judge = |(used, host): (&PathUse, &HostPath)| {
        let why = why_read_only(scope, host)?;
        let presence = || scope.site.presence(&host.path);
        if used.purpose == Purpose::MakeDir
            && !(is_literal(&host.path) && matches!(presence(), Presence::Missing(_)))
        {
            return None;
        }
        let hint = match &host.read_only_bind {
            Some(entry)
                if why_read_only(scope, &HostPath { read_only_bind: None, ..host.clone() })
                    .is_none() =>
            {
                format!("drop `ro` from {}, or write under another mount", shown(&entry.written))
            }
            _ => way_to_write(scope, used, host),
        };
        let cause = format!("{} writes to {why}", described(scope, used, host));
        // A node that cannot use its cache makes a private copy.
        let is_certain =
            used.is_sure && host.is_sure && read_only_copy(scope, &host.path).is_none();
        Some(Violation::new(cause, hint).refusing_if(is_certain))
    };
    scope.launch.host_paths(&WRITES).filter_map(judge).collect()
}

pub fn cache_on_dataset(scope: &Scope) -> Vec<Violation> {
    let judge = |(used, host): (&PathUse, &HostPath)| {
        let cause =
            format!("{} points to {}", described(scope, used, host), why_read_only(scope, host)?);
        Some(Violation::new(
            cause,
            format!("unless it is only read, {}", way_to_write(scope, used, host)),
        ))
    };
    scope.launch.host_paths(&[Purpose::Cache, Purpose::Index]).filter_map(judge).collect()
}

fn way_to_write(scope: &Scope, used: &PathUse, host: &HostPath) -> String {
    match read_only_copy(scope, &host.path) {
        Some((_, "cache")) => "stage it with the flag `nocache`, which gives a writable copy, or use a path outside it".into(),
        Some(_) => "use a path outside it".into(),
        None => write_elsewhere(scope, used, host.is_in_container),
    }
}

pub fn missing_log_directory(scope: &Scope) -> Vec<Violation> {
    let Some((year, month)) =
        scope.job.submission.slurm_release.filter(|release| *release < MAKES_LOG_DIRECTORIES)
    else {
        return Vec::new();
    };
    let judge = |(used, host): (&PathUse, &HostPath)| {
        let dir = host
            .path
            .parent()
            .filter(|_| host.is_sure && host.storage.class != StorageClass::NodeLocal)?;
        let is_missing = why_read_only(scope, host).is_none()
            && matches!(scope.site.presence(dir), Presence::Missing(first) if !host.storage.is_shared() || first.parent().is_some_and(files::may_fill));
        let hint = if is_literal(dir) {
            format!("run: mkdir -p {}", pasted(dir))
        } else {
            "use % patterns only in the file's name, and not in its directory".into()
        };
        let cause = format!(
            "{used}: Slurm {year}.{month:02} does not make the directory {}, so the job would fail",
            shown(dir)
        );
        (is_missing && !may_be_made(scope, dir)).then(|| Violation::new(cause, hint))
    };
    scope.launch.host_paths(&[Purpose::Log]).filter_map(judge).collect()
}

pub fn nearly_full(scope: &Scope) -> Vec<Violation> {
    let judge = |(_, host): (&PathUse, &HostPath)| {
        let storage = &host.storage;
        let is_volume = storage.is_shared()
            || storage.class == StorageClass::Unknown && storage.root.parent().is_some();
        if !is_volume
            || why_read_only(scope, host).is_some()
            || !scope.site.is_first_look_at(&storage.mount_point)
        {
            return None;
        }
        let space = files::space(&host.path)?;
        let left = if space.free_bytes < (space.bytes / FREE_DIVISOR).min(PLENTY_OF_BYTES) {
            format!("{} of {}", bytes(space.free_bytes), bytes(space.bytes))
        } else if space.free_inodes < (space.inodes / FREE_DIVISOR).min(PLENTY_OF_INODES) {
            counted(space.free_inodes, "inode")
        } else {
            return None;
        };
        let cause =
            format!("the job writes to {}, which has only {left} free", shown(&host.storage.root));
        Some(Violation::new(cause, "free some space there, or write to another volume".into()))
    };
    scope.launch.host_paths(&[Purpose::Log, Purpose::Result]).filter_map(judge).collect()
}
