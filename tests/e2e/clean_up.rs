//! The epilog frees the job's scratch, and nothing else.

use crate::cluster::Cluster;

const PRECIOUS: &str =
    "mkdir -p /common/precious/sub; echo keep | tee /common/precious/{file,sub/file}";
const ALL_THERE: &str = "cat /common/precious/{file,sub/file}";

#[test]
fn links_sealed_directories_deep_trees_and_other_uids_go_and_nothing_outside_does() {
    let cluster = Cluster::start();
    cluster.root().run(PRECIOUS).ok();
    let script =
        "cd $SSTAGE_DIR; ln -s /common/precious link; mkdir -p sealed/in; chmod 0 sealed/in sealed
        perl -e 'mkdir q(d) and chdir q(d) or die for 1..3000'
        echo made; sleep 999";
    let job = cluster.alice().sbatch("-w n1", script);
    job.wait_for("made");
    cluster.node("n1").run("install -D -o bob /etc/hosts /scratch/1/roots/bobs").ok();
    job.cancel();
    cluster.assert_clean();
    cluster.root().run(ALL_THERE).ok().stdout_is("keep\nkeep");
}

#[test]
fn a_mount_inside_scratch_is_not_entered_and_the_rest_goes_once_it_is_gone() {
    let cluster = Cluster::start();
    let job = cluster
        .alice()
        .sbatch("-w n1", "cd $SSTAGE_DIR; mkdir inner; touch own; echo made; sleep 999");
    job.wait_for("made");
    // A bind mount from the same disk has the same device number.
    cluster.node("n1").run("mkdir /scratch/site; touch /scratch/site/file; mount --bind /scratch/site /scratch/1/inner").ok();
    job.cancel().wait();
    cluster.node("n1").eventually("test ! -e /scratch/1; ! ls /scratch/.sstage/trash/*/own");
    cluster.node("n1").run("sstage clean").exits(1).says("mount");
    cluster.node("n1").run("umount /scratch/.sstage/trash/*/inner; sstage clean; rm /scratch/site/file; rmdir /scratch/site").ok();
    cluster.assert_clean();
}

#[test]
fn swapping_directories_for_links_during_the_delete_reaches_nothing_outside() {
    let cluster = Cluster::start();
    cluster.root().run(PRECIOUS).ok();
    let script = "cd $SSTAGE_DIR; mkdir -p d{1..200}/sub; touch d{1..200}/{file,sub/file,pad{1..20}}; echo made; sleep 999";
    let swap = r#"perl -e '$| = 1; chdir shift or die; print "swapping\n";
        until (-e "/pfs/stop") { for (1..200) { rename "d$_", "x$_"; symlink "/common/precious", "d$_"; unlink "d$_"; rename "x$_", "d$_" } }'"#;
    for _ in 0..3 {
        let job = cluster.alice().sbatch("-w n1", script);
        job.wait_for("made");
        let swapper = cluster.alice().on("n1").spawn(&format!("{swap} /scratch/{}", job.id));
        swapper.wait_for("swapping");
        job.cancel().wait();
        cluster.node("n1").run("flock /scratch/.sstage/trash.lock touch /pfs/stop").ok();
        swapper.wait().ok();
        cluster.root().run(&format!("rm /pfs/stop; {ALL_THERE}")).ok().stdout_is("keep\nkeep");
    }
    cluster.node("n1").run("sstage clean").ok();
    cluster.assert_clean();
}

#[test]
fn the_epilog_does_not_wait_for_the_delete_but_a_job_that_needs_the_space_does() {
    let cluster = Cluster::builder().scratch("n1", "64M", 1024).start();
    cluster.alice().run("head -c 40M /dev/urandom >big; srun -w n1 true").ok();
    let slow_delete =
        cluster.node("n1").spawn("flock /scratch/.sstage/trash.lock sh -c 'echo held; sleep 999'");
    slow_delete.wait_for("held");
    cluster.alice().sbatch("-w n1 --stage-to-scratch=big", "true").wait().completed();
    let next = cluster.alice().sbatch("-w n1 --stage-to-scratch=big", "cmp big $SSTAGE_DIR/big");
    next.wait_for("waiting for old data to be deleted");
    slow_delete.signal("KILL");
    next.wait().completed();
    cluster.assert_clean();
}

/// Runs jobs whose epilogs do nothing.
fn without_epilogs(cluster: &Cluster, jobs: impl FnOnce()) {
    cluster.root().run("cd /usr/libexec/sstage; mv epilog real; ln -s /bin/true epilog").ok();
    jobs();
    cluster.root().run("cd /usr/libexec/sstage; mv real epilog").ok();
}

#[test]
fn sstage_clean_collects_after_a_missed_epilog_and_spares_live_suspended_and_idle_jobs() {
    let cluster = Cluster::builder().slurm_conf("PrologFlags=Alloc").start();
    let submit = |options: &str, then: &str| {
        cluster
            .alice()
            .sbatch(&format!("-w n1 {options}"), &format!("touch $SSTAGE_DIR/out; echo up; {then}"))
    };
    without_epilogs(&cluster, || {
        submit("", "true").wait();
        submit("--stage-out=out:saved", "true").wait();
    });
    submit("", "sleep 999").wait_for("up");
    submit("", "sleep 999").wait_for("up");
    cluster.root().run("scontrol suspend 4").ok();
    let _idle = cluster.alice().spawn("salloc -w n1 sleep 999");
    let n1 = cluster.node("n1");
    n1.eventually("test -d /scratch/5");

    cluster.alice().on("n1").run("sstage clean").exits(1).says("needs root");
    n1.run("sstage clean").ok();
    // A prolog's collector may be at them too.
    n1.eventually("ls /scratch /scratch/.sstage/kept/2.0 | xargs | grep -x '/scratch: 3 4 5 /scratch/.sstage/kept/2.0: out'");
    cluster.alice().job(2).wait_for("epilog did not copy its results out");
}

#[test]
fn when_the_controller_cannot_be_asked_everything_is_kept() {
    let cluster = Cluster::builder().config("slurm_bin = \"/nowhere\"").start();
    without_epilogs(&cluster, || drop(cluster.alice().sbatch("-w n1", "true").wait()));
    let n1 = cluster.node("n1");
    n1.run("sstage clean").exits(1).says("kept job 1");
    n1.run(
        "touch /run/empty.toml
        sstage --config /run/empty.toml clean --dry-run; test -d /scratch/1",
    )
    .ok()
    .says("would collect /scratch/1");
}

#[test]
fn a_later_prolog_collects_what_a_reboot_or_a_missed_epilog_left() {
    let cluster = Cluster::start();
    without_epilogs(&cluster, || {
        cluster.alice().run("srun -w n1 true; srun -w n2 true").ok();
        cluster.wait_idle();
    });
    let record = "/var/lib/sstage/*/jobs/*/job.json";
    cluster
        .node("n1")
        .run(&format!(r#"sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/before/" {record}"#))
        .ok();
    cluster
        .node("n2")
        .run(&format!(r#"sed -i -E 's/("secs_since_epoch":)[0-9]+/\11/' {record}"#))
        .ok();
    cluster.alice().sbatch("-N2", "srun sleep 999");
    cluster
        .root()
        .eventually("grep 'collected /scratch/1: the node has rebooted' /var/log/slurm/n1.syslog");
    cluster.root().eventually(
        "grep 'collected /scratch/2: it ended without an epilog' /var/log/slurm/n2.syslog",
    );
    cluster.alice().job(3).cancel();
    cluster.assert_clean();
}

#[test]
fn an_epilog_with_no_prolog_before_it_is_a_success() {
    let cluster = Cluster::start();
    cluster.node("n2").run("mkdir /scratch/1").ok();
    cluster.alice().sbatch("-N2", "true").wait().completed();
    cluster.node("n2").run("SLURM_JOB_ID=1 SLURM_JOB_UID=0 SLURM_JOB_GID=0 /usr/libexec/sstage/epilog; rmdir /scratch/1").ok();
    cluster.assert_clean();
}

#[test]
fn a_damaged_record_loses_no_results() {
    let cluster = Cluster::start();
    let job = cluster
        .alice()
        .sbatch("-w n1 --stage-out=out:saved", "echo result >$SSTAGE_DIR/out; echo up; sleep 999");
    job.wait_for("up");
    cluster.node("n1").run("truncate -s 20 /var/lib/sstage/n1/jobs/1/job.json").ok();
    job.cancel().wait();
    cluster
        .alice()
        .on("n1")
        .run("cat saved /scratch/.sstage/kept/1.0/out")
        .ok()
        .stdout_is("result\nresult");
    cluster.assert_no_drain();
}

#[test]
fn a_node_that_lost_its_state_still_collects_its_scratch() {
    let cluster = Cluster::start();
    without_epilogs(&cluster, || drop(cluster.alice().sbatch("-w n1", "true").wait()));
    let n1 = cluster.node("n1");
    n1.run("rm -r /var/lib/sstage/n1; test -d /scratch/1").ok();
    cluster.alice().run("srun -w n1 true").ok();
    n1.run("sstage clean").ok();
    cluster.assert_clean();
}

#[test]
fn a_stopped_helper_does_not_keep_the_nodes_lock() {
    let cluster = Cluster::start();
    cluster.alice().run("srun -w n1 true").ok();
    let stopped = cluster
        .node("n1")
        .spawn("flock -F /var/lib/sstage/n1/lock sh -c 'echo held; kill -STOP $$'");
    stopped.wait_for("held");
    cluster.alice().run("srun -w n1 bash -c 'echo $SSTAGE_DIR'").ok().stdout_is("/scratch/2");
}
