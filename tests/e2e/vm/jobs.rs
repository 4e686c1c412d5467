//! Everyday jobs, and a reboot in the middle of one.

use super::{machine, runs_the_main_job};
use crate::slow::{Slow, wait_for_copies};

#[test]
fn a_site_stages_caches_copies_out_and_prunes() {
    let saves = include_str!("../../prune/saves.sh");
    let cluster = machine()
        .slurm_conf("EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld")
        .setup("install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage")
        .config("[[prune.policy]]\nroot = \"/pfs/bob/runs\"\nkeep = 1\nmin_age = \"0\"\n")
        .start();
    let (alice, root) = (cluster.alice(), cluster.root());
    root.run("sstage doctor").ok().says("detached work runs in sstage.slice");
    runs_the_main_job(&cluster);
    let again = alice.run("srun --stage-to-scratch=set:cached:cache true").ok();
    again.says("from the cache, read 0 B");

    root.write("/etc/saves.sh", &format!("{saves}\nCLOCK=$HOME/clock\n"));
    alice.sbatch("--prune-checkpoints=run:1", ". /etc/saves.sh; hf run 1 2").wait().completed();
    alice.eventually("test $(ls run) = checkpoint-2");
    cluster.user("bob").run(". /etc/saves.sh; hf runs/a 1 2").ok();
    let soon = r"printf '[Timer]\nOnActiveSec=1\nRandomizedDelaySec=0\nAccuracySec=1\n'";
    root.run(&format!(
        "{soon} | install -D -m 644 /dev/stdin /run/systemd/system/sstage-prune.timer.d/soon.conf
         systemctl enable --now sstage-prune.timer"
    ))
    .ok();
    cluster.user("bob").eventually("test $(ls runs/a) = checkpoint-2");
    cluster.assert_clean();
    root.eventually("systemctl -q is-system-running");
}

#[test]
fn mpi_ranks_and_a_terminal_find_their_data() {
    let cluster = machine().start();
    let alice = cluster.alice();
    alice.run("mkdir set; echo 21 >set/half").ok();
    let program = "import os; from mpi4py import MPI
print('sum', MPI.COMM_WORLD.allreduce(int(open(os.environ['SSTAGE_DIR'] + '/set/half').read())))";
    alice.write("sum.py", program);
    let job = alice.sbatch("-n2 --stage-to-scratch=set", "srun --mpi=pmix python3 sum.py");
    job.wait().completed().says("sum 42\nsum 42");

    alice.write("typed", "tty; cat $SSTAGE_DIR/set/half; exit 3\n");
    let session =
        "{ cat typed; sleep 600; } | script -qec 'srun --pty --stage-to-scratch=set sh' /dev/null";
    let session = alice.spawn(session);
    session.wait_for("/dev/pts/").wait_for("21\r\n");
    cluster.assert_clean();
}

#[test]
fn after_a_reboot_results_are_kept_and_no_half_copy_is_served() {
    let mut cluster = machine().start();
    let (trained, staging) = {
        let (alice, _slow) = (cluster.alice(), Slow::gated(&cluster));
        alice.run("mkdir set; head -c 3M /dev/urandom >set/blob").ok();
        let script = "mkdir $SSTAGE_DIR/out; echo weights >$SSTAGE_DIR/out/save
            sync $SSTAGE_DIR/out/save $SSTAGE_DIR/out; echo saved; sleep 900";
        let trained = alice.sbatch("--no-requeue --stage-out=out:results", script);
        let staging = alice.sbatch("--no-requeue --stage-to-scratch=/slow/set:set:cache", "true");
        trained.wait_for("saved");
        wait_for_copies(&cluster, "n1", "copying", 1);
        // The machine's own setup must outlive the cut, and what is cached next need not.
        cluster.root().run("sync").ok();
        alice.run("srun --stage-to-scratch=set:set:cache true").ok();
        // The log of the file system reaches the disk, and the files' content does not.
        cluster.root().run("touch /scratch/.sstage/mark; sync /scratch/.sstage/mark /export/alice/set/blob; rm /scratch/.sstage/mark").ok();
        (trained.id, staging.id)
    };
    cluster.power_cycle();

    let (alice, slow) = (cluster.alice(), Slow::mount(&cluster, "true", ""));
    slow.release();
    // The controller went down with its node, and takes the jobs for running still.
    alice.run("scancel -Q -u alice").ok();
    cluster.wait_idle();
    assert_ne!(alice.job(staging).state(), "COMPLETED");
    alice
        .run("srun --stage-to-scratch=set:set:cache sh -c 'cmp set/blob $SSTAGE_DIR/set/blob'")
        .ok();
    alice
        .run("srun --stage-to-scratch=/slow/set:set:cache sh -c 'diff -r data/set $SSTAGE_DIR/set'")
        .ok();
    alice.job(trained).wait_for(&format!("sstage fetch {trained}"));
    alice.run(&format!("sstage fetch {trained} >&2; cat results/save")).ok().stdout_is("weights");
    cluster.root().run("sstage clean").ok();
    cluster.assert_clean();
}
