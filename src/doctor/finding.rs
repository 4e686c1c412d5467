//! One line of the doctor's report.

use serde::{Deserialize, Serialize};

use sstage_base::message::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    /// An optional part that the site has not switched on.
    Unused,
    Warning,
    Fault,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unused => "unused",
            Self::Warning => "warning",
            Self::Fault => "fault",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub status: Health,
    pub message: String,
    pub hint: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self { check: check.into(), status: Health::Ok, message: message.into(), hint: None }
    }

    pub fn unused(check: &'static str, message: impl Into<String>) -> Self {
        Self { status: Health::Unused, ..Self::ok(check, message) }
    }

    pub fn warning(check: &'static str, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Health::Warning, hint: Some(fix.into()), ..Self::ok(check, cause) }
    }

    pub fn fault(check: &'static str, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Health::Fault, ..Self::warning(check, cause, fix) }
    }

    pub fn of_problem(check: &'static str, problem: Problem) -> Self {
        let fix = problem.hint.unwrap_or_else(|| "check the path and its permissions".into());
        Self::fault(check, problem.cause, fix)
    }
}
