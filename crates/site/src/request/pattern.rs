//! Paths with `%j` and its kin, which expand as in Slurm's `--output`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::Bytes;

/// What Slurm puts for `%a` outside an array.
const NO_ARRAY_TASK: u32 = 4_294_967_294;
const MAX_WIDTH: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(Bytes);

/// The values of `%j`, `%u` and `%N`, and of the rest where they are known.
#[derive(Clone, Debug)]
pub struct Fields {
    pub job: u32,
    pub user: OsString,
    pub node: OsString,
    pub names: Option<JobNames>,
}

/// The values of `%x`, `%A` and `%a`, which Slurm does not give to a worker's prolog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobNames {
    pub name: Bytes,
    pub array_job: Option<u32>,
    pub array_task: Option<u32>,
}

impl JobNames {
    /// From a job's environment, or the controller epilog's.
    pub fn from_env(get: impl Fn(&str) -> Option<OsString>) -> Self {
        let number = |name| get(name)?.to_str()?.parse().ok();
        Self {
            name: Bytes(get("SLURM_JOB_NAME").unwrap_or_default()),
            array_job: number("SLURM_ARRAY_JOB_ID"),
            array_task: number("SLURM_ARRAY_TASK_ID"),
        }
    }
}

impl Fields {
    /// Whether these are enough to expand `pattern`.
    pub fn fill(&self, pattern: &Pattern) -> bool {
        self.names.is_some() || !pattern.needs_names()
    }

    /// Stand-ins for checking a request before its job exists. No two are alike.
    pub(super) fn placeholders() -> Self {
        let names = JobNames { name: "%x".into(), array_job: Some(u32::MAX - 2), array_task: None };
        Self { job: u32::MAX, user: "%u".into(), node: "%N".into(), names: Some(names) }
    }
}

enum Piece<'a> {
    Text(&'a [u8]),
    Field { letter: u8, width: usize },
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
        self.pieces()
            .any(|piece| matches!(piece, Piece::Field { letter, .. } if letters.contains(&letter)))
    }

    pub(super) fn needs_names(&self) -> bool {
        self.uses(b"xAa")
    }

    /// The directories before the first name that has `%N`.
    pub(super) fn above_node(&self) -> Self {
        let names = self.as_path().iter().take_while(|name| !Self::new(name).uses(b"N"));
        Self::new(names.collect::<PathBuf>())
    }

    /// The path, if it is the same for every job.
    pub fn fixed(&self) -> Option<PathBuf> {
        (!self.uses(b"juNxAa")).then(|| self.expand(&Fields::placeholders()))
    }

    pub fn expand(&self, fields: &Fields) -> PathBuf {
        let names = fields.names.as_ref();
        let mut path = Vec::new();
        for piece in self.pieces() {
            match piece {
                Piece::Text(text) => path.extend(text),
                Piece::Field { letter: b'u', .. } => path.extend(fields.user.as_bytes()),
                Piece::Field { letter: b'N', .. } => path.extend(fields.node.as_bytes()),
                Piece::Field { letter: b'x', .. } => {
                    path.extend(names.map_or(&[][..], |n| n.name.as_bytes()))
                }
                Piece::Field { letter, width } => {
                    let number = match letter {
                        b'A' => names.and_then(|names| names.array_job).unwrap_or(fields.job),
                        b'a' => names.and_then(|names| names.array_task).unwrap_or(NO_ARRAY_TASK),
                        _ => fields.job,
                    };
                    path.extend(format!("{number:0width$}").bytes());
                }
            }
        }
        OsString::from_vec(path).into()
    }

    /// Expands a path that submission made absolute, unless the request was forged.
    pub fn absolute(&self, fields: &Fields) -> Result<PathBuf> {
        let path = self.expand(fields);
        if !path.is_absolute() || path.as_os_str().as_bytes().contains(&0) {
            return Err(Problem::new(format!("`{}` is not an absolute path", shown(&path)))
                .hint("submit the job again with sbatch, salloc or srun"));
        }
        Ok(path)
    }

    fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let mut rest = self.0.as_bytes();
        std::iter::from_fn(move || {
            let (piece, length) = match rest {
                [] => return None,
                [b'%', b'%', ..] => (Piece::Text(b"%"), 2),
                [b'%', tail @ ..] => {
                    let digits = tail.iter().take_while(|byte| byte.is_ascii_digit()).count();
                    let width = String::from_utf8_lossy(&tail[..digits]).parse().unwrap_or(0);
                    match tail.get(digits) {
                        Some(&letter) if b"juNxAa".contains(&letter) => {
                            (Piece::Field { letter, width: MAX_WIDTH.min(width) }, digits + 2)
                        }
                        _ => (Piece::Text(b"%"), 1),
                    }
                }
                _ => (Piece::Text(&rest[..1]), 1),
            };
            rest = &rest[length..];
            Some(piece)
        })
    }
}
