//! Small helpers for words and paths.

use std::ffi::OsStr;
use std::path::Path;

use sstage_base::wildcards::has_shell_wildcards;
use sstage_site::submission::Word;

/// `path` as seen from `dir`. It starts with `/` unless its start is unknown.
pub fn absolute(dir: &Word, path: &Word) -> Word {
    if path.starts_with('/') || path.starts_unknown() {
        return path.clone();
    }
    Word::lossy(Path::new(dir).join(path).components().as_path())
}

/// Whether `path` names the same file now as when the job runs.
pub fn is_literal(path: impl AsRef<OsStr>) -> bool {
    Word::lossy(path).is_literal()
}

/// A path or a value as one word of a command in a hint.
pub fn pasted(text: impl AsRef<OsStr>) -> String {
    Word::lossy(text).quoted()
}

pub fn last_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

/// Whether one may lie inside the other, whatever their unknown parts and wildcards turn out to be.
pub fn may_overlap(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    let is_open = |name: &OsStr| !is_literal(name) || has_shell_wildcards(name) || name == "..";
    let pairs = one.as_ref().iter().zip(other.as_ref());
    pairs.filter(|(a, b)| a != b).take(1).all(|(a, b)| is_open(a) || is_open(b))
}

/// Whether `word` is in a list that is written with spaces.
pub fn among(word: &str, list: &str) -> bool {
    list.contains(word) && list.split_ascii_whitespace().any(|listed| listed == word)
}

/// Splits what follows a `$`, if that is `NAME` or `{NAME}`.
pub fn name_and_rest(text: &str) -> Option<(&str, &str)> {
    let (text, close) = text.strip_prefix('{').map_or((text, ""), |inner| (inner, "}"));
    let length = text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    let (name, rest) = text.split_at(length.count());
    name.bytes().next().filter(|first| !first.is_ascii_digit())?;
    Some((name, rest.strip_prefix(close)?))
}
