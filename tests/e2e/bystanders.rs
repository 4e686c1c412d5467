//! No job fails or waits because of what another job left, or of how an admin edits the config.

use crate::cluster::Cluster;
use crate::slow::{Slow, wait_for_copies};

#[test]
fn idle_cache_gives_way_to_what_a_job_writes() {
    let cluster = Cluster::builder().scratch("n1", "300M", 4096).start();
    let alice = cluster.alice();
    alice.run("head -c 120M /dev/zero >set; srun -w n1 --stage-to-scratch=set::cache true").ok();
    cluster.assert_clean();
    cluster.user("bob").run("srun -w n1 sh -c 'echo little >$TMPDIR/f; sleep 1'").ok();
    cluster.node("n1").run("sstage cache list").ok().says("/pfs/alice/set");
    cluster.user("bob").run("srun -w n1 sh -c 'head -c 200M /dev/zero >$TMPDIR/f'").ok();
    cluster.logs("n1", "running jobs need the room");
    cluster.assert_clean();
}

#[test]
fn kept_results_past_the_limit_stop_their_owner_and_nobody_else() {
    let cluster = Cluster::builder().scratch("n1", "64M", 4096).start();
    let (alice, bob) = (cluster.alice(), cluster.user("bob"));
    let fill = "mkdir $SSTAGE_DIR/outputs; head -c 60M /dev/zero >$SSTAGE_DIR/outputs/big";
    alice.sbatch("-w n1 --stage-out=output:r", fill).wait().says("kept/1.0");

    let refused = alice.sbatch("-w n1 --stage-out=out:r", "echo started").wait().failed();
    let refused = refused.never_says("started").says("take 60.0 MiB, and max_kept allows");
    alice.run("srun -w n1 true; srun -w n2 --stage-out=.:r true").ok();
    bob.run("srun -w n1 --stage-out=.:r true").ok();
    cluster.wait_idle();
    cluster.node("n1").eventually("ls /scratch/.sstage/trash | (! grep .)");
    bob.run("srun -w n1 sh -c 'seq 3000000 | sort -S 1M | wc -l; echo $TMPDIR'")
        .ok()
        .stdout_is("3000000\n/tmp");
    bob.run("head -c 20M /dev/zero >set; srun -w n1 --stage-to-scratch=set true")
        .fails()
        .says("60.0 MiB is kept results");

    let (_, fetch) = refused.output.split_once("submit the job again: ").unwrap();
    alice.run(&format!("{}\ntest -s job-1/outputs/big", fetch.lines().next().unwrap())).ok();
    alice.run("srun -w n1 --stage-out=.:r sh -c 'test -d $TMPDIR'").ok();
    cluster.assert_clean();
}

#[test]
fn a_copier_that_its_user_stopped_gives_up_its_share_of_the_volume() {
    let config = "[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\nmax_requests = 4";
    let cluster = Cluster::builder().config(config).start();
    let alice = cluster.alice();
    let slow = Slow::gated(&cluster);
    let submit = |source: &str| {
        alice.sbatch(
            &format!("-w n1 --storage-checks=off --stage-to-scratch=/slow/{source}"),
            "true",
        )
    };
    let stopped = submit("set");
    wait_for_copies(&cluster, "n1", "copying", 1);
    let copier = alice.on("n1").eventually("pgrep -u alice -x prolog").stdout;
    alice.on("n1").run(&format!("kill -STOP {copier}")).ok();
    slow.release();
    submit("set/a").wait().completed();
    alice.on("n1").run(&format!("kill -CONT {copier}")).ok();
    stopped.wait().completed();
    cluster.assert_clean();
}

#[test]
fn a_config_that_is_empty_or_missing_for_a_moment_changes_nothing() {
    let config = "tmp.keep = ['precious*']\n[[volume]]\npath = '/common'\nkind = 'dataset'";
    let cluster = Cluster::builder().config(config).setup("chmod 1777 /common").start();
    let job = "srun -w n1 --storage-checks=off sh -c 'touch /tmp/precious$SLURM_JOB_ID /common/x'";
    for edit in ["true", ": >/etc/slurm/sstage.toml", "rm /etc/slurm/sstage.toml"] {
        cluster.root().run(edit).ok();
        cluster.alice().run(job).fails().says("Read-only file system");
        cluster.assert_clean();
    }
    cluster.logs("n1", "is empty or missing, so the last one holds");
    cluster.configure("# The defaults.");
    cluster.alice().run(job).ok();
    cluster.assert_clean();
    cluster.node("n1").run("ls /tmp | xargs").stdout_is("precious1 precious2 precious3");
}
