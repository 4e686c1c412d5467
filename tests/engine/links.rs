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
fn a_link_to_the_system_stays_a_link() {
    let lab = Lab::after("mkdir src; ln -s /etc src/etc");
    assert!(!lab.user("sstage copy src copy").contains("warning"));
    assert_eq!(lab.root("readlink copy/etc"), "/etc\n");
}

#[test]
fn absolute_links_are_told_of_once_and_follow_brings_their_content() {
    let lab = Lab::after(
        "mkdir -p store/dir src/d; echo 1 >store/1; echo 2 >store/dir/2; echo own >src/own; cd src
         ln -s $lab/store/1 a; ln -s $lab/store/dir b; ln -s $lab/src/own d/in; ln -s $lab d/up",
    );
    let said = lab.user("sstage copy src plain");
    assert_mentions(&said, &["4 absolute links", "--follow"]);
    assert_eq!(said.matches("warning").count(), 1, "{said}");

    let said = lab.user("sstage copy --follow src copy");
    assert_mentions(&said, &["d/up is a link to a directory that holds it"]);
    assert_eq!(lab.root(LIST), "a:f b/2:f b:d d/in:l d/up:l d:d own:f\n");
    assert_eq!(lab.root("rm -r src store; cat copy/{a,b/2,d/in} | xargs"), "1 2 own\n");
}

#[test]
fn a_link_into_an_excluded_part_brings_its_content() {
    let lab = Lab::after(
        "mkdir -p src/{.git/annex/k,sub,logs}; cd src; echo blob >.git/annex/k/k; echo log >logs/l
         ln -s .git/annex/k/k a; ln -s ../.git/annex/k/k sub/b; ln -s a chain; ln -s logs dir
         ln -s .git/../a through; ln -s .git/annex/absent lost; touch sub/logs; ln -s sub/logs file",
    );
    let said = lab.user("sstage copy --exclude .git --exclude logs/ src copy");
    assert_mentions(&said, &["lost is a link to .git/annex/absent, which does not exist"]);
    assert_eq!(
        lab.root(LIST),
        "a:f chain:l dir/l:f dir:d file:l lost:l sub/b:f sub/logs:f sub:d through:f\n"
    );
    assert_eq!(
        lab.root("cat copy/{a,sub/b,chain,through,dir/l} | xargs"),
        "blob blob blob blob log\n"
    );
}

#[test]
fn links_to_one_blob_share_one_copy() {
    let lab = Lab::after(
        "mkdir -p src/d; head -c 1M /dev/urandom >blob; cp -p blob twin
         ln -s ../blob src/a; ln -s ../blob src/b; ln -s ../../blob src/d/c; ln -s ../twin src/t",
    );
    for source in ["src", "'src/*'"] {
        lab.user(&format!("rm -rf copy; sstage copy {source} copy; cmp blob copy/d/c"));
        assert_eq!(lab.root("stat -c %h copy/{a,b,d/c,t} | xargs"), "3 3 3 1\n");
    }
    assert_mentions(&lab.user("sstage plan src"), &["4 files, 4.0 MiB", "room: 2.0 MiB"]);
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
