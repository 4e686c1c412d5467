//! What the checks answer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Level;
use sstage_base::message::Problem;

/// After this the checks give up, and let the job through.
pub const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckFinding {
    pub level: Level,
    #[serde(flatten)]
    pub problem: Problem,
}

/// `sstage check-submission` prints each of these as a line of JSON, as soon as it is known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum CheckMessage {
    Finding(CheckFinding),
    /// What remains is the script, which can only add warnings.
    NoMoreRefusals,
}

impl CheckMessage {
    pub fn finding(self) -> Option<CheckFinding> {
        match self {
            Self::Finding(finding) => Some(finding),
            Self::NoMoreRefusals => None,
        }
    }
}

impl CheckFinding {
    pub fn warning(problem: Problem) -> Self {
        Self { level: Level::Warn, problem }
    }

    /// Says that the checks did not finish, and why.
    pub fn gave_up(why: impl std::fmt::Display) -> Self {
        Self::warning(
            Problem::new(format!("the storage checks gave up, and let the job through: {why}"))
                .hint("--storage-checks=off skips them"),
        )
    }

    pub fn too_slow() -> Self {
        Self::gave_up(format_args!("they took over {} s; a volume may be hung", DEADLINE.as_secs()))
    }

    pub fn refuses(&self) -> bool {
        self.level == Level::Deny
    }

    /// The lines that the user reads.
    pub fn message(&self) -> String {
        if self.refuses() { self.problem.as_error() } else { self.problem.as_warning() }
    }
}
