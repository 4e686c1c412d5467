//! Works out the pattern for names that may be saves. Only their owner knows whether they are, so
//! the pattern is printed and never applied.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::contents::{holds, is_temporary};
use crate::name;
use crate::run::{RunEntry, Save, is_home_made};
use sstage_base::stored::Bytes;

/// For each pattern, how many names it matches, and the path of one of them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Suggestions(BTreeMap<String, (usize, Bytes)>);

impl Suggestions {
    /// `names` are in the directory `dir`.
    pub fn for_names(dir: &Path, names: &[&str]) -> Self {
        let mut shapes: BTreeMap<Vec<&str>, Vec<Numbered>> = BTreeMap::new();
        for &name in names {
            let numbers = NUMBER.find_iter(name).map(|number| number.as_str()).collect();
            shapes.entry(NUMBER.split(name).collect()).or_default().push((name, numbers));
        }
        let mut found = Self::default();
        shapes.iter().for_each(|(texts, names)| found.add_shape(dir, texts, names));
        found
    }

    /// `texts` stand between the numbers in each of `names`.
    fn add_shape(&mut self, dir: &Path, texts: &[&str], names: &[Numbered]) {
        let (_, first) = &names[0];
        let varies = |field: usize| names.iter().any(|(_, numbers)| numbers[field] != first[field]);
        let Some(counter) = (0..first.len()).find(|&field| varies(field)) else { return };
        let mut by_value: BTreeMap<&str, Vec<Numbered>> = BTreeMap::new();
        names
            .iter()
            .for_each(|name| by_value.entry(name.1[counter]).or_default().push(name.clone()));
        // A number that repeats tells series apart, as in `resnet18_5.pt` and `resnet50_5.pt`.
        if by_value.len() < names.len() {
            return by_value.values().for_each(|names| self.add_shape(dir, texts, names));
        }
        if counts_something_else(texts[counter], texts[counter + 1])
            || by_value.keys().any(|value| value.contains('.'))
        {
            return;
        }
        let mut pattern = texts[0].to_owned();
        for (field, text) in texts[1..].iter().enumerate() {
            let number = if varies(field) { "*" } else { first[field] };
            pattern.extend([if field == counter { "{n}" } else { number }, text]);
        }
        let example = names.iter().map(|(name, _)| *name).min().unwrap_or_default();
        self.0.insert(pattern, (names.len(), Bytes::from(&dir.join(example))));
    }

    pub fn absorb(&mut self, other: Self) {
        for (pattern, (count, example)) in other.0 {
            let known = self.0.entry(pattern).or_insert((0, example.clone()));
            *known = (known.0 + count, example.min(known.1.clone()));
        }
    }

    /// Each pattern with its example. Those that match the most names come first.
    pub fn commonest(&self) -> Vec<(&str, &Path)> {
        let mut all: Vec<_> = self.0.iter().collect();
        all.sort_by_key(|(_, (count, _))| std::cmp::Reverse(*count));
        all.into_iter().map(|(pattern, (_, path))| (&**pattern, Path::new(&**path))).collect()
    }
}

/// A name, and the numbers in it.
type Numbered<'a> = (&'a str, Vec<&'a str>);

static NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[0-9]+(?:\.[0-9]+)?").expect("a fixed pattern"));

/// Whether the text around a number says that it does not count saves.
fn counts_something_else(before: &str, after: &str) -> bool {
    const WORDS: [&str; 13] = [
        "rank", "shard", "part", "fold", "seed", "run", "trial", "version", "layer", "state",
        "states", "exp", "split",
    ];
    let word = before.rsplit(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty());
    after.starts_with("-of-") || word.is_some_and(|word| WORDS.contains(&&*word.to_lowercase()))
}

/// Most numbered directories with weights in them are whole runs, named by a date or a job.
fn speaks_of_saves(name: &[u8]) -> bool {
    let words = ["step", "epoch", "iter", "ckpt", "checkpoint", "save", "snapshot", "model"];
    words.iter().any(|word| holds(&name.to_ascii_lowercase(), word))
}

pub fn has_weights_ending(name: &[u8]) -> bool {
    const ENDINGS: [&str; 12] = [
        ".pt",
        ".pth",
        ".pt.tar",
        ".pth.tar",
        ".ckpt",
        ".safetensors",
        ".bin",
        ".h5",
        ".keras",
        ".pkl",
        ".msgpack",
        ".pdparams",
    ];
    ENDINGS.iter().any(|ending| name.ends_with(ending.as_bytes()))
}

/// The names in one directory that hold weights, and that only a pattern could have pruned.
pub fn candidates<'a>(
    entries: &'a [RunEntry],
    with_weights: &BTreeSet<OsString>,
    saves: &[Save],
    others: &[OsString],
) -> Vec<&'a str> {
    let has_weights = |entry: &&RunEntry| match entry.is_directory {
        true => with_weights.contains(&entry.name) && speaks_of_saves(entry.name.as_bytes()),
        false => entry.may_be_save && has_weights_ending(entry.name.as_bytes()),
    };
    let by_name: BTreeMap<_, _> =
        entries.iter().filter(has_weights).map(|e| (&e.name, e)).collect();
    let is_home_made =
        |save: &Save| by_name.get(&save.name).is_some_and(|entry| is_home_made(entry, save.layout));
    let series = saves.chunk_by(|a, b| a.series == b.series);
    let home_made = series.filter(|series| series.iter().all(is_home_made)).flatten();
    let names = others.iter().chain(home_made.map(|save| &save.name));
    let names = names.filter_map(|name| by_name.get(name)?.name.to_str());
    let is_plain = |name: &&str| {
        !name.contains(['*', '{'])
            && !name.contains(char::is_control)
            && !is_temporary(name.as_bytes())
            && !name::is_special(name.as_bytes())
    };
    names.filter(is_plain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(names: &str) -> String {
        let found = Suggestions::for_names("/run".as_ref(), &names.split(' ').collect::<Vec<_>>());
        found.commonest().iter().map(|(pattern, _)| *pattern).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_number_that_counts_saves_is_found_among_the_others() {
        assert_eq!(patterns("model_5.pt model_10.pt other_1.pt"), "model_{n}.pt");
        assert_eq!(patterns("gpt2-01-0.93.h5 gpt2-02-0.85.h5"), "gpt2-{n}-*.h5");
        assert_eq!(patterns("e1_s100.pt e2_s200.pt"), "e{n}_s*.pt");
        assert_eq!(patterns("r18_1.pt r18_2.pt r50_1.pt r50_2.pt"), "r18_{n}.pt r50_{n}.pt");
    }

    #[test]
    fn shards_folds_and_metrics_get_no_pattern() {
        for names in [
            "model-00001-of-00002.safetensors model-00002-of-00002.safetensors",
            "fold_1.pt fold_2.pt",
            "m_1_rank0.pt m_1_rank1.pt m_2_rank0.pt m_2_rank1.pt",
            "acc_0.91.pt acc_0.93.pt",
        ] {
            assert_eq!(patterns(names), "", "{names}");
        }
    }
}
