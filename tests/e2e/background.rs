//! The flag `background`: the job starts on the source, and goes on from the local disk.

use crate::cluster::{Cluster, Job};
use crate::slow::{HOLD_GATE, Slow, wait_for_copies};

const STAGE: &str = "-w n1 --storage-checks=off --stage-to-scratch=/slow/set::background";
/// Says what file system serves DEST, at first and once the test has made the file `go`.
const BEFORE_AND_AFTER: &str = r#"kind() { stat -f -c %T $SSTAGE_DIR/set | sed s/fuseblk/fuse/; }
    echo "before: $(kind) $(cat $SSTAGE_DIR/set/a)"; until test -e ~/go; do sleep 0.1; done
    echo "after: $(kind) $(cat $SSTAGE_DIR/set/gate)""#;

#[track_caller]
fn switches(cluster: &Cluster, slow: &Slow, job: &Job) {
    job.wait_for("before: fuse");
    slow.release();
    job.wait_for("node n1 now reads set from its own disk: staged 2 files");
    cluster.alice().run("touch go").ok();
    job.wait().completed().says("after: ext2/ext3 last");
    cluster.alice().run("rm go").ok();
    slow.fault(HOLD_GATE);
}

#[test]
fn the_job_starts_on_the_source_and_the_same_paths_then_lead_to_the_disk() {
    let cluster = Cluster::start();
    let (alice, n1, slow) = (cluster.alice(), cluster.node("n1"), Slow::gated(&cluster));
    let job = alice.sbatch(STAGE, BEFORE_AND_AFTER);
    job.wait_for("set will be read from the source until the copy is whole")
        .wait_for("before: fuse first");
    alice.on("n1").run("touch /scratch/1/set/new").fails().says("Read-only");
    slow.release();
    job.wait_for("now reads set from its own disk");
    alice.on("n1").run("touch /scratch/1/set/new").fails().says("Read-only");
    n1.run("findmnt -no FSTYPE -T /slow/set | cut -c -4; grep -c ' /slow' /proc/mounts")
        .stdout_is("fuse\n1");
    alice.run("touch go").ok();
    job.wait().completed().says("after: ext2/ext3 last");
    cluster.assert_clean();
    alice.run("ls data/set | xargs").stdout_is("a gate");
}

#[test]
fn a_reader_never_misses_a_file_and_the_real_source_stays_as_it_is() {
    let cluster = Cluster::builder()
        .config("[[volume]]\npath = \"/pfs\"\nkind = \"dataset\"\nmax_bandwidth = \"2M\"")
        .node_setup("mount --make-rprivate /")
        .start();
    let alice = cluster.alice();
    alice.run("mkdir -p set/deep; for n in $(seq 40); do head -c 100K /dev/urandom >set/deep/$n; done; ln -s deep/1 set/link").ok();
    let script = r#"cd /; real=$(realpath $SSTAGE_DIR/set); first=$(stat -f -c %T $real)
        until test $(stat -f -c %T $real) != $first; do diff -r ~/set $real; done
        diff -r ~/set $real; echo $first $(stat -f -c %T $real ~/set)"#;
    alice.write("read.sh", script);
    let ran =
        alice.run("srun --storage-checks=off --stage-to-scratch=set/::background bash -e read.sh");
    ran.ok().stdout_is("tmpfs ext2/ext3 tmpfs");
    cluster.assert_clean();
    alice.run("ls set/deep | wc -l").stdout_is("40");
}

#[test]
fn a_killed_copy_starts_again_and_a_cached_one_carries_on_or_is_used_at_once() {
    let cluster = Cluster::start();
    let (alice, n1, slow) = (cluster.alice(), cluster.node("n1"), Slow::gated(&cluster));
    let job = alice.sbatch(STAGE, BEFORE_AND_AFTER);
    wait_for_copies(&cluster, "n1", "copying", 1);
    n1.run("kill -KILL $(pgrep -f 'child.*[S]upervisor')").ok();
    cluster.logs("n1", "starts again");
    switches(&cluster, &slow, &job);
    cluster.assert_clean();

    let cached = format!("{STAGE}+cache");
    let job = alice.sbatch(&cached, BEFORE_AND_AFTER);
    n1.eventually("find /scratch/.sstage/cache -name journal -size +0 | grep .");
    job.cancel().wait().never_says("warning");
    cluster.assert_clean();
    let job = alice.sbatch(&cached, BEFORE_AND_AFTER);
    switches(&cluster, &slow, &job);
    assert!(job.output().contains("reused 6 B from the cache, read 5 B"), "{}", job.output());

    slow.release();
    let kind = "sh -c 'stat -f -c %T $SSTAGE_DIR/a'";
    alice.run("srun -w n1 --stage-to-scratch=/slow/set/a::cache true").ok();
    alice
        .run(&format!("srun -w n1 --stage-to-scratch=/slow/set/a::cache+background {kind}"))
        .ok()
        .stdout_is("ext2/ext3");
    cluster.assert_clean();
}

#[test]
fn a_copy_that_fails_leaves_the_job_on_the_source_and_a_hung_one_holds_no_hook() {
    let cluster = Cluster::builder().scratch("n1", "8M", 256).start();
    let (alice, slow) = (cluster.alice(), Slow::gated(&cluster));
    alice.run("mkdir data/big; head -c 20M /dev/urandom >data/big/blob").ok();
    let script = "until grep -q 'goes on' slurm-1.out; do sleep 0.1; done; cmp data/big/blob $SSTAGE_DIR/big/blob";
    let job = alice.sbatch("-w n1 --stage-to-scratch=/slow/big::background", script);
    job.wait()
        .completed()
        .says("warning: node n1 goes on reading big from the source: too little space");

    let job = alice.sbatch(
        &format!("{STAGE} --stage-out=.:results"),
        "echo made >$SSTAGE_DIR/out; echo ran; until test -e go; do sleep 0.1; done",
    );
    job.wait_for("ran");
    slow.fault("hang=all");
    alice.run("touch go").ok();
    job.wait().completed();
    alice.run("ls results; cat results/out").stdout_is("out\nmade");
    cluster.assert_clean();
}

#[test]
fn where_the_source_cannot_stand_in_the_job_waits_and_is_told_why() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("mkdir -p set/inner linked/in; echo a >set/a; echo b >blob; ln -s ../../blob linked/in/a; tar cf set.tar set").ok();
    for (entry, file, why) in [
        ("set.tar::extract+background", "set/a", "an archive cannot stand in"),
        ("'set/a*:in:background'", "in/a", "a glob cannot"),
        ("set::background --stage-exclude=x", "set/a", "--stage-exclude leaves out"),
        ("set:.:background", "a", "top of scratch"),
        ("linked::background", "linked/in/a", "its link in/a leads out of it"),
    ] {
        let ran = alice.run(&format!("srun --stage-to-scratch={entry} sh -c 'echo >>$SSTAGE_DIR/{file}; test $(wc -l <$SSTAGE_DIR/{file}) = 2'"));
        ran.ok().says("the job waited for the copy of").says(why);
    }
    // A bind would show what that mount hides.
    cluster
        .root()
        .run("echo secret >/pfs/alice/set/inner/hidden; mount -t tmpfs over /pfs/alice/set/inner")
        .ok();
    let ran = alice.run("srun --stage-to-scratch=set::background sh -c 'ls $SSTAGE_DIR/set/inner'");
    ran.ok().says("set/inner is mounted inside it").stdout_is("");

    alice.run("chmod 700 .").ok();
    cluster
        .user("bob")
        .run("srun --storage-checks=off --stage-to-scratch=/pfs/alice/blob::background true")
        .fails()
        .says("Permission denied");
    alice.run("srun --stage-to-scratch=sett::background true").fails().says("sett");
    alice
        .run("srun --stage-to-scratch=set::background+split true")
        .fails()
        .says("do not go together");
    cluster.assert_clean();
}

#[test]
fn a_second_supervisor_skips_what_is_done_and_links_among_results_reach_the_copies() {
    let cluster = Cluster::start();
    let (alice, slow) = (cluster.alice(), Slow::gated(&cluster));
    alice.run("mkdir first; echo one >first/a").ok();
    let options = "-w n1 --stage-to-scratch=first::background+cache,/slow/set::background --stage-out=out:results";
    let script = "cd $SSTAGE_DIR; mkdir out; ln -s ../set out/set; until grep -q 'now reads' ~/slurm-1.out; do sleep 0.1; done";
    let job = alice.sbatch(options, script);
    cluster.node("n1").eventually("test $(grep -c /scratch/1/first /proc/mounts) = 2; ls /var/lib/sstage/*/jobs/1/switched-*; kill -KILL $(pgrep -f 'child.*[S]upervisor')");
    cluster.logs("n1", "starts again");
    slow.release();
    job.wait().completed().never_says("warning");
    alice.run("test ! -L results/set; cat results/set/*").ok().stdout_is("first\nlast");
    cluster.assert_clean();
}

#[test]
fn a_view_of_the_cache_that_is_moved_to_dest_is_not_covered() {
    let cluster = Cluster::start();
    let (alice, slow) = (cluster.alice(), Slow::gated(&cluster));
    alice.run("mkdir other; echo cached >other/a").ok();
    let script = "cd $SSTAGE_DIR; mv one swap; mv two one; echo moved; until grep -q 'goes on' ~/slurm-1.out; do sleep 0.1; done; cat one/set/a";
    let job = alice.sbatch(
        "-w n1 --stage-to-scratch=/slow/set:one/set:background,other:two/set:cache",
        script,
    );
    job.wait_for("moved");
    slow.release();
    job.wait().completed().says("something else is mounted at one/set").says("cached");
    cluster.assert_clean();
}
