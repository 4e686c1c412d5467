//! A job that names many files one by one.

use crate::cluster::Cluster;
use crate::slow::Slow;

const FILES: &str = "for n in {1..300}; do echo $n >$n; done";

#[test]
fn three_hundred_files_take_no_more_processes_than_one() {
    let cluster = Cluster::start();
    cluster.alice().run(&format!("mkdir data; cd data; {FILES}")).ok();
    let workers_for = |job: u32, files: u32| {
        let entry = |n| format!(r#"{{"source":"/pfs/alice/data/{n}","dest":"data/{n}"}}"#);
        let entries = (1..=files).map(entry).collect::<Vec<_>>().join(",");
        let script = format!(
            r#"export SPANK_SSTAGE_REQUEST='{{"version":1,"stage":[{entries}]}}'
            export SLURM_JOB_ID={job} SLURM_JOB_UID=2001 SLURM_JOB_GID=2001
            strace -f -s 200 -e trace=execve -o /run/trace /usr/libexec/sstage/prolog
            test $(ls /scratch/{job}/data | wc -l) = {files}
            grep -c 'Worker<sstage_.*stage::' /run/trace"#
        );
        cluster.node(&format!("n{job}")).run(&script).ok().stdout
    };
    assert_eq!(workers_for(1, 300), workers_for(2, 1));
    cluster.node("n1").run("diff -r /pfs/alice/data /scratch/1/data").ok();
}

#[test]
fn they_are_read_side_by_side_within_max_requests_and_counted_once() {
    let config = "[[volume]]\npath = \"/slow\"\nkind = \"pfs\"\nmax_requests = 6";
    let cluster = Cluster::builder().config(config).start();
    let slow = Slow::mount(&cluster, "for n in {10..49}; do echo $n >$n; done", "delay_us=2000");
    let entries: Vec<_> = (10..50).map(|n| format!("/slow/{n}")).collect();
    let options = format!("-w n1 --storage-checks=off --stage-to-scratch={}", entries.join(","));
    let job = cluster.alice().sbatch(&options, "diff -r -x .tmp data $SSTAGE_DIR");
    job.wait().completed().says("staged 40 files, 120 B");
    let peak = slow.counter("peak_in_flight");
    assert!((2..=6).contains(&peak), "{peak} requests were in flight");
    cluster.node("n1").eventually("sstage metrics | grep '\"source\"} 120$'");
    cluster.assert_clean();
}

#[test]
fn each_keeps_its_own_flags_and_the_first_that_fails_is_named() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice
        .run("mkdir -p data/dir; cd data; for name in a b dir/c x y; do echo $name >$name; done")
        .ok();
    alice.run("chmod 0 data/x data/y").ok();
    let stage = |entries: &str, script: &str| {
        alice.sbatch(&format!("--storage-checks=off --stage-to-scratch={entries}"), script).wait()
    };
    stage(
        "data/a,data/gone::optional,data/b:in/,data/a:again,data/dir",
        "cd $SSTAGE_DIR; cat a in/b again dir/c",
    )
    .completed()
    .says("data/gone, which is optional")
    .says("a\nb\na\ndir/c");
    stage("data/a,data/gone,data/lost", "true").failed().says("data/gone").never_says("data/lost");
    stage("data/a,data/x,data/y", "true").failed().says("data/x").never_says("data/y");
    cluster.assert_clean();
}
