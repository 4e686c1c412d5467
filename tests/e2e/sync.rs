//! `sstage sync`: a job brings its results home itself, so that Slurm sees a failure.

use crate::cluster::Cluster;
use crate::live::{SAVING, assert_nothing_hidden};

#[test]
fn saves_are_home_when_it_returns_on_every_node() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} srun bash -c 'save 1'; mark 1; srun --ntasks-per-node=2 sstage sync; cat ~/run/latest; ls -i ~/run/step_1 | tee ~/before
        save 2; sstage sync --json"
    );
    let job = alice.sbatch(
        "-N2 --ntasks-per-node=1 --overcommit --stage-out=ckpt:run:resume+live",
        &script.replace("--ntasks-per-node=2", "-n4 --ntasks-per-node=2"),
    );
    job.wait()
        .failed()
        .says("copied `ckpt` from n2 to /pfs/alice/run: 1 file")
        .says("\nstep_1\n")
        .says(r#""error":{"cause":"the save step_2 lacks a file"#);
    alice.run("ls -i run/step_1 | cmp - before").ok();
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn without_live_a_node_that_has_nothing_still_answers_for_a_save() {
    let cluster = Cluster::builder().config("scratch.stall_timeout = '20s'").start();
    let script = format!(
        "{SAVING} srun -N1 -w n2 sstage sync; save 1; mark 1 ''; sstage sync; cat ~/run/latest"
    );
    let job = cluster.alice().sbatch("-N2 --stage-out=ckpt:run:resume", &script);
    job.wait().completed().says("\nstep_1\n");
    cluster.assert_clean();
}

#[test]
fn plain_entries_are_copied_once_and_again_only_if_they_change() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = r#"cd $SSTAGE_DIR; mkdir out more; echo one | tee out/still out/changed >more/changed; echo other >more/still
        srun sstage sync; echo two >out/changed; rm -r $TMPDIR; sstage sync; cat ~/run/changed; stat -c %i ~/run/still >~/before
        echo three >out/changed"#;
    for options in [
        "-N1 --stage-out=out:run",
        "-N2 --stage-out=out:run:merge",
        "-N1 --stage-out=out:run,more:run",
    ] {
        let ended = alice.sbatch(options, script).wait().completed().says("\ntwo\n");
        alice.run("stat -c %i run/still | cmp - before; cat run/*").ok().stdout_is("three\none");
        match options.contains("more") {
            true => drop(alice.run("cat run.conflicts/*/*/still").ok().stdout_is("other")),
            false => drop(ended.never_says("warning")),
        }
        assert_nothing_hidden(&alice);
        alice.run("rm -r run").ok();
    }
    cluster.assert_clean();
}

#[test]
fn a_failure_fails_the_job_so_that_the_next_does_not_run() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    for flags in ["", ":resume+live"] {
        let script = "mkdir -p $SSTAGE_DIR/out run; date >$SSTAGE_DIR/out/result; chmod 500 run; srun sstage sync";
        let job = alice.sbatch(&format!("--stage-out=out:run{flags}"), script);
        let next =
            alice.sbatch(&format!("--kill-on-invalid-dep=yes -d afterok:{}", job.id), "true");
        job.wait()
            .failed()
            .says("cannot write /pfs/alice/run/result: Permission denied")
            .says("the results stay on");
        next.wait().is("CANCELLED");
        alice.run("rmdir run").ok();
    }
    let typo = alice.sbatch("-N2 --stage-out=otu:run", "mkdir $SSTAGE_DIR/out; srun sstage sync");
    typo.wait().failed().says("the job left no `otu` in scratch");
    alice.run("srun sstage sync").exits(1).says("the job needs a --stage-out");
    alice.run("sstage sync").exits(1).says("SSTAGE_DIR is not set");
    cluster.assert_no_drain();
}

#[test]
fn a_save_is_not_refused_by_what_another_node_said_before_it_finished() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} srun bash -c 'save 1'; mark 1; srun sstage sync
        srun -N1 -w n2 bash -c 'SLURM_PROCID=1 save 2; ! sstage sync' || exit
        SLURM_PROCID=0 save 2; mark 2
        srun bash -c '[ $SLURMD_NODENAME = n2 ] || sleep 2; sstage sync' && ls ~/run/step_2"
    );
    let job = alice.sbatch("-N2 --stage-out=ckpt:run:resume+live", &script);
    job.wait().completed().says("the save step_2 lacks a file").says("__0_0.distcp\n__1_0.distcp");
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}
