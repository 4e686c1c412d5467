//! Links, ranges and `**` give the same copy alone, among several nodes and from the cache.

use super::{assert_count, fill, served, site, srun};

const TREES: &str = "mkdir -p store annex/{.git,sub} dvc shards deep/{a/b,c}
    head -c 3000000 /dev/urandom >store/blob; echo key >annex/.git/key; ln -s ../.git/key annex/sub/f
    for n in 1 2 3; do ln -s /slow/store/blob dvc/$n; done
    for n in 08 09 10 11; do echo $n >shards/s-$n.tar; done
    for f in top.pq a/b/x.pq a/x.pq c/x.txt; do echo $f >deep/$f; done";
const OPTIONS: &str = "--stage-exclude=.git '--stage-to-scratch=/slow/annex::F,/slow/dvc::follow+F,\
    /slow/shards/s-{08..10}.tar:shards:F,/slow/deep/**/*.pq:deep:F'";
const SHOW: &str = "sh -ec 'cd $SSTAGE_DIR; cmp dvc/3 /slow/store/blob
    echo $(cat annex/sub/f; stat -c %h dvc/1; find shards deep -mindepth 1 | LC_ALL=C sort)'";
const SHOWN: &str = "key 3 deep/a deep/a/b deep/a/b/x.pq deep/a/x.pq deep/top.pq \
    shards/s-08.tar shards/s-09.tar shards/s-10.tar\n";

#[test]
fn every_way_of_staging_makes_the_same_tree() {
    let cluster = site(2).start();
    fill(&cluster, TREES);
    for (is_on, flag) in [(true, "nocache"), (false, "nocache"), (true, "cache"), (true, "cache")] {
        cluster.configure(&format!("exchange.enabled = {is_on}"));
        let ran = srun(&cluster, &OPTIONS.replace('F', flag), SHOW).ok().never_says("warning");
        assert_count(&ran.stdout, SHOWN, 2);
    }
    // The cache would serve a private copy too.
    cluster.wait_idle();
    cluster.nodes().iter().for_each(|node| drop(cluster.node(node).run("sstage cache clear").ok()));
    served(&cluster);
    srun(&cluster, "--stage-to-scratch=/slow/dvc::follow", "true").ok();
    assert_eq!(served(&cluster).bytes, 3_000_000);
    let plain =
        srun(&cluster, "--stage-to-scratch=/slow/dvc::cache", "sh -c 'test -L $SSTAGE_DIR/dvc/1'");
    plain.ok().says("3 absolute links").says("SRC:DEST:follow");

    let list = "sh -c 'cd $SSTAGE_DIR; find . -type f'";
    let shares = srun(&cluster, "'--stage-to-scratch=/slow/deep/**/*.pq::split'", list).ok().stdout;
    let mut shares: Vec<&str> = shares.lines().collect();
    shares.sort_unstable();
    assert_eq!(shares, ["./a/b/x.pq", "./a/x.pq", "./top.pq"]);

    let gap = "'--stage-to-scratch=/slow/shards/s-{08..12}.tar::optional'";
    srun(&cluster, gap, "echo began").fails().says("s-12.tar is missing").never_says("began");
    cluster.assert_no_drain();
}
