//! Writes that will fail.

use std::path::Path;

use super::{Found, Scope};
use crate::files;
use crate::site::{Class, Presence};
use crate::text::last_name;
use crate::uses::{Role, Use};
use crate::view::{Spot, is_settled};
use sstage_base::message::{bytes, counted, shown};

const WRITES: [Role; 4] = [Role::Log, Role::Result, Role::Write, Role::MakeDir];
/// The first Slurm that makes a log's directory.
const MAKES_LOG_DIRECTORIES: (u32, u32) = (23, 2);
/// A volume is nearly full below one part in this many, unless that is still plenty.
const LAST_PART: u64 = 50;
const PLENTY_OF_BYTES: u64 = 1 << 40;
const PLENTY_OF_INODES: u64 = 1_000_000;

pub fn to_read_only(scope: &Scope) -> Vec<Found> {
    let judge = |(used, spot): (&Use, &Spot)| {
        let why = why_read_only(spot)?;
        let presence = || scope.site.presence(&spot.path);
        if used.role == Role::MakeDir
            && !(is_settled(&spot.path) && matches!(presence(), Presence::Missing(_)))
        {
            return None;
        }
        let hint = match &spot.read_only_bind {
            Some(entry)
                if why_read_only(&Spot { read_only_bind: None, ..spot.clone() }).is_none() =>
            {
                format!("drop `ro` from {}, or write under another mount", shown(&entry.written))
            }
            _ => write_elsewhere(scope, used, spot.is_mounted_in),
        };
        let cause = format!("{} writes to {why}", described(scope, used, spot));
        Some(Found::new(cause, hint).refusing_if(used.is_sure && spot.is_sure))
    };
    scope.launch.spots(&WRITES).filter_map(judge).collect()
}

pub fn cache_on_dataset(scope: &Scope) -> Vec<Found> {
    let judge = |(used, spot): (&Use, &Spot)| {
        let cause = format!("{} points to {}", described(scope, used, spot), why_read_only(spot)?);
        Some(Found::new(
            cause,
            format!("unless it is only read, {}", write_elsewhere(scope, used, spot.is_mounted_in)),
        ))
    };
    scope.launch.spots(&[Role::Cache]).filter_map(judge).collect()
}

pub fn missing_log_directory(scope: &Scope) -> Vec<Found> {
    let Some((year, month)) =
        scope.job.submission.slurm_release.filter(|release| *release < MAKES_LOG_DIRECTORIES)
    else {
        return Vec::new();
    };
    let judge = |(used, spot): (&Use, &Spot)| {
        let dir = spot
            .path
            .parent()
            .filter(|_| spot.is_sure && spot.storage.class != Class::NodeLocal)?;
        let is_missing = why_read_only(spot).is_none()
            && matches!(scope.site.presence(dir), Presence::Missing(_));
        let hint = if is_settled(dir) {
            format!("run: mkdir -p {}", shown(dir))
        } else {
            "keep the patterns to the file's own name".into()
        };
        let cause = format!(
            "{}{}: Slurm {year}.{month:02} does not make the directory {}, so the job would fail",
            used.flag,
            used.path,
            shown(dir)
        );
        (is_missing && !super::sources::may_be_made(scope, dir)).then(|| Found::new(cause, hint))
    };
    scope.launch.spots(&[Role::Log]).filter_map(judge).collect()
}

pub fn nearly_full(scope: &Scope) -> Vec<Found> {
    let judge = |(_, spot): (&Use, &Spot)| {
        let storage = &spot.storage;
        let is_volume = storage.is_shared()
            || storage.class == Class::Unknown && storage.root.parent().is_some();
        if !is_volume
            || why_read_only(spot).is_some()
            || !scope.site.is_first_look_at(&storage.mount_point)
        {
            return None;
        }
        let space = files::space(&spot.path)?;
        let left = if space.free_bytes < (space.bytes / LAST_PART).min(PLENTY_OF_BYTES) {
            format!("{} of {}", bytes(space.free_bytes), bytes(space.bytes))
        } else if space.free_inodes < (space.inodes / LAST_PART).min(PLENTY_OF_INODES) {
            counted(space.free_inodes, "inode")
        } else {
            return None;
        };
        let cause =
            format!("the job writes to {}, which has only {left} free", shown(&spot.storage.root));
        Some(Found::new(cause, "free some space there, or write to another volume".into()))
    };
    scope.launch.spots(&[Role::Log, Role::Result]).filter_map(judge).collect()
}

/// Completes "writes to ...".
pub fn why_read_only(spot: &Spot) -> Option<String> {
    let storage = &spot.storage;
    if storage.is_closed_dataset() {
        Some(format!("the read-only dataset volume {}", shown(&storage.root)))
    } else if storage.is_read_only {
        Some(format!("the read-only mount {}", shown(&storage.mount_point)))
    } else {
        let entry = spot.read_only_bind.as_ref()?;
        Some(format!("the container's read-only mount {}", shown(&entry.written)))
    }
}

/// The flag as the user gave it, and the real path if that is another.
pub fn described(scope: &Scope, used: &Use, spot: &Spot) -> String {
    let real = Some(&spot.path).filter(|real| *real != Path::new(&used.path));
    let real = real.map(|real| format!(" (really {})", shown(real))).unwrap_or_default();
    if used.flag == "--output=" && used.role == Role::Log && !scope.launch.options.has("output") {
        return format!("with no --output, the log {}{real}", used.path);
    }
    format!("{}{}{real}", used.flag, used.path)
}

pub fn write_elsewhere(scope: &Scope, used: &Use, is_in_container: bool) -> String {
    let dir = scope.site.writable_dir();
    // A guessed path must never be offered for deleting.
    if used.is_removal() {
        return format!(
            "nothing there can be moved or deleted; keep the job's own files on a writable volume, such as {}",
            shown(&dir)
        );
    }
    let path = dir.join(last_name(&used.path));
    let mount = is_in_container.then(|| format!(", with {} among the mounts", shown(&dir)));
    format!(
        "use a shared, writable volume, such as {}{}{}",
        used.flag,
        shown(&path),
        mount.unwrap_or_default()
    )
}
