//! Faults that meet: what the soak found by chance, here brought about on purpose.

use crate::cluster::{Cluster, Ended};
use crate::slow::{Slow, wait_for_copies};

const DEFAULTS: &str = "# The defaults.";
const OFF: &str = "enabled = false";
const SECOND_ROOT: &str = "scratch.root = '/scratch/second'";

/// Runs a job whose variables are set under one config, and whose task starts under another.
/// Slurm opens a job's input and output between the two, so pipes hold it there.
fn start_between(cluster: &Cluster, before: &str, after: &str) -> Ended {
    let alice = cluster.alice();
    alice.run("rm -f in out log; mkfifo in out; echo whole >data").ok();
    cluster.configure(DEFAULTS);
    let job = alice.sbatch(
        "--hold -w n1 -i in -o out -e log --stage-to-scratch=data",
        "echo started >&2; cat $SSTAGE_DIR/data >&2",
    );
    cluster.configure(before);
    alice.run(&format!("scontrol release {}; : >in", job.id)).ok();
    cluster.configure(after);
    alice.run("cat out; rm out").ok();
    let ended = job.wait();
    Ended { output: alice.read("log"), ..ended }
}

#[test]
fn a_task_that_starts_while_the_config_changes_finds_its_data_or_does_not_start() {
    let cluster = Cluster::start();
    start_between(&cluster, OFF, DEFAULTS).failed().says("config changed").never_says("started");
    // A prolog that failed leaves the job's first task to make its scratch.
    let helper = "/usr/libexec/sstage/prolog";
    let only_for_tasks = format!("#!/bin/sh\n[ $# = 0 ] || exec {helper}.real task\n");
    cluster.root().run(&format!("cp {helper} {helper}.real; rm {helper}")).ok();
    cluster.root().write(helper, &only_for_tasks);
    cluster.root().run(&format!("chmod +x {helper}")).ok();
    start_between(&cluster, DEFAULTS, OFF).completed().says("whole");
    start_between(&cluster, DEFAULTS, SECOND_ROOT)
        .failed()
        .says("config changed")
        .never_says("started");
    cluster.assert_clean();
}

#[test]
fn a_damaged_record_still_leads_to_a_scratch_root_that_the_config_has_left() {
    let cluster = Cluster::start();
    let n1 = cluster.node("n1");
    n1.run("mkdir /scratch/second").ok();
    cluster.configure(SECOND_ROOT);
    let script = "echo result >$SSTAGE_DIR/out; echo up; sleep 999";
    let job = cluster.alice().sbatch("-w n1 --stage-out=out:saved", script);
    job.wait_for("up");
    cluster.configure(DEFAULTS);
    n1.run("truncate -s 20 /var/lib/sstage/n1/jobs/1/job.json").ok();
    job.cancel().wait();
    n1.run("cat /pfs/alice/saved; ls /scratch/second").ok().stdout_is("result");
    cluster.assert_no_drain();
}

#[test]
fn a_read_that_the_volume_cancels_is_reported_as_that() {
    let cluster = Cluster::start();
    let slow = Slow::mount(&cluster, "echo data >set", "");
    slow.fault("fail=open,error=ECANCELED");
    let job = cluster.alice().sbatch("--storage-checks=off --stage-to-scratch=/slow/set", "true");
    job.wait().failed().says("/slow/set: Operation canceled").never_says("killed");
}

#[test]
fn a_damaged_status_is_named_and_not_taken_for_a_collision() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("echo whole >data").ok();
    let job = alice.sbatch(
        "-w n1 --stage-to-scratch=data",
        "echo up; until [ -e go ]; do sleep 0.1; done; srun true",
    );
    job.wait_for("up");
    cluster.node("n1").run("truncate -s 9 /var/lib/sstage/n1/jobs/*/0/status.json").ok();
    alice.run("touch go").ok();
    job.wait().failed().says("the copy's status is damaged").says("submit the job again");
    cluster.assert_clean();
}

#[test]
fn a_copy_and_a_new_job_outwait_a_slow_holder_of_the_nodes_lock() {
    let cluster = Cluster::start();
    let (slow, n1) = (Slow::gated(&cluster), cluster.node("n1"));
    let (stage, script) = ("--stage-to-scratch=/slow/set::cache", "cat $SSTAGE_DIR/set/gate");
    let job = cluster.alice().sbatch("-w n1", &format!("srun {stage} sh -c '{script}'"));
    wait_for_copies(&cluster, "n1", "copying", 1);
    let hold = "echo held; until test -e /pfs/free; do sleep 0.1; done";
    let holder = n1.spawn(&format!("flock /var/lib/sstage/n1/lock sh -c '{hold}'"));
    holder.wait_for("held");
    slow.release();
    let new = cluster.alice().sbatch(&format!("-w n1 {stage}"), script);
    cluster.logs("n1", "job=1 uid=2001 node=n1: still waiting");
    cluster.logs("n1", "job=2 uid=2001 node=n1: still waiting");
    n1.run("touch /pfs/free").ok();
    job.wait().completed().says("last");
    new.wait().completed().says("last");
    cluster.assert_clean();
}
