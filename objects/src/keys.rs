//! Which keys can be the paths of files.

use sstage_base::message::{Problem, Result, shown};

/// A final slash is allowed, as it marks a folder.
pub fn check(key: &str) -> Result<()> {
    let names = || key.strip_suffix('/').unwrap_or(key).split('/');
    let flaw = if key.starts_with('/') {
        "a leading slash"
    } else if names().any(str::is_empty) {
        "a doubled slash"
    } else if names().any(|name| [".", ".."].contains(&name)) {
        "`.` or `..` for a name"
    } else if key.contains(|c: char| c.is_ascii_control()) {
        "a control character"
    } else {
        return Ok(());
    };
    Err(Problem::new(format!("the key {} has {flaw}", shown(key)))
        .hint("rename or remove it, or choose a prefix that leaves it out"))
}
