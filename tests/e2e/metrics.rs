//! `sstage metrics` and `metrics.textfile`, as Prometheus reads them.

use crate::cluster::{Cluster, Shell};
use crate::prune::{RULE, controller};

const TEXTFILE: &str = "/run/sstage.prom";

#[track_caller]
fn shows(node: &Shell, sample: &str) {
    node.eventually(&format!("grep -x '{sample}' {TEXTFILE} || {{ cat {TEXTFILE}; false; }}"));
}

#[test]
fn the_textfile_follows_the_jobs_and_its_counters_outlive_them() {
    let config =
        format!("metrics.textfile = '{TEXTFILE}'\nvolume = [{{ path = '/pfs', kind = 'pfs' }}]");
    let cluster = Cluster::builder().config(&config).start();
    let (alice, n1) = (cluster.alice(), cluster.node("n1"));
    alice.run("head -c 1000000 /dev/urandom >file").ok();
    for _ in 0..3 {
        alice.run("srun -w n1 --stage-to-scratch=file::cache true").ok();
    }
    alice.run("srun -w n1 --storage-checks=off --stage-to-scratch=gone true").fails();
    let options = "-w n1 --storage-checks=off --stage-out=out:/datasets/out";
    alice.sbatch(options, "head -c 2M /dev/urandom >$SSTAGE_DIR/out").wait();
    for sample in [
        r#"sstage_staged_bytes_total{from="source"} 1000000"#,
        r#"sstage_staged_bytes_total{from="cache"} 2000000"#,
        "sstage_waits_total 4",
        r"sstage_wait_seconds_total [0-9]*\.[0-9]*",
        r#"sstage_failures_total{cause="missing",phase="stage_in"} 1"#,
        r#"sstage_failures_total{cause=".*",phase="stage_out"} 1"#,
        r#"sstage_scratch_used_bytes{use="cache"} 1003520"#,
        r#"sstage_scratch_used_bytes{use="kept"} 2097152"#,
        r#"sstage_scratch_used_bytes{use="trash"} 0"#,
        r#"sstage_results_pending{state="kept"} 1"#,
        "sstage_kept_expiry_timestamp_seconds [0-9]*",
    ] {
        shows(&n1, sample);
    }
    n1.run(&format!("promtool check metrics <{TEXTFILE}; sstage metrics | promtool check metrics"))
        .ok();
    n1.run("sstage metrics --json").ok().says(r#""labels":{"from":"cache"},"value":2000000"#);
    alice.on("n1").run(&format!("test -r {TEXTFILE}; sstage metrics")).exits(1).says("needs root");

    alice.run("sstage fetch 5 home --nodes n1; head -c 90000000 /dev/urandom >big").ok();
    let job = alice.sbatch("-N2 --stage-to-scratch=big", "until test -e go; do sleep 0.1; done");
    shows(&n1, r#"sstage_staged_bytes_total{from="peers"} [1-9][0-9]*"#);
    shows(&n1, r#"sstage_scratch_used_bytes{use="jobs"} 9[0-9]\{7\}"#);
    alice.run("touch go").ok();
    job.wait().completed();
    cluster.assert_clean();
    shows(&n1, r#"sstage_scratch_used_bytes{use="jobs"} 0"#);
    shows(&n1, r#"sstage_results_pending{state="kept"} 0"#);
}

#[test]
fn the_controller_counts_what_its_epilog_prunes() {
    let cluster =
        controller().setup(RULE).config(&format!("metrics.textfile = '{TEXTFILE}'")).start();
    let alice = cluster.alice();
    let saves = "for n in 1 2 3; do head -c 4096 /dev/urandom >run/model_step$n.pt; touch -d \"-$((9 - n)) hours\" run/*$n.pt; done";
    alice.run(&format!("mkdir run; {saves}")).ok();
    alice.run("sstage prune --dry-run --keep 1 run").ok().says("would remove 2 saves");
    alice.sbatch("--prune-checkpoints=run:1", "true").wait().completed();
    cluster.root().eventually("sstage metrics | grep -x 'sstage_pruned_bytes_total 8192'");
    cluster.root().run("sstage prune --policy").ok();
    shows(&cluster.root(), "sstage_pruned_bytes_total 8192");
}

#[test]
fn the_alerts_fire_for_nodes_in_trouble() {
    let cluster = Cluster::start();
    cluster
        .root()
        .run("promtool test rules /lab/tests/fixtures/alerts-test.yml")
        .ok()
        .says("SUCCESS");
    cluster.root().run("promtool check rules /usr/share/sstage/alerts.yml").ok().says("5 rules");
}
