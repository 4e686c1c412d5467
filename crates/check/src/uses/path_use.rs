//! One path that a job names: where it is named, and what it is for.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::text::pasted;
use sstage_site::request::escape;
use sstage_site::submission::Word;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Slurm's `--output` or `--error`.
    Log,
    /// Something that the user expects to find afterwards.
    Result,
    /// Any other write.
    Write,
    MakeDir,
    Cache,
    /// An index that rank 0 builds, and all ranks read.
    Index,
    /// Data beside which such an index is built.
    IndexedData,
    Read,
}

pub const WRITES: [Purpose; 4] = [Purpose::Log, Purpose::Result, Purpose::Write, Purpose::MakeDir];

/// The option or command that names a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathOrigin {
    Output,
    Error,
    ContainerSave,
    ContainerWorkdir,
    /// With the entry's source.
    StageOut(PathBuf),
    PruneCheckpoints,
    Variable(&'static str),
    /// A program's own flag, and the `=` or space that follows it.
    Flag(String, char),
    /// Any other word of a command.
    Argument,
    Redirect,
    Cp,
    Ln,
    Rsync,
    Mv,
    Rm,
    Rmdir,
    Mkdir,
    Tee,
    Touch,
    Unzip,
    TarExtract,
    TarCreate,
}

impl PathOrigin {
    pub fn removes_files(&self) -> bool {
        matches!(self, Self::Rm | Self::Rmdir | Self::Mv | Self::PruneCheckpoints)
    }

    /// The option or command with another path, for a hint.
    pub fn with_path(&self, path: &Path) -> String {
        match self {
            Self::StageOut(source) => {
                format!("--stage-out={}:{}", pasted(escape(source)), pasted(escape(path)))
            }
            _ => format!("{self}{}", pasted(path)),
        }
    }
}

/// The text that stands before the path in a message.
impl fmt::Display for PathOrigin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::StageOut(source) => return write!(out, "--stage-out={}:", source.display()),
            Self::Variable(name) => return write!(out, "{name}="),
            Self::Flag(name, separator) => return write!(out, "{name}{separator}"),
            Self::Output => "--output=",
            Self::Error => "--error=",
            Self::ContainerSave => "--container-save=",
            Self::ContainerWorkdir => "--container-workdir=",
            Self::PruneCheckpoints => "--prune-checkpoints=",
            Self::Argument => "",
            Self::Redirect => "> ",
            Self::Cp => "cp to ",
            Self::Ln => "ln to ",
            Self::Rsync => "rsync to ",
            Self::Mv => "mv ",
            Self::Rm => "rm ",
            Self::Rmdir => "rmdir ",
            Self::Mkdir => "mkdir ",
            Self::Tee => "tee ",
            Self::Touch => "touch ",
            Self::Unzip => "unzip -d ",
            Self::TarExtract => "tar -C ",
            Self::TarCreate => "tar -f ",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathUse {
    pub purpose: Purpose,
    pub origin: PathOrigin,
    pub path: Word,
    /// Whether it has this purpose in every program that we know of.
    pub is_sure: bool,
}

impl PathUse {
    pub fn sure(purpose: Purpose, origin: PathOrigin, path: Word) -> Self {
        Self { purpose, origin, path, is_sure: true }
    }

    pub fn likely(purpose: Purpose, origin: PathOrigin, path: Word) -> Self {
        Self { purpose, origin, path, is_sure: false }
    }

    pub fn redirect(path: &Word) -> Self {
        let is_log = [".log", ".out", ".err"].iter().any(|end| path.ends_with(end));
        Self::likely(
            if is_log { Purpose::Result } else { Purpose::Write },
            PathOrigin::Redirect,
            path.clone(),
        )
    }
}

impl fmt::Display for PathUse {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.origin, self.path)
    }
}
