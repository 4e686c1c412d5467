//! Sites whose workers have no user directory, whose data lies in buckets, or whose logs have odd names.

use crate::cluster::Cluster;
use crate::slow::Slow;

#[test]
fn a_node_without_a_user_directory_uses_the_groups_that_slurm_gives() {
    // n1 knows alice but not her groups, and n2 knows nothing of her.
    let cluster = Cluster::builder()
        .node_setup(
            "sed '/^data:/d' /etc/group >/run/group; mount --bind /run/group /etc/group
             test $HOSTNAME = n1 || { grep -v alice /etc/passwd >/run/passwd; mount --bind /run/passwd /etc/passwd; }",
        )
        .start();
    cluster.root().run("install -d -g data -m 770 /pfs/team; echo ours >/pfs/team/file").ok();
    let options = "-N2 --stage-to-scratch=/pfs/team/file,/pfs/team/f*:all:cache --stage-out=out:/pfs/team/out";
    let script = "srun sh -c 'cd $SSTAGE_DIR; mkdir out; cat file all/file >out/result'";
    cluster.alice().sbatch(options, script).wait().completed().never_says("sstage: error");
    cluster.alice().run("cat /pfs/team/out/n[12]/result | xargs").stdout_is("ours ours ours ours");

    let denied = cluster.user("bob").run("srun -w n1 --stage-to-scratch=/pfs/team/file true");
    denied.fails().says("/pfs/team/file: Permission denied");
    cluster.assert_clean();
}

#[test]
fn the_cache_of_a_bucket_outlives_its_mount_and_still_sees_changes() {
    let cluster =
        Cluster::builder().config("[[volume]]\npath = \"/slow\"\nkind = \"object\"\n").start();
    let stage = || {
        let _bucket = Slow::mount(&cluster, "true", "bucket");
        let task = "diff -r data/set $SSTAGE_DIR/set";
        let ran = cluster
            .alice()
            .run(&format!("srun -w n1 --stage-to-scratch=/slow/set::cache sh -c '{task}'"));
        cluster.root().run("umount /slow").ok();
        ran.ok()
    };
    cluster
        .alice()
        .run("mkdir -p data/set/deep; echo one >data/set/a; echo two >data/set/deep/b")
        .ok();
    stage().says("read 8 B");
    stage().says("read 0 B");
    cluster.alice().run("echo six >data/set/deep/b").ok();
    stage().says("read 4 B");
    cluster.alice().run("rm data/set/a; mkdir data/set/empty").ok();
    stage().says("read 0 B");
    cluster.assert_clean();
}

#[test]
fn a_note_reaches_a_log_with_any_of_slurms_fields() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("mkdir logs later").ok();
    let options = "--stage-out=out:later/out --array=13 --output=logs/%x.%J.%s.%2n.%t.%b.%r.%S.log";
    alice.sbatch(options, "touch $SSTAGE_DIR/out; chmod 500 later; echo ran").wait();
    let logs = alice.run("ls logs | wc -l; cat logs/*.log").ok();
    assert!(logs.stdout.starts_with("1\n"), "{logs}");
    logs.says("ran").says("sstage fetch");
}

#[test]
fn a_note_that_cannot_be_written_comes_when_it_can() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = "touch $SSTAGE_DIR/out; chmod 400 slurm-*.out; chmod 500 .";
    let job = alice.sbatch("--stage-out=out:result", script);
    job.wait().never_says("sstage fetch");
    alice.run("chmod 700 .; chmod 600 slurm-*.out").ok();
    job.wait_for(&format!("sstage fetch {}", job.id));
    cluster.node("n1").eventually("! pgrep -f '[R]eminder'");
    assert_eq!(job.output().matches("sstage fetch").count(), 1);
}
