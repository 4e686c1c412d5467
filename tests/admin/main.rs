//! What an admin meets before a cluster is involved: configs, `sstage volumes` and the manual.

mod configs;
mod manual;

use std::path::{Path, PathBuf};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    std::fs::read_to_string(in_checkout(path)).unwrap()
}
