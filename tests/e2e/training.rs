//! examples/train, as it stands, through requeues and node deaths.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::cluster::{Cluster, Job, eventually};

const SCRIPT: &str = include_str!("../../examples/train/job.sbatch");
const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
const SAVE_EVERY: u32 = 10;

/// The job's DEST, as the server holds it.
const DEST: &str = "/pfs/server/clusters";

#[derive(Clone, Copy, Debug)]
enum Fault {
    Requeue,
    Death(&'static str),
}

/// What a run has done before its fault comes, a random time later.
#[derive(Clone, Copy, Debug)]
enum After {
    /// It may still be staging, or the program may be loading.
    Allocation,
    FirstSave,
    FirstSaveAtHome,
}

/// The mix is fixed, so that any seed tries each kind of fault and loses the batch host.
fn faults() -> impl Strategy<Value = Vec<(Fault, After, u64)>> {
    let kinds = proptest::collection::vec(select(&NODES[..]), 2).prop_map(|more| {
        let deaths = NODES.into_iter().chain(more).map(Fault::Death);
        deaths.chain([Fault::Requeue; 4]).collect::<Vec<_>>()
    });
    let moments =
        [&[After::Allocation; 2][..], &[After::FirstSave; 2], &[After::FirstSaveAtHome; 6]];
    let delays = proptest::collection::vec(0..1000u64, 10);
    (kinds.prop_shuffle(), Just(moments.concat()).prop_shuffle(), delays).prop_map(
        |(kinds, moments, delays)| (0..10).map(|i| (kinds[i], moments[i], delays[i])).collect(),
    )
}

/// The step that `latest` names at DEST, or 0.
fn latest(cluster: &Cluster) -> u32 {
    let name = cluster.root().run(&format!("cat {DEST}/latest || echo step_0")).stdout;
    name.trim().strip_prefix("step_").and_then(|step| step.parse().ok()).expect(&name)
}

/// Every save at DEST has its marker and all shards, and so has the one that `latest` names.
#[track_caller]
fn assert_saves_are_whole(cluster: &Cluster) {
    let script = r#"
import json, pathlib, sys
dest = pathlib.Path(sys.argv[1])
named = [dest / latest.read_text() for latest in dest.glob("latest")]
for save in [*dest.glob("step_*"), *named]:
    assert json.loads((save / "_CHECKPOINT_METADATA").read_text()) == {"ranks": 4}
    for rank in range(4):
        shard = json.loads((save / f"rank-{rank}.json").read_text())
        assert save.name == f"step_{shard['step']}", save
"#;
    let check = format!("python3 - {DEST} <<'END' || ! ls -lAR {DEST}\n{script}END");
    cluster.root().run(&check).ok();
}

/// The job adds to one log, run after run.
fn output_of_run(job: &Job, run: usize) -> Option<String> {
    job.output().split_once(&format!("run {run} starts at ")).map(|(_, rest)| rest.into())
}

#[test]
fn ten_requeues_and_node_deaths_leave_the_weights_of_an_undisturbed_run() {
    let seed = std::env::var("SSTAGE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut runner =
        TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    let faults = faults().new_tree(&mut runner).unwrap().current();
    let cluster = Cluster::builder()
        .nodes(NODES.len())
        .config("scratch.live_interval = '1s'")
        .slurm_conf("EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld\nJobFileAppend=1")
        .setup("install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage")
        .setup("install -d -o alice /pfs/server")
        .start();
    // DEST is slow, so that faults meet copies under way.
    let _daemon = cluster.mount_slowfs("/pfs/server", "/pfs/runs", "writable,delay_us=1000");
    let alice = cluster.alice();
    alice.write("train.py", include_str!("../../examples/train/train.py"));
    alice.write("job.sbatch", SCRIPT);
    let train = |steps: u32, pause: &str| {
        alice.write(
            "options",
            &format!("--save-every={SAVE_EVERY}\n--steps={steps}\n--pause={pause}"),
        );
    };
    let submit = |command: &str| alice.job(alice.run(command).ok().stdout.trim().parse().unwrap());

    // However slowly the faults come, the job cannot end before the last of them.
    train(u32::MAX, "0.06");
    let job = submit("sbatch --parsable job.sbatch @options");
    let mut at_home = 0;
    for (run, &(fault, after, delay)) in faults.iter().enumerate() {
        println!("run {run}, from step {at_home}: {fault:?}, {delay} ms after {after:?}");
        job.wait_until_running();
        match after {
            After::Allocation => {}
            After::FirstSave => eventually("the run has saved", || {
                output_of_run(&job, run).is_some_and(|output| output.contains("saved step"))
            }),
            After::FirstSaveAtHome => eventually("a save is home", || latest(&cluster) > at_home),
        }
        std::thread::sleep(Duration::from_millis(delay));
        let before = latest(&cluster);
        match fault {
            Fault::Requeue => _ = alice.run(&format!("scontrol requeue {}", job.id)).ok(),
            Fault::Death(node) => cluster.kill_node(node),
        }
        eventually("the epilogs have run", || job.state() == "PENDING");

        assert_saves_are_whole(&cluster);
        if let Some(output) = output_of_run(&job, run) {
            assert!(output.starts_with(&format!("step {at_home}\n")), "it started at {output}");
        }
        at_home = latest(&cluster);
        assert!(at_home >= before, "latest went back from step {before} to {at_home}");
        if run + 1 == faults.len() {
            train(at_home + 4 * SAVE_EVERY, "0");
        }
        job.start_again();
        if let Fault::Death(node) = fault {
            cluster.boot_node(node);
        }
    }
    job.wait().completed().says(&format!("run {} starts at step {at_home}\n", faults.len()));
    assert_saves_are_whole(&cluster);

    let last = at_home + 4 * SAVE_EVERY;
    alice.run("srun -N4 python3 train.py --save undisturbed @options").ok();
    alice.run(&format!("diff -r undisturbed/step_{last} {DEST}/step_{last}")).ok();
    assert_eq!(latest(&cluster), last);
    alice.eventually(&format!("ls {DEST}; test $(ls {DEST} | grep -c step_) = 3"));
    cluster.wait_idle();
    cluster.assert_no_drain();
}
