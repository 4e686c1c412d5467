//! What a job's sources put at a path in its scratch.

use std::path::Path;

use super::scope::{Scope, in_scratch};
use sstage_site::request::Stage;

/// The entries that the job, or a step up to this one, stages.
pub fn entries<'a>(scope: &Scope<'a>) -> impl Iterator<Item = &'a Stage> + Clone {
    let requests = scope.earlier.iter().chain([scope.launch]).map(|launch| &launch.request);
    requests.chain([&scope.job.submission.job_request]).flat_map(|request| &request.stage)
}

/// The part of `path` below the entry's DEST. What lands at the top of scratch has unknown names.
pub fn below_dest<'a>(scope: &Scope, entry: &Stage, path: &'a Path) -> Option<&'a Path> {
    let dest = entry.dest.as_path();
    let dest =
        Some(dest.strip_prefix(".").unwrap_or(dest)).filter(|dest| *dest != Path::new(""))?;
    in_scratch(scope, path)?.strip_prefix(dest).ok()
}

/// The entry that is shown read-only at `path`, and the flag that makes it so.
pub fn read_only_copy<'a>(scope: &Scope<'a>, path: &Path) -> Option<(&'a Stage, &'static str)> {
    in_scratch(scope, path)?;
    let entry =
        entries(scope).find(|entry| !entry.inside && below_dest(scope, entry, path).is_some())?;
    let is_cached = || {
        let site = scope.site;
        // Sources that share a DEST get private copies.
        let shares_dest = |other: &Stage| {
            other.source != entry.source && other.dest.as_path().starts_with(entry.dest.as_path())
        };
        entry.cache.unwrap_or_else(|| site.is_cached_volume(entry.source.as_path()))
            && site.config.cache.max_size.of(u32::MAX.into()) > 0
            && !entries(scope).any(shares_dest)
    };
    let flag = match entry {
        Stage { mount: true, .. } => "mount",
        Stage { background: true, .. } => "background",
        _ => is_cached().then_some("cache")?,
    };
    Some((entry, flag))
}
