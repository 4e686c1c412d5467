//! What is read once, and what each node still reads for itself.

use super::{CHECK, SET, SET_BYTES, assert_count, fill, sbatch, served, site, srun};
use crate::slow::wait_for_copies;

#[test]
fn trees_globs_files_and_archives_are_read_and_listed_once() {
    let cluster = site(4).start();
    fill(
        &cluster,
        &format!(
            "{SET}; tar czf one.tgz set/a set/big; tar cf two.tar set/b set/none set/empty set/link set/hard"
        ),
    );
    served(&cluster);
    let ended = sbatch(&cluster, "--stage-to-scratch=/slow/set/", &format!("srun {CHECK}"))
        .wait()
        .completed();
    assert_count(&ended.output, "whole", 4);
    ended
        .says("4 nodes got 10.0 MiB from the source and 30.1 MiB from each other")
        .never_says("warning");
    let once = served(&cluster);
    assert_eq!((once.bytes, once.listings), (SET_BYTES, 5));

    let described =
        "sh -c 'cd $SSTAGE_DIR/set; find . -printf \"%p %y %m %n %T@\\n\" | sort | md5sum'";
    let source = cluster.alice().run(&format!("SSTAGE_DIR=data {described}")).ok().stdout;
    srun(&cluster, "--stage-to-scratch='/slow/se?'", described)
        .ok()
        .stdout_is(source.repeat(4).trim());
    assert_eq!(served(&cluster).bytes, SET_BYTES);

    let file = srun(
        &cluster,
        "--stage-to-scratch=/slow/set/big:in/",
        "sh -c 'cmp data/set/big $SSTAGE_DIR/in/big'",
    );
    file.ok().says("8.6 MiB from the source");
    assert_eq!(served(&cluster).bytes, 9_000_000);

    let unpacked = srun(&cluster, "--stage-to-scratch='/slow/*.t*::extract'", CHECK)
        .ok()
        .never_says("warning");
    assert_count(&unpacked.stdout, "whole", 4);
    assert!(served(&cluster).bytes < SET_BYTES * 11 / 10);
    cluster.assert_clean();
}

#[test]
fn what_differs_by_node_is_read_by_each() {
    let cluster = site(3).node_setup("mkdir /run/own; hostname >/run/own/name; slowfs -o source=/pfs/alice/data,server=/pfs/server /slow").start();
    fill(&cluster, "for n in n1 n2 n3; do echo $n >$n; done; echo all >common");
    let options = "--stage-to-scratch=/slow/%N:mine,/run/own/name,/slow/common:for-%N";
    let task =
        "sh -c 'cd $SSTAGE_DIR; echo $SLURMD_NODENAME $(cat mine name for-$SLURMD_NODENAME)'";
    srun(&cluster, options, &format!("{task} | sort"))
        .ok()
        .stdout_is("n1 n1 n1 all\nn2 n2 n2 all\nn3 n3 n3 all");
    assert_eq!(served(&cluster).bytes, 3 * 3 + 4);

    for config in [
        "exchange.enabled = false",
        "exchange.min_nodes = 4",
        "[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\nmin_nodes = 4",
    ] {
        cluster.configure(config);
        srun(&cluster, "--stage-to-scratch=/slow/common", "true").ok().never_says("each other");
        assert_eq!(served(&cluster).bytes, 3 * 4);
    }
    cluster.assert_clean();
}

#[test]
fn steps_allocations_and_requeued_jobs_read_once_too() {
    let cluster = site(4).start();
    fill(&cluster, SET);
    served(&cluster);
    let step = |nodes| {
        format!("srun --storage-checks=off -N2 -n4 -w {nodes} --stage-to-scratch=/slow/set {CHECK}")
    };
    let ended =
        sbatch(&cluster, "--ntasks-per-node=2", &format!("{}; {}", step("n2,n4"), step("n4,n2")))
            .wait()
            .completed();
    assert_count(&ended.output, "whole", 8);
    assert_count(&ended.output, "2 nodes got", 1);
    assert_eq!(served(&cluster).bytes, SET_BYTES);

    let salloc = "salloc --storage-checks=off -N4 --stage-to-scratch=/slow/set";
    cluster.alice().run(&format!("{salloc} srun {CHECK}")).ok().says("4 nodes got");
    assert_eq!(served(&cluster).bytes, SET_BYTES);

    let script =
        format!("srun {CHECK}; test -n \"$SLURM_RESTART_COUNT\" || {{ echo first; sleep 999; }}");
    let job = sbatch(&cluster, "--open-mode=append --stage-to-scratch=/slow/set", &script);
    let ended = job.wait_for("first").requeue().start_again().wait().completed();
    assert_count(&ended.output, "whole", 8);
    assert_eq!(served(&cluster).bytes, 2 * SET_BYTES);
    cluster.assert_clean();
}

#[test]
fn an_allocation_without_a_step_still_gets_its_data() {
    let cluster = site(2).slurm_conf("PrologFlags=Alloc").start();
    fill(&cluster, "echo hello >file");
    let _held = cluster
        .alice()
        .spawn("salloc --storage-checks=off -N2 --stage-to-scratch=/slow/file sleep 999");
    for node in ["n1", "n2"] {
        cluster.node(node).eventually("grep hello /scratch/1/file");
    }
}

#[test]
fn a_file_that_changes_meanwhile_is_the_same_on_all_nodes() {
    let cluster = site(3).start();
    fill(&cluster, &format!("{SET}; echo old >set/gate"));
    cluster.root().run("for n in 1 2 3; do echo hang=read,match=gate >/pfs/faults-n$n; done").ok();
    let job = sbatch(&cluster, "--stage-to-scratch=/slow/set", &format!("srun {CHECK}"));
    wait_for_copies(&cluster, "n1", "copying", 1);
    cluster.node("n1").eventually("grep -q '^in_flight [1-9]' /slow/.slowfs-stats");
    fill(
        &cluster,
        "dd if=/dev/urandom of=set/big bs=1M count=3 seek=2 conv=notrunc; echo newer >set/gate",
    );
    cluster.root().run("rm /pfs/faults-*").ok();
    assert_count(&job.wait().completed().never_says("warning").output, "whole", 3);

    let writer = cluster
        .alice()
        .spawn("while :; do printf x | dd of=data/set/big conv=notrunc status=none; done");
    cluster
        .root()
        .run("for n in 1 2 3; do echo fail=read,error=EINTR,every=2 >/pfs/faults-n$n; done")
        .ok();
    let ran =
        srun(&cluster, "--stage-to-scratch=/slow/set/big", "sh -c 'stat -c %y $SSTAGE_DIR/big'");
    writer.signal("TERM");
    let versions: std::collections::HashSet<_> = ran.stdout.lines().collect();
    assert!(versions.len() == 1 || ran.output().contains("chang"), "{ran}");
    cluster.assert_clean();
}

#[test]
fn a_failure_is_told_once_with_its_nodes() {
    let cluster = site(3).scratch("n2", "8M", 4096).start();
    fill(&cluster, SET);
    let ran = srun(&cluster, "--stage-to-scratch=/slow/sett", "true").fails();
    assert_count(&ran.says("nodes n1, n2, n3: cannot read /slow/sett").output(), "/slow/sett", 1);
    let ran = srun(&cluster, "--stage-to-scratch=/slow/set", "true").fails();
    assert_count(&ran.says("node n2: too little space").output(), "too little space", 1);
    fill(&cluster, "chmod 0 set/a/7");
    let ran = srun(&cluster, "--stage-to-scratch=/slow/set/a", "true").fails();
    assert_count(&ran.output(), "/slow/set/a/7: Permission denied", 1);
    cluster.assert_clean();
}
