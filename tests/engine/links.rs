//! Which symbolic links stay links.

use sstage::copy::Options;

use crate::lab::{Lab, assert_mentions};

const LIST: &str = r"cd copy; find . -mindepth 1 -printf '%P:%y\n' | sort | xargs";

#[test]
fn a_hugging_face_snapshot_gets_its_blobs() {
    let lab = Lab::after(
        "mkdir -p blobs snapshots/abc/onnx; echo weights > blobs/1; cd snapshots/abc
         ln -s ../../blobs/1 model; ln -s ../../../blobs/1 onnx/model; ln -s ../model onnx/same",
    );
    lab.user("sstage copy snapshots/abc copy");
    assert_eq!(lab.root(LIST), "model:f onnx/model:f onnx/same:l onnx:d\n");
    assert_eq!(lab.root("cat copy/model copy/onnx/*"), "weights\n".repeat(3));
}

#[test]
fn an_absolute_link_stays_a_link() {
    let lab = Lab::after("mkdir src; ln -s /etc src/etc");
    assert!(!lab.user("sstage copy src copy").contains("warning"));
    assert_eq!(lab.root("readlink copy/etc"), "/etc\n");
}

#[test]
fn every_relative_link_leads_to_the_same_content_in_the_copy() {
    let lab = Lab::after(
        "mkdir -p src/a/b outside/dir; echo in > src/f; echo out > outside/f; echo top > f
         ln -s ../f outside/dir/up; ln -s up outside/dir/near; cd src
         ln -s ../outside/dir dir; ln -s ../src/f back-in; ln -s ../.. a/b/top
         ln -s a/b/top/../f through-link; ln -s a/../f detour",
    );
    lab.user("mkdir away; sstage copy src away/copy");
    let read = "cat dir/up dir/near back-in through-link detour a/b/top/f | xargs";
    assert_eq!(lab.root(&format!("cd away/copy; {read}")), "out out in top in in\n");
    assert_eq!(
        lab.root("cd away/copy; find * -type l | sort | xargs"),
        "a/b/top detour dir/near\n"
    );
}

#[test]
fn dangling_links_and_loops_are_reported_and_kept() {
    let lab = Lab::after(
        "mkdir -p src other; ln -s ../src other/back; cd src
         ln -s nowhere in; ln -s ../nowhere out; ln -s self self; ln -s .. up; ln -s ../other other",
    );
    assert_mentions(
        &lab.user("sstage copy src copy"),
        &[
            "src/in is a link to nowhere, which does not exist",
            "src/out is a link to ../nowhere, which does not exist",
            "src/self is a link to self, which forms a loop",
            "src/up is a link to a directory that holds it",
            "src/other/back is a link to a directory that holds it",
        ],
    );
    assert_eq!(lab.root(LIST), "in:l other/back:l other:d out:l self:l up:l\n");
}

#[test]
fn a_dangling_link_among_a_globs_matches_is_reported() {
    let lab = Lab::after("mkdir src; touch src/a; ln -s nowhere src/b");
    assert_mentions(&lab.user("sstage copy 'src/*' copy"), &["src/b is a link to nowhere"]);
    assert_eq!(lab.root(LIST), "a:f b:l\n");
}

#[test]
fn a_confined_copy_follows_no_link_and_enters_no_mount() {
    let lab = Lab::after(
        "mkdir -p src/mount outside; touch outside/f; ln -s ../outside src/link
         mount --bind outside src/mount",
    );
    let mut options = Options::default();
    options.confined = true;
    let report = lab.copy("src", "copy", &options, &());
    assert_mentions(&report.unwrap().warnings[0].cause, &["src/mount is a mount"]);
    assert_eq!(lab.root(LIST), "link:l\n");
}
