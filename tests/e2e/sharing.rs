//! Jobs on one node share its disk and each volume's limits.

use crate::cluster::Cluster;
use crate::slow::{HOLD_GATE, Slow, wait_for_copies};

#[test]
fn eight_jobs_that_each_see_enough_room_do_not_fill_the_disk_together() {
    let cluster = Cluster::builder().scratch("n1", "64M", 1024).start();
    let slow = Slow::mount(&cluster, "head -c 18M /dev/urandom >gate", "");
    slow.fault(HOLD_GATE);
    let jobs = [(); 8].map(|()| {
        cluster
            .alice()
            .sbatch("-w n1 --stage-to-scratch=/slow/gate", "cmp data/gate $SSTAGE_DIR/gate")
    });
    cluster.root().eventually("test $(squeue -h -t failed | wc -l) = 5");
    slow.release();
    let ended = jobs.map(|job| job.wait().never_says("No space left"));
    assert_eq!(ended.iter().filter(|job| job.state == "COMPLETED").count(), 3);
    cluster.assert_clean();
}

#[test]
fn of_two_that_do_not_fit_together_the_earlier_runs() {
    let cluster = Cluster::builder().scratch("n1", "64M", 1024).start();
    // The earlier job's need shows late, as an archive's does.
    let fill =
        "head -c 40M /dev/zero >big; tar czf first.tgz big; head -c 40M /dev/urandom >second";
    let slow = Slow::mount(&cluster, fill, "");
    slow.fault("hang=read");
    let earlier = cluster.alice().sbatch(
        "-w n1 --stage-to-scratch=/slow/first.tgz::extract",
        "cmp data/big $SSTAGE_DIR/big",
    );
    wait_for_copies(&cluster, "n1", "copying", 1);
    let later = cluster.alice().sbatch("-w n1 --stage-to-scratch=/slow/second", "true");
    wait_for_copies(&cluster, "n1", "copying", 2);
    slow.fault("hang=read,match=second");
    earlier.wait().completed();
    later.wait().failed().says("job 1 came first and needs the room");
    cluster.assert_clean();
}

#[test]
fn max_requests_holds_over_all_jobs() {
    let cluster = Cluster::builder()
        .config("[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\nmax_requests = 6")
        .start();
    let slow = Slow::mount(&cluster, "for n in {1..150}; do echo $n >$n; done", "delay_us=5000");
    let submit = |_| {
        cluster.alice().sbatch(
            "-w n1 --hold --storage-checks=off --stage-to-scratch=/slow",
            "diff -r data $SSTAGE_DIR/slow",
        )
    };
    let jobs = [(); 4].map(submit);
    cluster.alice().run("scontrol release 1,2,3,4").ok();
    jobs.iter().for_each(|job| drop(job.wait().completed()));
    let peak = slow.counter("peak_in_flight");
    assert!((2..=6).contains(&peak), "{peak} requests were in flight");
}

#[test]
fn max_bandwidth_is_split_between_jobs() {
    let cluster = Cluster::builder()
        .config("[[volume]]\npath = \"/common\"\nkind = \"sfs\"\nmax_bandwidth = \"64K\"")
        .start();
    cluster.root().run("head -c 64M /dev/urandom >/common/big").ok();
    let shares = |expected: &str| {
        let shares =
            r#"grep -o '"bandwidth":[0-9]*' /var/lib/sstage/n1/ledger.json | cut -d: -f2 | xargs"#;
        cluster.node("n1").eventually(&format!("test \"$({shares})\" = '{expected}'"));
    };
    let [first, second] =
        [(); 2].map(|()| cluster.alice().sbatch("-w n1 --stage-to-scratch=/common/big", "true"));
    shares("32768 32768");
    first.cancel().wait();
    shares("65536");
    second.wait_for("sstage: staging: 0 files").cancel();
    cluster.assert_clean();
}

#[test]
fn results_share_a_volumes_bandwidth_with_staging_and_show_their_progress() {
    let cluster = Cluster::builder()
        .config("[[volume]]\npath = '/common'\nkind = 'sfs'\nmax_bandwidth = '64K'")
        .start();
    cluster.root().run("chmod 1777 /common; head -c 64M /dev/urandom >/common/big").ok();
    let alice = cluster.alice();
    alice.sbatch("-w n1 --stage-to-scratch=/common/big", "true");
    wait_for_copies(&cluster, "n1", "copying", 1);
    alice.sbatch("-w n1 --stage-out=out:/common/out", "head -c 64M /dev/urandom >$SSTAGE_DIR/out");
    let shares =
        r#"grep -o '"bandwidth":[0-9]*' /var/lib/sstage/n1/ledger.json | cut -d: -f2 | xargs"#;
    cluster.node("n1").eventually(&format!("test \"$({shares})\" = '32768 32768'"));
    alice.on("n1").eventually("sstage status | grep 'copying results out: 0 files, [1-9]'");
}
