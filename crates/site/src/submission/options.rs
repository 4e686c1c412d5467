//! The options of sbatch, salloc and srun that the checks read.

use serde::{Deserialize, Serialize};

use super::word::Word;

/// Slurm's options that the checks read. Slurm takes any unique prefix of a name.
pub const SLURM_OPTIONS: [&str; 16] = [
    "begin",
    "chdir",
    "clusters",
    "container",
    "dependency",
    "error",
    "export",
    "export-file",
    "hold",
    "job-name",
    "multi-prog",
    "nodes",
    "output",
    "prolog",
    "uid",
    "wrap",
];

/// pyxis's options that the checks read.
pub const PYXIS_OPTIONS: [&str; 6] = [
    "container-image",
    "container-mounts",
    "container-name",
    "container-save",
    "container-workdir",
    "no-container-mount-home",
];

/// Options by their long names, in the order given. A switch has an empty value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientOptions(pub Vec<(String, Word)>);

impl ClientOptions {
    /// The last value, which is the one that Slurm uses.
    pub fn get(&self, name: &str) -> Option<&Word> {
        self.all(name).last()
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &Word> {
        self.0.iter().filter(move |(given, _)| given == name).map(|(_, value)| value)
    }

    pub fn push(&mut self, name: &str, value: &str) {
        self.0.push((name.into(), value.into()));
    }
}
