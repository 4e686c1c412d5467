//! The man pages, completions and docs cover what the programs accept.

use std::process::Command;

use sstage_site::config::Config;

use crate::{configs, in_checkout, read};

fn shell(script: &str, dir: &std::path::Path) -> String {
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).current_dir(dir).env("SSTAGE", env!("CARGO_BIN_EXE_sstage"));
    let ran = bash.env("LC_ALL", "C.UTF-8").env("MANWIDTH", "200").output().unwrap();
    assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap()
}

#[test]
fn man_pages_render_and_completions_complete() {
    let share = tempfile::tempdir().unwrap();
    let run = |script| shell(script, share.path());
    run("$SSTAGE write-manual .");
    assert!(run("man -l man/man1/sstage.1").contains("sstage-doctor(1)"));
    assert!(run("man -l man/man7/sstage-options.7").contains("--stage-to-scratch=SRC[:DEST"));
    assert!(run("man -l man/man5/sstage.toml.5").contains("stall_timeout = \"10m\""));
    for shows in ["$SSTAGE prune --help", "man -l man/man1/sstage-prune.1", "cat fish/*/*"] {
        assert!(run(shows).contains("where {n} is the number"), "{shows}");
    }
    let complete = "source bash-completion/completions/sstage
        COMP_WORDS=(sstage vol) COMP_CWORD=1; _sstage sstage vol sstage; echo ${COMPREPLY[*]}";
    assert_eq!(run(complete), "volumes\n");
}

#[test]
fn every_config_key_is_in_the_man_page_and_the_docs() {
    let (template, docs) = (configs::template(), read("docs/configuration.md"));
    let tables = [
        "",
        "[scratch]",
        "[cache]",
        "[exchange]",
        "[objects]",
        "[metrics]",
        "[tmp]",
        "[containers]",
        "[[volume]]",
        "[prune]",
        "[[prune.policy]]",
    ];
    for table in tables {
        // The complaint about an unknown key lists the known ones.
        let complaint = Config::parse(&format!("{table}\nx = 1"), "".as_ref()).unwrap_err().cause;
        let (_, known) = complaint.split_once("expected").expect(&complaint);
        for key in known.split('`').skip(1).step_by(2) {
            let is_table = tables
                .iter()
                .any(|table| table.trim_end_matches(']').ends_with(&format!("[{key}")))
                || ["checks", "policy"].contains(&key);
            assert!(
                is_table || template.contains(&format!("{key} = ")),
                "packaging/sstage.toml lacks {key}"
            );
            assert!(
                is_table || docs.contains(&format!("`{key}`")),
                "docs/configuration.md lacks {key}"
            );
        }
    }
}

/// Each page's name and text.
fn pages() -> Vec<(std::path::PathBuf, String)> {
    let docs = in_checkout("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = docs.chain(["README.md", "CONTRIBUTING.md"].map(in_checkout));
    let pages = files.filter(|file| file.extension().is_some_and(|end| end == "md"));
    pages.map(|file| (file.clone(), std::fs::read_to_string(file).unwrap())).collect()
}

#[test]
fn every_config_in_the_docs_loads() {
    let mut loaded = 0;
    for (page, text) in pages() {
        for block in text.split("```toml\n").skip(1) {
            let toml = block.split("```").next().unwrap();
            Config::parse(toml, &page).unwrap_or_else(|problem| panic!("{problem}"));
            loaded += 1;
        }
    }
    assert!(loaded > 0);
}

#[test]
fn every_test_that_the_security_page_names_exists() {
    let page = read("docs/security.md");
    let is_test = |word: &&str| word.matches('_').count() > 3 && !word.contains([' ', '/']);
    let named: Vec<&str> = page.split('`').skip(1).step_by(2).filter(is_test).collect();
    let functions = shell("grep -rhoE 'fn [a-z_0-9]+' src crates tests", &in_checkout(""));
    assert!(named.len() > 20);
    for name in named {
        assert!(functions.contains(&format!("fn {name}\n")), "there is no test {name}");
    }
}
