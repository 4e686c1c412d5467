//! job_container.conf, read the way Slurm reads it.

use std::path::{Path, PathBuf};

use sstage_base::message::{Context, Result};

const DEFAULT_DIRS: &str = "/tmp,/dev/shm";

/// Keys in lower case, each with its value.
pub type Line = Vec<(String, String)>;

#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    pub base_path: PathBuf,
    pub dirs: Vec<PathBuf>,
    pub shared: bool,
}

pub fn read(file: &Path) -> Result<Vec<Line>> {
    const DEEPEST_INCLUDE: u32 = 4;
    read_nested(file, DEEPEST_INCLUDE)
}

fn read_nested(file: &Path, depth_left: u32) -> Result<Vec<Line>> {
    let text = std::fs::read(file).on("read", file)?;
    let text = String::from_utf8_lossy(&text);
    let uncommented =
        text.lines().map(|line| line.split('#').next().unwrap_or_default().trim_end());
    let text = uncommented.collect::<Vec<_>>().join("\n").replace("\\\n", "");
    let mut lines = Vec::new();
    for line in text.lines() {
        match line.trim().split_once(char::is_whitespace) {
            Some((word, name)) if word.eq_ignore_ascii_case("include") && depth_left > 0 => {
                for included in super::plugstack::matches(&file.with_file_name(name.trim())) {
                    lines.extend(read_nested(&included, depth_left - 1)?);
                }
            }
            _ => lines.push(pairs(line)),
        }
    }
    Ok(lines)
}

fn pairs(mut line: &str) -> Line {
    let mut pairs = Vec::new();
    while let Some((key, rest)) = line.split_once('=') {
        let rest = rest.trim_start();
        let quoted = rest.strip_prefix('"').and_then(|inside| inside.split_once('"'));
        let (value, after) = quoted.or(rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
        pairs.push((key.trim().to_ascii_lowercase(), value.into()));
        line = after;
    }
    pairs
}

impl Settings {
    /// `None` where the plugin is off. `is_listed` says whether a list such as `n[1-4]` has `node`.
    pub fn of_node(
        lines: &[Line],
        node: &str,
        host: &str,
        is_listed: impl Fn(&str) -> Result<bool>,
    ) -> Result<Option<Self>> {
        // What follows BasePath or NodeName on a line wins over what stands alone, and a later line
        // wins over an earlier one.
        let (mut alone, mut own) = (Vec::new(), Vec::new());
        for line in lines {
            let start = line.iter().position(|(key, _)| key == "basepath" || key == "nodename");
            let (before, after) = line.split_at(start.unwrap_or(line.len()));
            alone.extend(before);
            match after.first() {
                Some((key, list)) if key == "nodename" && !is_listed(list)? => {}
                _ => own.extend(after),
            }
        }
        let value = |wanted: &str| {
            alone.iter().chain(&own).rfind(|(key, _)| key == wanted).map(|(_, value)| &**value)
        };
        let base_path = value("basepath").filter(|path| !path.to_lowercase().starts_with("none"));
        let is_true = |word: &str| ["yes", "up", "true", "1"].contains(&&*word.to_lowercase());
        let dirs = value("dirs").unwrap_or(DEFAULT_DIRS).split(',').filter(|dir| !dir.is_empty());
        Ok(base_path.map(|path| Self {
            base_path: path.replace("%h", host).replace("%n", node).into(),
            dirs: dirs.map(PathBuf::from).collect(),
            shared: value("shared").is_some_and(is_true),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_the_last_line_that_applies_to_it() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
        write(
            "main",
            "AutoBasePath=true basepath = /all/%h # BasePath=/no\nInclude more\nDirs=/var",
        );
        write(
            "more",
            "NodeName=b BasePath=\"/b/%n\" \\\n Dirs=/x,/y Shared=yes\nNodeName=c BasePath=None",
        );
        let lines = read(&dir.path().join("main")).unwrap();
        let of = |node| Settings::of_node(&lines, node, "host", |list| Ok(list == node)).unwrap();
        let settings = |base: &str, dirs: &[&str], shared| {
            let dirs = dirs.iter().map(PathBuf::from).collect();
            Some(Settings { base_path: base.into(), dirs, shared })
        };
        assert_eq!(of("a"), settings("/all/host", &["/var"], false));
        assert_eq!(of("b"), settings("/b/b", &["/x", "/y"], true));
        assert_eq!(of("c"), None);
    }
}
