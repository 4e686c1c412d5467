//! The `[checks]` table.

use super::{Config, Level};
use sstage_base::message::nearest;

/// The key under `[checks]` that no rule's level may pass.
const CEILING_KEY: &str = "at_most";

pub const RULE_NAMES: [&str; 26] = [
    "write-to-read-only",
    "unwritable-path",
    "bad-mount-list",
    "missing-mount-source",
    "missing-image",
    "missing-stage-source",
    "bad-archive",
    "stage-collision",
    "path-not-mounted",
    "unknown-mount-flag",
    "repeated-mounts",
    "covered-mount",
    "mount-on-root",
    "mounts-without-image",
    "writable-dataset-mount",
    "unexpanded-directive",
    "image-cut-at-hash",
    "node-local-output",
    "node-local-image",
    "node-local-index",
    "missing-log-directory",
    "volume-nearly-full",
    "cache-on-dataset",
    "url-on-dataset",
    "keys-in-variables",
    "unreachable-url",
];

/// The most that any finding may do to a job whose `--storage-checks` is `asked`.
pub fn ceiling(config: &Config, asked: Option<Level>) -> Level {
    let site = config.checks.get(CEILING_KEY).copied();
    let switch = (!config.enabled).then_some(Level::Off);
    [asked, site, switch].into_iter().flatten().min().unwrap_or(Level::Deny)
}

/// What is wrong with a key under `[checks]`, if anything.
pub(super) fn key_fault(key: &str) -> Option<String> {
    let mut keys = RULE_NAMES.into_iter().chain([CEILING_KEY]);
    let fix = match nearest(key, keys.clone()) {
        _ if keys.any(|known| known == key) => return None,
        Some(known) => format!("did you mean `{known}`?"),
        None => format!("use {CEILING_KEY} or one of {}", RULE_NAMES.join(", ")),
    };
    Some(format!("`{key}` is not a rule: {fix}"))
}
