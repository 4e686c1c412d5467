//! The last release, built from git's history, and today's build on one cluster: `make test-upgrade`.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::cluster::{Builder, Cluster, make};
use crate::slow::{Slow, wait_for_copies};

static RELEASE: LazyLock<PathBuf> = LazyLock::new(|| make("released-build").join("released/root"));

const PROGRAMS: &str = "bin/sstage lib/sstage libexec/sstage";
const CACHED: &str = "-w n1 --stage-to-scratch=set::cache";

/// Runs today's build, and has each build's programs under /opt/today and /opt/released.
fn with_both_builds() -> Builder {
    Cluster::builder().setting("LAB", RELEASE.to_str().unwrap()).setup(&format!(
        "mkdir -p /opt/today /opt/released
        (cd /usr; cp -r --parents {PROGRAMS} /opt/today)
        (cd /lab/usr; cp -r --parents {PROGRAMS} /opt/released)"
    ))
}

/// As a package manager does: programs that are running keep their old files.
fn install(build: &str) -> String {
    format!("cp -r --remove-destination /opt/{build}/. /usr")
}

#[test]
fn jobs_cache_kept_results_and_trash_outlive_an_upgrade() {
    let cluster = with_both_builds()
        .slurm_conf("EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld")
        .setup("install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage")
        .setup(&install("released"))
        .start();
    let (alice, n1) = (cluster.alice(), cluster.node("n1"));
    alice.run("sstage fetch --help").fails().says("unrecognized subcommand");
    alice.write("saves.sh", include_str!("../prune/saves.sh"));
    alice.run("mkdir set data locked; chmod 555 locked; echo cached >set/a; echo own >own").ok();
    alice.run("CLOCK=clock; . saves.sh; hf early 1 2 3; hf late 1 2 3").ok();

    alice.sbatch(&format!("{CACHED} --prune-checkpoints=early:1"), "true").wait().completed();
    alice.eventually("test \"$(ls early)\" = checkpoint-3");
    let kept = alice.sbatch(
        "-w n1 --storage-checks=off --stage-out=out:locked/out",
        "mkdir $SSTAGE_DIR/out; echo kept >$SSTAGE_DIR/out/file",
    );
    kept.wait().completed().says("Permission denied");
    let running = alice.sbatch(
        "-N 2 --stage-to-scratch=own,set::cache --stage-out=made:running",
        "echo started; until test -e go; do sleep 0.1; done
        srun sh -c 'cd $SSTAGE_DIR; mkdir made; cat own set/a >made/file'",
    );
    running.wait_for("started");
    let slow = Slow::gated(&cluster);
    let copying = alice
        .sbatch("-w n1 --storage-checks=off --stage-to-scratch=/slow/set", "cat $SSTAGE_DIR/set/*");
    wait_for_copies(&cluster, "n1", "copying", 1);
    let queued = alice.sbatch(
        "--hold --stage-to-scratch=own:%x --stage-out=%x:queued --prune-checkpoints=late:2 -J fit",
        "echo more >>$SSTAGE_DIR/fit",
    );

    cluster.root().run(&install("today")).ok();

    n1.run("sstage status").ok().says("kept results").never_says("warning");
    wait_for_copies(&cluster, "n1", "copying", 1);
    wait_for_copies(&cluster, "n2", "ready", 1);
    n1.run("sstage cache list").ok().says("/pfs/alice/set (uid 2001): 1 file");
    let reader = alice.sbatch(CACHED, "cat $SSTAGE_DIR/set/a");
    reader.wait().completed().says("from the cache, read 0 B").says("cached");

    slow.release();
    copying.wait().completed().says("first\nlast");
    alice.run("touch go").ok();
    running.wait().completed().never_says("warning");
    alice.run("cat running/{n1,n2}/file").ok().stdout_is("own\ncached\nown\ncached");

    alice.run(&format!("scontrol release {}", queued.id)).ok();
    queued.wait().completed();
    alice.run("cat queued").ok().stdout_is("own\nmore");
    alice.eventually("test \"$(ls late | xargs)\" = 'checkpoint-2 checkpoint-3'");

    alice.run("sstage restore early checkpoint-1; test -s early/checkpoint-1/optimizer.pt").ok();
    alice.on("n1").run(&format!("chmod 755 locked; sstage fetch {}", kept.id)).ok();
    alice.run("cat locked/out/file").ok().stdout_is("kept");
    alice.run("srun -w n1 true").ok();
    cluster.assert_clean();
    n1.run("sstage cache clear").ok().stdout_is("Evicted 1 from the cache; 0 in use.");
}

#[test]
fn a_node_that_is_not_upgraded_refuses_only_what_it_cannot_do() {
    let cluster = with_both_builds().start();
    let alice = cluster.alice();
    let downgrade = format!("for p in {PROGRAMS}; do mount --bind /opt/released/$p /usr/$p; done");
    cluster.node("n1").run(&downgrade).ok();
    cluster.restart_slurmd("n1");
    alice.run("mkdir set; echo hello >set/a").ok();

    let alike = "-w n1 --stage-to-scratch=set/:in/,set/a:b --stage-out=in/:out/,b:out/b";
    alice.sbatch(alike, "srun cat $SSTAGE_DIR/in/a").wait().completed().says("hello");
    alice.run("cat out/a out/b").ok().stdout_is("hello\nhello");

    let script = "echo script ran | tee $SSTAGE_DIR/a.pt";
    for option in ["--stage-to-scratch=set/a:in/", "--stage-out=a.pt:x/", "--stage-out='*.pt:y'"] {
        let [old, new] =
            ["n1", "n2"].map(|node| alice.sbatch(&format!("-w {node} {option}"), script));
        old.wait()
            .failed()
            .says("the job's request has version 2, and this sstage reads up to 1")
            .says("hint: ask an admin to upgrade sstage on this machine")
            .never_says("script ran");
        new.wait().completed().says("script ran");
    }
    alice.run("cat x/a.pt y/a.pt").ok().stdout_is("script ran\nscript ran");
    cluster.assert_clean();
}

#[test]
fn a_node_that_is_not_upgraded_reads_for_itself_beside_those_that_exchange() {
    let cluster = with_both_builds().nodes(3).start();
    let downgrade = format!("for p in {PROGRAMS}; do mount --bind /opt/released/$p /usr/$p; done");
    cluster.node("n3").run(&downgrade).ok();
    cluster.restart_slurmd("n3");
    let _slow = Slow::mount(&cluster, "echo hello >file", "");
    let job =
        cluster.alice().sbatch("-N3 --stage-to-scratch=/slow/file", "srun cat $SSTAGE_DIR/file");
    job.wait()
        .completed()
        .says("n3 came late or with an older sstage")
        .says("2 nodes got 6 B")
        .says("hello\nhello\nhello");

    // The barrier is then the older one's.
    let job = cluster
        .alice()
        .on("n3")
        .run("srun -N3 --stage-to-scratch=/slow/file sh -c 'cat $SSTAGE_DIR/file'");
    job.ok().stdout_is("hello\nhello\nhello");
    cluster.assert_clean();
}
