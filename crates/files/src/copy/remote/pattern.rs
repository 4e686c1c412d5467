//! Matches a glob against a store's keys.

use std::path::Path;

use globset::GlobMatcher;

use sstage_base::message::Result;
use sstage_base::ranges::Ranges;
use sstage_base::wildcards::{has_wildcards, is_recursive, matcher};

pub struct Pattern {
    /// The names before the first wildcard.
    pub prefix: String,
    /// The others.
    names: Vec<(String, Option<GlobMatcher>)>,
    keeps_paths: bool,
    pub ranges: Option<Ranges>,
}

impl Pattern {
    pub fn of(key: &str) -> Result<Self> {
        let names: Vec<&str> = key.split('/').collect();
        let fixed = names.iter().take_while(|name| !has_wildcards(name.as_ref())).count();
        let (prefix, names) = names.split_at(fixed.min(names.len() - 1));
        let compile = |name: &&str| {
            let glob = has_wildcards(name.as_ref()).then(|| matcher(name.as_ref())).transpose()?;
            Ok((name.to_string(), glob))
        };
        Ok(Self {
            prefix: prefix.join("/"),
            names: names.iter().map(compile).collect::<Result<_>>()?,
            keeps_paths: is_recursive(key.as_ref()),
            ranges: Ranges::of(names.join("/").as_ref())?,
        })
    }

    /// Whether two matches may be given one path.
    pub fn may_clash(&self) -> bool {
        self.names.len() > 1 && !self.keeps_paths
    }

    /// If `key` is a match or lies in one: the key of that match, and its own path in the copy.
    pub fn split<'k>(&mut self, key: &'k str) -> Option<(&'k str, &'k str)> {
        let top = if self.prefix.is_empty() { 0 } else { self.prefix.len() + 1 };
        // The places in the pattern that the names so far can have led to.
        let (mut places, mut start) = (vec![0], top);
        for name in key.get(top..)?.split('/') {
            places = self.after(places, name);
            let end = start + name.len();
            if places.last() == Some(&self.names.len())
                && self.ranges.as_mut().is_none_or(|ranges| ranges.see(Path::new(&key[top..end])))
            {
                return Some((&key[..end], &key[if self.keeps_paths { top } else { start }..]));
            }
            start = end + 1;
        }
        None
    }

    fn after(&self, mut places: Vec<usize>, name: &str) -> Vec<usize> {
        let mut next = Vec::new();
        while let Some(place) = places.pop() {
            let Some((text, glob)) = self.names.get(place) else { continue };
            let is_shown = !name.starts_with('.') || text.starts_with('.');
            if text == "**" && place + 1 < self.names.len() {
                places.push(place + 1);
                next.extend(is_shown.then_some(place));
            } else if name == text
                || glob.as_ref().is_some_and(|glob| is_shown && glob.is_match(name))
            {
                next.push(place + 1);
            }
        }
        next.sort_unstable();
        next.dedup();
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_match_as_paths_do() {
        for (pattern, key, path) in [
            ("set/*.tar", "set/a.tar", Some("a.tar")),
            ("set/*/x", "set/a/x/y", Some("x/y")),
            ("set/*", "set/.a", None),
            ("set/**/*.pq", "set/a.pq", Some("a.pq")),
            ("set/**/*.pq", "set/a/b/c.pq/0", Some("a/b/c.pq/0")),
            ("**/*.pq", "a/.b/c.pq", None),
            ("set/**", "set/a/b", Some("a/b")),
            ("s-{08..10}", "s-09", Some("s-09")),
            ("s-{08..10}", "s-11", None),
        ] {
            let found = Pattern::of(pattern).unwrap().split(key).map(|(_, path)| path);
            assert_eq!(found, path, "{pattern} {key}");
        }
    }
}
