//! The node's cache: one copy for many jobs, never stale, and no way to another's data.

use crate::cluster::{Cluster, Ended};
use crate::slow::{HOLD_GATE, Slow, wait_for_copies};

const MIB: u64 = 1 << 20;
const TWO_FILES: &str =
    "mkdir set; head -c 1M /dev/urandom >set/a; head -c 1M /dev/urandom >set/gate";
const CACHED: &str = "-w n1 --stage-to-scratch=/slow/set::cache";
const COMPARE: &str = "diff -r /pfs/alice/data/set $SSTAGE_DIR/set";

#[track_caller]
fn run(cluster: &Cluster, user: &str, options: &str, script: &str) -> Ended {
    cluster.user(user).sbatch(&format!("--storage-checks=off {options}"), script).wait()
}

#[test]
fn of_eight_jobs_one_copies_and_the_copy_stays_warm() {
    let cluster = Cluster::start();
    let slow = Slow::mount(&cluster, TWO_FILES, "");
    slow.fault(HOLD_GATE);
    let jobs = [(); 8].map(|()| cluster.alice().sbatch(CACHED, COMPARE));
    wait_for_copies(&cluster, "n1", "waiting", 7);
    slow.release();
    jobs.iter().for_each(|job| drop(job.wait().completed()));
    run(&cluster, "alice", CACHED, COMPARE)
        .completed()
        .says("reused 2.0 MiB from the cache, read 0 B");
    assert_eq!(slow.counter("bytes_read"), 2 * MIB);

    cluster.assert_clean();
    cluster
        .alice()
        .on("n1")
        .run("sstage cache list")
        .ok()
        .says("/slow/set (uid 2001): 2 files, 2.0 MiB, last used");
    cluster.user("bob").on("n1").run("sstage cache list --json").ok().stdout_is("[]");
    cluster
        .node("n1")
        .run("sstage cache clear; ls /scratch/.sstage/cache")
        .ok()
        .stdout_is("Evicted 1 from the cache; 0 in use.");
}

#[test]
fn when_the_copying_job_is_cancelled_another_carries_on() {
    let cluster = Cluster::start();
    let slow = Slow::mount(&cluster, TWO_FILES, "");
    slow.fault(HOLD_GATE);
    let first = cluster.alice().sbatch(CACHED, COMPARE);
    first.wait_for("staging: 1 file, 1.0 MiB of");
    let second = cluster.alice().sbatch(CACHED, COMPARE);
    second.wait_for("waiting for another job that copies the same source");
    first.cancel().wait();
    slow.release();
    second.wait().completed().says("reused 1.0 MiB from the cache, read 1.0 MiB");
    cluster.assert_clean();
}

#[test]
fn only_what_changed_is_read_and_a_running_job_keeps_its_version() {
    let cluster = Cluster::start();
    let slow =
        Slow::mount(&cluster, &format!("{TWO_FILES}; echo old | tee set/{{edited,removed}}"), "");
    let running = cluster.alice().sbatch(
        CACHED,
        "echo up; until test -e go; do sleep 0.1; done; cat $SSTAGE_DIR/set/{edited,removed}",
    );
    running.wait_for("up");
    let before = slow.counter("bytes_read");
    // The same size and modification time, as `cp -p` and `rsync -t` leave them.
    cluster.alice().run("cd data/set; echo new >edited; touch -r removed edited; rm removed").ok();
    run(&cluster, "alice", CACHED, COMPARE)
        .completed()
        .says("reused 2.0 MiB from the cache, read 4 B");
    assert_eq!(slow.counter("bytes_read") - before, 4);

    cluster.node("n1").run("sstage cache clear").ok().says("1 in use");
    cluster.alice().run("touch go").ok();
    running.wait().completed().says("old\nold");
    cluster.assert_clean();
}

#[test]
fn no_job_can_change_the_cache() {
    let cluster = Cluster::start();
    let _slow = Slow::mount(&cluster, TWO_FILES, "");
    let attempts = r#"cd $SSTAGE_DIR; set +e
        echo x >set/a; chmod 0 set/a; rm set/a; ln set/a mine && echo x >mine
        unshare -rm sh -c 'mount -o remount,bind,rw set; echo x >set/a'
        for version in /scratch/.sstage/cache/*/*/; do
            echo x >$version/sealed/data/tree/a; unshare -r sh -c "echo x >$version/sealed/data/tree/a"
        done; true"#;
    run(&cluster, "alice", CACHED, attempts)
        .completed()
        .says("Read-only file system")
        .says("Permission denied");
    run(&cluster, "alice", CACHED, COMPARE).completed().says("read 0 B");
}

#[test]
fn a_user_who_can_no_longer_read_the_source_gets_nothing() {
    let cluster = Cluster::builder().slurm_conf("GroupUpdateTime=1").start();
    cluster
        .root()
        .run("mkdir /common/set; install -g data -m 640 /etc/hosts /common/set/file")
        .ok();
    let options = "-w n1 --stage-to-scratch=/common/set::cache";
    run(&cluster, "alice", options, "true").completed();
    run(&cluster, "bob", options, "true").failed().says("Permission denied");
    cluster.root().run("sed -i 's/^data:x:2100:alice/data:x:2100:/' /etc/group").ok();
    // Until Slurm looks her groups up again, her jobs may still read the source themselves.
    cluster.alice().eventually("srun -w n1 test ! -r /common/set/file");
    run(&cluster, "alice", options, "true").failed().says("/common/set/file: Permission denied");
}

#[test]
fn with_an_account_only_public_trees_on_a_dataset_volume_are_shared() {
    let config = "[cache]\naccount = \"nobody\"\n[[volume]]\npath = \"/datasets\"\nkind = \"dataset\"\ncache = true";
    let cluster = Cluster::builder().config(config).start();
    let fill = "mkdir -p public own closed/inner ~/elsewhere; for set in public own closed/inner ~/elsewhere; do echo 12345 >$set/file; done";
    cluster
        .alice()
        .run(&format!("cd /pfs/datasets; {fill}; chmod 600 own/file; chmod 700 closed"))
        .ok();
    let stage = |user, source: &str| {
        run(
            &cluster,
            user,
            &format!("-w n1 --stage-to-scratch={source}"),
            "stat -c owner=%U $SSTAGE_DIR/*/file; cat $SSTAGE_DIR/*/file",
        )
    };

    stage("alice", "/datasets/public").completed().says("read 6 B").says("owner=nobody");
    stage("bob", "/datasets/public").completed().says("read 0 B").says("12345");
    stage("bob", "/datasets/public::nocache").completed().says("owner=bob").says("read 0 B");
    for source in ["/datasets/own", "/datasets/closed/inner"] {
        stage("alice", source).completed().says("owner=alice");
        stage("bob", source).failed().says("Permission denied");
    }
    stage("alice", "/pfs/alice/elsewhere::cache").completed().says("owner=alice");
    stage("bob", "/pfs/alice/elsewhere::cache").completed().says("owner=bob").says("read 6 B");
}

#[test]
fn an_immutable_volume_is_not_walked() {
    let cluster = Cluster::builder()
        .config("[[volume]]\npath = \"/slow\"\nkind = \"dataset\"\nimmutable = true")
        .start();
    let slow = Slow::mount(&cluster, TWO_FILES, "");
    run(&cluster, "alice", CACHED, COMPARE).completed();
    let listings = slow.counter("opendir");
    run(&cluster, "alice", CACHED, COMPARE).completed().says("read 0 B");
    assert_eq!(slow.counter("opendir"), listings);
    cluster.alice().run("chmod 0 data/set").ok();
    run(&cluster, "alice", CACHED, "true").failed().says("Permission denied");
}

#[test]
fn archives_and_single_files_are_cached_and_never_staged_out_empty() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir -p set run; echo in-set >set/file; ln -s set alias; tar cf set.tar set alias; echo weights >run/model").ok();
    let options =
        "-w n1 --stage-to-scratch=set.tar::extract+cache,run/model::cache --stage-out=.:run";
    let script = "cd $SSTAGE_DIR; cat alias/file model; echo result >out";
    run(&cluster, "alice", options, script).completed().says("in-set\nweights");
    run(&cluster, "alice", options, script).completed().says("in-set\nweights").says("read 0 B");
    cluster.alice().run("cat run/{model,out}").ok().stdout_is("weights\nresult");

    cluster.alice().run("mkdir flat; touch flat/{1..70}; tar cf flat.tar -C flat .").ok();
    let count = "echo $(find $SSTAGE_DIR/ -type f | wc -l) files";
    run(&cluster, "alice", "--stage-to-scratch=flat.tar::extract+cache", count)
        .says("made a private copy")
        .says("\n70 files");
    run(&cluster, "alice", "--stage-to-scratch=flat.tar:flat:extract+cache", count)
        .says("read 0 B")
        .says("\n70 files");
    cluster.assert_clean();
}

#[test]
fn the_least_recently_used_goes_above_max_size_or_when_a_job_needs_the_room() {
    let cluster =
        Cluster::builder().config("[cache]\nmax_size = \"25M\"").scratch("n1", "64M", 1024).start();
    cluster.alice().run("for name in a b c; do head -c 10M /dev/urandom >$name; done; head -c 45M /dev/urandom >big").ok();
    let stage = |entry: &str| {
        drop(
            run(&cluster, "alice", &format!("-w n1 --stage-to-scratch={entry}"), "true")
                .completed(),
        )
    };
    let holds = |names: &str| {
        cluster
            .node("n1")
            .eventually(&format!("test \"$(sstage cache list | cut -c12 | xargs)\" = '{names}'"))
    };
    ["a::cache", "b::cache", "a::cache", "c::cache"].into_iter().for_each(stage);
    holds("c a");
    stage("big");
    holds("c");
}

#[test]
fn what_was_not_flushed_before_a_reboot_is_never_served() {
    let cluster = Cluster::start();
    let _slow = Slow::mount(&cluster, TWO_FILES, "");
    let about = "/scratch/.sstage/cache/*/*/about.json";
    let reboot = |edit: &str| {
        cluster.assert_clean();
        cluster.node("n1").run(&format!(r#"sed -i -e "s/$(cat /proc/sys/kernel/random/boot_id)/before/" -e '{edit}' {about}"#)).ok();
    };
    run(&cluster, "alice", CACHED, COMPARE).completed();
    reboot("");
    run(&cluster, "alice", CACHED, COMPARE).completed().says("read 0 B");
    reboot(r#"s/"flushed":true/"flushed":false/"#);
    cluster.node("n1").run("truncate -s 0 /scratch/.sstage/cache/*/*/sealed/data/tree/a").ok();
    run(&cluster, "alice", CACHED, COMPARE).completed().says("reused 0 B");
}
