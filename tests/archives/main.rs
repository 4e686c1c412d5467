//! `sstage copy` with archives and globs, on archives that the usual tools have packed.

mod confinement;
mod damage;
mod formats;
mod layout;
mod parts;
mod plan;
mod several;
mod zips;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

/// A directory in which shell scripts run, with `sstage` at hand.
struct Workspace(TempDir);

impl Workspace {
    fn after(script: &str) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        fs::write(workspace.path("sstage.toml"), "").unwrap();
        workspace.run(script);
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn attempt(&self, script: &str) -> Output {
        let prelude = r#"umask 022; sstage() { "$SSTAGE" --config "$CONFIG" "$@"; }"#;
        Command::new("bash")
            .args(["-euo", "pipefail", "-c", &format!("{prelude}\n{script}")])
            .env("SSTAGE", env!("CARGO_BIN_EXE_sstage"))
            .env("CONFIG", self.path("sstage.toml"))
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    /// What the script printed. It must succeed.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        let Output { status, stdout, stderr } = self.attempt(script);
        let [stdout, stderr] = [stdout, stderr].map(|text| text.escape_ascii().to_string());
        assert!(status.success(), "{script}\n{stdout}\n{stderr}");
        stdout.replace("\\n", "\n")
    }

    /// The script must end with status 1 and a message that holds all of `words`.
    #[track_caller]
    fn fails(&self, script: &str, words: &[&str]) {
        let output = self.attempt(script);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{script}\n{message}");
        assert!(words.iter().all(|word| message.contains(word)), "{script}\n{message}");
    }

    /// Compares contents, and what the `find -printf` directives in `details` print.
    #[track_caller]
    fn assert_same(&self, first: &str, second: &str, details: &str) {
        self.run(&format!(
            r"list() {{ find $1 -mindepth 1 -printf '%P %y %l {details}\n' | sort; }}
              diff -a <(list {first}) <(list {second}); diff -r --no-dereference {first} {second}"
        ));
    }
}
