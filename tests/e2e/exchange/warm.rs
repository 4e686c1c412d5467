//! `sstage cache warm` and `unpin`.

use super::*;

const SHARED: &str = "cache.account = 'nobody'\nvolume = [{ path = '/slow', kind = 'dataset' }]\n";

#[test]
fn root_warms_all_nodes_for_all_users_with_one_read() {
    let cluster = site(3).config(SHARED).start();
    fill(
        &cluster,
        &format!("{SET}; mkdir own; echo 1 >own/file; chmod 600 own/file; echo 2 >../elsewhere"),
    );
    let (root, bob) = (cluster.root(), cluster.user("bob"));
    root.run("sstage cache warm /slow/set/")
        .ok()
        .says("n[1-3]: /slow/set (")
        .says("is warm for all users");
    let warming = served(&cluster);
    assert!(
        warming.bytes <= SET_BYTES && warming.listings <= 5,
        "{} {}",
        warming.bytes,
        warming.listings
    );

    for entry in ["set::cache", "set"] {
        let ran = bob
            .run(&format!("srun --storage-checks=off -N3 --stage-to-scratch=/slow/{entry} {CHECK}"))
            .ok();
        assert_count(&ran.output(), "whole", 3);
    }
    bob.run("srun -w n2 --stage-to-scratch=/slow/set/b::cache true").ok();
    root.run("sstage cache warm /slow/set --nodes n1 --json").ok().says(r#""shared":true"#);
    assert_eq!(served(&cluster).bytes, 0);

    root.run("sstage cache warm /slow/own --nodes n1").exits(1).says("Permission denied");
    root.run("sstage cache warm /pfs/alice/elsewhere").exits(1).says("users cannot share");
    root.run("sstage cache warm /slow/sett --nodes n1").exits(1).says("/slow/sett");
    root.run("scontrol update nodename=n3 state=drain reason=test").ok();
    root.run("sstage cache warm /slow/set --nodes 'n[2-4]'")
        .exits(1)
        .says("n2: /slow/set")
        .says("n3: not asked")
        .says("n4: no partition");
    root.run("scontrol update nodename=n3 state=resume").ok();
    cluster.assert_clean();
}

#[test]
fn without_an_account_it_is_for_ones_own_jobs_and_says_so() {
    let cluster = site(2).start();
    fill(&cluster, &format!("{SET}; tar -czf './a,b:100%.tgz' set/a; sstage pack set/a a.sqsh"));
    let alice = cluster.alice();
    alice
        .run("sstage cache warm /slow/set --exclude big")
        .ok()
        .says("n[1-2]: /slow/set")
        .says("your jobs only");
    alice.run("sstage cache warm --extract '/slow/a,b:100%.tgz'; sstage cache warm --mount /slow/a.sqsh").ok();
    served(&cluster);
    srun(&cluster, "--stage-to-scratch=/slow/set::cache --stage-exclude=big", "true")
        .ok()
        .says("read 0 B");
    srun(&cluster, r"--stage-to-scratch='/slow/a\,b\:100%%.tgz:d:extract+cache'", "true")
        .ok()
        .says("read 0 B");
    assert_eq!(served(&cluster).bytes, 0);
    srun(&cluster, "--stage-to-scratch=/slow/a.sqsh::mount+cache", "true").ok().says("read 0 B");
    alice.run("sstage cache warm --pin /slow/set").exits(1).says("--pin needs root");
    cluster
        .root()
        .run("sstage cache warm /slow/set --nodes n1")
        .ok()
        .says("cache.account is not set");
    cluster.assert_clean();
}

#[test]
fn a_pin_outlasts_eviction_and_updates_until_it_is_taken_away() {
    let cluster = site(2).config(&format!("{SHARED}cache.max_size = '25M'")).start();
    fill(
        &cluster,
        "for set in a b c; do mkdir $set; head -c 10M /dev/urandom >$set/file; done; head -c 30M /dev/urandom >huge",
    );
    let (root, alice, n1) = (cluster.root(), cluster.alice(), cluster.node("n1"));
    root.run("sstage cache warm --pin /slow/a").ok().says("n[1-2]: /slow/a").says("and pinned");
    fill(&cluster, "echo more >a/new");
    for set in ["a", "b", "c"] {
        alice.run(&format!("srun -w n1 --stage-to-scratch=/slow/{set}::cache true")).ok();
    }
    cluster.wait_idle();
    n1.eventually("! sstage cache list | grep /slow/b").ok();
    n1.run("sstage cache clear; sstage cache list")
        .ok()
        .says("1 pinned")
        .says("/slow/a (shared): 2 files");
    root.run("sstage cache warm /slow/huge")
        .exits(1)
        .says("takes 30.0 MiB, and the cache holds 25.0 MiB");
    root.run("sstage cache warm --pin --nodes n1 /slow/b /slow/c")
        .exits(1)
        .says("what is pinned take");
    root.run("sstage cache warm --nodes n1 /slow/b /slow/c").exits(1).says("what is pinned take");
    n1.run("sstage cache list | grep -c pinned").ok().stdout_is("1");

    // An update that does not fit leaves the pinned version alone.
    n1.run("sstage cache clear; head -c 80M /dev/zero >/scratch/filler").ok();
    fill(&cluster, "ln huge a/huge");
    alice.run("srun -w n1 --stage-to-scratch=/slow/a::cache true").fails().says("too little space");
    n1.run("rm /scratch/filler; sstage cache list").ok().says("/slow/a (shared): 2 files");

    root.run("sstage cache unpin /slow/typo").ok().says("no such source is pinned");
    root.run("sstage cache unpin /slow/a/ /slow/b /slow/c")
        .ok()
        .says("n[1-2]: /slow/a is no longer pinned");
    cluster.wait_idle();
    n1.run("sstage cache clear; sstage cache list").ok().says("The cache is empty.");
}
