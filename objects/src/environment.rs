//! The user's variables and settings files.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ini::{Ini, ParseOption};

use sstage_base::message::{Context, Problem, Result, shown};

/// An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn first_variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| variable(name))
}

/// `path`, with the home directory in place of a leading `~`.
pub fn expanded(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// The path that the variable holds, or else `default`.
pub fn path_in(name: &str, default: &str) -> PathBuf {
    expanded(variable(name).as_deref().unwrap_or(default))
}

/// `None` if there is no such file.
pub fn text_of(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        text => text.map(Some).on("read", path),
    }
}

/// A missing file is empty.
pub fn ini_file(path: &Path) -> Result<Ini> {
    let options = ParseOption {
        enabled_quote: false,
        enabled_escape: false,
        enabled_indented_mutiline_value: true,
        ..ParseOption::default()
    };
    // The parser's own words may quote a key.
    Ini::load_from_str_opt(&text_of(path)?.unwrap_or_default(), options).map_err(|error| {
        Problem::new(format!("{} is malformed near line {}", shown(path), error.line))
            .hint("write `[SECTION]` and `NAME = VALUE` lines")
    })
}

/// The address of a service, without a final slash. `setting` says where the user gave it.
pub fn endpoint(text: &str, setting: &str) -> Result<String> {
    let is_plain = |url: &reqwest::Url| {
        ["http", "https"].contains(&url.scheme())
            && (url.username(), url.password()) == ("", None)
            && (url.query(), url.fragment()) == (None, None)
            && url.as_str().parse::<http::Uri>().is_ok()
    };
    let url = reqwest::Url::parse(text).ok().filter(is_plain).ok_or_else(|| {
        Problem::new(format!("{setting} is not the address of a server"))
            .hint("write it as https://HOST[:PORT], with no password or query")
    })?;
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Fails unless `secret` can stand in a header. `what` names it.
pub fn check_printable(secret: &str, what: &str) -> Result<()> {
    if secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(());
    }
    Err(Problem::new(format!("{what} holds a space or an unprintable character"))
        .hint("check how it was typed or pasted"))
}
