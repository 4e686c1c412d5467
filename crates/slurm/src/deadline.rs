//! How long the epilog may take, without Slurm giving up on it and draining the node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sstage_site::config::Config;
use sstage_site::config::units::Span;

/// The time that an epilog may take beside copying results out.
pub const EPILOG_MARGIN: Duration = Duration::from_secs(20);
/// For keeping the results and telling the user.
const WINDING_UP: Duration = Duration::from_secs(6);
/// Slurm's clock runs before ours does.
const STARTING_UP: Duration = Duration::from_secs(2);
const MAX_INCLUDE_DEPTH: u32 = 4;

pub fn stage_out_limit(config: &Config) -> Span {
    let within = |theirs: Duration| Span(theirs.saturating_sub(WINDING_UP).max(theirs / 3));
    slurms_limit().map(within).into_iter().fold(config.scratch.stage_out_timeout, Span::min)
}

/// How long the whole epilog may take, if Slurm limits that.
pub fn epilog_limit() -> Option<Duration> {
    slurms_limit().map(|theirs| theirs.saturating_sub(STARTING_UP))
}

fn slurms_limit() -> Option<Duration> {
    // The file, since a worker's hooks do not ask the controller.
    let path = std::env::var_os("SLURM_CONF").map_or("/etc/slurm/slurm.conf".into(), PathBuf::from);
    epilog_timeout(&settings(&path, 0))
}

/// The `key=value` words of slurm.conf and of what it includes, in lower case.
fn settings(path: &Path, depth: u32) -> Vec<String> {
    let text = std::fs::read(path).unwrap_or_default();
    let mut words = Vec::new();
    for line in String::from_utf8_lossy(&text).lines().filter_map(|line| line.split('#').next()) {
        match line.trim().split_once(char::is_whitespace) {
            Some((word, file))
                if word.eq_ignore_ascii_case("include") && depth < MAX_INCLUDE_DEPTH =>
            {
                words.extend(settings(&path.with_file_name("").join(file.trim()), depth + 1));
            }
            _ => {
                let joined = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
                words.extend(joined.split_whitespace().map(str::to_ascii_lowercase));
            }
        }
    }
    words
}

fn epilog_timeout(settings: &[String]) -> Option<Duration> {
    let value =
        |key: &str| settings.iter().rev().find_map(|word| word.strip_prefix(key)?.parse().ok());
    value("epilogtimeout=")
        .or(value("prologepilogtimeout="))
        .filter(|&seconds| seconds > 0)
        .map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_is_found_however_it_is_written() {
        let dir = tempfile::tempdir().unwrap();
        let timeout = |main: &str| {
            std::fs::write(dir.path().join("slurm.conf"), main).unwrap();
            epilog_timeout(&settings(&dir.path().join("slurm.conf"), 0))
                .map(|limit| limit.as_secs())
        };
        std::fs::write(dir.path().join("more.conf"), "Epilog=/a epilogTimeout = 40\r\n").unwrap();
        assert_eq!(timeout("#PrologEpilogTimeout=1\nInclude slurm.conf"), None);
        assert_eq!(timeout("PrologEpilogTimeout=90 # seconds"), Some(90));
        assert_eq!(timeout("include more.conf\nPrologEpilogTimeout=90"), Some(40));
    }
}
