//! `--stage-out` to a bucket.

use crate::cluster::{Builder, Cluster, Shell};
use crate::live::{SAVING, quick};

/// Prints the objects beneath `prefix`, each with its first line.
fn contents(alice: &Shell, prefix: &str) -> String {
    let script = format!(
        "rm -rf ~/seen; sstage copy s3://private/{prefix} ~/seen >/dev/null 2>&1; cd ~/seen && grep -r -m1 '' | LC_ALL=C sort"
    );
    alice.run(&script).stdout.trim().into()
}

fn start(builder: Builder) -> Cluster {
    builder.with_s3().start()
}

#[test]
fn files_directories_and_globs_land_as_they_would_on_a_volume() {
    let cluster = start(Cluster::builder());
    let alice = cluster.alice();
    let script = "cd $SSTAGE_DIR; mkdir -p out/sub; echo a >out/sub/a.tmp; echo b >b.log; ln -s ../b.log out/link; ln -s sub out/dir
        mkdir far; echo c >far/c; ln -s ../far out/far; ln -s ../out far/back";
    let options =
        "--stage-out=out:s3://private/tree,b.log:s3://private/one,*.log:s3://private/logs/";
    alice.sbatch(options, script).wait().completed().says("dir is a link that leads to no file");
    assert_eq!(
        contents(&alice, ""),
        "logs/b.log:b\none:b\ntree/far/c:c\ntree/link:b\ntree/sub/a.tmp:a"
    );

    let script = "cd $SSTAGE_DIR; srun bash -c 'mkdir out; echo $SLURMD_NODENAME >out/who'; mkdir own; echo 1 >own/only";
    let options = "-N2 --stage-out=out:s3://private/%j/each,own:s3://private/%j/own";
    alice.sbatch(options, script).wait().completed().never_says("warning");
    assert_eq!(contents(&alice, "2"), "each/n1/who:n1\neach/n2/who:n2\nown/n1/only:1");
    let options = "-N2 --stage-out=own:s3://private/%j/";
    alice.sbatch(options, script).wait().completed().never_says("warning");
    assert_eq!(contents(&alice, "3"), "n1/only:1");
    cluster.assert_clean();
}

#[test]
fn no_file_is_lost_when_nodes_or_entries_want_one_key() {
    let cluster = start(Cluster::builder());
    let alice = cluster.alice();
    let script = "cd $SSTAGE_DIR; srun bash -c 'mkdir out more; echo $SLURMD_NODENAME >out/who; echo same | tee out/same more/same'; echo third >more/who";
    let options = "-N2 --stage-out=out:s3://private/run:merge,more:s3://private/run:merge";
    alice.sbatch(options, script).wait().completed().says("a different one from");
    let all = contents(&alice, "");
    assert_eq!(all.lines().count(), 4, "{all}");
    assert!(
        ["run/same:same", "run/who:", ":n1", ":n2", ":third"].iter().all(|part| all.contains(part)),
        "{all}"
    );
    cluster.assert_clean();
}

#[test]
fn results_that_are_denied_are_kept_and_fetched_with_other_credentials() {
    let cluster = start(Cluster::builder().nodes(1));
    let alice = cluster.alice();
    let submit = "sbatch -W --stage-out=out:s3://private/run --wrap 'mkdir $SSTAGE_DIR/out; echo kept >$SSTAGE_DIR/out/f; sstage sync'";
    alice.run(&format!("AWS_ACCESS_KEY_ID=writer AWS_SECRET_ACCESS_KEY=writer-secret AWS_SHARED_CREDENTIALS_FILE=/none {submit}")).exits(1).says("variables").never_says("writer-secret");
    alice.run(&format!("AWS_PROFILE=reader {submit}")).exits(1);
    alice.eventually("grep 'sstage fetch 1' slurm-1.out");
    alice.run("sstage fetch 1").exits(1).says("s3://private");
    // Root's own keys are not lent to the user's worker.
    let keys = "AWS_ACCESS_KEY_ID=writer AWS_SECRET_ACCESS_KEY=writer-secret";
    cluster
        .node("n1")
        .run(&format!("{keys} sstage fetch 1"))
        .exits(1)
        .says("s3://private")
        .never_says("/root");
    alice.run("AWS_PROFILE=default sstage fetch 1").ok();
    assert_eq!(contents(&alice, ""), "run/f:kept");
    cluster.assert_no_drain();
}

#[test]
fn a_save_is_flagged_until_it_is_whole_and_the_next_run_resumes_the_newest() {
    let cluster = start(quick());
    let alice = cluster.alice();
    let options = "-N2 --stage-out=ckpt:s3://private/run:resume+live";
    let script = format!(
        r#"{SAVING} exec 4>ckpt/train.log; echo begun >&4
        for step in 1 2; do srun bash -c "save $step"; mark $step; done; srun sstage sync; echo synced
        srun bash -c 'if [ $SLURM_PROCID = 0 ]; then save 3; mark 3; else mkdir ckpt/step_3; exec 3>ckpt/step_3/__1_0.distcp; fi; sleep 999'"#
    );
    let job = alice.sbatch(options, &script);
    job.wait_for("starts empty").wait_for("synced");
    alice.eventually("sstage copy s3://private/run/step_3/__0_0.distcp shard");
    alice.run("sstage copy s3://private/run/step_3-unfinished flag").ok();
    let so_far = contents(&alice, "run");
    assert!(
        so_far.contains("\nlatest:step_2\n")
            && so_far.contains("\nstep_2/.metadata")
            && so_far.contains("train.log:begun"),
        "{so_far}"
    );
    assert!(!so_far.contains("\nstep_3/.metadata"), "{so_far}");
    alice
        .sbatch("--stage-out=ckpt:s3://private/run/:resume", "true")
        .wait()
        .failed()
        .says("job 1 resumes");
    alice.run(&format!("scancel {}", job.id)).ok();
    job.wait().says("marked by s3://private/run/step_3-unfinished");

    let script = format!(
        "{SAVING} srun ls ckpt; srun bash -c 'save 3'; mark 3; echo added >ckpt/step_2/score"
    );
    alice
        .sbatch(options, &script)
        .wait()
        .completed()
        .says("with step_2; 1 older save stayed behind")
        .says("were not brought: step_3")
        .says("latest\nstep_2\ntrain.log\n");
    let all = contents(&alice, "run");
    assert!(
        all.starts_with("latest:step_3\n")
            && all.contains("step_3/.metadata")
            && all.contains("step_2/score:added"),
        "{all}"
    );
    alice.run("cd ~/seen; ls -A").ok().stdout_is("latest\nstep_1\nstep_2\nstep_3\ntrain.log");
    cluster.assert_clean();
}

#[test]
fn a_run_goes_on_after_its_node_died() {
    let cluster = start(quick());
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING} if [ -e ckpt/latest ]; then cat ckpt/latest ckpt/last.pt; exit; fi
        echo weights >ckpt/last.pt; srun bash -c 'save 1'; mark 1; srun sstage sync; save 2; echo saved; sleep 999"#
    );
    let options = "--open-mode=append --stage-out=ckpt:s3://private/run:resume+live";
    let job = alice.sbatch(&format!("-N2 --no-requeue {options}"), &script);
    job.wait_for("saved");
    alice.eventually("sstage copy s3://private/run/step_2/__0_0.distcp shard");
    cluster.kill_node("n1");
    job.wait();
    alice.sbatch(&format!("-w n2 {options}"), &script).wait().completed().says("\nstep_1\nweights");
    assert!(!contents(&alice, "run").contains(".sstage-"));
}

#[test]
fn a_save_of_more_than_the_store_copies_itself_replaces_an_earlier_one() {
    let cluster = start(Cluster::builder().nodes(1));
    let script =
        "cd $SSTAGE_DIR; mkdir -p ckpt/step_1; cd ckpt/step_1; echo old >model.pt; sstage sync
        truncate -s 1025M model.pt; echo end >>model.pt; sstage sync
        sstage copy s3://private/run/step_1/model.pt ~/back; cmp model.pt ~/back";
    cluster.alice().sbatch("--stage-out=ckpt:s3://private/run:live", script).wait().completed();
}

#[test]
fn a_link_is_sent_again_when_its_file_changes() {
    let cluster = start(Cluster::builder().nodes(1));
    let alice = cluster.alice();
    let script = "cd $SSTAGE_DIR; mkdir -p out; echo old >out/model; ln -s model out/best; sstage sync; echo newer >out/model";
    let options = "--stage-out=out:s3://private/run:resume+live";
    alice.sbatch(options, script).wait().completed();
    assert_eq!(contents(&alice, "run"), "best:newer\nmodel:newer");
    alice.sbatch(options, "cd $SSTAGE_DIR/out; echo x >other; ln -s model last").wait().completed();
    assert_eq!(contents(&alice, "run"), "best:newer\nlast:newer\nmodel:newer\nother:x");
}

#[test]
fn a_whole_save_replaces_all_of_an_unfinished_one() {
    let cluster = start(Cluster::builder().nodes(1));
    let alice = cluster.alice();
    let options = "--stage-out=ckpt:s3://private/run:resume+live";
    let begin = "mkdir $SSTAGE_DIR/ckpt/step_1; cd $SSTAGE_DIR/ckpt/step_1; echo w >__0_0.distcp";
    let killed = format!("{begin}; echo w >__1_0.distcp; echo half >.metadata.tmp; exit 1");
    alice.sbatch(options, &killed).wait().says("step_1-unfinished");
    // A store tells the time in whole seconds.
    alice.run("sleep 1").ok();
    alice.sbatch(options, &format!("{begin}; echo m >.metadata; sstage sync")).wait().completed();
    assert_eq!(contents(&alice, "run"), "step_1/.metadata:m\nstep_1/__0_0.distcp:w");
    alice.run("cd ~/seen; ls").ok().stdout_is("step_1");
}

#[test]
fn a_pointer_never_names_a_save_that_is_flagged() {
    let cluster = start(Cluster::builder().nodes(1));
    let alice = cluster.alice();
    let options = "--stage-out=ckpt:s3://private/run:resume+live";
    let killed = format!("{SAVING} save 1; mark 1 ''; sstage sync; save 2; exit 1");
    alice.sbatch(options, &killed).wait().says("step_2-unfinished");
    // So it is when the node that sent the first shards has died before it could tell the others.
    alice
        .sbatch(options, "echo step_2 >$SSTAGE_DIR/ckpt/latest")
        .wait()
        .says("latest was not replaced");
    let all = contents(&alice, "run");
    assert!(all.starts_with("latest:step_1\n"), "{all}");
}
