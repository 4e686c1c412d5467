//! A directory to prune, a config, and stand-ins for Slurm's commands.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use tempfile::TempDir;

/// Prints `$SITE/queue` in the format asked for. Its fields are separated by `|`.
const SQUEUE: &str = r#"#!/bin/bash
format=${*: -1} && format=${format%%,*}
queue=$(<"${0%/*}/../queue") || { echo 'Unable to contact slurm controller' >&2; exit 1; }
echo "${queue//|/${format#*:0}}"
"#;
const SCONTROL: &str = r#"#!/bin/bash
if [ "$1" = write ]; then cat "${0%/*}/../script"; else cat "${0%/*}/../jobs"; fi
"#;

/// Scripts run in `$SITE/vol`, with the functions of saves.sh, and `sstage` given the config.
pub struct Site(TempDir);

impl Site {
    #[track_caller]
    pub fn with(script: &str) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        let path = site.0.path();
        for directory in ["vol", "bin"] {
            std::fs::create_dir(path.join(directory)).unwrap();
        }
        std::fs::write(path.join("bin/squeue"), SQUEUE).unwrap();
        std::fs::write(path.join("bin/scontrol"), SCONTROL).unwrap();
        site.sh("cd ..; chmod 755 . bin/*; touch queue jobs; mkdir -m 1777 state");
        site.configure("");
        site.sh(script);
        site
    }

    /// `toml` continues the `[prune]` table, and may use `$SITE`.
    pub fn configure(&self, toml: &str) {
        let toml = format!("slurm_bin = '$SITE/bin'\n[prune]\nstate_dir = '$SITE/state'\n{toml}\n");
        let toml = toml.replace("$SITE", self.0.path().to_str().unwrap());
        std::fs::write(self.0.path().join("sstage.toml"), toml).unwrap();
    }

    pub fn try_sh(&self, script: &str) -> Output {
        let sstage = r#"sstage() { "$SSTAGE" --config "$SITE/sstage.toml" "$@"; }"#;
        Command::new("bash")
            .args(["-ec", &format!("{}\n{sstage}\n{script}", include_str!("saves.sh"))])
            .current_dir(self.0.path().join("vol"))
            .env("SSTAGE", env!("CARGO_BIN_EXE_sstage"))
            .env("SITE", self.0.path())
            .env("CLOCK", self.0.path().join("clock"))
            .env_remove("SLURM_JOB_ID")
            .output()
            .unwrap()
    }

    /// Both streams of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exits(0, script)
    }

    #[track_caller]
    pub fn exits(&self, code: i32, script: &str) -> String {
        let output = self.try_sh(script);
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_eq!(output.status.code(), Some(code), "{script}\n{text}");
        text
    }

    fn paths(&self) -> BTreeSet<String> {
        let paths = self.sh(r"find . -name '.sstage.trash-*' -prune -o -printf '%P\n'");
        paths.lines().map(Into::into).collect()
    }

    /// Runs `sstage prune ARGUMENTS`, and checks that exactly these paths went. Returns its output.
    #[track_caller]
    pub fn prunes(&self, arguments: &str, expected: &str) -> String {
        let before = self.paths();
        let output = self.sh(&format!("sstage prune {arguments}"));
        let gone: BTreeSet<_> = before.difference(&self.paths()).cloned().collect();
        let topmost = gone
            .iter()
            .filter(|path| path.rsplit_once('/').is_none_or(|(parent, _)| !gone.contains(parent)));
        let expected = self.sh(&format!("echo {expected}"));
        let expected: BTreeSet<_> = expected.split_whitespace().collect();
        assert_eq!(topmost.map(String::as_str).collect::<BTreeSet<_>>(), expected, "{output}");
        output
    }
}

#[track_caller]
pub fn says(output: &str, text: &str) {
    assert!(output.contains(text), "expected {text:?} in:\n{output}");
}
