//! The keys of the `[checks]` table.

use sstage_base::message::nearest;

/// The key under `[checks]` that no rule's level may pass.
pub const CEILING_KEY: &str = "at_most";

pub const RULE_NAMES: [&str; 20] = [
    "write-to-read-only",
    "bad-mount-list",
    "missing-mount-source",
    "missing-image",
    "missing-stage-source",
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
    "missing-log-directory",
    "volume-nearly-full",
    "cache-on-dataset",
];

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
