//! Ranges of numbers in a pattern, such as `shard-{000..099}.tar`, as bash and webdataset read them.

use std::path::Path;

use globset::{Glob, GlobBuilder, GlobSet};

use crate::message::{Problem, Result, shown};

const MAX_NAMES: u64 = 1_000_000;
/// Each name with a wildcard is a pattern of its own, which costs far more than a plain one.
const MAX_PATTERNS: u64 = 10_000;

#[derive(Clone, Copy)]
struct Range {
    low: u64,
    step: u64,
    count: u64,
    width: usize,
}

impl Range {
    /// `text` is what stands between the braces.
    fn parse(text: &str) -> Option<Self> {
        let parts: Vec<&str> = text.splitn(4, "..").collect();
        let number = |text: &str| {
            text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse::<u64>().ok())?
        };
        let (ends, step) = match parts[..] {
            [first, last] => ([first, last], 1),
            [first, last, step] => ([first, last], number(step)?.max(1)),
            _ => return None,
        };
        let (first, last) = (number(ends[0])?, number(ends[1])?);
        let is_padded = ends.iter().any(|end| end.len() > 1 && end.starts_with('0'));
        let width = if is_padded { ends[0].len().max(ends[1].len()) } else { 0 };
        let steps = first.abs_diff(last) / step;
        let low = if first <= last { first } else { first - steps * step };
        // No name is longer, and the standard library panics on a huge width.
        (width < 256).then_some(Self { low, step, count: steps.saturating_add(1), width })
    }

    fn numbers(self) -> impl Iterator<Item = String> {
        (0..self.count)
            .map(move |index| format!("{:01$}", self.low + index * self.step, self.width))
    }
}

/// The ranges of `pattern`, each with the text before it, and the text after the last.
fn split(pattern: &str) -> (Vec<(&str, Range)>, &str) {
    let (mut ranges, mut start) = (Vec::new(), 0);
    for (open, _) in pattern.match_indices('{') {
        let inside = &pattern[open + 1..];
        let length = inside.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(0);
        if !pattern[..open].ends_with('\\')
            && inside[length..].starts_with('}')
            && let Some(range) = Range::parse(&inside[..length])
        {
            ranges.push((&pattern[start..open], range));
            start = open + length + 2;
        }
    }
    (ranges, &pattern[start..])
}

pub fn has_range(pattern: &Path) -> bool {
    !split(&pattern.to_string_lossy()).0.is_empty()
}

/// `pattern` with a wildcard in the place of each range.
pub(crate) fn widened(pattern: &str) -> String {
    let (ranges, rest) = split(pattern);
    ranges.iter().flat_map(|(before, _)| [before, "*[0-9]"]).chain([rest]).collect()
}

pub(crate) fn glob(text: &str) -> Result<Glob> {
    GlobBuilder::new(text).backslash_escape(true).literal_separator(true).build().map_err(|error| {
        Problem::new(error.kind().to_string())
            .hint("write [[] for a plain [, and [{] for a plain {")
    })
}

/// What a pattern's ranges stand for, and which of that has been seen.
pub struct Ranges {
    /// The pattern once for each number, sorted.
    names: Vec<String>,
    /// The same, if they have wildcards.
    globs: GlobSet,
    is_seen: Vec<bool>,
}

impl Ranges {
    /// `None` if it has none. `pattern` and the paths that are shown later start at one directory.
    pub fn of(pattern: &Path) -> Result<Option<Self>> {
        if !has_range(pattern) {
            return Ok(None);
        }
        let text = pattern.to_string_lossy();
        let (ranges, rest) = split(text.trim_end_matches('/'));
        let mut texts = ranges.iter().map(|(before, _)| *before).chain([rest]);
        let has_wildcards = texts.any(|text| text.contains(['*', '?', '[', '{', '\\']));
        let most = if has_wildcards { MAX_PATTERNS } else { MAX_NAMES };
        if ranges.iter().fold(1, |all: u64, (_, range)| all.saturating_mul(range.count)) > most {
            return Err(Problem::new(format!("its ranges stand for more than {most} names"))
                .hint("write * in the place of a range"));
        }
        let mut names = vec![String::new()];
        for (before, range) in ranges {
            let longer =
                |name: String| range.numbers().map(move |at| format!("{name}{before}{at}"));
            names = names.into_iter().flat_map(longer).collect();
        }
        names.iter_mut().for_each(|name| name.push_str(rest));
        names.sort_unstable();
        names.dedup();
        let globs = names.iter().filter(|_| has_wildcards).map(|name| glob(name));
        let globs = GlobSet::new(globs.collect::<Result<Vec<_>>>()?).map_err(|_| {
            Problem::new("it is too complex").hint("write * in the place of a range")
        })?;
        Ok(Some(Self { is_seen: vec![false; names.len()], names, globs }))
    }

    /// Notes a path that the widened pattern matches, and says whether its numbers are wanted.
    pub fn see(&mut self, path: &Path) -> bool {
        let text = path.to_string_lossy();
        let mut found = self.globs.matches(path);
        found.extend(self.names.binary_search_by(|name| name.as_str().cmp(&text)));
        found.iter().for_each(|&index| self.is_seen[index] = true);
        !found.is_empty()
    }

    /// The names that it stands for, unless those have wildcards.
    pub fn plain_names(&self) -> &[String] {
        if self.globs.is_empty() { &self.names } else { &[] }
    }

    /// Fails if a number has led to nothing.
    pub fn require_all(&self) -> Result<()> {
        let mut missing = self.names.iter().zip(&self.is_seen).filter(|(_, is_seen)| !**is_seen);
        let Some((first, _)) = missing.next() else { return Ok(()) };
        let more = match missing.count() {
            0 => String::new(),
            more => format!(", and so are {more} more of the {} names", self.names.len()),
        };
        Err(Problem::new(format!("{} is missing{more}", shown(first)))
            .hint("check both ends of the range and their leading zeros, or write * to take what is there"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(pattern: &str) -> Ranges {
        Ranges::of(pattern.as_ref()).unwrap().unwrap()
    }

    #[test]
    fn numbers_are_written_as_bash_writes_them() {
        for (pattern, names) in [
            ("s-{08..10}.tar", "s-08.tar s-09.tar s-10.tar"),
            ("{9..10}", "10 9"),
            ("{0..002}", "000 001 002"),
            ("{7..2..2}", "3 5 7"),
            ("{0..1}/{4..5}/", "0/4 0/5 1/4 1/5"),
        ] {
            assert_eq!(of(pattern).plain_names().join(" "), names);
        }
        for plain in ["{a..c}", "{1,2}", "{1..}", r"\{1..2}", "{1..2", "{1..2..3..4}", "{"] {
            assert!(!has_range(plain.as_ref()), "{plain}");
        }
    }

    #[test]
    fn each_number_must_be_seen() {
        let mut ranges = of("**/s{1..3}-*");
        let seen = ["a/b/s1-x", "s3-y", "s4-x", "s12-x"].map(|path| ranges.see(path.as_ref()));
        assert_eq!(seen, [true, true, false, false]);
        assert_eq!(ranges.require_all().unwrap_err().cause, "**/s2-* is missing");
        assert!(ranges.see("s2-z".as_ref()) && ranges.require_all().is_ok());
    }

    #[test]
    fn a_huge_range_is_refused_before_it_is_made() {
        for pattern in ["{0..18446744073709551615}", "{0..1000}{0..1000}", "*{0..10000}"] {
            assert!(Ranges::of(pattern.as_ref()).is_err());
        }
    }
}
