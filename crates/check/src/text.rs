//! Words and paths of which a part may not be known.

use std::path::Path;

/// Stands for text that cannot be known. Bytes that are not UTF-8 turn into it as well.
pub const UNKNOWN: &str = "\u{fffd}";

/// Stands for the id of a job that does not exist yet, as it does in Slurm's patterns. The width
/// changes nothing there, and tells it from a `%j` that the user wrote.
pub const JOB_ID: &str = "%1j";

/// `text` as the user reads it.
pub fn readable(text: &str) -> String {
    text.replace(UNKNOWN, "…").replace(JOB_ID, "${SLURM_JOB_ID}")
}

pub fn is_known(text: &str) -> bool {
    !text.contains(UNKNOWN)
}

/// Whether `path` names one file today: it has no unknown part, `%` pattern or `$`.
pub fn is_literal(path: &str) -> bool {
    is_known(path) && !path.contains(['%', '$', '`', '"'])
}

/// `path` as seen from `dir`. It starts with `/` unless its start is unknown.
pub fn absolute(dir: &str, path: &str) -> String {
    if path.starts_with('/') || path.starts_with(UNKNOWN) {
        return path.into();
    }
    Path::new(dir).join(path).components().as_path().to_string_lossy().into_owned()
}

pub fn last_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or(path)
}

/// Whether one may lie inside the other, whatever their unknown parts and wildcards turn out to be.
pub fn may_overlap(one: &str, other: &str) -> bool {
    let is_open = |name: &std::ffi::OsStr| {
        let name = name.to_string_lossy();
        !is_literal(&name) || name.contains(['*', '?', '[']) || name == ".."
    };
    let pairs = Path::new(one).iter().zip(Path::new(other).iter());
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
