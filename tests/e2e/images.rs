//! `sstage pack` and the flag `mount`.

use crate::cluster::Cluster;
use crate::slow::Slow;

const SET: &str = r#"mkdir -p set/{a/b,empty}; cd set; : >none; head -c 9000000 /dev/urandom >big; truncate -s 5M holes
    for n in $(seq 700); do echo $n >a/$n; done; echo x >"a/b/$(printf 'l%.0s' $(seq 200)) é"
    ln -s a/1 link; ln a/2 hard; chmod 600 a/3; chmod 700 a/b; cd .."#;
/// Prints what serves DEST, if that is the whole set, read-only.
const CHECK: &str = "sh -c 'diff -r --no-dereference /pfs/alice/set $SSTAGE_DIR/set && findmnt -no FSTYPE,VFS-OPTIONS $SSTAGE_DIR/set | tail -1 | xargs'";
const TRUSTED: &str =
    "[[volume]]\npath = \"/datasets\"\nkind = \"dataset\"\ntrusted_images = true\n";

fn with_images() -> Cluster {
    let cluster = Cluster::builder().config(TRUSTED).start();
    cluster
        .alice()
        .run(&format!(
            "{SET}; sstage pack set/ set.sqsh; chmod -R a+rX set; mkfs.erofs --quiet set.erofs set"
        ))
        .ok();
    cluster.root().run("cp /pfs/alice/set.{sqsh,erofs} /pfs/datasets").ok();
    cluster
}

#[track_caller]
fn assert_all_gone(cluster: &Cluster) {
    cluster.assert_clean();
    cluster.node("n1").eventually("! pgrep 'squashfuse|erofsfuse'");
}

#[test]
fn pack_takes_trees_globs_and_archives_and_leaves_nothing_half_made() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run(&format!("{SET}; tar czf set.tgz set")).ok();
    let unpacked = |image: &str| format!("rm -rf out; unsquashfs -q -n -d out {image}");
    alice
        .run("sstage pack set all.sqsh")
        .ok()
        .says("packed 705 files")
        .says("--stage-to-scratch=all.sqsh::mount");
    alice.run(&format!("{}; diff -r --no-dereference set out; stat -c '%a %h' out/a/3 out/a/b out/hard | xargs", unpacked("all.sqsh"))).ok().stdout_is("644 1 755 2 644 2");
    alice
        .run(&format!(
            "sstage pack set.tgz all.sqsh; {}; diff -r --no-dereference set out/set",
            unpacked("all.sqsh")
        ))
        .ok();
    alice
        .run(&format!(
            "sstage pack 'set/[ab]*' some.SQSH --exclude='[0-9]*'; {}; ls out out/a | xargs",
            unpacked("some.SQSH")
        ))
        .ok()
        .stdout_is("out: a big out/a: b");

    alice.run("chmod 600 all.sqsh; sstage pack set all.sqsh; chmod 750 set; sstage pack set new.sqsh; stat -c %a all.sqsh new.sqsh").stdout_is("600\n640");
    let erofs = alice.run("sstage pack set all.erofs");
    if alice.run("mkfs.erofs --help").output().contains("--tar") {
        erofs.ok();
        alice.run("fsck.erofs --extract=tree all.erofs; diff -r --no-dereference set tree; rm all.erofs").ok();
    } else {
        erofs.fails().says("erofs-utils 1.7 or later");
    }

    alice.run("md5sum all.sqsh >sum; chmod 0 set/a/9").ok();
    for (arguments, cause) in [
        ("set all.sqsh", "set/a/9: Permission denied"),
        ("sett all.sqsh", "sett"),
        ("set all.img", "ends in .sqsh or .erofs"),
        ("set none/all.sqsh", "make its directory first"),
        (". all.sqsh --exclude=set", "be packed into itself"),
        ("'a*' all.sqsh", "be packed into itself"),
        ("sum all.sqsh", "sum"),
    ] {
        alice.run(&format!("sstage pack {arguments}")).exits(1).says(cause);
    }
    alice.run("md5sum -c --quiet sum; ls -d all.* /tmp/sstage*").stdout_is("all.sqsh");

    let slow = Slow::gated(&cluster);
    let first = alice.spawn("sstage pack /slow/set slow.sqsh");
    alice.eventually("grep -q '^in_flight [1-9]' /slow/.slowfs-stats");
    alice.run("sstage pack /slow/set slow.sqsh").fails().says("another `sstage pack`");
    first.signal("KILL");
    slow.release();
    alice.eventually(
        "test ! -e slow.sqsh; sstage pack /slow/set slow.sqsh; test ! -e slow.sqsh.partial",
    );
}

#[test]
fn the_kernel_mounts_only_what_no_user_could_have_written() {
    let cluster = with_images();
    let alice = cluster.alice();
    let served_by =
        |entry: &str| alice.run(&format!("srun -w n1 --stage-to-scratch={entry} {CHECK}")).ok();
    for flags in ["mount", "mount+cache", "mount+cache"] {
        served_by(&format!("/datasets/set.sqsh::{flags}")).says("squashfs ro,nosuid,nodev");
        served_by(&format!("/datasets/set.erofs::{flags}")).says("erofs ro,nosuid,nodev");
        served_by(&format!("set.sqsh::{flags}")).says("fuse.sstage ro,nosuid,nodev");
    }
    alice.run("cp set.sqsh /pfs/datasets/own.sqsh; ln -s ~/set.sqsh /pfs/datasets/link.sqsh; ln -s /datasets/set.sqsh to.sqsh").ok();
    cluster.root().run("install -m 666 /pfs/alice/set.sqsh /pfs/datasets/open.sqsh").ok();
    for name in ["own", "link", "open"] {
        served_by(&format!("/datasets/{name}.sqsh:set:mount")).says("fuse.sstage");
    }
    served_by("to.sqsh:set:mount").says("squashfs");

    cluster.root().run("install -m 600 /pfs/alice/set.sqsh /pfs/datasets/closed.sqsh").ok();
    alice
        .run("srun --storage-checks=off --stage-to-scratch=/datasets/closed.sqsh::mount true")
        .fails()
        .says("Permission denied");

    // The FUSE server runs outside the job's limits, so it is closed to the user, and ends with the job.
    // It cannot be stopped either, which would hold its readers beyond any signal.
    let script = "server=$(pgrep -x squashfuse_ll); ! ls /proc/$server/fd; kill -STOP $server; diff -r set $SSTAGE_DIR/set && echo served on";
    alice
        .sbatch("-w n1 --stage-to-scratch=set.sqsh::mount+cache", script)
        .wait()
        .says("Permission denied")
        .says("served on");
    assert_all_gone(&cluster);
}

#[test]
fn without_fuse_it_is_unpacked_and_what_is_no_image_is_refused() {
    let cluster = with_images();
    let alice = cluster.alice();
    alice.run("head -c 5000 set.sqsh >cut.sqsh; tar cf set.tar set").ok();
    for (entry, cause) in [
        ("cut.sqsh::mount", "check that the image is whole"),
        ("set.tar::mount", "is no squashfs or erofs image"),
        ("set::mount", "is no squashfs or erofs image"),
        ("'*.sqsh::mount'", "`mount` takes one image"),
        ("set.sqsh::mount+extract", "do not go together"),
    ] {
        alice.run(&format!("srun --stage-to-scratch={entry} true")).fails().says(cause);
    }
    alice
        .run("srun --stage-to-scratch=set.sqsh:in/:mount sh -c 'cat $SSTAGE_DIR/in/set/a/7'")
        .ok()
        .stdout_is("7");

    alice.run("srun --stage-to-scratch=set.sqsh:mount true").ok().says("write SRC::mount");

    cluster
        .node("n1")
        .run("sstage doctor")
        .says("the kernel mounts trusted images; FUSE mounts squashfs");
    cluster.root().run("rm -f /usr/bin/{squashfuse_ll,erofsfuse}").ok();
    for entry in ["set.sqsh::mount", "set.erofs::mount+cache", "set.sqsh::mount+background"] {
        let task = "sh -c 'diff -r --no-dereference set $SSTAGE_DIR/set'";
        alice
            .run(&format!("srun --stage-to-scratch={entry} {task}"))
            .ok()
            .says("instead of mounting it: this node has no");
    }
    assert_all_gone(&cluster);
}

#[test]
fn in_the_background_the_sources_image_is_mounted_first_and_all_goes_with_the_job() {
    let cluster = with_images();
    cluster.configure(&format!("{TRUSTED}max_bandwidth = \"4M\"\n[[volume]]\npath = \"/pfs\"\nkind = \"pfs\"\nmax_bandwidth = \"4M\""));
    let alice = cluster.alice();
    for (source, kind) in [("/datasets/set.sqsh", "squashfs"), ("set.sqsh", "fuse.sstage")] {
        let script = format!("layers() {{ findmnt -no FSTYPE $SSTAGE_DIR/set | xargs; }}; echo before $(layers)
            until grep -q 'now reads' slurm-$SLURM_JOB_ID.out; do {CHECK} >/dev/null; done; {CHECK}; echo after $(layers); sleep 999");
        let job =
            alice.sbatch(&format!("-w n1 --stage-to-scratch={source}::mount+background"), &script);
        job.wait_for(&format!("before {kind}\n"))
            .wait_for(&format!("after {kind} {kind}"))
            .cancel()
            .wait();
        assert_all_gone(&cluster);
    }
}

#[test]
fn the_options_that_plan_recommends_for_slow_sources_work() {
    let cluster = Cluster::start();
    let fill =
        "mkdir many few; head -c 40M /dev/urandom >few/big; cd many; seq 10000 | xargs touch";
    let _slow = crate::slow::Slow::mount(&cluster, fill, "delay_us=2000,total_mbps=2");
    let alice = cluster.alice();
    alice
        .run("sstage plan /slow/few")
        .ok()
        .says("use: --stage-to-scratch=/slow/few::cache+background\n");
    let plan = alice.run("sstage plan /slow/many | tee plan").ok();
    plan.says("first, once: sstage pack /slow/many many.sqsh")
        .says("/pfs/alice/many.sqsh::mount+cache");
    let follow = r#"sstage pack data/many many.sqsh
        eval "srun $(sed -n 's/^use: //p' plan) sh -c 'ls \$SSTAGE_DIR/many | wc -l'""#;
    alice.run(follow).ok().stdout_is("10000");
}

#[test]
fn an_unpacker_ends_with_its_job() {
    let cluster = with_images();
    let endless =
        "rm $(which squashfuse_ll); printf '#!/bin/sh\\nexec sleep 777' >$(which unsquashfs)";
    cluster.root().run(endless).ok();
    let job = cluster.alice().sbatch("-w n1 --stage-to-scratch=set.sqsh::mount", "true");
    cluster.node("n1").eventually("pgrep -fx 'sleep 777'");
    job.cancel().wait();
    cluster.node("n1").eventually("! pgrep -fx 'sleep 777'");
    assert_all_gone(&cluster);
}
