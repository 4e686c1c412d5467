//! The paths at which the reading of a source begins.

use std::path::PathBuf;

use super::scan::Root;
use super::{Control, Options, Source, glob};
use sstage_base::message::Result;
use sstage_base::url::Url;

impl Source {
    /// `path` is taken as a pattern if it has wildcards and nothing has that very name.
    pub fn named(path: PathBuf, extract: bool) -> Self {
        let glob = match Url::of(&path) {
            Ok(Some(url)) => url.has_wildcards(),
            _ => glob::is_pattern(&path),
        };
        Self { glob, path, extract }
    }

    pub(super) fn paths(&self, control: &Control) -> Result<Vec<PathBuf>> {
        if self.glob { glob::expand(&self.path, control) } else { Ok(vec![self.path.clone()]) }
    }

    pub(super) fn wanted_paths(
        &self,
        options: &Options,
        control: &Control,
    ) -> Result<Vec<PathBuf>> {
        let mut paths = self.paths(control)?;
        paths.retain(|path| options.share.as_ref().is_none_or(|share| share.has_match(path)));
        Ok(paths)
    }
}

pub(super) fn roots(source: &Source, options: &Options, control: &Control) -> Result<Vec<Root>> {
    if source.glob {
        return named_roots(source.wanted_paths(options, control)?);
    }
    Ok(vec![Root { path: source.path.clone(), name: Default::default() }])
}

pub(super) fn named_roots(matches: Vec<PathBuf>) -> Result<Vec<Root>> {
    glob::require_distinct_names(&matches)?;
    let root = |path: PathBuf| Root { name: path.file_name().unwrap_or_default().into(), path };
    Ok(matches.into_iter().map(root).collect())
}
