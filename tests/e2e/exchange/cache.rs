//! The exchange and the cache.

use super::{CHECK, SET, SET_BYTES, assert_count, fill, sbatch, served, site, srun};
use crate::slow::wait_for_copies;

const CACHED: &str = "--stage-to-scratch=/slow/set::cache";
const DATASET: &str =
    "cache.account = \"nobody\"\n[[volume]]\npath = \"/slow\"\nkind = \"dataset\"\n";

#[test]
fn one_cache_serves_all_nodes_and_the_source_is_checked_once() {
    let cluster = site(4).start();
    fill(&cluster, SET);
    cluster.alice().run(&format!("srun --storage-checks=off -w n3 {CACHED} true")).ok();
    for (from_others, change, read) in
        [("30.1 MiB", "true", 0), ("0 B", "true", 0), ("12 B", "echo new >set/a/5", 4)]
    {
        fill(&cluster, change);
        served(&cluster);
        let ran = srun(&cluster, CACHED, CHECK).ok().never_says("warning");
        assert_count(&ran.stdout, "whole", 4);
        let served = served(&cluster);
        assert_eq!((served.bytes, served.listings), (read, 5), "{ran}");
        ran.says(&format!("and {from_others} from each other"));
    }

    fill(&cluster, "tar cf all.tar set");
    let unpacked = "--stage-to-scratch=/slow/all.tar::extract+cache";
    cluster.alice().run(&format!("srun --storage-checks=off -w n1 {unpacked} true")).ok();
    served(&cluster);
    assert_count(&srun(&cluster, unpacked, CHECK).ok().never_says("warning").stdout, "whole", 4);
    assert!(served(&cluster).bytes < SET_BYTES * 11 / 10);
    cluster.assert_clean();
}

#[test]
fn an_entry_that_users_share_is_served_but_never_filled_by_other_nodes() {
    let cluster = site(3).config(DATASET).start();
    fill(&cluster, SET);
    cluster.user("bob").run(&format!("srun --storage-checks=off -w n2 {CACHED} true")).ok();
    served(&cluster);
    assert_count(&srun(&cluster, CACHED, CHECK).ok().stdout, "whole", 3);
    assert_eq!(served(&cluster).bytes, 0);
    cluster.node("n2").run("sstage cache list").ok().says("shared").never_says("2001");
    cluster.node("n1").run("sstage cache list").ok().says("2001").never_says("shared");

    cluster.configure(&format!("{DATASET}immutable = true"));
    assert_count(&srun(&cluster, CACHED, CHECK).ok().stdout, "whole", 3);
    // The entries are new ones, made of the old ones' files.
    assert_eq!(served(&cluster).bytes, 0);
    assert_count(&srun(&cluster, CACHED, CHECK).ok().stdout, "whole", 3);
    assert_eq!(served(&cluster).listings, 0);
    cluster.node("n1").run("sstage cache clear").ok();
    assert_count(&srun(&cluster, CACHED, CHECK).ok().stdout, "whole", 3);
    assert_eq!(served(&cluster).bytes, 0);
    cluster.assert_clean();
}

#[test]
fn jobs_that_fill_one_entry_on_the_same_nodes_do_not_block_each_other() {
    let cluster =
        site(3).config("[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\nmax_requests = 2").start();
    fill(&cluster, &format!("{SET}; echo last >set/gate; cp -r set/a other"));
    cluster.root().run("for n in 1 2 3; do echo hang=read,match=gate >/pfs/faults-n$n; done").ok();
    let other = "--stage-to-scratch=/slow/other::cache";
    cluster.alice().run(&format!("srun --storage-checks=off -w n2 {other} true")).ok();
    let orders = [format!("{CACHED} {other}"), format!("{other} {CACHED}")];
    let jobs: Vec<_> =
        (0..4).map(|job| sbatch(&cluster, &orders[job % 2], &format!("srun {CHECK}"))).collect();
    wait_for_copies(&cluster, "n1", "copying", 1);
    cluster.root().run("rm /pfs/faults-*").ok();
    for job in jobs {
        assert_count(&job.wait().completed().output, "whole", 3);
    }
    cluster.assert_clean();
}
