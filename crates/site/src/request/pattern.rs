//! Paths with fields such as `%j`, which expand as in Slurm's `--output`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use sstage_base::JobId;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::Bytes;

/// What Slurm puts for `%a` outside an array.
const NO_ARRAY_TASK: u32 = 4_294_967_294;
const MAX_WIDTH: usize = 10;
/// Slurm's limit for a job's name.
const MAX_JOB_NAME: usize = 1024;
/// No user's or node's name is longer, and no number.
const MAX_OTHER_FIELD: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(Bytes);

/// The values of `%j`, `%u` and `%N`, and of the rest where they are known.
#[derive(Clone, Debug)]
pub struct Fields {
    pub job: JobId,
    pub user: OsString,
    pub node: OsString,
    pub names: Option<JobNames>,
}

/// The values of `%x`, `%A` and `%a`, which Slurm does not give to a worker's prolog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobNames {
    pub name: Bytes,
    pub array_job: Option<JobId>,
    pub array_task: Option<u32>,
}

impl JobNames {
    /// From a job's environment, or the controller epilog's.
    pub fn from_env(get: impl Fn(&str) -> Option<OsString>) -> Self {
        let number = |name| get(name)?.to_str()?.parse().ok();
        Self {
            name: Bytes(get("SLURM_JOB_NAME").unwrap_or_default()),
            array_job: number("SLURM_ARRAY_JOB_ID").map(JobId),
            array_task: number("SLURM_ARRAY_TASK_ID"),
        }
    }
}

impl Fields {
    /// Whether these are enough to expand `pattern`.
    pub fn fill(&self, pattern: &Pattern) -> bool {
        self.names.is_some() || !pattern.needs_names()
    }

    /// Placeholders for checking a request before its job exists. No two are alike.
    pub(super) fn placeholders() -> Self {
        let names =
            JobNames { name: "%x".into(), array_job: Some(JobId(u32::MAX - 2)), array_task: None };
        Self { job: JobId(u32::MAX), user: "%u".into(), node: "%N".into(), names: Some(names) }
    }
}

/// A run of a pattern's text.
struct Piece<'a> {
    written: &'a [u8],
    /// The letter and the width, if it is a field such as `%4j`.
    field: Option<(u8, usize)>,
}

impl Piece<'_> {
    fn is_one_of(&self, letters: &[u8]) -> bool {
        self.field.is_some_and(|(letter, _)| letters.contains(&letter))
    }
}

impl Pattern {
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        Self(Bytes::from(&text))
    }

    /// A pattern that expands to exactly `path`.
    pub fn literal(path: &Path) -> Self {
        let parts: Vec<&[u8]> = path.as_os_str().as_bytes().split(|&byte| byte == b'%').collect();
        Self::new(OsStr::from_bytes(&parts.join(&b"%%"[..])))
    }

    /// As it was written.
    pub fn as_path(&self) -> &Path {
        Path::new(&*self.0)
    }

    /// Whether it has one of these fields.
    pub fn uses(&self, letters: &[u8]) -> bool {
        self.pieces().any(|piece| piece.is_one_of(letters))
    }

    /// The offset of the first `%` that does not start one of these fields.
    pub fn first_percent_except(&self, letters: &[u8]) -> Option<usize> {
        let is_other = |piece: &Piece| piece.written[0] == b'%' && !piece.is_one_of(letters);
        let before = self.pieces().take_while(|piece| !is_other(piece));
        Some(before.map(|piece| piece.written.len()).sum()).filter(|at| *at < self.0.len())
    }

    /// The most bytes that it can expand to.
    pub(super) fn longest(&self, names: Option<&JobNames>) -> usize {
        let longest = |piece: Piece| match piece.field {
            Some((b'x', _)) => names.map_or(0, |names| names.name.len()).max(MAX_JOB_NAME),
            Some(_) => MAX_OTHER_FIELD,
            None => piece.written.len(),
        };
        self.pieces().map(longest).sum()
    }

    pub(super) fn needs_names(&self) -> bool {
        self.uses(b"xAa")
    }

    pub fn needs_names_as_log(&self) -> bool {
        self.needs_names() || self.uses(b"b")
    }

    /// A batch job's `--output` as the Slurm of this year and month reads it.
    pub fn of_batch_log(text: &Path, release: (u32, u32)) -> Self {
        let text = text.as_os_str().as_bytes();
        // A backslash switches all fields off, and stays only if it is doubled.
        if text.contains(&b'\\') {
            let mut is_escaped = false;
            let mut kept = text.to_vec();
            kept.retain(|&byte| {
                is_escaped = byte == b'\\' && !is_escaped;
                !is_escaped
            });
            return Self::literal(OsStr::from_bytes(&kept).as_ref());
        }
        let unknown: &[u8] = if release < (24, 11) {
            b"brS"
        } else if release < (25, 11) {
            b"rS"
        } else {
            b""
        };
        let mut escaped = Vec::new();
        for piece in Self::new(OsStr::from_bytes(text)).pieces() {
            escaped.extend(piece.is_one_of(unknown).then_some(b'%'));
            escaped.extend(piece.written);
        }
        Self::new(OsStr::from_bytes(&escaped))
    }

    /// Fills the fields that only a batch job's log may have, and leaves the others.
    pub fn for_batch_step(&self, fields: &Fields, restarts: u32, sluid: Option<&str>) -> Self {
        let task =
            fields.names.as_ref().and_then(|names| names.array_task).unwrap_or(NO_ARRAY_TASK);
        let mut text = Vec::new();
        for Piece { written, field } in self.pieces() {
            let value = field.and_then(|(letter, width)| match letter {
                b'J' => Some(format!("{:0width$}", fields.job.0)),
                b'n' | b't' => Some(format!("{:0width$}", 0)),
                b'b' => Some(format!("{:0width$}", task % 10)),
                b'r' => Some(format!("{restarts:0width$}")),
                b's' => Some("batch".into()),
                b'S' => sluid.map(Into::into),
                _ => None,
            });
            text.extend(value.as_ref().map_or(written, |value| value.as_bytes()));
        }
        Self::new(OsStr::from_bytes(&text))
    }

    /// The directories before the first name that has `%N`.
    pub(super) fn above_node(&self) -> Self {
        // The text is cut and not joined anew, which would take a slash from a URL.
        let mut above = self.as_path().ancestors().map(Self::new);
        above.find(|above| !above.uses(b"N")).unwrap_or_else(|| Self::new(""))
    }

    /// The path, if it is the same for every job.
    pub fn fixed(&self) -> Option<PathBuf> {
        (!self.uses(b"juNxAa")).then(|| self.expand(&Fields::placeholders()))
    }

    pub fn expand(&self, fields: &Fields) -> PathBuf {
        let names = fields.names.as_ref();
        self.replace(|letter, width| {
            let padded = |number: u32| format!("{number:0width$}").into();
            Some(match letter {
                b'u' => fields.user.clone(),
                b'N' => fields.node.clone(),
                b'x' => names.map_or(OsString::new(), |names| names.name.0.clone()),
                b'j' => padded(fields.job.0),
                b'A' => padded(names.and_then(|names| names.array_job).unwrap_or(fields.job).0),
                b'a' => padded(names.and_then(|names| names.array_task).unwrap_or(NO_ARRAY_TASK)),
                _ => return None,
            })
        })
    }

    /// Expands `%u` and `%x`, which are known at submission, and leaves the other fields.
    pub fn expand_before_job(&self, user: &str, job_name: &str) -> PathBuf {
        self.replace(|letter, width| match (letter, width) {
            (b'u', 0) => Some(user.into()),
            (b'x', 0) => Some(job_name.into()),
            _ => None,
        })
    }

    /// A field for which `value` has no answer stays as it was written.
    fn replace(&self, value: impl Fn(u8, usize) -> Option<OsString>) -> PathBuf {
        let mut path = OsString::new();
        for Piece { written, field } in self.pieces() {
            match field.and_then(|(letter, width)| value(letter, width)) {
                Some(value) => path.push(value),
                None if written == b"%%" => path.push("%"),
                None => path.push(OsStr::from_bytes(written)),
            }
        }
        path.into()
    }

    /// Expands a path that submission made absolute, unless the request was forged.
    pub fn absolute(&self, fields: &Fields) -> Result<PathBuf> {
        let path = self.expand(fields);
        if !(path.is_absolute() || sstage_base::url::Url::of(&path)?.is_some())
            || path.as_os_str().as_bytes().contains(&0)
        {
            return Err(Problem::new(format!("`{}` is not an absolute path", shown(&path)))
                .hint("submit the job again with sbatch, salloc or srun"));
        }
        Ok(path)
    }

    fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let mut rest = self.0.as_bytes();
        std::iter::from_fn(move || {
            let (field, length) = match rest {
                [] => return None,
                [b'%', b'%', ..] => (None, 2),
                [b'%', tail @ ..] => {
                    let digits = tail.iter().take_while(|byte| byte.is_ascii_digit()).count();
                    let width = String::from_utf8_lossy(&tail[..digits]).parse().unwrap_or(0);
                    match tail.get(digits).filter(|letter| letter.is_ascii_alphabetic()) {
                        Some(&letter) => (Some((letter, MAX_WIDTH.min(width))), digits + 2),
                        None => (None, 1),
                    }
                }
                _ => (None, rest.iter().take_while(|byte| **byte != b'%').count()),
            };
            Some(Piece { written: rest.split_off(..length)?, field })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn before_the_job_exists_only_its_user_and_name_are_filled_in() {
        let path = Pattern::new("/%u/%x-%4j.%t/%%u/5%").expand_before_job("alice", "train");
        assert_eq!(path, Path::new("/alice/train-%4j.%t/%u/5%"));
    }

    #[test]
    fn a_batch_log_has_the_fields_of_its_slurm() {
        let names =
            JobNames { name: "run".into(), array_job: Some(JobId(5)), array_task: Some(13) };
        let fields = Fields { job: JobId(7), names: Some(names), ..Fields::placeholders() };
        let log = |text: &str, release| {
            let log = Pattern::of_batch_log(text.as_ref(), release);
            log.for_batch_step(&fields, 2, Some("sAB")).expand(&fields)
        };
        let all = "/%x.%3J.%s.%2n.%t.%b.%r.%S.%%t";
        assert_eq!(log(all, (26, 5)), Path::new("/run.007.batch.00.0.3.2.sAB.%t"));
        assert_eq!(log(all, (24, 11)), Path::new("/run.007.batch.00.0.3.%r.%S.%t"));
        assert_eq!(log(all, (22, 5)), Path::new("/run.007.batch.00.0.%b.%r.%S.%t"));
        assert_eq!(log(r"/\%j\\%J", (26, 5)), Path::new(r"/%j\%J"));
    }

    #[test]
    fn a_percent_sign_is_found_unless_its_field_is_excepted() {
        let first = |text| Pattern::new(text).first_percent_except(b"j");
        assert_eq!(
            ["/a/%4j", "/%j/%t", "/%%j", "/5%"].map(first),
            [None, Some(4), Some(1), Some(2)]
        );
    }
}
