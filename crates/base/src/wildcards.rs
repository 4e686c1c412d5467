//! Wildcards in one component of a path. Finding what matches on a disk is the copy engine's work.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use globset::GlobMatcher;

use crate::message::{Problem, Result};
use crate::ranges;

/// In sstage's own patterns, `{a,b}` is a wildcard too.
pub fn has_wildcards(text: &OsStr) -> bool {
    has_shell_wildcards(text) || text.as_bytes().contains(&b'{')
}

/// Whether one of the names of `pattern` is `**`, which stands for any number of directories.
pub fn is_recursive(pattern: &Path) -> bool {
    pattern.iter().any(|name| name == "**")
}

/// For a word that a shell has expanded, in which a remaining `{` is plain text.
pub fn has_shell_wildcards(text: &OsStr) -> bool {
    text.as_bytes().iter().any(|byte| b"*?[".contains(byte))
}

/// Whether one component of a path, with or without wildcards, can stand for `name`.
pub fn name_may_match(component: &OsStr, name: &OsStr) -> bool {
    component == name
        || (has_wildcards(component) && matcher(component).is_ok_and(|glob| glob.is_match(name)))
}

pub fn matcher(component: &OsStr) -> Result<GlobMatcher> {
    let text = component.to_str().ok_or_else(|| {
        Problem::new("a component with wildcards must be UTF-8").hint("write * for the other bytes")
    })?;
    compile(text)
}

/// It takes `**` for `*`, and a range for any number. [`ranges::Ranges`] is exact.
pub fn compile(text: &str) -> Result<GlobMatcher> {
    Ok(ranges::glob(&ranges::widened(text))?.compile_matcher())
}
