//! Where copies run, and what Slurm's signals and limits do to them.

use super::{DETACHED, machine};
use crate::cluster::{Cluster, Job, eventually};
use crate::slow::{HOLD_GATE, Slow, wait_for_copies};

const CHECK: &str = "diff -r data/set $SSTAGE_DIR/set && echo whole";

/// Returns once the copy hangs in its last file.
fn held<'c>(cluster: &'c Cluster, slow: &Slow, options: &str, script: &str) -> Job<'c> {
    slow.fault(HOLD_GATE);
    let job = cluster.alice().sbatch(options, script);
    wait_for_copies(cluster, "n1", "copying", 1);
    eventually("the copy hangs", || slow.counter("in_flight") > 0);
    job
}

#[test]
fn copies_run_outside_slurms_cgroups_and_outlive_a_restart_but_not_their_job() {
    let cluster = machine().start();
    let (root, slow) = (cluster.root(), Slow::gated(&cluster));
    let by_step = format!("srun --stage-to-scratch=/slow/set sh -c '{CHECK}'");
    let in_own_scope = || {
        let cgroups =
            root.run(DETACHED).ok().says("root /sstage.slice/").says("alice /sstage.slice/");
        cgroups.never_says("slurm");
    };

    let job = held(&cluster, &slow, "--stage-to-scratch=/slow/set", CHECK);
    in_own_scope();
    root.run("systemctl restart slurmd").ok();
    slow.release();
    job.wait().completed().says("whole");
    assert!(!cluster.syslog("n1").contains("starts again"));

    let job = held(&cluster, &slow, "", &by_step);
    in_own_scope();
    job.cancel().wait().is("CANCELLED").never_says("whole");
    cluster.assert_clean();
}

#[test]
fn a_suspended_or_timed_out_job_holds_no_other_up() {
    let cluster = machine().start();
    let (root, slow) = (cluster.root(), Slow::gated(&cluster));
    let by_step = format!("srun --stage-to-scratch=/slow/set:set:cache sh -c '{CHECK}'");
    let job = held(&cluster, &slow, "", &by_step);
    root.run(&format!("scontrol suspend {}", job.id)).ok();
    root.eventually("grep -rq --include=cgroup.events 'frozen 1' /sys/fs/cgroup/system.slice");
    slow.release();
    let other = cluster.alice().sbatch("--stage-to-scratch=/slow/set:set:cache", CHECK);
    other.wait().completed().says("whole").says("read 0 B");
    root.run(&format!("scontrol resume {}", job.id)).ok();
    job.wait().completed().says("whole");

    let job = held(&cluster, &slow, "-t 10 --stage-to-scratch=/slow/set", CHECK);
    root.job(job.id).time_out();
    job.wait().is("TIMEOUT").never_says("whole");
    cluster.assert_clean();
}

#[test]
fn what_is_staged_into_ram_is_charged_to_the_job() {
    let cluster = machine()
        .setup("mount -t tmpfs -o size=600M,mode=755 tmpfs /scratch")
        .config("[scratch]\nstall_timeout = \"40s\"\n")
        .start();
    let (alice, root, slow) = (cluster.alice(), cluster.root(), Slow::gated(&cluster));
    alice.run("mkdir big; head -c 40M /dev/zero | tr '\\0' x >big/blob").ok();
    let charged = "grep '^shmem ' /sys/fs/cgroup/system.slice/*slurmstepd.scope/$(cut -d/ -f4 /proc/self/cgroup)/memory.stat";
    let ended = alice.sbatch("--mem=100M --stage-to-scratch=big", charged).wait().completed();
    let bytes: u64 = ended.output.split_whitespace().last().unwrap().parse().unwrap();
    assert!(bytes >= 40 << 20, "{ended}");

    // The program leaves too little of the job's memory for the copy.
    let script = "head -c 75M /dev/zero >/dev/shm/hog; trap 'rm /dev/shm/hog' EXIT
        srun --stage-to-scratch=big sh -c 'cmp big/blob $SSTAGE_DIR/big/blob; echo started'";
    let ended = alice.sbatch("--mem=100M", script).wait().never_says("started");
    assert!(ended.state != "COMPLETED" && ended.output.contains("oom_kill"), "{ended}");
    root.run("rm -f /dev/shm/hog").ok();

    let job = held(&cluster, &slow, "--stage-to-scratch=/slow/set", CHECK);
    root.run(DETACHED).says("root /sstage.slice/").says("/step_batch/user/task_0");
    root.run(&format!("scontrol suspend {}", job.id)).ok();
    root.eventually("grep -rqx --include=cgroup.freeze 1 /sys/fs/cgroup/system.slice");
    slow.release();
    // Meanwhile, other jobs are staged, and more than stall_timeout passes.
    let other = alice.sbatch("--stage-to-scratch=/slow/set", &format!("sleep 45; {CHECK}"));
    other.wait().completed().says("whole");
    root.run(&format!("scontrol resume {}", job.id)).ok();
    job.wait().completed().says("whole");

    let job = held(&cluster, &slow, "--stage-to-scratch=/slow/set", CHECK);
    job.cancel().wait().is("CANCELLED").never_says("whole");
    cluster.assert_clean();
}
