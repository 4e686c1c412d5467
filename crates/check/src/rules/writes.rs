//! Writes that will fail.

use super::found::Found;
use super::scope::{Scope, may_be_made};
use super::wording::{described, why_read_only, write_elsewhere};
use crate::files;
use crate::resolve::Spot;
use crate::site::{Class, Presence};
use crate::text::is_literal;
use crate::uses::{Role, Use};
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
            && !(is_literal(&spot.path) && matches!(presence(), Presence::Missing(_)))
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
        let hint = if is_literal(dir) {
            format!("run: mkdir -p {}", shown(dir))
        } else {
            "keep the patterns to the file's own name".into()
        };
        let cause = format!(
            "{used}: Slurm {year}.{month:02} does not make the directory {}, so the job would fail",
            shown(dir)
        );
        (is_missing && !may_be_made(scope, dir)).then(|| Found::new(cause, hint))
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
