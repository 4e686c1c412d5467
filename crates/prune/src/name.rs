//! Reads a checkpoint's name. Everything here is a plain function of bytes.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::layouts::{CUSTOM, EVERYDAY, Form, LAYOUTS, Layout};
use sstage_site::config::SavePattern;

/// What a name says about the save that it belongs to.
#[derive(Clone, Debug)]
pub struct SaveName<'a> {
    pub layout: &'static Layout,
    pub series: Series,
    /// The part that all files of the save share.
    pub save: &'a [u8],
    pub number: (u64, u64),
}

/// The saves in one directory whose names have one shape.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series(usize, Vec<u8>);

static KNOWN: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    LAYOUTS
        .iter()
        .chain(EVERYDAY)
        .map(|layout| whole_name(layout.pattern).expect("a layout's pattern"))
        .collect()
});

fn whole_name(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!("(?s-u)^(?:{pattern})$"))
}

/// The save that a file or directory of this name is part of, if any layout or pattern knows it.
pub fn parse<'a>(
    name: &'a [u8],
    is_directory: bool,
    patterns: &[SavePattern],
) -> Option<SaveName<'a>> {
    let other_form = if is_directory { Form::File } else { Form::Directory };
    first_match(name, patterns, |layout| layout.form != other_form)
}

/// As [`parse`], by the user's patterns alone.
pub fn by_pattern<'a>(name: &'a [u8], patterns: &[SavePattern]) -> Option<SaveName<'a>> {
    first_match(name, patterns, |layout| std::ptr::eq(layout, &CUSTOM))
}

fn first_match<'a>(
    name: &'a [u8],
    patterns: &[SavePattern],
    applies: impl Fn(&Layout) -> bool,
) -> Option<SaveName<'a>> {
    if name.starts_with(b".sstage") || !name.iter().any(u8::is_ascii_digit) {
        return None;
    }
    // A pattern comes after the frameworks, so that it cannot switch off what they protect.
    let custom = patterns.iter().map(|pattern| (&CUSTOM, &pattern.regex));
    let everyday = EVERYDAY.iter().zip(&KNOWN[LAYOUTS.len()..]);
    let all = LAYOUTS.iter().zip(&*KNOWN).chain(custom).chain(everyday);
    let (index, (layout, regex)) =
        all.enumerate().find(|(_, (layout, regex))| applies(layout) && regex.is_match(name))?;
    let groups = regex.captures(name)?;
    let text = |group| groups.name(group).map(|found| found.as_bytes());
    let number = |digits| str::from_utf8(digits).ok()?.parse().ok();
    Some(SaveName {
        layout,
        series: Series(
            index,
            ["series", "ending"].map(|group| text(group).unwrap_or_default()).concat(),
        ),
        save: text("save").unwrap_or(name),
        number: (text("major").map_or(Some(0), number)?, number(text("n")?)?),
    })
}

/// Whether a word in the name says that someone cares for this save, as in `best-12.index`.
pub fn is_special(name: &[u8]) -> bool {
    const WORDS: [&str; 7] = ["best", "last", "latest", "final", "end", "bkp", "nemo"];
    // What precedes `--` is the name of a NeMo experiment, which all its saves share.
    let start = name.windows(2).rposition(|pair| pair == b"--").unwrap_or(0);
    (name[start..].split(|byte| !byte.is_ascii_alphabetic()))
        .any(|word| WORDS.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes())))
}

/// A directory in which stage-out assembles saves that are still arriving.
pub fn is_arriving(name: &[u8]) -> bool {
    name.starts_with(b".sstage-saves-")
}

/// A directory in which stage-out left results for their owner to look at.
pub fn is_set_aside(name: &[u8]) -> bool {
    name.ends_with(b".unfinished") || name.ends_with(b".conflicts")
}

/// The metrics in a name such as `gpt--val_loss=0.12-epoch=3.ckpt`.
pub fn scores(name: &[u8]) -> Vec<(String, f64)> {
    static PAIR: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)(\w+)=(-?\d+(?:\.\d+)?)").expect("a fixed pattern"));
    let pairs = PAIR.captures_iter(name).filter_map(|pair| {
        let value = str::from_utf8(&pair[2]).ok()?.parse().ok()?;
        Some((str::from_utf8(&pair[1]).ok()?.to_owned(), value))
    });
    let counters = ["epoch", "step", "global_step", "consumed_samples"];
    pairs.filter(|(key, _)| !counters.contains(&key.as_str())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(name: &str, is_directory: bool) -> Option<u64> {
        parse(name.as_bytes(), is_directory, &[]).map(|name| name.number.1)
    }

    #[test]
    fn only_whole_names_match() {
        assert_eq!(number("checkpoint-500", true), Some(500));
        assert_eq!(number("checkpoint-500", false), None);
        let too_large = "checkpoint-99999999999999999999";
        for name in ["checkpoint-500-merged", "my-step-5", "step-5\n", "lr=0.1-epoch=3", too_large]
        {
            assert_eq!(number(name, true), None, "{name}");
        }
    }

    #[test]
    fn the_loss_in_a_name_is_not_its_number() {
        assert_eq!(number("gpt--val_loss=0.1234-epoch=3.ckpt", false), Some(3));
        assert_eq!(number("gpt--val_loss=2.50-step=99-consumed_samples=800.0", true), Some(99));
        assert_eq!(number("epoch=3-step=400-v1.ckpt", false), Some(400));
        assert_eq!(number("gpt--val_loss=0.1-epoch=3-last.ckpt", false), None);
        assert_eq!(scores(b"gpt--reward=-1.5-epoch=3.ckpt"), [("reward".into(), -1.5)]);
    }

    #[test]
    fn a_pattern_keeps_models_apart_and_takes_the_rest_literally() {
        let patterns = ["*.é{n}-*.h5".parse().unwrap()];
        let series = |name: &str| parse(name.as_bytes(), false, &patterns).map(|name| name.series);
        assert_eq!(series("gen.é1-0.5.h5").unwrap(), series("gen.é20-0.4.h5").unwrap());
        assert_ne!(series("gen.é1-0.5.h5").unwrap(), series("critic.é1-0.5.h5").unwrap());
        assert_eq!(series("gen_é1-0.5.h5"), None);
    }

    #[test]
    fn an_ambiguous_pattern_is_refused() {
        for pattern in ["model-*.h5", "{n}-{n}", "*{n}.h5", "m{n}*", "a/{n}"] {
            assert!(pattern.parse::<SavePattern>().is_err(), "{pattern}");
        }
    }
}
