//! A word of a command line, of which parts may not be known before the job runs.

use std::borrow::{Borrow, Cow};
use std::ffi::OsStr;
use std::fmt;
use std::ops::Deref;
use std::path::Path;

use serde::{Deserialize, Serialize};

use sstage_base::message::quoted;

/// Bytes that are not UTF-8 decode to this, so they count as unknown too.
const UNKNOWN: &str = "\u{fffd}";
/// Slurm reads this as `%j`. The width tells it from a `%j` that the user wrote.
const JOB_ID: &str = "%1j";

/// It holds placeholders, not a list of parts, because a word must keep its unknown parts when it
/// is parsed again as shell text, a path or a mount list. Only this file knows the placeholders.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Word(Cow<'static, str>);

impl Word {
    pub const UNKNOWN: &Self = &Self(Cow::Borrowed(UNKNOWN));
    /// The id of a job that does not exist yet.
    pub const JOB_ID: &Self = &Self(Cow::Borrowed(JOB_ID));

    pub fn unknown() -> Self {
        Self::UNKNOWN.clone()
    }

    /// `start`, followed by something unknown.
    pub fn starting_with(start: &str) -> Self {
        [start, UNKNOWN].concat().into()
    }

    pub fn lossy(text: impl AsRef<OsStr>) -> Self {
        text.as_ref().to_string_lossy().into_owned().into()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn push(&mut self, text: &str) {
        self.0.to_mut().push_str(text);
    }

    pub fn is_known(&self) -> bool {
        !self.contains(UNKNOWN)
    }

    pub fn starts_unknown(&self) -> bool {
        self.starts_with(UNKNOWN)
    }

    /// Whether it has only unknown parts, so that it may or may not be empty.
    pub fn is_all_unknown(&self) -> bool {
        !self.is_empty() && self.trim_start_matches(UNKNOWN).is_empty()
    }

    /// The text before and after its first unknown part.
    pub fn split_at_unknown(&self) -> Option<(&str, &str)> {
        self.split_once(UNKNOWN)
    }

    /// The form for a command in a hint. The job's id is left for the shell to fill in.
    pub fn quoted(&self) -> String {
        let known = |text: &str| if text.is_empty() { String::new() } else { quoted(text) };
        let part = |text: &str| text.split(UNKNOWN).map(known).collect::<Vec<_>>().join(UNKNOWN);
        self.split(JOB_ID).map(part).collect::<Vec<_>>().join(JOB_ID)
    }

    /// Whether it names the same file now as in the job: nothing in it is left to fill in.
    pub fn is_literal(&self) -> bool {
        self.is_known() && !self.contains(['%', '$', '`', '"'])
    }
}

/// The form for messages. Use [`Word::as_str`] to build another word.
impl fmt::Display for Word {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.replace(UNKNOWN, "…").replace(JOB_ID, "${SLURM_JOB_ID}"))
    }
}

impl From<String> for Word {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<&str> for Word {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl Default for &Word {
    fn default() -> Self {
        const { &Word(Cow::Borrowed("")) }
    }
}

impl Deref for Word {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Word {
    fn borrow(&self) -> &str {
        self
    }
}

impl AsRef<Path> for Word {
    fn as_ref(&self) -> &Path {
        self.as_str().as_ref()
    }
}

impl AsRef<OsStr> for Word {
    fn as_ref(&self) -> &OsStr {
        self.as_str().as_ref()
    }
}

impl PartialEq<str> for Word {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}
