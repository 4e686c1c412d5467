//! The `[prune]` table.

use serde::Deserialize;

use super::units::{AbsolutePath, Span};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prune {
    pub grace: Span,
    #[serde(rename = "policy")]
    pub policies: Vec<Policy>,
}

impl Default for Prune {
    fn default() -> Self {
        Self { grace: Span::days(1), policies: Vec::new() }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub root: AbsolutePath,
    pub keep: Option<std::num::NonZeroU32>,
    pub min_age: Option<Span>,
}
