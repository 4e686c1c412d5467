//! What an archive's name says: what its content is called, and which part of a whole it is.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use sstage_base::url::Url;

const COMPRESSED: [&str; 8] = [".gz", ".bgz", ".zst", ".zstd", ".xz", ".lzma", ".bz2", ".lz4"];
const COMPRESSED_TARS: [&str; 5] = [".tgz", ".tzst", ".txz", ".tbz", ".tbz2"];
const SEPARATORS: &[u8] = b"._-";

/// The last name of a path or a URL.
pub fn last(path: &Path) -> OsString {
    match Url::of(path) {
        Ok(Some(url)) => url.last_name().unwrap_or("index".into()).into(),
        _ => path.file_name().unwrap_or_default().into(),
    }
}

/// What is left must be a name, so `...tar` has no ending.
fn without<'a>(name: &'a OsStr, endings: &[&str]) -> Option<&'a OsStr> {
    let name = name.as_bytes();
    let stem = endings.iter().find_map(|ending| {
        let (stem, end) = name.split_at(name.len().checked_sub(ending.len())?);
        end.eq_ignore_ascii_case(ending.as_bytes()).then_some(stem)
    })?;
    (!matches!(stem, b"" | b"." | b"..")).then(|| OsStr::from_bytes(stem))
}

/// `data.csv` for `data.csv.gz`.
pub fn decompressed(name: &OsStr) -> &OsStr {
    without(name, &COMPRESSED).unwrap_or(name)
}

/// `data` for `data.tar.gz`, if the name is a tar's.
pub fn tar_stem(name: &OsStr) -> Option<&OsStr> {
    without(decompressed(name), &[".tar"]).or_else(|| without(name, &COMPRESSED_TARS))
}

/// As [`tar_stem`], for a zip too.
pub fn archive_stem(name: &OsStr) -> Option<&OsStr> {
    tar_stem(name).or_else(|| without(name, &[".zip"]))
}

/// The directory that is named after an archive.
pub fn directory(name: &OsStr) -> &OsStr {
    archive_stem(name).unwrap_or_else(|| decompressed(name))
}

pub fn has_ending(name: &OsStr) -> bool {
    directory(name) != name
}

/// `data.tgz` for `data.tgz.part07`, and `data.zip` for `data.z01`: the archive that the name
/// itself says it is a part of.
pub fn whole(name: &OsStr) -> Option<OsString> {
    let part = PartName::of(name.as_ref())?;
    part.last_of_zip().map(Into::into).or_else(|| {
        let name = name.as_bytes();
        let mut cuts = (1..name.len()).rev().map(|at| name.split_at(at));
        let (whole, _) =
            cuts.find(|(whole, rest)| has_ending(OsStr::from_bytes(whole)) && is_count(rest))?;
        Some(OsStr::from_bytes(whole).into())
    })
}

/// Whether `text` is like `.partaa` or `_007`.
fn is_count(text: &[u8]) -> bool {
    let mut words = text.split(|byte| SEPARATORS.contains(byte)).filter(|word| !word.is_empty());
    let Some(last) = words.next_back() else { return false };
    let count = last.strip_prefix(b"part").unwrap_or(last);
    words.all(|word| word == b"part")
        && (count.iter().all(u8::is_ascii_digit) || count.iter().all(u8::is_ascii_lowercase))
}

/// The name of the archive whose first part is `first`.
pub fn joined(first: &OsStr) -> OsString {
    whole(first).unwrap_or_else(|| {
        let name = first.as_bytes();
        let mut stem = match PartName::of(first.as_ref()) {
            Some(part) if part.is_number() => part.stem,
            _ => name.strip_suffix(b"aa").unwrap_or(name),
        };
        stem = stem.strip_suffix(b"_").or(stem.strip_suffix(b"-")).unwrap_or(stem);
        stem = stem.strip_suffix(b"part").unwrap_or(stem);
        while let Some((_, rest)) = stem.split_last().filter(|(end, _)| SEPARATORS.contains(end)) {
            stem = rest;
        }
        OsStr::from_bytes(if stem.is_empty() { name } else { stem }).into()
    })
}

/// A path that ends in a count, in digits or in small letters, as those that `split` makes do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartName<'a> {
    stem: &'a [u8],
    /// So that 9 sorts before 10. It is zero for letters.
    digits: usize,
    count: &'a [u8],
}

impl<'a> PartName<'a> {
    /// `None` too if it has an archive's ending.
    pub fn of(path: &'a Path) -> Option<Self> {
        let bytes = path.as_os_str().as_bytes();
        let length = |is: fn(&u8) -> bool| bytes.iter().rev().take_while(|byte| is(byte)).count();
        let digits = length(u8::is_ascii_digit);
        let (stem, count) = bytes.split_at(bytes.len() - digits - length(u8::is_ascii_lowercase));
        (!count.is_empty() && !has_ending(path.file_name()?)).then_some(Self {
            stem,
            digits,
            count,
        })
    }

    fn is_number(&self) -> bool {
        self.digits > 0
    }

    /// The lowest and the highest sign.
    fn signs(&self) -> (u8, u8) {
        if self.is_number() { (b'0', b'9') } else { (b'a', b'z') }
    }

    fn with(&self, count: &[u8]) -> PathBuf {
        OsString::from_vec([self.stem, count].concat()).into()
    }

    /// Adds or takes one, and says whether that ran over.
    fn stepped(&self, is_up: bool) -> (Vec<u8>, bool) {
        let ((low, high), mut count) = (self.signs(), self.count.to_vec());
        let (last, wrapped) = if is_up { (high, low) } else { (low, high) };
        for sign in count.iter_mut().rev() {
            if *sign != last {
                *sign = if is_up { *sign + 1 } else { *sign - 1 };
                return (count, false);
            }
            *sign = wrapped;
        }
        (count, true)
    }

    fn next_count(&self) -> Vec<u8> {
        let (count, ran_over) = self.stepped(true);
        if ran_over { [&[self.signs().0 + 1], &count[..]].concat() } else { count }
    }

    pub fn next(&self) -> PathBuf {
        self.with(&self.next_count())
    }

    /// `None` for `00` and `aa`.
    pub fn previous(&self) -> Option<PathBuf> {
        let (count, ran_over) = self.stepped(false);
        (!ran_over && !self.count.ends_with(b"aa")).then(|| self.with(&count))
    }

    /// Some programs count from 0, and others from 1.
    pub fn may_be_first(&self) -> bool {
        let is_one =
            self.count.strip_suffix(b"1").is_some_and(|zeros| zeros.iter().all(|n| *n == b'0'));
        is_one || self.previous().is_none()
    }

    pub fn is_followed_by(&self, later: &Self) -> bool {
        // GNU split widens the count by two as it runs out: `zaaa` follows `yz`, and `9000` `89`.
        let more = later.count.strip_prefix(&self.next_count()[..]);
        self.stem == later.stem
            && more.is_some_and(|more| more.is_empty() || more == [self.signs().0; 2])
    }

    /// Whether both may be parts of one whole, with or without others between them.
    pub fn is_akin_to(&self, later: &Self) -> bool {
        // The letters that come before a count, as in `partaa`, cannot be told from it.
        let word = |part: &Self| &part.count[..part.count.len().saturating_sub(2)];
        (self.stem, self.is_number()) == (later.stem, later.is_number())
            && (self.is_number() || word(self) == word(later) || self.is_followed_by(later))
    }

    /// `data.zip` for `data.z01`, as `zip -s` names them.
    pub fn last_of_zip(&self) -> Option<PathBuf> {
        match self.stem {
            [.., b'.', b'z'] if self.digits > 1 => Some(self.with(b"ip")),
            [.., b'.', b'Z'] if self.digits > 1 => Some(self.with(b"IP")),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(name: &str) -> PartName<'_> {
        PartName::of(name.as_ref()).unwrap()
    }

    #[test]
    fn a_directory_is_named_without_the_ending_and_never_leads_up() {
        for (name, expected) in [
            ("n01.tar", "n01"),
            ("v1.2.TAR.GZ", "v1.2"),
            ("a.tbz2", "a"),
            ("a.zip", "a"),
            ("shard.007", "shard.007"),
            ("...tar", "...tar"),
            ("...gz", "...gz"),
            (".zip", ".zip"),
        ] {
            assert_eq!(directory(name.as_ref()), expected);
        }
    }

    #[test]
    fn parts_are_named_after_their_whole() {
        for (first, expected) in [
            ("t.tgz.partaa", "t.tgz"),
            ("t.tar.gz.part-000", "t.tar.gz"),
            ("t.tar.bz200", "t.tar.bz2"),
            ("t.csv.gzaa", "t.csv.gz"),
            ("t.z01", "t.zip"),
            ("videos_part_aa", "videos"),
            ("videos.001", "videos"),
            ("xaa", "x"),
            ("..00", "..00"),
        ] {
            assert_eq!(joined(first.as_ref()), expected);
        }
        assert_eq!(["t.tar.lz4", "shard-01"].map(|name| whole(name.as_ref())), [None, None]);
    }

    #[test]
    fn parts_follow_each_other_as_split_counts() {
        for (one, next) in
            [("xaz", "xba"), ("xyz", "xzaaa"), ("t.09", "t.10"), ("t.89", "t.9000"), ("p9", "p10")]
        {
            assert!(part(one) < part(next) && part(one).is_followed_by(&part(next)), "{one}");
        }
        assert!(part("t.aa").is_akin_to(&part("t.ac")));
        assert!(!part("t.aa").is_followed_by(&part("t.ac")));
        assert!(!part("trainab").is_akin_to(&part("valaa")));
    }
}
