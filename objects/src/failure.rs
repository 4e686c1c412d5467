//! Why a request failed. The libraries' and servers' own words can hold a query or a key's id, so
//! only a status, an error code and the innermost cause are kept.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use nix::errno::Errno;

use sstage_base::message::Problem;

pub type Attempt<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub enum Failure {
    Refused(Box<Refusal>),
    /// No connection came about.
    Unreachable {
        host: String,
        why: String,
    },
    /// The connection broke or fell silent.
    Broken {
        why: String,
    },
    /// Another try would not help.
    Final(Box<Problem>),
}

/// An answer that is no success.
#[derive(Clone, Debug, Default)]
pub struct Refusal {
    pub host: String,
    pub status: u16,
    /// Such as `NoSuchKey`, or empty.
    pub code: String,
    /// Where S3 says that the bucket is.
    pub region: Option<String>,
    pub retry_after: Option<Duration>,
}

impl Refusal {
    pub fn is_throttling(&self) -> bool {
        matches!(self.status, 429 | 503)
    }

    pub fn is_passing(&self) -> bool {
        matches!(self.status, 408 | 429 | 500 | 502..=504 | 520..=524)
            || ["RequestTimeout", "ConditionalRequestConflict", "OperationAborted"]
                .contains(&&*self.code)
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status, 401 | 403)
    }

    /// `meaning`, and then what the server said.
    pub fn means(&self, meaning: &str) -> Problem {
        Problem::new(format!("{meaning} ({self})"))
    }

    pub fn denies(&self, meaning: &str) -> Problem {
        self.means(meaning).errno(Errno::EACCES)
    }

    /// For a status that means the same at any server.
    pub fn in_general(&self) -> Problem {
        if self.is_throttling() {
            self.means("the server stays too busy")
                .hint("try again later, or have the volume's max_requests lowered")
        } else if self.is_passing() {
            self.means("the server keeps failing").hint("try again later")
        } else if self.status == 407 {
            self.means("the proxy wants a login").hint("put it in http_proxy and https_proxy")
        } else {
            self.means("the request was refused").hint("check the URL and the endpoint")
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = http::StatusCode::from_u16(self.status).ok();
        let reason = status.and_then(|status| status.canonical_reason()).unwrap_or_default();
        let words = if self.code.is_empty() { reason } else { &self.code };
        write!(f, "{} answers {} {words}", self.host, self.status)
    }
}

impl Failure {
    pub fn refusal(&self) -> Option<&Refusal> {
        match self {
            Self::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    pub fn has_status(&self, statuses: &[u16]) -> bool {
        self.refusal().is_some_and(|refusal| statuses.contains(&refusal.status))
    }

    /// `explain` knows what one service's refusals mean.
    pub fn explained(self, explain: impl FnOnce(&Refusal) -> Problem) -> Problem {
        match self {
            Self::Refused(refusal) => explain(&refusal),
            Self::Unreachable { host, why } => Problem::new(format!("cannot reach {host}: {why}"))
                .hint(
                    "check the URL or the endpoint, and whether this host needs a proxy \
                     (https_proxy, no_proxy)",
                ),
            Self::Broken { why } => Problem::new(format!("the connection keeps breaking: {why}"))
                .hint("check the network, the proxy, and http:// against https://; then try again"),
            Self::Final(problem) => *problem,
        }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Final(problem.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.clone().explained(Refusal::in_general).fmt(f)
    }
}

impl Error for Failure {}

/// `error` and what caused it, from the outside in.
pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<std::io::Error>() {
        // Its `source` skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => (*error).source(),
    })
}

pub fn innermost(error: &(dyn Error + 'static)) -> String {
    let words = causes(error).last().unwrap_or(error).to_string();
    sstage_base::url::without_secrets(words.split(" (os error").next().unwrap_or_default())
}
