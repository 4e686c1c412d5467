//! What the plugin and `sstage check-submission` send each other, as JSON. During an upgrade an
//! old plugin may start a new command, so both directions must stay compatible.

mod finding;
mod options;
mod word;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::request::Request;
pub use finding::{CheckFinding, CheckMessage, DEADLINE};
pub use options::{ClientOptions, PYXIS_OPTIONS, SLURM_OPTIONS};
use sstage_base::stored::Format;
pub use word::Word;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Client {
    Sbatch,
    Salloc,
    Srun,
}

impl Client {
    pub fn named(program: &str) -> Option<Self> {
        match Path::new(program).file_name()?.to_str()? {
            "sbatch" => Some(Self::Sbatch),
            "salloc" => Some(Self::Salloc),
            "srun" => Some(Self::Srun),
            _ => None,
        }
    }
}

/// What is known when a job or a step is submitted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub client: Client,
    /// The command line, without the client's name.
    pub arguments: Vec<Word>,
    /// Where in it the client found the command or the script.
    pub command_at: Option<usize>,
    /// Which part of a heterogeneous job this is.
    pub component: usize,
    /// The options in effect, whether from the command line, a directive or a variable.
    pub options: ClientOptions,
    /// The file on standard input, from which sbatch may have read the script.
    pub input: Option<String>,
    pub dir: Word,
    pub environment: BTreeMap<String, String>,
    pub request: Request,
    /// For a step, what its job asked for.
    pub job_request: Request,
    /// Such as `(24, 11)`.
    pub slurm_release: Option<(u32, u32)>,
}

impl Format for Submission {
    const NAME: &str = "description of the submission";
    const VERSION: u32 = 1;
}

impl Submission {
    /// A submission from this process, whose options are yet to be filled in.
    pub fn here(client: Client, arguments: Vec<Word>) -> Self {
        let text = |text: &std::ffi::OsStr| text.to_string_lossy().into_owned();
        Self {
            client,
            arguments,
            command_at: None,
            component: 0,
            options: ClientOptions::default(),
            input: std::fs::read_link("/proc/self/fd/0").ok().map(|file| text(file.as_ref())),
            dir: std::env::current_dir().map_or(Word::unknown(), Word::lossy),
            environment: std::env::vars_os()
                .map(|(name, value)| (text(&name), text(&value)))
                .collect(),
            request: Request::default(),
            job_request: Request::default(),
            slurm_release: None,
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    pub fn is_step(&self) -> bool {
        self.client == Client::Srun && self.variable("SLURM_JOB_ID").is_some()
    }
}
