//! A path that stays inside a job's scratch directory.

use std::ffi::OsStr;
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored::Bytes;

/// The job's `TMPDIR`, inside its scratch. It is short because socket paths are limited.
pub const TMP_DIR: &str = ".tmp";

/// How a directive, which no shell expands, may spell the job's scratch.
const VARIABLES: [&str; 4] = ["$SSTAGE_DIR", "${SSTAGE_DIR}", "$SLURM_TMPDIR", "${SLURM_TMPDIR}"];

/// A path inside scratch, without the variable for scratch that it may start with.
pub fn without_scratch_variable(path: &OsStr) -> &OsStr {
    let after = |name: &&str| match path.as_bytes().strip_prefix(name.as_bytes())? {
        [] | [b'/'] => Some(&b"."[..]),
        [b'/', rest @ ..] => Some(rest),
        _ => None,
    };
    VARIABLES.iter().find_map(after).map_or(path, OsStr::from_bytes)
}

/// Plain names only. With none, it is the scratch directory itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes", into = "Bytes")]
pub struct ScratchPath(PathBuf);

impl ScratchPath {
    pub fn new(path: &Path) -> Result<Self> {
        let refuse = |fault: &str| {
            Problem::new(format!(
                "`{}` {fault}, so it is not a path inside the job's scratch",
                shown(path)
            ))
            .hint("write it relative to scratch, such as `data` for $SSTAGE_DIR/data")
        };
        let mut names = PathBuf::new();
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::Normal(name) if name.len() > 255 => {
                    return Err(refuse("has a name over 255 bytes"));
                }
                Component::Normal(name) if name.as_bytes().contains(&0) => {
                    return Err(refuse("holds a NUL"));
                }
                Component::Normal(name) => names.push(name),
                Component::ParentDir => return Err(refuse("holds `..`")),
                Component::RootDir | Component::Prefix(_) => return Err(refuse("is absolute")),
            }
        }
        Ok(Self(names))
    }

    pub(super) fn for_staging(path: &Path) -> Result<Self> {
        let dest = Self::new(path)?;
        if dest.starts_with(TMP_DIR) {
            return Err(Problem::new(format!(
                "`{dest}` collides with the job's TMPDIR, `{TMP_DIR}`"
            ))
            .hint("give another DEST, as in SRC:DEST"));
        }
        Ok(dest)
    }

    pub fn is_top(&self) -> bool {
        self.0.as_os_str().is_empty()
    }
}

impl Deref for ScratchPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Display for ScratchPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_top() { f.write_str(".") } else { shown(&self.0).fmt(f) }
    }
}

impl TryFrom<Bytes> for ScratchPath {
    type Error = Problem;

    fn try_from(bytes: Bytes) -> Result<Self> {
        Self::new(Path::new(&*bytes))
    }
}

impl From<ScratchPath> for Bytes {
    fn from(path: ScratchPath) -> Self {
        Self(path.0.into())
    }
}
