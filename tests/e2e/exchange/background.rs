//! The exchange for copies that outlast the barrier, and for images.

use super::{CHECK, SET, SET_BYTES, assert_count, fill, sbatch, served, site};

const UNTIL_LOCAL: &str =
    "srun sh -c 'until test $(stat -f -c %T $SSTAGE_DIR/set) = ext2/ext3; do sleep 0.1; done'";

#[test]
fn nodes_read_once_beside_the_running_job_and_then_stop_listening() {
    let cluster = site(4).start();
    fill(&cluster, &format!("{SET}; echo now >small"));
    served(&cluster);
    for (flags, read) in
        [("background", SET_BYTES), ("background+cache", SET_BYTES), ("background+cache", 0)]
    {
        cluster.root().write("/pfs/faults-n3", "hang=read,match=set");
        let script = format!(
            "srun sh -c 'cat $SSTAGE_DIR/small'; echo started; {UNTIL_LOCAL}; srun {CHECK}
            srun sh -c 'while pgrep -x exchange >/dev/null; do sleep 0.1; done'"
        );
        let job = sbatch(
            &cluster,
            &format!("--stage-to-scratch=/slow/small,/slow/set::{flags}"),
            &script,
        );
        job.wait_for("started");
        cluster.root().run("rm /pfs/faults-n3").ok();
        let ended = job.wait().completed().never_says("warning").says("from other nodes");
        assert_count(&ended.output, "whole\n", 4);
        assert_count(&ended.output, "now reads set", 1);
        assert_eq!(served(&cluster).bytes, read + 4);
    }
    cluster.assert_clean();
}

#[test]
fn an_image_that_came_from_other_nodes_never_reaches_the_kernel() {
    let volume = "[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\ntrusted_images = true\n";
    let cluster = site(3).config(volume).start();
    fill(&cluster, &format!("{SET}; sstage pack set set.sqsh"));
    cluster.root().run("chown root /pfs/alice/data/set.sqsh").ok();
    let script = format!("srun {CHECK}; srun sh -c 'findmnt -no FSTYPE $SSTAGE_DIR/set'");
    served(&cluster);
    let ended = sbatch(&cluster, "--stage-to-scratch=/slow/set.sqsh::mount+cache", &script)
        .wait()
        .completed();
    assert_count(&ended.output, "fuse.sstage", 3);
    assert!(served(&cluster).bytes < SET_BYTES * 12 / 10);

    // Not even by way of the cache.
    let alone = "srun -w n1 --stage-to-scratch=/slow/set.sqsh::mount+cache sh -c 'findmnt -no FSTYPE $SSTAGE_DIR/set'";
    cluster.alice().run(alone).ok().stdout_is("squashfs").never_says("reused 1");
    cluster.configure(&format!("{volume}min_nodes = 9"));
    let ended =
        sbatch(&cluster, "--stage-to-scratch=/slow/set.sqsh::mount", &script).wait().completed();
    assert_count(&ended.output, "squashfs", 3);
    cluster.assert_clean();
}
