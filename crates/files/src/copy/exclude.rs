//! Patterns for what a copy leaves out.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use sstage_base::message::{Problem, Result, shown};

/// A pattern without `/` matches a name at any depth, and one with `/` the path below the source.
/// A `/` at the end does not count as one, and makes the pattern match directories only.
#[derive(Clone, Debug, Default)]
pub struct Excludes {
    anything: GlobSet,
    directories: GlobSet,
    paths: Arc<HashSet<PathBuf>>,
    only: Option<Arc<Selection>>,
}

/// Some paths below a source, what they hold, and the way to them.
#[derive(Debug)]
pub struct Selection {
    chosen: HashSet<PathBuf>,
    above: HashSet<PathBuf>,
}

impl Selection {
    pub fn of(chosen: HashSet<PathBuf>) -> Arc<Self> {
        let above =
            chosen.iter().flat_map(|path| path.ancestors().skip(1)).map(Into::into).collect();
        Arc::new(Self { chosen, above })
    }

    /// Whether `path` was chosen itself, or leads to one that was.
    pub fn names(&self, path: &Path) -> bool {
        self.chosen.contains(path) || self.above.contains(path)
    }

    pub fn passes_over(&self, path: &Path) -> bool {
        !self.above.contains(path) && !path.ancestors().any(|path| self.chosen.contains(path))
    }
}

impl Excludes {
    pub fn new(patterns: &[impl AsRef<OsStr>]) -> Result<Self> {
        let (mut anything, mut directories) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            let refuse = |why: &dyn std::fmt::Display| {
                Problem::new(format!("cannot exclude \"{}\": {why}", shown(pattern)))
            };
            let text = pattern.as_ref().to_str().ok_or_else(|| {
                refuse(&"it is not UTF-8").hint("write ? in place of each such byte")
            })?;
            let body = text.trim_end_matches('/');
            let whole_path = if body.contains('/') {
                body.trim_start_matches("./").trim_start_matches('/').to_owned()
            } else {
                format!("**/{body}")
            };
            if body.is_empty() {
                return Err(refuse(&"it names nothing").hint("give a pattern such as '*.tmp'"));
            }
            let glob = GlobBuilder::new(&whole_path).literal_separator(true).build();
            let glob = glob.map_err(|error| {
                refuse(error.kind()).hint("put a backslash before a literal [, {, * or ?")
            })?;
            if body.len() < text.len() { &mut directories } else { &mut anything }.add(glob);
        }
        let build = |set: GlobSetBuilder| {
            set.build().map_err(|error| {
                Problem::new(format!("cannot use the exclude patterns: {error}"))
                    .hint("give fewer or simpler ones")
            })
        };
        Ok(Self { anything: build(anything)?, directories: build(directories)?, ..Self::default() })
    }

    /// Also leaves out these paths below the source, which are no patterns.
    #[doc(hidden)]
    pub fn and_paths(self, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        Self { paths: Arc::new(paths.into_iter().collect()), ..self }
    }

    /// Leaves out all but these paths below the source, what they hold, and the way to them.
    #[doc(hidden)]
    pub fn all_but(chosen: HashSet<PathBuf>) -> Self {
        Self { only: Some(Selection::of(chosen)), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.anything.is_empty()
            && self.directories.is_empty()
            && self.paths.is_empty()
            && self.only.is_none()
    }

    /// Whether the entry at `path` below the source matches. Its parents are not looked at.
    pub fn matches(&self, path: &Path, is_directory: bool) -> bool {
        self.anything.is_match(path)
            || (is_directory && self.directories.is_match(path))
            || self.paths.contains(path)
            || self.only.as_ref().is_some_and(|only| only.passes_over(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excludes(pattern: &str, path: &str, is_directory: bool) -> bool {
        Excludes::new(&[pattern]).unwrap().matches(Path::new(path), is_directory)
    }

    #[test]
    fn a_name_matches_at_any_depth() {
        assert!(excludes("*.tmp", "a.tmp", false));
        assert!(excludes("*.tmp", "x/y\n/.a\n.tmp", false));
        assert!(!excludes("a*c", "ab/c", false));
    }

    #[test]
    fn a_path_matches_from_the_top() {
        for pattern in ["raw/*.png", "/raw/*.png", "./raw/*.png"] {
            assert!(excludes(pattern, "raw/a.png", false));
            assert!(!excludes(pattern, "x/raw/a.png", false));
            assert!(!excludes(pattern, "raw/x/a.png", false));
        }
    }

    #[test]
    fn a_final_slash_means_directories() {
        assert!(excludes("logs/", "run/logs", true));
        assert!(!excludes("logs/", "run/logs", false));
    }

    #[test]
    fn a_broken_pattern_is_refused_with_a_fix() {
        for pattern in ["[a", "", "/"] {
            assert!(Excludes::new(&[pattern]).unwrap_err().hint.is_some());
        }
    }
}
