//! `--stage-out`: results come home however the job ends, or stay on the node.

use crate::cluster::Cluster;
use crate::slow::Slow;

const WRITE: &str = "mkdir $SSTAGE_DIR/out; echo result ${SLURM_RESTART_COUNT:-0} >$SSTAGE_DIR/out/file; echo written";

#[test]
fn results_come_home_after_success_failure_cancel_and_time_out() {
    let cluster = Cluster::start();
    let submit = |ending: &str| {
        cluster.alice().sbatch("--stage-out=out:results/%j", &format!("{WRITE}; {ending}"))
    };
    let [success, failure, cancelled, timed_out] =
        ["true", "false", "sleep 999", "sleep 999"].map(submit);
    cancelled.wait_for("written").cancel().wait().is("CANCELLED");
    timed_out.wait_for("written").time_out().wait().is("TIMEOUT");
    success.wait().completed();
    failure.wait().failed();
    cluster
        .alice()
        .run("cat results/{1..4}/file; stat -c %U results/1/file")
        .ok()
        .stdout_is(&("result 0\n".repeat(4) + "alice"));
    cluster.assert_clean();
}

#[test]
fn a_requeued_job_finds_the_results_of_its_last_run() {
    let cluster = Cluster::start();
    let script =
        format!("cat saved/file || true; {WRITE}; test -n \"$SLURM_RESTART_COUNT\" || sleep 999");
    let job = cluster.alice().sbatch("--stage-out=out:saved", &script);
    job.wait_for("written").requeue().wait().completed().says("result 0");
    cluster.alice().run("cat saved/file").stdout_is("result 1");
    cluster.assert_clean();
}

#[test]
fn a_dependent_job_sees_the_results_and_nothing_at_dest_is_deleted() {
    let cluster = Cluster::start();
    cluster
        .alice()
        .run("mkdir saved; echo old | tee saved/{file,other}; ln saved/file held-open")
        .ok();
    let many =
        "cd $SSTAGE_DIR; touch {1..2000} $TMPDIR/temporary; echo new >file; ln -s /etc/hosts link";
    cluster.alice().sbatch("-w n1 --stage-out=.:saved", many);
    let next = cluster.alice().sbatch(
        "-w n2 --dependency=afterok:1",
        "ls -A saved | wc -l; cat saved/{file,other} held-open; readlink saved/link",
    );
    next.wait().completed().says("2003\nnew\nold\nold\n/etc/hosts");
}

#[test]
fn each_node_has_its_own_dest_unless_they_merge() {
    let cluster = Cluster::start();
    let script = "srun bash -c 'mkdir $SSTAGE_DIR/out; touch $SSTAGE_DIR/out/$(hostname)'
        srun -N1 -n1 -w n2 --stage-out=late:r/late touch $SSTAGE_DIR/late";
    let options = "-N2 -J fit --stage-out=out:r/apart,out:r/%x-%N,out:r/together:merge";
    cluster.alice().sbatch(options, script).wait().completed().never_says("sstage: error");
    let found = cluster.alice().run("cd r; find * -type f | sort | xargs").ok();
    found.stdout_is("apart/n1/n1 apart/n2/n2 fit-n1/n1 fit-n2/n2 late/n2 together/n1 together/n2");
    cluster.assert_clean();
}

#[test]
fn results_stay_on_the_node_when_dest_is_full_and_the_hint_fetches_them() {
    let cluster = Cluster::start();
    cluster
        .root()
        .run("mkdir /pfs/small; mount -t tmpfs -o size=1m,mode=1777 small /pfs/small")
        .ok();
    let script =
        "mkdir $SSTAGE_DIR/out; head -c 2M /dev/urandom | tee expected >$SSTAGE_DIR/out/big";
    let options = "-w n2 --stage-out='out:/pfs/small/my run'";
    let job = cluster.alice().sbatch(options, script).wait().completed();
    let job =
        job.says("No space left").says("the results stay on n2 in /scratch/.sstage/kept/1.0 until");
    cluster
        .alice()
        .run("ls -A '/pfs/small/my run'; srun -w n2 ls /scratch/.sstage/kept/1.0")
        .ok()
        .stdout_is("out");
    cluster
        .alice()
        .on("n2")
        .run("sstage status")
        .ok()
        .says("kept results: /scratch/.sstage/kept/1.0")
        .says("sstage fetch 1 --nodes n2");
    cluster
        .user("bob")
        .on("n2")
        .run("sstage status; ls /scratch/.sstage/kept/1.0")
        .fails()
        .never_says("kept results");
    cluster.node("n2").run("sstage clean; mount -o remount,size=8m /pfs/small").ok();

    let (_, fetch) = job.output.split_once("then run: ").unwrap();
    cluster.alice().run(&format!("{fetch}\ncmp expected '/pfs/small/my run/big'")).ok();
    cluster.assert_no_drain();
}

#[test]
fn results_stay_for_keep_failed_when_dest_is_read_only_or_hangs_or_src_is_mistyped() {
    let cluster = Cluster::builder()
        .config("[scratch]\nstage_out_timeout = \"5s\"\nkeep_failed = \"1h\"")
        .start();
    let slow = Slow::mount(&cluster, "true", "");
    let submit = |entry: &str| {
        cluster
            .alice()
            .sbatch(&format!("-w n1 --storage-checks=off --stage-out={entry}"), WRITE)
            .wait()
    };
    submit("out:/datasets/x").says("Read-only file system").says("kept/1.0");
    submit("uot:saved").says("left no `uot`").says("kept/2.0");
    cluster.configure("[scratch]\nstage_out_timeout = \"1s\"\nkeep_failed = \"1s\"");
    slow.fault("hang=all");
    submit("out:/slow/x").says("longer than stage_out_timeout, 1s").says("kept/3.0");
    cluster.node("n1").eventually("sstage clean; test ! -e /scratch/.sstage/kept/3.0");
    cluster
        .node("n1")
        .run("cat /scratch/.sstage/kept/*/out/file")
        .ok()
        .stdout_is("result 0\nresult 0");
    cluster.assert_no_drain();
}

#[test]
fn results_are_read_and_written_as_the_user() {
    let cluster = Cluster::start();
    let options = "--storage-checks=off --stage-out=secret:stolen,out:/pfs/bob/planted";
    let job = cluster.alice().sbatch(
        options,
        &format!(
            "{WRITE}; ln -s /etc/shadow $SSTAGE_DIR/secret; ln -sf /etc/motd-of-root slurm-1.out"
        ),
    );
    cluster.root().run("touch /etc/motd-of-root").ok();
    job.wait().completed();
    cluster
        .root()
        .run("test ! -s /pfs/alice/stolen; test ! -e /pfs/bob/planted; test ! -s /etc/motd-of-root")
        .ok();
    cluster.logs("n1", "Permission denied");
}

#[test]
fn slurms_own_epilog_timeout_ends_the_copy_before_it_drains_the_node() {
    let cluster = Cluster::builder().slurm_conf("PrologEpilogTimeout=9").start();
    let slow = Slow::mount(&cluster, "true", "");
    let job = cluster.alice().sbatch("--hold --storage-checks=off --stage-out=out:/slow/x", WRITE);
    slow.fault("hang=all");
    cluster.alice().run("scontrol release 1").ok();
    job.wait().says("longer than stage_out_timeout, 3s").says("kept/1.0");
    cluster.assert_no_drain();
}

#[test]
fn results_behind_a_link_into_staged_data_are_kept() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir -p code/runs").ok();
    let options = "-w n1 --storage-checks=off --stage-to-scratch=code --stage-out=out:/datasets/x";
    cluster
        .alice()
        .sbatch(options, "cd $SSTAGE_DIR; ln -s code/runs out; echo result >out/file")
        .wait();
    cluster.alice().on("n1").run("cat /scratch/.sstage/kept/1.0/out/file").ok().stdout_is("result");
}

#[test]
fn links_among_results_lose_nothing_once_scratch_is_gone() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir -p run/sub; chmod 700 run/sub; echo resumed >run/last").ok();
    let script = "cd $SSTAGE_DIR; mkdir -p out/sub aside; echo five >out/5; echo best >aside/3
        ln -s /pfs/alice/run/last out; ln -s ../aside/3 out/best; ln -s $PWD/out/5 out/sub/latest; mkfifo out/pipe";
    cluster
        .alice()
        .sbatch("--stage-out=out:run", script)
        .wait()
        .completed()
        .says("sstage: warning")
        .says("pipe");
    cluster.assert_clean();
    let found = cluster
        .alice()
        .run("cd run; cat last best sub/latest; readlink sub/latest; stat -c %a sub");
    found.ok().stdout_is("resumed\nbest\nfive\n../5\n700");
}

#[test]
fn beside_kept_results_staged_files_go_but_what_the_job_wrote_among_them_stays() {
    let cluster = Cluster::start();
    cluster
        .alice()
        .run("mkdir -p code/sub; echo old >code/log; head -c 60M /dev/zero >code/sub/big")
        .ok();
    let script = "cd $SSTAGE_DIR/code; mkdir out; echo result >out/file; echo more >>log";
    let job =
        cluster.alice().sbatch("-w n1 --stage-to-scratch=code --stage-out=out:results", script);
    job.wait().completed().says("left no `out`").says("kept/1.0");
    let kept = "cd /scratch/.sstage/kept/1.0/code";
    cluster.node("n1").eventually(&format!("{kept}; test ! -e sub"));
    cluster
        .alice()
        .on("n1")
        .run(&format!("{kept}; cat out/file log"))
        .ok()
        .stdout_is("result\nold\nmore");
}

#[test]
fn a_steps_results_aimed_at_scratch_itself_are_kept_and_the_log_says_so() {
    let cluster = Cluster::start();
    let script =
        format!("{WRITE}; cd $SSTAGE_DIR; srun --storage-checks=off --stage-out=out:results true");
    cluster
        .alice()
        .sbatch("-w n1", &script)
        .wait()
        .says("it is in the job's scratch")
        .says("kept/1.0");
    cluster.node("n1").run("cat /scratch/.sstage/kept/1.0/out/file").stdout_is("result 0");
}

#[test]
fn a_link_from_the_results_into_cached_data_has_its_content_copied() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir set; echo weights >set/model").ok();
    let script = "cd $SSTAGE_DIR; mkdir out; ln -s ../set/model out/base";
    cluster
        .alice()
        .sbatch("--stage-to-scratch=set::cache --stage-out=out:run", script)
        .wait()
        .completed();
    cluster.assert_clean();
    cluster.alice().run("test ! -L run/base; cat run/base").ok().stdout_is("weights");
}

#[test]
fn root_follows_no_link_among_kept_results() {
    let cluster = Cluster::builder().config("[scratch]\nstage_out_timeout = \"1s\"").start();
    let slow = Slow::mount(&cluster, "true", "");
    slow.fault("hang=all");
    let job = cluster
        .alice()
        .sbatch("--storage-checks=off --stage-out=run/out:saved", "ln -s /slow $SSTAGE_DIR/run");
    job.wait().says("longer than stage_out_timeout").says("kept/1.0");
}

#[test]
fn results_are_kept_as_soon_as_a_copy_out_stalls() {
    let cluster = Cluster::builder().config("scratch.stall_timeout = '2s'").start();
    let slow = Slow::mount(&cluster, "true", "");
    slow.fault("hang=all");
    let job = cluster.alice().sbatch("--storage-checks=off --stage-out=out:/slow/x", WRITE);
    job.wait().says("no progress for 2s while writing to DEST").says("kept/1.0");
    cluster.assert_no_drain();
}
