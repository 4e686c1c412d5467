//! Copying into what is already there.

use std::os::fd::AsFd;

use nix::errno::Errno;
use sstage::copy::{self, Control, Options, Source};

use crate::lab::{Lab, USER, as_user};

#[test]
fn a_merge_replaces_files_and_deletes_nothing() {
    let lab = Lab::after("");
    lab.user(
        "mkdir -p {src,dest}/sub; chmod 700 src; chmod 2775 dest dest/sub
         echo new > src/sub/f; ln -s sub/f src/latest; ln src/sub/f src/best
         echo old > dest/sub/f; ln dest/sub/f backup; ln -s old dest/latest; echo mine > dest/mine
         sstage copy src dest",
    );
    assert_eq!(lab.root("cat dest/{latest,best,mine} backup | xargs"), "new new mine old\n");
    assert_eq!(lab.root("stat -c %a dest dest/sub; stat -c %h dest/best"), "2775\n2775\n2\n");
    assert_eq!(lab.root("find dest -name '.sstage*'"), "");
}

#[test]
fn without_merging_a_name_that_exists_is_refused() {
    let lab = Lab::after("mkdir src dest; echo new > f; echo old > g");
    for (from, to) in [("src", "dest"), ("f", "g")] {
        assert!(lab.copy(from, to, &Options::default(), &()).unwrap_err().is(Errno::EEXIST));
    }
    assert_eq!(lab.root("cat g"), "old\n");
}

#[test]
fn a_merge_never_writes_through_a_link_or_over_a_directory() {
    let lab = Lab::after("");
    lab.user(
        "mkdir -p one/sub two three outside dest/dir; touch one/sub/f two/dir; echo new > three/f
         echo kept > outside/f; ln -s ../outside dest/sub; ln -s ../outside/f dest/f",
    );
    lab.user_fails("sstage copy one dest", &["dest/sub: Not a directory"]);
    lab.user_fails("sstage copy two dest", &["dest/dir: Is a directory"]);
    lab.user("sstage copy three dest");
    assert_eq!(lab.root("cat outside/f dest/f; ls -A dest | xargs"), "kept\nnew\ndir f sub\n");
}

#[test]
fn a_sealed_tree_can_be_copied_again() {
    let lab = Lab::after("mkdir -p src/sub; echo 1 | tee src/f src/sub/f; chmod -R a-w src");
    lab.user("sstage copy src copy");
    lab.root("echo 2 | tee src/f src/sub/f");
    lab.user("sstage copy src copy");
    lab.assert_same("src", "copy");
}

#[test]
fn a_failed_merge_leaves_the_old_file_and_no_temporary() {
    let lab = Lab::after(
        "mkdir src dest; mount -t tmpfs -o size=2M none dest
         head -c 5M /dev/urandom > src/f; echo old > dest/f",
    );
    lab.mount_slowfs("src", "delay_us=100");
    lab.user_fails("sstage copy slow dest", &["dest/f: No space left"]);
    assert_eq!(lab.root("ls -A dest; cat dest/f"), "f\nold\n");
}

#[test]
fn several_nodes_merge_into_one_destination_at_once() {
    let lab = Lab::after("");
    lab.user(
        "for node in 0 1 2 3; do
             mkdir -p $node/{1..20}
             for dir in $node/*; do
                 echo $node > $dir/own$node; ln $dir/own$node $dir/shared; ln $dir/shared $dir/too$node
             done
             chmod 555 $node/1*
         done",
    );
    let mut options = Options::default();
    (options.merge, options.flush, options.confined) = (true, true, true);
    let (parent, sources) = (lab.open("."), ["0", "1", "2", "3"].map(|node| lab.path(node)));
    let merge = |source| {
        let (source, control) = (Source::plain(source), Control::default());
        copy::run(&source, parent.as_fd(), "dest".as_ref(), &options, &control, &()).unwrap()
    };
    as_user(|| {
        std::thread::scope(|scope| {
            for source in &sources {
                scope.spawn(move || merge(source));
            }
        });
    });
    for node in 0..4 {
        let all = lab.root(&format!("cat dest/*/{{own,too}}{node}"));
        assert_eq!(all, format!("{node}\n").repeat(40));
    }
    assert_eq!(lab.root("find dest -type f | wc -l; stat -c %a dest/1"), "180\n555\n");
}

#[test]
fn the_parent_is_used_by_descriptor_alone() {
    let lab = Lab::after(&format!(
        "mkdir -p src/sub private/parent; touch src/sub/f; chmod 700 private
         chown {USER} private/parent"
    ));
    let (source, parent) = (Source::plain(lab.path("src")), lab.open("private/parent"));
    let (options, control) = (Options::default(), Control::default());
    as_user(|| copy::run(&source, parent.as_fd(), "copy".as_ref(), &options, &control, &()))
        .unwrap();
    lab.assert_same("src", "private/parent/copy");
}
