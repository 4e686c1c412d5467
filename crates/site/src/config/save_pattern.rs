//! The names of checkpoints that follow no known layout.

use std::str::FromStr;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use sstage_base::message::{Problem, shown};

/// A user's name shape, such as `model-{n}-*.keras`: `{n}` is the number and `*` is any text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SavePattern {
    text: String,
    /// It has the groups `series` and `n`.
    pub regex: Regex,
}

impl FromStr for SavePattern {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let refuse = |why: &str| {
            Problem::new(format!("the pattern '{}' {why}, as in 'model-{{n}}-*.h5'", shown(text)))
        };
        let (before, after) = (text.split_once("{n}"))
            .filter(|(_, after)| !after.contains("{n}"))
            .ok_or_else(|| refuse("must hold {n} once, where the number stands"))?;
        if text.contains('/') || text.len() > 255 {
            return Err(refuse("must be one name, with no slash"));
        }
        if before.ends_with('*') || after.starts_with('*') {
            return Err(refuse("needs text between * and {n} to show where the number ends"));
        }
        let literal = |part: &str| {
            let bytes = part.bytes().map(|byte| match byte {
                b'*' => ".*?".into(),
                byte => format!(r"\x{byte:02x}"),
            });
            bytes.collect::<String>()
        };
        // What `*` matches before the number names a model; after it, a metric.
        let pattern = format!(r"(?s-u)^(?<series>{})(?<n>\d+){}$", literal(before), literal(after));
        let regex = Regex::new(&pattern).map_err(|_| refuse("must be simpler"))?;
        Ok(Self { text: text.into(), regex })
    }
}

impl TryFrom<String> for SavePattern {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self, Problem> {
        text.parse()
    }
}

impl From<SavePattern> for String {
    fn from(pattern: SavePattern) -> Self {
        pattern.text
    }
}

impl PartialEq for SavePattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}
