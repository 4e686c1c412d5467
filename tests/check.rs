//! `sstage check`, with a config whose dataset is a temporary directory.

use std::fs;
use std::process::Command;

/// The exit code and all output of `sstage check ARGUMENTS`, beside a job.sh that holds `script`.
fn check(script: &[u8], arguments: &str) -> (i32, String) {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().canonicalize().unwrap();
    let volume =
        |name, kind| format!("[[volume]]\npath = {:?}\nkind = '{kind}'\n", root.join(name));
    fs::write(root.join("site.toml"), volume("home", "pfs") + &volume("data", "dataset")).unwrap();
    fs::create_dir(root.join("home")).unwrap();
    fs::write(root.join("home/job.sh"), script).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_sstage"));
    command.env_clear().current_dir(root.join("home"));
    let ran = command
        .args(["--config", "../site.toml", "check"])
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    (ran.status.code().unwrap(), String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap())
}

#[test]
fn the_exit_code_says_whether_the_job_would_be_refused() {
    let script = b"#!/bin/sh\n#SBATCH -o log\ntouch $1\n";
    assert_eq!(check(script, "job.sh"), (0, String::new()));
    for (arguments, code, words) in [
        ("job.sh -- -o ../data/log", 1, "sstage: error: --output="),
        ("job.sh -- --chdir=../data --storage-checks=warn", 0, "sstage: warning: --output="),
        ("-- sbatch job.sh ../data/a", 0, "job.sh:3: touch ../data/a"),
        ("job.sh -- srun -e ../data/log true", 1, "--error="),
        ("-- --stage-to-scratch=a:../b true", 1, "holds `..`"),
        ("absent.sh", 1, "cannot read absent.sh"),
        ("", 2, "Usage"),
    ] {
        let (got, said) = check(script, arguments);
        assert!(got == code && said.contains(words), "{arguments}: {got}: {said}");
    }
}

#[test]
fn json_lists_each_finding() {
    let (_, said) = check(b"#!/bin/sh\n#SBATCH -o ../data/log\n", "--json job.sh");
    let findings: serde_json::Value = serde_json::from_str(&said).unwrap();
    assert_eq!(
        (&findings[0]["level"], &findings[0]["rule"]),
        (&"deny".into(), &"write-to-read-only".into())
    );
    assert_eq!(check(b"#!/bin/sh\n", "--json job.sh").1, "[]\n");
}

#[test]
fn a_script_that_sbatch_would_not_take_gets_the_reason() {
    for (script, words) in [
        (&b"#!/bin/sh\r\ntrue\r\n"[..], "DOS line breaks"),
        (b"#!/bin/sh\rtrue\r", "Mac line breaks"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"\xff\xfe#\0!\0", "NUL bytes"),
        (b"\n#!/bin/sh\n", "does not start with #!"),
    ] {
        let (code, said) = check(script, "job.sh");
        assert!(code == 1 && said.contains(words), "{said}");
    }
}

#[test]
fn a_scripts_text_cannot_drive_the_terminal() {
    let (code, said) = check(b"#!/bin/sh\n# caf\xe9\ntouch '../data/\x1b[2J\nhint: x'", "job.sh");
    assert!(code == 0 && said.contains(r"\u{1b}[2J\nhint") && said.lines().count() == 2, "{said}");
    let (_, said) = check("#!/bin/sh\ntouch ../data/\u{9b}2J".as_bytes(), "--json job.sh");
    assert!(said.contains("2J") && !said.contains('\u{9b}'), "{said}");
}
