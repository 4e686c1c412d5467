//! A warm dataset also serves its parts, and private copies of them.

use crate::cluster::Cluster;
use crate::slow::Slow;

const SET: &str = "mkdir -p set/{train/{a,b},val}; cd set; truncate -s 50M sparse; echo end >>sparse
    for file in train/a/1.bin train/b/2.bin train/3.bin val/4.bin val/5.txt; do head -c 99999 /dev/urandom >$file; done
    for n in 1 2 3; do ln train/3.bin train/name$n.bin; done";

#[test]
fn a_part_or_a_private_copy_reads_nothing_but_what_has_changed() {
    let cluster = Cluster::start();
    let (slow, alice) = (Slow::mount(&cluster, SET, ""), cluster.alice());
    let stage = |entry: &str, script: &str| {
        let options = format!("-w n1 --storage-checks=off '--stage-to-scratch=/slow/{entry}'");
        alice
            .sbatch(&options, &format!("set=$PWD/data/set; cd $SSTAGE_DIR; {script}"))
            .wait()
            .completed()
    };
    stage("set::cache", "true");
    let read = slow.counter("bytes_read");
    let counted = format!("sstage metrics | grep '\"source\"}} {}$'", (50 << 20) + 4 + 5 * 99_999);
    cluster.node("n1").eventually(&counted);
    for (entry, script) in [
        ("set/train:d:cache", "diff -r $set/train d; test $(stat -c %h d/a/1.bin) = 2"),
        ("set/val/*.bin:d:cache", "cmp $set/val/4.bin d/4.bin; test ! -e d/5.txt"),
        ("set/train/*/*.bin:d", "cmp $set/train/a/1.bin d/1.bin; cmp $set/train/b/2.bin d/2.bin"),
        ("set/**/*.bin:d", "diff -r $set/train d/train"),
        ("set/val/5.txt", "cmp $set/val/5.txt 5.txt"),
        (
            "set:d:nocache",
            "diff -r $set d; test $(stat -c %b d/sparse) -lt 99; test $(stat -c %h d/train/3.bin) = 4; echo mine >d/val/5.txt",
        ),
        ("set:d:cache", "diff -r $set d"),
    ] {
        stage(entry, script).says("read 0 B").never_says("warning");
        assert_eq!(slow.counter("bytes_read"), read, "{entry}");
    }
    alice
        .run("cd data/set/val; head -c 99999 /dev/urandom >new; touch -r 4.bin new; mv new 4.bin")
        .ok();
    stage("set/val:d", "diff -r $set/val d");
    assert_eq!(slow.counter("bytes_read"), read + 99_999);
    cluster.assert_clean();
}

#[test]
fn a_part_is_served_only_to_whoever_may_read_it_now() {
    let cluster = Cluster::builder().slurm_conf("GroupUpdateTime=1").start();
    cluster
        .root()
        .run("mkdir -p /common/set/sub; install -g data -m 640 /etc/hosts /common/set/sub/file")
        .ok();
    let stage = |user, entry| {
        cluster
            .user(user)
            .sbatch(
                &format!("-w n1 --storage-checks=off --stage-to-scratch=/common/{entry}"),
                "true",
            )
            .wait()
    };
    stage("alice", "set::cache").completed();
    stage("alice", "set/sub").completed().says("read 0 B");
    stage("bob", "set/sub").failed().says("Permission denied");
    cluster.root().run("sed -i 's/^data:x:2100:alice/data:x:2100:/' /etc/group").ok();
    cluster.alice().eventually("srun -w n1 test ! -r /common/set/sub/file");
    for entry in ["set/sub", "set/sub::cache"] {
        stage("alice", entry).failed().says("Permission denied");
    }
}
