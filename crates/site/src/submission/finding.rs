//! What the checks answer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Level;
use sstage_base::message::Problem;

/// After this the checks give up, and let the job through.
pub const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    #[serde(flatten)]
    pub problem: Problem,
}

/// What the checks say as they go. `sstage check-submission` prints each as a line of JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Report {
    Finding(Finding),
    /// What remains is the script, which can only add warnings.
    NoMoreRefusals,
}

impl Report {
    pub fn finding(self) -> Option<Finding> {
        match self {
            Self::Finding(finding) => Some(finding),
            Self::NoMoreRefusals => None,
        }
    }
}

impl Finding {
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
