//! The `[prune]` table.

use std::num::{NonZeroU32, NonZeroU64};

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::SavePattern;
use super::units::{AbsolutePath, Share, Span};

pub const DEFAULT_KEEP: NonZeroU32 = NonZeroU32::new(3).unwrap();

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PruneConfig {
    pub grace: Span,
    /// How long the epilog and the timer work for one owner.
    #[serde(deserialize_with = "not_zero")]
    pub timeout: Span,
    /// A directory that all can write, for each owner's notes of trashes and of the last policy run.
    pub state_dir: AbsolutePath,
    #[serde(rename = "policy", deserialize_with = "one_for_each_root")]
    pub policies: Vec<Policy>,
}

impl Default for PruneConfig {
    fn default() -> Self {
        Self {
            grace: Span::days(1),
            timeout: Span::minutes(60),
            state_dir: AbsolutePath::known("/var/tmp"),
            policies: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub root: AbsolutePath,
    #[serde(default = "default_keep")]
    pub keep: NonZeroU32,
    pub every: Option<NonZeroU64>,
    #[serde(default)]
    pub patterns: Vec<SavePattern>,
    #[serde(default)]
    pub ranked: bool,
    #[serde(default = "a_day")]
    pub min_age: Span,
    /// The ends of one owner's jobs apply the policy at most this often.
    #[serde(default = "an_hour")]
    pub interval: Span,
    #[serde(default, deserialize_with = "some_not_zero")]
    pub retire_after: Option<Span>,
    /// Acts only while more of the volume than this is in use.
    pub above: Option<Share>,
}

fn default_keep() -> NonZeroU32 {
    DEFAULT_KEEP
}

fn a_day() -> Span {
    Span::days(1)
}

fn an_hour() -> Span {
    Span::minutes(60)
}

fn not_zero<'de, D: Deserializer<'de>>(input: D) -> Result<Span, D::Error> {
    let span = Span::deserialize(input)?;
    if span.0.is_zero() {
        return Err(D::Error::custom("0 does not mean never: give a time, or leave the key out"));
    }
    Ok(span)
}

fn some_not_zero<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Span>, D::Error> {
    not_zero(input).map(Some)
}

fn one_for_each_root<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Policy>, D::Error> {
    let policies = Vec::<Policy>::deserialize(input)?;
    for (index, Policy { root, .. }) in policies.iter().enumerate() {
        if policies[..index].iter().any(|earlier| earlier.root == *root) {
            return Err(D::Error::custom(format!("two policies have the root {}", root.display())));
        }
    }
    Ok(policies)
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn a_policy_that_would_remove_everything_or_is_ambiguous_is_refused() {
        let policy = "[[prune.policy]]\nroot = \"/pfs\"\n";
        let parse = |rest: &str| Config::parse(&format!("{policy}{rest}"), "c".as_ref());
        let plain = &parse("").unwrap().prune.policies[0];
        assert_eq!((plain.keep.get(), plain.retire_after, plain.above), (3, None, None));
        for wrong in ["keep = 0", "retire_after = \"0\"", "patterns = [\"*.h5\"]", policy] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
