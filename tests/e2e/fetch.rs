//! `sstage fetch`, and runs of one job that must not overwrite each other.

use crate::cluster::Cluster;

const WRITE: &str =
    "mkdir $SSTAGE_DIR/out; echo run ${SLURM_RESTART_COUNT:-0} | tee $SSTAGE_DIR/out/file";

fn lock_dest(cluster: &Cluster) {
    cluster.alice().run("mkdir -p r; chmod 555 r").ok();
}

#[test]
fn fetch_does_what_stage_out_would_have_done_as_the_owner() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    lock_dest(&cluster);
    let script = "cd $SSTAGE_DIR; mkdir out aside; echo best >aside/3; ln -s ../aside/3 out/best; echo m >model";
    let options = "-w n1 --storage-checks=off --stage-out=out:r/a/b,model:r/files/,model:early";
    for _ in 1..=3 {
        alice.sbatch(options, script).wait().says("Permission denied").says("sstage fetch");
    }
    alice.run("sstage fetch 1").fails().says("Permission denied").says("sstage fetch 1 --nodes n1");
    cluster.user("bob").run("sstage fetch 1 --nodes n1").fails().says("no results of yours");
    alice.run("sstage fetch 1 --nodes n9").fails().says("no partition has a node named n9");

    alice
        .run("sstage fetch 2 other/ --json --nodes n1")
        .ok()
        .says(r#""dest":"/pfs/alice/other/out""#);
    alice.run("cat other/out/best other/model").ok().stdout_is("best\nm");
    alice.run("chmod 755 r; rm early").ok();
    cluster.node("n1").run("sstage fetch 1").ok().says("fetched `out` from n1 to /pfs/alice/r/a/b");
    alice
        .run("cat r/a/b/best r/files/model; find r ! -user alice; test ! -e early")
        .ok()
        .stdout_is("best\nm");
    alice.run("sstage fetch 1 --nodes n1").fails().says("may be home already");

    alice.on("n1").run("sstage fetch 3; sstage status").ok().never_says("kept results");
    alice.run("srun -w n1 true").ok();
    cluster.assert_clean();
    alice.run("ls -A . r").never_says(".sstage");
}

#[test]
fn fetch_says_that_it_is_queued_and_finds_the_nodes_partition() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    cluster.root().run("scontrol create partition=side nodes=n2 hidden=yes").ok();
    cluster.root().run("scontrol update partition=main nodes=n1").ok();
    lock_dest(&cluster);
    alice.sbatch("-p side --storage-checks=off --stage-out=out:r", WRITE).wait().says("kept/1.0");
    let busy = cluster.user("bob").sbatch("-p side --exclusive", "sleep 999");
    busy.wait_until_running();
    let fetch = alice.spawn("chmod 755 r; sstage fetch 1 --nodes n2");
    fetch.wait_for("job 3 is queued for n2");
    busy.cancel();
    fetch.wait().ok();
    alice.run("cat r/file").stdout_is("run 0");
    cluster.assert_clean();
}

#[test]
fn a_later_runs_files_stay_and_its_log_tells_of_the_earlier_run() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    lock_dest(&cluster);
    let script = format!(
        "{WRITE}; test -z \"$SLURM_RESTART_COUNT\" || exec chmod 755 r
        echo early >$SSTAGE_DIR/out/only; echo written; sleep 999"
    );
    let job = alice.sbatch("-w n1 --storage-checks=off --stage-out=out:r", &script);
    job.wait_for("written")
        .requeue()
        .wait()
        .completed()
        .says("run 1")
        .says("sstage fetch 1 --nodes n1");
    alice.run("sstage fetch 1 --nodes n1").ok().says("came after this run began");
    alice.run("cat r/file r/only r.conflicts/1/n1/file").ok().stdout_is("run 1\nearly\nrun 0");
    cluster.assert_clean();
}

#[test]
fn a_node_that_returns_puts_no_old_file_over_a_new_one() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = format!("{WRITE}; test -n \"$SLURM_RESTART_COUNT\" || sleep 999");
    let job = alice.sbatch("--stage-out=out:r", &script);
    job.wait_for("run 0");
    cluster.stop_slurmd("n1");
    cluster.root().run("scontrol update node=n1 state=down reason=lost").ok();
    job.start_again().wait().completed().says("run 1");
    cluster.start_slurmd("n1");
    cluster.root().run("scontrol update node=n1 state=resume").ok();
    cluster.node("n1").eventually("sstage clean; test ! -e /scratch/1");
    alice.run("cat r/file").stdout_is("run 1");
    alice
        .on("n1")
        .run("grep -rsh 'run 0' r.conflicts /scratch/.sstage/kept || true")
        .stdout_is("run 0");
}

#[test]
fn an_epilog_copies_nothing_from_before_a_reboot() {
    let cluster = Cluster::start();
    let job = cluster.alice().sbatch("-w n1 --stage-out=out:r", &format!("{WRITE}; sleep 999"));
    job.wait_for("run 0");
    let reboot = r#"sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/before/" /var/lib/sstage/n1/jobs/1/job.json"#;
    cluster.node("n1").run(reboot).ok();
    job.cancel().wait().says("did not copy its results out");
    cluster.alice().run("test ! -e r; sstage fetch 1 >&2; cat r/file").ok().stdout_is("run 0");
}

#[test]
fn results_that_an_earlier_release_kept_are_fetched() {
    let cluster = Cluster::start();
    lock_dest(&cluster);
    cluster
        .alice()
        .sbatch("-w n1 --storage-checks=off --stage-out=out:r", WRITE)
        .wait()
        .says("kept/1.0");
    let note = "/var/lib/sstage/n1/kept/1.0/note.json";
    cluster
        .node("n1")
        .run(&format!(r#"sed -i 's/,"run":.*/}}/' {note}; ! grep began {note}"#))
        .ok();
    cluster
        .alice()
        .run("chmod 755 r; sstage fetch 1 --nodes n1 >&2; cat r/file")
        .ok()
        .stdout_is("run 0");
    cluster.assert_clean();
}

#[test]
fn a_job_with_no_log_is_told_in_its_working_directory() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run(&format!("srun --stage-out=uot:r sh -c '{WRITE}' 2>&1 | cat")).ok();
    alice.sbatch("-o /dev/null --stage-out=uot:r", WRITE).wait();
    cluster.wait_idle();
    alice.run("cat slurm-1.out slurm-2.out").ok().says("kept/1.0").says("kept/2.0");
}

#[test]
fn links_to_the_jobs_directory_and_to_freed_data_still_work_after_a_fetch() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    lock_dest(&cluster);
    alice.run("mkdir set; echo data >set/f").ok();
    let script =
        "cd $SSTAGE_DIR; mkdir out aside; echo best >aside/3; ln -s $PWD/aside/3 aside/last
        ln -s $PWD/aside/last out/best; ln -s ../in/f out/input; chmod 555 out";
    let options = "-w n1 --storage-checks=off --stage-to-scratch=set:in/ --stage-out=out:r/new";
    alice.sbatch(options, script).wait().says("kept/1.0");
    cluster.node("n1").eventually("test ! -e /scratch/.sstage/kept/1.0/in");
    alice.run("chmod 755 r; sstage fetch 1 --nodes n1").ok();
    cluster.assert_clean();
    alice.run("cat r/new/best r/new/input").ok().stdout_is("best\ndata");
}

#[test]
fn results_in_tmpdir_are_fetched_with_all_the_rest() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = "echo result >$TMPDIR/f";
    alice.sbatch("-w n1 --stage-out=.tmp/typo:r", script).wait().says("kept/1.0");
    alice.run("sstage fetch 1 all --nodes n1 >&2; cat all/.tmp/f").ok().stdout_is("result");
}

#[test]
fn results_do_not_expire_under_a_fetch() {
    let cluster = Cluster::builder().config("scratch.keep_failed = '2s'").start();
    cluster.alice().sbatch("-w n1 --stage-out=uot:r", WRITE).wait().says("kept/1.0");
    let kept = "/scratch/.sstage/kept/1.0";
    let locked = format!("flock {kept} sh -c 'sleep 2; sstage clean'; test -d {kept}");
    cluster.node("n1").run(&format!("{locked} && sstage clean && test ! -e {kept}")).ok();
}

#[test]
fn two_runs_that_are_fetched_at_once_from_two_nodes_lose_nothing() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    lock_dest(&cluster);
    let script =
        "mkdir $SSTAGE_DIR/out; cd $SSTAGE_DIR/out; for n in {1..300}; do hostname >$n; done
        test -n \"$SLURM_RESTART_COUNT\" || { echo written; sleep 999; }";
    let job = alice.sbatch("--storage-checks=off --stage-out=out:r/new", script);
    job.wait_for("written");
    cluster.root().run("scontrol update node=n1 state=drain reason=move").ok();
    job.requeue().wait().says("stay on n2");
    cluster.root().run("scontrol update node=n1 state=resume").ok();
    alice.run("chmod 755 r; sstage fetch 1 --nodes n1,n2").ok();
    alice.run("grep -rh n r | sort | uniq -c | xargs").ok().stdout_is("300 n1 300 n2");
    alice.run("ls -A r | xargs").stdout_is("new new.conflicts");
}

#[test]
fn every_run_of_a_job_that_is_requeued_again_and_again_brings_its_results_home() {
    let cluster = Cluster::start();
    let script = "srun sh -c 'mkdir $SSTAGE_DIR/out; touch $SSTAGE_DIR/out/$(hostname).${SLURM_RESTART_COUNT:-0}'
        echo run ${SLURM_RESTART_COUNT:-0}; test ${SLURM_RESTART_COUNT:-0} = 2 || sleep 999";
    let job = cluster.alice().sbatch("-N2 --stage-out=out:r/all:merge", script);
    job.wait_for("run 0").requeue().wait_for("run 1").requeue().wait().never_says("sstage: error");
    cluster.assert_clean();
    let found = cluster.alice().run("ls -A r; ls r/all | xargs").ok();
    found.stdout_is("all\nn1.0 n1.1 n1.2 n2.0 n2.1 n2.2");
}

#[test]
fn a_fetch_by_root_hands_the_user_none_of_roots_descriptors() {
    let cluster = Cluster::start();
    lock_dest(&cluster);
    let options = "-w n1 --storage-checks=off --stage-out=out:r";
    cluster.alice().sbatch(options, WRITE).wait().says("kept/1.0");
    let slow = crate::slow::Slow::mount(&cluster, "true", "");
    slow.fault("hang=all");
    let _fetch = cluster.node("n1").spawn("sstage fetch 1 /slow/x 7>/root/secret");
    let worker = cluster.node("n1").eventually("pgrep -u alice -x sstage").stdout;
    let open = cluster.node("n1").run(&format!("ls -l /proc/{}/fd", worker.trim()));
    open.ok().says("socket").never_says("secret");
}
