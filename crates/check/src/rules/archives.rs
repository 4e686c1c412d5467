//! Sources with `extract` that can never be unpacked.

use std::path::{Path, PathBuf};

use super::made::may_be_made;
use super::scope::{Scope, only_warn_if_waiting};
use super::violation::Violation;
use crate::files::{MAX_NAMES, names};
use sstage_base::wildcards::has_wildcards;
use sstage_files::copy::{Control, glance_at_archives, glob_matches};
use sstage_site::request::Stage;

pub fn unreadable(scope: &Scope) -> Vec<Violation> {
    let judge = |stage: &Stage| {
        let source = stage.source.fixed().filter(|path| path.is_absolute())?;
        let real = scope.site.links.real_path(&source);
        if !scope.site.storage(&real).is_shared() || may_be_made(scope, &real) {
            return None;
        }
        let archives = if stage.glob { few_matches(&source)? } else { vec![source] };
        let problem = glance_at_archives(&archives, stage.exclude.is_empty()).err()?;
        Some(only_warn_if_waiting(scope, problem.into()))
    };
    scope.launch.request.stage.iter().filter(|stage| stage.extract).filter_map(judge).collect()
}

/// All the matches, as only they tell parts from whole archives, or none if listing them takes long.
fn few_matches(pattern: &Path) -> Option<Vec<PathBuf>> {
    let dir = pattern.parent().filter(|dir| !has_wildcards(dir.as_os_str()))?;
    let is_quick = !pattern.ends_with("**") && names(dir).nth(MAX_NAMES).is_none();
    is_quick.then(|| glob_matches(pattern, &Control::default()).ok())?
}
