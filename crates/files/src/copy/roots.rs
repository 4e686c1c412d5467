//! The paths at which the reading of a source begins.

use std::collections::HashSet;
use std::path::PathBuf;

use super::exclude::Selection;
use super::scan::Root;
use super::{Control, Options, Source, glob};
use sstage_base::message::{Problem, Result, shown};
use sstage_base::url::Url;
use sstage_base::wildcards::is_recursive;

impl Source {
    /// `path` is taken as a pattern if it has wildcards and nothing has that very name.
    pub fn named(path: PathBuf, extract: bool) -> Self {
        let glob = match Url::of(&path) {
            Ok(Some(url)) => url.has_wildcards(),
            _ => glob::is_pattern(&path),
        };
        Self { glob, path, extract }
    }

    /// Whether it is a glob whose matches land side by side, and do not keep their paths.
    pub(super) fn is_of_matches(&self) -> bool {
        self.glob && (self.extract || !is_recursive(&self.path))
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
    if source.is_of_matches() {
        return named_roots(source.wanted_paths(options, control)?);
    }
    let mut root = Root { path: source.path.clone(), ..Root::default() };
    if source.glob {
        let fixed = glob::fixed_part(&source.path);
        let below = |path: PathBuf| path.iter().skip(fixed.iter().count()).collect::<PathBuf>();
        let matches: HashSet<_> = source.paths(control)?.into_iter().map(below).collect();
        if matches.iter().any(|path| path.iter().any(|name| name == "..")) {
            let cause = format!("the pattern {} has both ** and ..", shown(&source.path));
            return Err(Problem::new(cause).hint("write it without .. after a wildcard"));
        }
        root.path = if fixed.as_os_str().is_empty() { ".".into() } else { fixed.into() };
        root.only = Some(Selection::of(matches));
    }
    Ok(vec![root])
}

pub(super) fn named_roots(matches: Vec<PathBuf>) -> Result<Vec<Root>> {
    glob::require_distinct_names(&matches)?;
    let root = |path: PathBuf| Root {
        name: path.file_name().unwrap_or_default().into(),
        path,
        only: None,
    };
    Ok(matches.into_iter().map(root).collect())
}
