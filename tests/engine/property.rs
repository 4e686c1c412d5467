//! A random tree copies to an equal tree, and deletes to nothing.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use sstage::copy::Options;
use sstage_files::remove;

use crate::lab::Lab;

#[derive(Clone, Debug)]
enum Node {
    Directory,
    /// A hole, then data.
    File(u64, usize),
    HardLink(Index),
    Link(Index),
}

/// The directory to go in, a name, a mode and what to make.
type Step = (Index, Vec<u8>, u32, Node);

fn step() -> impl Strategy<Value = Step> {
    let near = |edge: usize| edge - 1..=edge + 1;
    let length = prop_oneof![8 => 0..9000usize, 1 => near(128 << 10), 1 => near(1 << 20), 1 => near(2 << 20)];
    let hole = prop_oneof![4 => Just(0), 1 => 0..3u64 << 20];
    let node = prop_oneof![
        2 => Just(Node::Directory),
        4 => (hole, length).prop_map(|(hole, length)| Node::File(hole, length)),
        1 => any::<Index>().prop_map(Node::HardLink),
        1 => any::<Index>().prop_map(Node::Link),
    ];
    let name = vec((1..=255u8).prop_filter("a separator", |byte| *byte != b'/'), 1..30);
    (any::<Index>(), name, 0..0o2000u32, node)
}

fn build(top: &Path, steps: Vec<Step>) {
    let (mut directories, mut files) = (vec![PathBuf::new()], Vec::<PathBuf>::new());
    fs::create_dir(top).unwrap();
    for (number, (parent, mut name, mode, node)) in steps.into_iter().enumerate() {
        name.extend(format!("-{number}").bytes());
        let parent = parent.get(&directories).clone();
        let below = parent.join(OsString::from_vec(name));
        let path = top.join(&below);
        match node {
            Node::Directory => {
                fs::create_dir(&path).unwrap();
                directories.push(below);
            }
            Node::File(hole, length) => {
                let pattern: Vec<u8> = (0..251).map(|byte| byte ^ number as u8).collect();
                let data = pattern.repeat(length / pattern.len() + 1);
                File::create(&path).unwrap().write_all_at(&data[..length], hole).unwrap();
                files.push(below);
            }
            _ if files.is_empty() => continue,
            Node::HardLink(file) => fs::hard_link(top.join(file.get(&files)), &path).unwrap(),
            Node::Link(file) => {
                let up: PathBuf = parent.iter().map(|_| "..").collect();
                symlink(up.join(file.get(&files)), &path).unwrap();
            }
        }
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    }
}

#[test]
fn a_random_tree_copies_to_an_equal_tree() {
    let lab = Lab::after("mkdir src");
    lab.mount_slowfs("src", "delay_us=20,ttl=0");
    let config = Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    };
    let case = (vec(step(), 0..40), any::<bool>(), any::<bool>());
    let outcome = TestRunner::new(config).run(&case, |(steps, remote, merge)| {
        for name in ["copy", "src/tree"] {
            let (parent, name) = name.split_once('/').unwrap_or((".", name));
            remove::tree(lab.open(parent).as_fd(), name.as_ref()).unwrap();
        }
        build(&lab.path("src/tree"), steps);
        let source = if remote { "slow/tree" } else { "src/tree" };
        let mut options = Options::default();
        options.merge = merge;
        lab.copy(source, "copy", &options, &()).unwrap();
        lab.assert_same("src/tree", "copy");
        Ok(())
    });
    outcome.unwrap();
}
