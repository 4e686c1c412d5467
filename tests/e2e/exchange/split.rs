//! The `split` flag: each node gets only its share.

use super::{SET, SET_BYTES, assert_count, fill, sbatch, served, site, srun};
use crate::cluster::Cluster;

const ON: &str = "exchange.enabled = true";
/// Prints each file of the node's share after its node, and fails if one is not whole.
const SHARE: &str = "sh -ec 'cd $SSTAGE_DIR/set; for f in $(find . -type f); do cmp $f /pfs/alice/data/set/$f; echo $SLURMD_NODENAME $f; done'";

#[test]
fn shares_add_up_and_stay_the_same_in_the_cache() {
    let cluster = site(3).start();
    fill(
        &cluster,
        &format!(
            "{SET}; rm set/big set/hard; for n in $(seq 20); do ln -s ../a/$n set/empty/$n; done"
        ),
    );
    let all = cluster.alice().run("cd data/set; find . -type f | sort").ok().stdout;
    served(&cluster);
    let shares = srun(&cluster, "--stage-to-scratch=/slow/set::split", &format!("{SHARE} | sort"))
        .ok()
        .never_says("warning")
        .stdout;
    let mut names: Vec<_> = shares.lines().map(|line| &line[3..]).collect();
    names.sort_unstable();
    assert_eq!(names, all.lines().collect::<Vec<_>>());
    assert!(
        ["n1", "n2", "n3"].iter().all(|node| (95..106).contains(&shares.matches(node).count())),
        "{shares}"
    );
    assert_eq!(served(&cluster).bytes, SET_BYTES - 9_000_000);

    for (config, read) in [(ON, SET_BYTES - 9_000_000), (ON, 0), ("exchange.enabled = false", 0)] {
        cluster.configure(config);
        srun(&cluster, "--stage-to-scratch=/slow/set::split+cache", &format!("{SHARE} | sort"))
            .ok()
            .stdout_is(shares.trim());
        assert_eq!(served(&cluster).bytes, read);
    }
    let linked = "sh -c 'find $SSTAGE_DIR/set -xtype l -printf dangles -o -type l -printf kept'";
    srun(&cluster, "--stage-to-scratch=/slow/set::split", linked)
        .ok()
        .stdout_is(&"kept".repeat(21));
    let two = format!(
        "srun --storage-checks=off -N2 -w n2,n3 --stage-to-scratch=/slow/set::split+cache {SHARE}"
    );
    assert_count(&sbatch(&cluster, "", &two).wait().completed().output, " ./", names.len());
    let one = cluster
        .alice()
        .run(&format!("srun --storage-checks=off --stage-to-scratch=/slow/set::split {SHARE}"));
    assert_count(&one.ok().stdout, " ./", names.len());
    cluster.assert_clean();
}

#[test]
fn globs_and_archives_are_shared_out_whole() {
    let cluster = site(3).start();
    fill(
        &cluster,
        "for n in 1 2 3 4; do mkdir d$n; seq $((n * 9999)) >d$n/x; echo >d$n/y; tar cf $n.tar d$n; done",
    );
    let listed = "sh -c 'cd $SSTAGE_DIR/in; echo $SLURMD_NODENAME $(find . -type f | sort)' | sort";
    let shares = "n1 ./d4/x ./d4/y\nn2 ./d3/x ./d3/y\nn3 ./d1/x ./d1/y ./d2/x ./d2/y";
    for config in [ON, "exchange.enabled = false"] {
        cluster.configure(config);
        for source in ["/slow/d*:in:split", "/slow/*.tar:in:extract+split"] {
            srun(&cluster, &format!("--stage-to-scratch='{source}'"), listed)
                .ok()
                .stdout_is(shares);
        }
    }
    for source in
        ["/slow/d[12]:in:split", "/slow/[12].tar:in:extract+split", "/slow/d[12]:in:split+cache"]
    {
        let ran = srun(&cluster, &format!("--stage-to-scratch='{source}'"), listed).ok();
        ran.says("`split` leaves 1 node of 3 with nothing").says("\nn3\n");
    }
    srun(&cluster, "--stage-to-scratch=/slow/1.tar::split", "true")
        .fails()
        .says("/slow/1.tar is only one");
    srun(&cluster, "--stage-to-scratch=/slow/d1::spilt", "true")
        .fails()
        .says("cache, nocache, split");
    cluster.assert_clean();
}

#[test]
fn shares_that_were_cut_from_different_sources_start_nothing() {
    let cluster = site(3).start();
    fill(&cluster, "mkdir set; for n in 1 2 3 4; do echo $n >set/$n; done");
    let step = |nodes| {
        format!(
            "srun --storage-checks=off -N2 -w {nodes} --stage-to-scratch=/slow/set::split echo ran"
        )
    };
    let script = format!("{}; seq 99999 >data/set/5; {}", step("n1,n2"), step("n1,n3"));
    let ended =
        sbatch(&cluster, "", &script).wait().failed().says("their shares do not fit together");
    assert_count(&ended.output, "ran\n", 2);
}

#[test]
fn plan_recommends_it_for_what_a_nodes_disk_cannot_hold() {
    let cluster = Cluster::builder()
        .setting("SCRATCH", "tmpfs:8M:999")
        .setup("sed -i '/^NodeName/s/$/ TmpDisk=1000/' /etc/slurm/slurm.conf")
        .start();
    let alice = cluster.alice();
    alice.run("mkdir shards; for n in $(seq 10); do head -c 1M /dev/urandom >shards/$n; done; cat shards/* >one").ok();
    alice.on("n1").run("sstage plan one").ok().says("do not stage it").says("room for 7.6 MiB");
    let plan = alice.on("n1").run("sstage plan shards | tee plan").ok();
    plan.says("use: --nodes=2 --stage-to-scratch=/pfs/alice/shards::split\n").says("--tmp=6M");
    alice
        .run("srun $(sed -n 's/^use: //p' plan) sh -c 'ls $SSTAGE_DIR/shards' | wc -l")
        .ok()
        .stdout_is("10");

    // A login node goes by the workers' TmpDisk.
    cluster.configure("scratch.root = '/only-on-workers'");
    alice.run("mkdir big; fallocate -l 600M big/1; fallocate -l 600M big/2").ok();
    alice.run("sstage plan big").ok().says("use: --nodes=2 ").says("room for 950.0 MiB");
}
