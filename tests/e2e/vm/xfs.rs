//! What XFS adds to scratch: project quotas and reflinks.

use super::machine;

const FILL: &str = "head -c 100M /dev/zero >$SSTAGE_DIR/out";

#[test]
fn a_job_holds_no_more_than_job_limit_and_its_private_copy_shares_the_caches_blocks() {
    let config = "scratch.job_limit = '20M'\nmetrics.textfile = '/run/sstage.prom'";
    let mut cluster = machine().config(config).start();
    let (alice, root) = (cluster.alice(), cluster.root());
    root.run("sstage doctor").ok().says("hold each job to 20.0 MiB");
    alice.run("mkdir small; head -c 8M /dev/urandom >small/file; head -c 30M /dev/zero >big; tar -czf big.tgz big").ok();

    // What is staged counts, and the cache does not. Results get home from a job that is at its limit.
    let script = format!(
        "until test $(stat -f -c %T $SSTAGE_DIR/shown) = xfs; do sleep 1; done
        ! {FILL}; cmp big $SSTAGE_DIR/big"
    );
    let options = "--stage-to-scratch=small,big::cache,small:shown:background --stage-out=out:res";
    alice
        .sbatch(options, &script)
        .wait()
        .completed()
        .says("No space left on device")
        .never_says("warning");
    alice
        .run("test $(stat -c %s res) -le $((4 << 20)); test $(stat -c %s res) -ge $((2 << 20))")
        .ok();
    alice
        .run("srun --stage-to-scratch=big::nocache true")
        .fails()
        .says("job_limit allows one job 20.0 MiB");
    alice
        .run("srun --stage-to-scratch=big.tgz::extract true")
        .fails()
        .says("job_limit allows one job 20.0 MiB");
    // A job that asks for nothing is held too, and `--tmp` does not lower its limit.
    let plain = alice
        .sbatch("--tmp=1M", "head -c 15M /dev/zero >$TMPDIR/a; ! head -c 15M /dev/zero >$TMPDIR/b");
    plain.wait().completed().says("No space left on device");

    // Kept results of one run take nothing from the next, and can be fetched although they fill their quota.
    let script = format!(
        "! {FILL}; echo wrote $(du -m $SSTAGE_DIR/out); test $SLURM_RESTART_COUNT || sleep 999"
    );
    let job = alice.sbatch("--storage-checks=off --stage-out=out:/etc/out", &script);
    job.wait_for("wrote").requeue().start_again();
    job.wait().completed();
    root.run("test $(du -sm /scratch/.sstage/kept | cut -f1) -ge 36").ok();
    alice.run(&format!("sstage fetch {} fetched", job.id)).ok();

    alice.run("srun --stage-to-scratch=small::cache true").ok();
    let private =
        "srun --stage-to-scratch=small sh -c '/usr/sbin/filefrag -v $SSTAGE_DIR/small/file'";
    alice.run(private).ok().says("read 0 B").says("shared");
    cluster.assert_clean();
    root.run("xfs_quota -x -c 'report -p -N' /scratch | awk '$1 != \"#0\" && $4 > 0'")
        .ok()
        .stdout_is("");

    let counters = "sstage metrics | grep _total";
    let before = root.run(counters).ok().stdout;
    cluster.power_cycle();
    cluster.root().run(counters).ok().stdout_is(before.trim());
}
