//! `sstage status`, from the login node.

use serde_json::Value;

use crate::cluster::{Cluster, Shell};
use crate::slow::{HOLD_GATE, Slow, wait_for_copies};

const WAIT: &str = "echo up; until test -e go; do sleep 0.1; done";

fn json(shell: &Shell, arguments: &str) -> Value {
    serde_json::from_str(&shell.run(&format!("sstage status --json {arguments}")).ok().stdout)
        .unwrap()
}

#[test]
fn an_exclusive_job_shows_each_node_while_it_stages_and_names_the_slowest() {
    let cluster = Cluster::start();
    let fill = "mkdir n1 n2; echo 1 >n1/file; head -c 1M /dev/urandom | tee n2/a >n2/gate";
    let slow = Slow::mount(&cluster, fill, "");
    slow.fault(HOLD_GATE);
    let alice = cluster.alice();
    let options = "-N2 --exclusive -J train --stage-to-scratch=/slow/%N:set --stage-out=out:res";
    let job = alice.sbatch(options, &format!("head -c 9M /dev/urandom >$SSTAGE_DIR/out; {WAIT}"));
    wait_for_copies(&cluster, "n1", "ready", 1);
    let status = alice.eventually("sstage status 1 | tee /dev/stderr | grep -q ' left'");
    let status = status.says("job 1 (train): running on n[1-2]").says("still staging on 1 of them");
    status
        .says("the slowest is n2: staging: 1 file, 1.0 MiB of 2 files")
        .says("iB/s")
        .says("when the job ends");
    let copy = &json(&alice, "1")["jobs"][1]["copies"][0];
    assert!(copy["seconds_left"].as_u64() > Some(0) && copy["total"]["bytes"] == 2 << 20, "{copy}");

    slow.release();
    job.wait_for("up");
    let pending = alice.sbatch("--hold", "true");
    alice
        .run("sstage status")
        .ok()
        .says("n1 holds 9.0 MiB")
        .says("job 2 (")
        .says("pending (JobHeldUser)");
    cluster.root().run("sstage status 1").ok().says("n2 holds 2.0 MiB");
    pending.cancel();
    alice.run("touch go").ok();
    job.wait().completed().never_says("warning");
    alice.run("sstage status 1").ok().says("completed").says("no results are kept on n[1-2]");
    cluster.assert_clean();
}

#[test]
fn only_a_jobs_own_user_sees_it_even_in_one_primary_group() {
    let cluster = Cluster::builder().setup("usermod -g data alice; usermod -g data bob").start();
    let (alice, bob) = (cluster.alice(), cluster.user("bob"));
    alice.run("echo 1 >secret-name").ok();
    alice
        .sbatch(
            "-w n1 --stage-out=out:/datasets/out --storage-checks=off",
            "head -c 1M /dev/urandom >$SSTAGE_DIR/out",
        )
        .wait();
    alice.sbatch("-w n1 --stage-to-scratch=secret-name::cache", WAIT).wait_for("up");

    bob.run("sstage status 2").exits(1).says("job 2 is another user's");
    bob.run("sstage status").ok().says("you have none in the queue");
    bob.on("n1")
        .run("sstage status; sstage cache list")
        .ok()
        .never_says("secret-name")
        .never_says("kept");
    for files in [
        "/var/lib/sstage/n1/jobs/2/job.json",
        "/var/lib/sstage/n1/kept/1.0/note.json",
        "/scratch/.sstage/cache/*/1/about.json",
    ] {
        alice.on("n1").run(&format!("cat {files}; ! touch $(dirname {files})/new")).ok();
        bob.on("n1").run(&format!("cat {files}")).fails();
    }
    let kept = "kept results: /scratch/.sstage/kept/1.0 (alice, 1.0 MiB), until 20";
    alice.run("sstage status 1").ok().says("on n1:").says(kept).says("sstage fetch 1");
    cluster.node("n1").run("sstage status").ok().says(kept);
}

#[test]
fn many_nodes_are_summed_up_and_a_dead_one_is_named() {
    let cluster = Cluster::builder().nodes(6).start();
    let alice = cluster.alice();
    alice.run("echo 1 >file").ok();
    let job = alice.sbatch("-N6 --stage-to-scratch=file", WAIT);
    job.wait_for("up");
    alice
        .run("sstage status 1")
        .ok()
        .says("6 nodes hold")
        .says("n[1-6]: staged /pfs/alice/file")
        .never_says("n3 holds");
    alice.run("sstage status 1 --all").ok().says("n3 holds");

    cluster.node("n4").run("kill -STOP $(cat /run/slurmd.pid)").ok();
    alice.run("sstage status 1 --timeout 8s").exits(1).says("n[1-3,5-6]: staged").says("n4: ");
    cluster.node("n4").run("kill -CONT $(cat /run/slurmd.pid)").ok();
    alice.run("touch go").ok();
    job.wait().completed();
}

#[test]
fn tasks_of_arrays_and_components_go_by_the_names_that_squeue_shows() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("echo 1 >file").ok();
    alice.sbatch("--array=3-4 --stage-to-scratch=file", WAIT);
    alice.eventually("test $(sstage status 1 | grep -c 'file: staged 1 file') = 2");
    alice.run("sstage status 1_3").ok().says("job 1_3 ").never_says("1_4");
    alice.run("scancel 1").ok();
    cluster.wait_idle();

    let job = alice.sbatch("", &format!("#SBATCH -w n1 --stage-to-scratch=file\n#SBATCH hetjob\n#SBATCH -w n2\nsrun true : true; {WAIT}"));
    job.wait_for("up");
    alice
        .run(&format!("sstage status {}", job.id))
        .ok()
        .says("+0 ")
        .says("n1 holds")
        .says("n2 holds");
    alice.run("sstage status 99").exits(1).says("does not know job 99").says("--nodes");
    alice
        .run("sstage status 99 --nodes n1,n7")
        .exits(1)
        .says("no results are kept on n1")
        .says("n7: no partition");
    alice.run("sstage status train").exits(2).says("as squeue shows it");
}

#[test]
fn results_that_are_not_getting_home_show_with_their_cause() {
    let cluster = Cluster::builder().config("scratch.live_interval = '1s'").start();
    let alice = cluster.alice();
    alice.run("mkdir -p runs/res").ok();
    let script = format!(
        "mkdir -p $SSTAGE_DIR/out; chmod 500 runs runs/res; date >$SSTAGE_DIR/out/log; {WAIT}"
    );
    alice.sbatch("-w n1 --stage-out=out:runs/res:live", &script);
    alice.eventually("sstage status 1 | grep 'results are not getting home: .*Permission denied'");
    cluster
        .node("n1")
        .run("sstage metrics")
        .ok()
        .says("sstage_results_pending{state=\"failing\"} 1");
    alice.run("chmod 700 runs runs/res").ok();
    alice.eventually(
        "sstage status 1 | grep 'results go to /pfs/alice/runs/res as they are finished'",
    );
}

#[test]
fn a_hung_source_that_a_job_sees_holds_up_neither_status_nor_metrics() {
    let cluster = Cluster::start();
    let (slow, alice) = (Slow::gated(&cluster), cluster.alice());
    let job = alice.sbatch("-w n1 --stage-to-scratch=/slow/set:in/set:background", WAIT);
    job.wait_for("up");
    slow.fault("hang=all");
    alice.run("sstage status 1").ok().says("in the background").never_says("at least");
    cluster.node("n1").run("timeout 60 sstage metrics").ok();
    slow.release();
    alice.run("touch go").ok();
    job.wait().completed();
}
