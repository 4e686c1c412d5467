//! `--stage-out` with `resume`: a run starts from what DEST holds.

use crate::cluster::Cluster;
use crate::live::{SAVING, assert_nothing_hidden, quick};

const TRAINER: &str = r#"save() { mkdir -p $1; yes $1 | head -c 9000 >$1/model.safetensors; echo | tee $1/optimizer.pt >$1/training_args.bin; }
    finish() { save $1; echo "{\"best_model_checkpoint\": $2}" >$1/trainer_state.json; }"#;

#[test]
fn a_first_run_starts_empty_and_the_next_gets_its_saves_on_more_nodes() {
    let cluster = Cluster::builder().nodes(3).start();
    let alice = cluster.alice();
    let options = "-J gpt --stage-out=ckpt/:runs/%x/:resume";
    let first = alice.sbatch(
        options,
        "cd $SSTAGE_DIR/ckpt; test -z \"$(ls -A)\"; mkdir step_1; echo one >step_1/model.pt",
    );
    first
        .wait()
        .completed()
        .says("`ckpt` starts empty, as /pfs/alice/runs/gpt holds nothing yet")
        .never_says("warning");
    let second =
        alice.sbatch(&format!("-N3 {options}"), "srun cat $SSTAGE_DIR/ckpt/step_1/model.pt");
    second
        .wait()
        .completed()
        .says("resumed `ckpt` from /pfs/alice/runs/gpt, with step_1")
        .says("one\none\none")
        .never_says("warning");
    alice
        .run("find runs -mindepth 1")
        .ok()
        .stdout_is("runs/gpt\nruns/gpt/step_1\nruns/gpt/step_1/model.pt");
    cluster.assert_clean();
}

#[test]
fn old_and_unfinished_saves_stay_behind_and_only_changes_go_back() {
    let cluster = Cluster::start();
    let _volume = cluster.mount_slowfs("/common", "/slow", "writable,ttl=0");
    let alice = cluster.alice();
    alice.run(&format!(r#"{TRAINER}
        mkdir /common/run; cd /common/run; finish checkpoint-10 null; finish checkpoint-20 null
        finish checkpoint-30 '"x/checkpoint-10"'; save checkpoint-40; echo kept >gone; echo old >notes"#)).ok();
    let before = "stat -c '%n %i %y' /common/run/checkpoint-[1-3]0/*";
    let (stamps, script) = (alice.run(before).ok().stdout, format!(
        "{TRAINER}; srun bash -c 'echo $(ls $SSTAGE_DIR/ckpt)'; rm /common/run/gone
        cd $SSTAGE_DIR/ckpt; echo new >notes; finish checkpoint-40 null; echo again >checkpoint-40/optimizer.pt"
    ));
    let ended = alice.sbatch("-N2 --stage-out=ckpt:/slow/run:resume", &script).wait().completed();
    ended
        .says("with checkpoint-30; 1 older save stayed behind")
        .says("unfinished saves in /slow/run were not brought: checkpoint-40")
        .says("2 nodes got 17.7 KiB from the source and 17.7 KiB from each other")
        .says("checkpoint-10 checkpoint-30 gone notes\ncheckpoint-10 checkpoint-30 gone notes");
    alice.run(before).ok().stdout_is(stamps.trim());
    alice.run("cd /common; ls -A; cd run; test ! -e gone; cat notes checkpoint-40/{optimizer.pt,trainer_state.json}").ok().says("run\nnew\nagain\n{");
    cluster.assert_clean();
}

#[test]
fn a_requeued_job_goes_on_from_its_last_save_and_keeps_its_dest_from_others() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let options = "--requeue --stage-out=ckpt:run:resume";
    let script = format!(
        r#"{SAVING} [ -z "$SLURM_RESTART_COUNT" ] || {{ cat ckpt/latest; exit; }}
        srun bash -c 'save 1'; mark 1; echo saved; sleep 999"#
    );
    let job = alice.sbatch(&format!("-N2 {options}"), &script);
    job.wait_for("saved");
    let refused = "job 1 resumes /pfs/alice/run too, and has not ended";
    alice
        .sbatch(options, "echo trained")
        .wait()
        .failed()
        .says(refused)
        .never_says("trained")
        .never_says("left no");
    alice.run("scontrol requeuehold 1").ok();
    alice.eventually("test -e run/latest && squeue -h -j 1 -t PENDING | grep .");
    alice.sbatch(options, "echo trained").wait().failed().says(refused);
    alice.run("scontrol release 1").ok();
    job.start_again().wait().completed().says("with step_1");
    alice.sbatch(options, "cat $SSTAGE_DIR/ckpt/latest").wait().completed().says("step_1");
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn a_volume_that_is_not_mounted_is_no_first_run() {
    let cluster =
        Cluster::builder().setup("mkdir -m 777 /vol /listed /bare; touch /vol/stray").start();
    let (alice, root) = (cluster.alice(), cluster.root());
    root.run("mount -t tmpfs -o mode=777 tmpfs /vol").ok();
    cluster.node("n1").run("umount /vol").ok();
    cluster.configure("volume = [{ path = '/listed', kind = 'pfs' }]");
    for point in ["/vol", "/listed", "/bare"] {
        let options = format!("-N2 --no-requeue --stage-out=ckpt:{point}/runs/a:resume+live");
        let ended = alice.sbatch(&options, "echo trained").wait().failed();
        ended
            .says(&format!("{point} is not mounted on this node"))
            .says("could not be requeued")
            .never_says("trained")
            .never_says("left no");
        cluster.node("n1").run(&format!("test ! -e {point}/runs")).ok();
    }
    cluster.assert_clean();
}

#[test]
fn a_full_disk_requeues_the_job_three_times_and_a_users_mistake_never() {
    let cluster = Cluster::builder().nodes(1).scratch("n1", "16M", 1000).start();
    let alice = cluster.alice();
    alice.run("mkdir run; head -c 30M /dev/urandom >run/big").ok();
    let job = alice.sbatch("--requeue --stage-out=ckpt:run:resume", "echo trained");
    for restarts in 1..=3 {
        alice.eventually(&format!("scontrol show job 1 | grep -z 'PENDING.*Restarts={restarts}'"));
        job.start_again();
    }
    job.wait()
        .failed()
        .says("the job was requeued, as staging failed on node n1: too little space")
        .says("requeued 3 times")
        .never_says("left no");

    let job = alice.sbatch("--requeue --stage-out=ckpt:run:resume", "echo trained");
    alice.eventually("scontrol show job 2 | grep -z 'PENDING.*Restarts=1' && rm run/big");
    job.start_again().wait().completed().says("the job was requeued, as").says("trained");
    alice.run("test ! -e .sstage-2-kept; touch file").ok();
    let job = alice.sbatch("--requeue --stage-out=ckpt:file:resume", "echo trained");
    job.wait()
        .failed()
        .says("cannot resume from /pfs/alice/file: it is no directory")
        .never_says("requeued");
    cluster.assert_clean();
}

#[test]
fn results_that_are_kept_on_the_node_are_pointed_out() {
    let cluster = quick().nodes(1).start();
    let alice = cluster.alice();
    let job = alice
        .sbatch("--stage-out=ckpt:run:resume", "echo new >$SSTAGE_DIR/ckpt/last.pt; chmod 500 run");
    job.wait().says("the results stay on n1");
    alice.run("chmod 700 run").ok();
    let job = alice.sbatch("--stage-out=ckpt:run:resume", "true");
    job.wait()
        .completed()
        .says("n1 keeps results in /scratch/.sstage/kept/1.0 that never reached /pfs/alice/run")
        .says("sstage fetch 1 --nodes n1");
    alice.run("sstage fetch 1 --nodes n1; cat run/last.pt").ok().says("new");
    assert_nothing_hidden(&alice);
}

#[test]
fn what_cannot_be_resumed_is_refused_at_submission() {
    let cluster = Cluster::start();
    for (options, cause) in [
        ("--stage-out='*.pt:run:resume'", "SRC is a glob"),
        ("--stage-out=ckpt:run/%N:resume", "cannot go by %N"),
        ("--stage-out=ckpt:run:resme", "`resme` is not a flag"),
        ("--stage-out=ckpt:run:resume,live", "wrong number of fields"),
        ("--stage-out=ckpt:run/%A:resume --array=0-3", "the array's tasks would all resume"),
        ("--stage-out=ckpt:run:resume --stage-to-scratch=/common:ckpt", "collide in scratch"),
        ("--stage-out=ckpt:run:resume : -N1", "heterogeneous"),
    ] {
        cluster.alice().try_sbatch(options, "true").fails().says(cause);
    }
    let job = cluster
        .alice()
        .sbatch("--array=0-1 --stage-out=ckpt:run/%a:resume", "touch $SSTAGE_DIR/ckpt/done");
    job.wait().completed();
    cluster.alice().run("ls run/[01]/done").ok().stdout_is("run/0/done\nrun/1/done");
}

#[test]
fn saves_that_only_resemble_a_frameworks_go_home_and_come_back() {
    let cluster = Cluster::builder().nodes(1).start();
    let alice = cluster.alice();
    let script = "cd $SSTAGE_DIR/ckpt; mkdir checkpoint-{1,2} step_1 pool; touch step_1/DONE
        echo data | tee checkpoint-{1,2}/{model.safetensors,training_args.bin} faiss-768.index
        cd pool; mkdir step_{1,2}; yes | head -c 1000000 >step_1/state.pkl; yes | head -c 900000 >step_2/state.pkl; echo step_2 >latest";
    alice.sbatch("--stage-out=ckpt:run:resume", script).wait().completed().never_says("warning");
    let script = "cd $SSTAGE_DIR/ckpt; ls checkpoint-2 step_1/DONE faiss-768.index pool/step_2";
    alice.sbatch("--stage-out=ckpt:run:resume", script).wait().completed().never_says("warning");
    cluster.assert_clean();
}

#[test]
fn a_save_may_be_made_again_and_by_fewer_ranks() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = format!("{SAVING} srun bash -c 'save 1'; mark 1");
    alice.sbatch("-N2 --stage-out=ckpt:run:resume", &script).wait().completed();
    alice.run("mkdir run/step_2; echo >run/step_2/.metadata.tmp").ok();
    let script = format!(
        "{SAVING} save 2; cat ckpt/step_1/__1_0.distcp >>ckpt/step_2/__0_0.distcp; mark 2 ''; scancel $SLURM_JOB_ID; sleep 999"
    );
    alice.sbatch("--stage-out=ckpt:run:resume", &script).wait().is("CANCELLED");
    alice.run("cat run/latest; ls -A run/step_2").ok().stdout_is("step_2\n.metadata\n__0_0.distcp");
    cluster.assert_clean();
}
