//! The delete touches nothing outside its tree.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;
use rustix::fs::{RenameFlags, renameat_with};
use sstage_base::message::Result;
use sstage_files::remove::{self, Facts, Removed};
use sstage_files::walk::{FileKind, Missing, open_beneath};

use crate::lab::{Lab, USER, as_user, assert_mentions, dig};

const OUTSIDE: &str = "mkdir -p outside/sub; touch outside/{1..9} outside/sub/{1..9}";

fn remove(lab: &Lab, name: &str) -> Result<Removed> {
    remove::tree(lab.open(".").as_fd(), name.as_ref())
}

#[track_caller]
fn assert_outside_is_whole(lab: &Lab) {
    assert_eq!(lab.root("find outside -perm -444 | wc -l"), "20\n");
}

#[test]
fn a_tree_goes_with_its_links_and_other_users_files() {
    let lab = Lab::after(&format!(
        "{OUTSIDE}; mkdir -p tree/a/b; ln -s $PWD/outside tree/a/link; ln outside/1 tree/hard
         mkfifo tree/a/b/pipe; chown -hR 4242 tree/a; chmod 0 tree/a/b; ln -s outside link"
    ));
    assert_eq!(remove(&lab, "tree"), Ok(Removed { files: 3, directories: 3, spared: 0 }));
    assert_eq!(remove(&lab, "link"), Ok(Removed { files: 1, ..Removed::default() }));
    assert_eq!(remove(&lab, "tree"), Ok(Removed::default()));
    assert_outside_is_whole(&lab);
}

#[test]
fn only_a_single_name_is_taken() {
    let lab = Lab::after(OUTSIDE);
    for name in ["", ".", "..", "../outside", "sub/", "sub/1"] {
        assert!(remove::tree(lab.open("outside").as_fd(), name.as_ref()).is_err(), "{name}");
    }
    assert_outside_is_whole(&lab);
}

#[test]
fn a_user_removes_sealed_directories_and_goes_on_past_the_rest() {
    let lab = Lab::after("");
    lab.user(
        "for mode in 0 100 200 300 400 500 600; do
                  mkdir -p tree/$mode/in; touch tree/$mode/{f,in/f}; chmod $mode tree/$mode/{in,}
              done",
    );
    lab.root("mkdir tree/roots; touch tree/roots/{a,b}; chmod 500 tree");
    let top = lab.open(".");
    let problem = as_user(|| remove::tree(top.as_fd(), "tree".as_ref())).unwrap_err();
    assert_mentions(&problem.cause, &["cannot remove tree/roots/", "denied (and 1 more)"]);
    assert_eq!(lab.root("find tree | sort | xargs"), "tree tree/roots tree/roots/a tree/roots/b\n");
}

#[test]
fn a_very_deep_tree_goes() {
    let lab = Lab::after("mkdir tree");
    dig(&lab.open("tree"), 50_000);
    assert_eq!(remove(&lab, "tree").unwrap().directories, 50_001);
}

#[test]
fn a_mount_inside_is_left_alone_even_if_it_hangs() {
    let lab = Lab::after(&format!(
        "{OUTSIDE}; mkdir -p tree/{{a/bind,hung,rest}}; touch tree/{{file,a/f,rest/f}}
         mount --bind outside tree/a/bind; mount --bind outside/1 tree/file"
    ));
    lab.mount_slowfs("outside", "ttl=0");
    lab.root("mount --bind slow tree/hung");
    lab.set_faults("hang=all");
    let problem = remove(&lab, "tree").unwrap_err();
    lab.set_faults("");
    assert_mentions(&problem.cause, &["something is mounted there (and 2 more)"]);
    assert_eq!(lab.root("ls tree tree/a | xargs"), "tree: a file hung tree/a: bind\n");
    assert!(remove::tree(lab.open("tree/a").as_fd(), "bind".as_ref()).is_err());
    assert_outside_is_whole(&lab);
}

#[test]
fn a_directory_swapped_for_a_link_leads_nowhere() {
    let lab = Lab::after(OUTSIDE);
    let top = lab.open(".");
    for round in 0..300 {
        let tree = format!("tree{round}");
        fs::create_dir_all(lab.path(&tree).join("dir/sub")).unwrap();
        for name in ["1", "2", "sub/1"] {
            fs::write(lab.path(&tree).join("dir").join(name), "").unwrap();
        }
        symlink(lab.path("outside"), lab.path(&tree).join("link")).unwrap();
        let (inside, swapping, done) =
            (lab.open(&tree), AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    let _ = renameat_with(&inside, "dir", &inside, "link", RenameFlags::EXCHANGE);
                    swapping.store(true, SeqCst);
                }
            });
            while !swapping.load(SeqCst) {
                std::thread::yield_now();
            }
            // It may give up on a tree that will not keep still.
            let _ = remove::tree(top.as_fd(), tree.as_ref());
            done.store(true, SeqCst);
        });
        remove(&lab, &tree).unwrap();
    }
    assert_outside_is_whole(&lab);
}

#[test]
fn a_swap_just_after_the_look_leads_nowhere() {
    let lab = Lab::after(&format!("{OUTSIDE}; mkdir -p tree/dir/sub; ln -s $PWD/outside link"));
    let top = lab.open(".");
    let swap = |name: &OsStr, facts: &Facts| {
        if name == "dir" && facts.kind == FileKind::Directory {
            renameat_with(&top, "tree/dir", &top, "link", RenameFlags::EXCHANGE).unwrap();
        }
        true
    };
    remove::tree_where(top.as_fd(), "tree".as_ref(), &swap).unwrap();
    assert!(!lab.path("tree").exists());
    assert_outside_is_whole(&lab);
}

#[test]
fn a_filter_spares_entries_with_the_directories_above_them() {
    let lab = Lab::after(&format!(
        "mkdir -p tree/{{a/b,c,keep}}; touch tree/{{a/f,a/b/theirs,c/f,keep/f}}
         chown {USER} tree/a/b/theirs"
    ));
    let goes = |name: &OsStr, facts: &Facts| name != "keep" && facts.uid == 0;
    let removed = remove::tree_where(lab.open(".").as_fd(), "tree".as_ref(), &goes);
    assert_eq!(removed, Ok(Removed { files: 2, directories: 1, spared: 2 }));
    assert_eq!(lab.root("find tree -type f | sort | xargs"), "tree/a/b/theirs tree/keep/f\n");
}

#[test]
fn opening_beneath_follows_no_link_and_never_climbs() {
    let lab = Lab::after("mkdir top; ln -s .. top/link");
    let top = lab.open("top");
    let open = |path, missing| open_beneath(top.as_fd(), Path::new(path), missing).map(drop);
    assert_eq!(open("a/b", Missing::Fail), Err(Errno::ENOENT));
    assert_eq!(open("a/./b", Missing::Create(0o700)), Ok(()));
    assert_eq!(open("link/c", Missing::Create(0o700)), Err(Errno::ENOTDIR));
    assert_eq!(open("a/../..", Missing::Fail), Err(Errno::EXDEV));
    assert_eq!(open("/tmp", Missing::Fail), Err(Errno::EXDEV));
    assert_eq!(lab.root("stat -c %a top/a/b"), "700\n");
}
