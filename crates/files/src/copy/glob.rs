//! Expands a pattern such as `/pfs/shards/train-*.tar`, one component at a time.
//!
//! Only directories that a wildcard applies to are listed, so the pattern may lie under a root
//! that cannot be listed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::DirEntry;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use globset::GlobMatcher;

use super::Control;
use super::side_by_side::side_by_side;
use crate::walk::{lock, most_threads};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::ranges::Ranges;
use sstage_base::wildcards::{has_wildcards, matcher};

const MAX_MATCHES: usize = 1_000_000;
const SEARCHES_AT_ONCE: usize = 32;

/// Whether `path` has wildcards and is not itself the name of something.
pub fn is_pattern(path: &Path) -> bool {
    has_wildcards(path.as_os_str()) && path.symlink_metadata().is_err()
}

/// The names of `pattern` that come before its first wildcard. A plain path is whole.
pub fn top(pattern: &Path) -> PathBuf {
    let is_pattern = is_pattern(pattern);
    pattern.iter().take_while(|name| !is_pattern || !has_wildcards(name)).collect()
}

/// As [`top`], but it goes on through a directory such as `run[1]`, and is never the whole.
pub fn fixed_part(pattern: &Path) -> &Path {
    let is_fixed = |above: &&Path| !is_pattern(above);
    pattern.ancestors().skip(1).find(is_fixed).unwrap_or("".as_ref())
}

/// What `pattern` matches, sorted. Each number of a range must match something.
pub fn expand(pattern: &Path, control: &Control) -> Result<Vec<PathBuf>> {
    let (paths, ranges) = in_ranges(pattern, control).map_err(|it| within(pattern, it))?;
    if paths.is_empty() && ranges.is_none() {
        let problem = Problem::new("nothing matches it")
            .hint("try the pattern with `ls -d`; a name's leading dot must be written out");
        return Err(within(pattern, problem));
    }
    ranges.iter().try_for_each(Ranges::require_all).map_err(|it| within(pattern, it))?;
    Ok(paths)
}

/// As [`expand`], but what is missing is no error.
pub fn matches(pattern: &Path, control: &Control) -> Result<Vec<PathBuf>> {
    Ok(in_ranges(pattern, control).map_err(|it| within(pattern, it))?.0)
}

fn within(pattern: &Path, problem: Problem) -> Problem {
    problem.within(format_args!("the pattern {}", shown(pattern)))
}

fn in_ranges(pattern: &Path, control: &Control) -> Result<(Vec<PathBuf>, Option<Ranges>)> {
    let fixed = fixed_part(pattern).iter().count();
    let below = |path: &Path| path.iter().skip(fixed).collect::<PathBuf>();
    let mut ranges = if is_pattern(pattern) { Ranges::of(&below(pattern))? } else { None };
    let mut paths = expand_up_to(pattern, control, MAX_MATCHES)?;
    paths.retain(|path| ranges.as_mut().is_none_or(|ranges| ranges.see(&below(path))));
    Ok((paths, ranges))
}

fn expand_up_to(pattern: &Path, control: &Control, limit: usize) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    let mut last_is_plain = false;
    let mut components = pattern.iter().peekable();
    while let Some(component) = components.next() {
        last_is_plain = !has_wildcards(component);
        if last_is_plain {
            paths.iter_mut().for_each(|path| path.push(component));
        } else if component == "**" && components.peek().is_some() {
            paths = with_subdirectories(paths, control, limit)?;
        } else {
            let matcher = matcher(component);
            paths = gather(&paths, control, limit, |dir| search(dir, component, &matcher, limit))?;
        }
    }
    let only_directories = pattern.as_os_str().as_bytes().ends_with(b"/");
    if last_is_plain || only_directories {
        paths = gather(&paths, control, limit, |path| {
            let wanted = exists(path)? && (!only_directories || path.is_dir());
            Ok(Vec::from_iter(wanted.then(|| path.to_owned())))
        })?;
    }
    paths.sort_unstable();
    Ok(paths)
}

/// As a shell's `**`, it enters no hidden directory and no link.
fn with_subdirectories(
    mut level: Vec<PathBuf>,
    control: &Control,
    limit: usize,
) -> Result<Vec<PathBuf>> {
    let is_entered = |entry: &DirEntry| {
        !is_hidden(&entry.file_name()) && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    let mut all = HashSet::new();
    while !level.is_empty() {
        all.extend(level.iter().cloned());
        require_few(all.len(), limit)?;
        level = gather(&level, control, limit, |dir| list(dir, limit, is_entered))?;
        level.retain(|dir| !all.contains(dir));
    }
    Ok(all.into_iter().collect())
}

/// Matches land side by side under their last names, so those must differ.
pub fn require_distinct_names(matches: &[PathBuf]) -> Result<()> {
    let mut by_name: Vec<_> = matches.iter().map(|path| (path.file_name(), path)).collect();
    by_name.sort_by_key(|(name, _)| *name);
    if let Some((None, path)) = by_name.first() {
        return Err(Problem::new(format!("{} has no last name to be copied to", shown(path)))
            .hint("end the pattern with a name, not with `..`"));
    }
    match by_name.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        None => Ok(()),
        Some(pair) => {
            let (first, second) = (shown(pair[0].1), shown(pair[1].1));
            Err(Problem::new(format!("{first} and {second} would both be copied to one name"))
                .hint("match their parent directories instead, or give each its own DEST"))
        }
    }
}

fn gather(
    paths: &[PathBuf],
    control: &Control,
    limit: usize,
    find: impl Fn(&Path) -> Result<Vec<PathBuf>> + Sync,
) -> Result<Vec<PathBuf>> {
    let all = Mutex::new(Vec::new());
    side_by_side(paths, SEARCHES_AT_ONCE.min(most_threads()), |_, path| {
        let found = control.request(|| find(path))?;
        let mut all = lock(&all);
        all.extend(found);
        require_few(all.len(), limit)
    })?;
    Ok(std::mem::take(&mut lock(&all)))
}

fn require_few(count: usize, limit: usize) -> Result<()> {
    if count > limit {
        return Err(Problem::new(format!("it matches more than {limit} names"))
            .hint("name the directory itself, and exclude what you do not need"));
    }
    Ok(())
}

/// The entries of `dir` that match.
fn search(
    dir: &Path,
    component: &OsStr,
    matcher: &Result<GlobMatcher>,
    limit: usize,
) -> Result<Vec<PathBuf>> {
    let literal = dir.join(component);
    if literal.symlink_metadata().is_ok() {
        return Ok(vec![literal]);
    }
    let matcher = matcher.as_ref().map_err(Problem::clone)?;
    list(dir, limit, |entry| {
        let name = entry.file_name();
        (is_hidden(component) || !is_hidden(&name)) && matcher.is_match(&name)
    })
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".")
}

/// It stops one past `limit`.
fn list(dir: &Path, limit: usize, is_wanted: impl Fn(&DirEntry) -> bool) -> Result<Vec<PathBuf>> {
    let listed = if dir.as_os_str().is_empty() { Path::new(".") } else { dir };
    let entries = match fs::read_dir(listed) {
        Err(error) if is_absent(&error) => return Ok(Vec::new()),
        entries => entries.on("list", listed)?,
    };
    let mut found = Vec::new();
    for entry in entries {
        let entry = entry.on("list", listed)?;
        if is_wanted(&entry) {
            found.push(dir.join(entry.file_name()));
        }
        if found.len() > limit {
            break;
        }
    }
    Ok(found)
}

fn exists(path: &Path) -> Result<bool> {
    match path.symlink_metadata() {
        Err(error) if is_absent(&error) => Ok(false),
        found => found.map(|_| true).on("look at", path),
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(files: &[&str], pattern: &str) -> Result<Vec<PathBuf>> {
        let root = tempfile::tempdir().unwrap();
        for file in files {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let found = expand_up_to(&root.path().join(pattern), &Control::default(), 3)?;
        Ok(found.iter().map(|path| path.strip_prefix(&root).unwrap().into()).collect())
    }

    #[test]
    fn wildcards_match_as_in_a_shell() {
        let files = ["a/x1", "a/x2", "a/.x3", "b/x1", "b/y", "c"];
        for (pattern, expected) in [
            ("a/*", &["a/x1", "a/x2"][..]),
            ("a/.*", &["a/.x3"]),
            ("*/y", &["b/y"]),
            ("?/x[!2]", &["a/x1", "b/x1"]),
            ("{a,c}", &["a", "c"]),
            ("*/", &["a", "b"]),
            ("**/x1", &["a/x1", "b/x1"]),
            ("**/**/c", &["c"]),
            ("b/**", &["b/x1", "b/y"]),
        ] {
            let expected: Vec<_> = expected.iter().map(PathBuf::from).collect();
            assert_eq!(matches(&files, pattern).unwrap(), expected, "{pattern}");
        }
    }

    #[test]
    fn a_name_that_exists_wins_over_its_meaning_as_a_pattern() {
        let files = ["run[1]/a", "run1/b", "odd[/c"];
        assert_eq!(matches(&files, "run[1]/*").unwrap(), [Path::new("run[1]/a")]);
        assert_eq!(matches(&files, "odd[/*").unwrap(), [Path::new("odd[/c")]);
    }

    #[test]
    fn a_pattern_that_cannot_be_served_says_why() {
        let files = ["a", "b", "c", "d"];
        for (pattern, cause) in [("*", "more than 3 names"), ("[a", "unclosed")] {
            let problem = matches(&files, pattern).unwrap_err();
            assert!(problem.cause.contains(cause) && problem.hint.is_some(), "{problem}");
        }
        let empty = tempfile::tempdir().unwrap();
        for pattern in ["*.tar", "gone/*"] {
            let problem = expand(&empty.path().join(pattern), &Control::default()).unwrap_err();
            assert!(problem.cause.contains("nothing matches") && problem.hint.is_some());
        }
    }

    #[test]
    fn two_matches_with_one_last_name_collide() {
        let problem =
            require_distinct_names(&["a/x", "a/y", "b/x"].map(PathBuf::from)).unwrap_err();
        assert!(problem.cause.starts_with("a/x and b/x"), "{problem}");
    }
}
