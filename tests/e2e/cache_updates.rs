//! An update moves the unchanged directories of a version that no job uses.

use crate::cluster::{Cluster, Ended};
use crate::slow::Slow;

const SET: &str = "mkdir -p set/{a,b,c,deep/d}; cd set; for dir in a b c deep/d; do echo 1 | tee $dir/{x,y}; done";
const CACHED: &str = "-w n1 --storage-checks=off --stage-to-scratch=/slow/set::cache";
const COMPARE: &str = "diff -r --no-dereference data/set $SSTAGE_DIR/set
    list() { cd $1; find . -printf '%p %y %m %T@\n' | sort; }
    diff <(list data/set) <(list $SSTAGE_DIR/set)";

/// It returns once the job no longer uses its version.
#[track_caller]
fn stage(cluster: &Cluster, script: &str) -> Ended {
    let ended = cluster.alice().sbatch(CACHED, script).wait();
    cluster.assert_clean();
    ended
}

/// A directory that was moved keeps its inode, and one that was made again cannot have it.
fn inodes(cluster: &Cluster) -> Vec<String> {
    let list = "cd /scratch/.sstage/cache/*/*/sealed/data/tree; stat -c %i a b c deep/d";
    cluster.node("n1").run(list).ok().stdout.lines().map(Into::into).collect()
}

#[test]
fn unchanged_directories_are_moved_and_serve_later_updates_too() {
    let cluster = Cluster::start();
    let slow = Slow::mount(&cluster, &format!("{SET}; chmod 555 deep deep/d"), "");
    stage(&cluster, COMPARE).completed();
    let moved_after = |change: &str, read: u64| {
        let (before, read_before) = (inodes(&cluster), slow.counter("bytes_read"));
        cluster.alice().run(&format!("cd data/set; {change}")).ok();
        stage(&cluster, COMPARE).completed().says("staged 8 files, 16 B");
        assert_eq!(slow.counter("bytes_read") - read_before, read, "{change}");
        before.iter().zip(inodes(&cluster)).map(|(old, new)| *old == new).collect::<Vec<_>>()
    };
    assert_eq!(moved_after("echo 2 >a/x", 2), [false, true, true, true]);
    // The other file of `b` is linked, so the journal has the files that were moved.
    assert_eq!(moved_after("echo 2 >b/x; chmod 750 c", 2), [true, false, true, true]);
    assert_eq!(
        moved_after("ln -s x a/link; mkdir b/empty; mv c/y c/z", 2),
        [false, false, false, true]
    );
    assert_eq!(moved_after("rm a/link; rmdir b/empty", 0), [false, false, true, true]);
}

#[test]
fn nothing_is_moved_from_under_a_running_job() {
    let cluster = Cluster::start();
    let _slow = Slow::mount(&cluster, SET, "");
    let alice = cluster.alice();
    let wait = "echo up; until test -e go; do sleep 0.1; done";
    let running = alice.sbatch(CACHED, &format!("{wait}; cat $SSTAGE_DIR/set/{{a,b,deep/d}}/x"));
    running.wait_for("up");
    alice.run("echo 2 >data/set/a/x").ok();
    alice.sbatch(CACHED, COMPARE).wait().completed().says("read 2 B");
    alice.run("touch go").ok();
    running.wait().completed().says("up\n1\n1\n1");
}

#[test]
fn an_update_that_fails_serves_no_part_and_loses_no_file() {
    let cluster = Cluster::start();
    let slow = Slow::mount(&cluster, SET, "");
    stage(&cluster, "true").completed();
    cluster.alice().run("echo 2 >data/set/a/x").ok();
    slow.fault("fail=read");
    for _ in 0..2 {
        stage(&cluster, "true").failed();
    }
    cluster.node("n1").run("grep -l fingerprint /scratch/.sstage/cache/*/*/about.json").exits(1);
    slow.release();
    stage(&cluster, COMPARE).completed().says("read 2 B");
    cluster.node("n1").run("ls -d /scratch/.sstage/cache/*/*/ | wc -l").ok().stdout_is("1");
}

#[test]
fn an_update_needs_no_more_than_one_request_in_flight() {
    let config = "[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\nmax_requests = 1";
    let cluster = Cluster::builder().config(config).start();
    let _slow = Slow::mount(&cluster, SET, "");
    stage(&cluster, "true").completed();
    cluster.alice().run("echo 2 >data/set/a/x").ok();
    stage(&cluster, COMPARE).completed().says("read 2 B");
}

#[test]
fn a_failed_update_does_not_count_twice_towards_max_size() {
    let cluster = Cluster::builder().config("[cache]\nmax_size = \"3M\"").start();
    let slow = Slow::mount(&cluster, &format!("{SET}; head -c 2M /dev/urandom >big"), "");
    stage(&cluster, "true").completed();
    cluster.alice().run("echo 2 >data/set/a/x").ok();
    slow.fault("fail=read");
    stage(&cluster, "true").failed();
    // Some files may be in either version, so both must stay.
    let versions = "sstage clean >&2; ls -d /scratch/.sstage/cache/*/*/ | wc -l";
    cluster.node("n1").run(versions).ok().stdout_is("2");
    slow.release();
    stage(&cluster, COMPARE).completed().says("read 2 B");
}

#[test]
fn names_of_one_file_stay_one_file_when_a_directory_is_renamed() {
    let cluster = Cluster::start();
    let (alice, cached) = (cluster.alice(), "-w n1 --stage-to-scratch=set::cache");
    alice.run(&format!("{SET}; ln -f a/x b/x")).ok();
    alice.sbatch(cached, "true").wait().completed();
    cluster.assert_clean();
    alice.run("mv set/b set/e").ok();
    alice.sbatch(cached, "cd $SSTAGE_DIR/set; test a/x -ef e/x").wait().completed();
}
