//! Nodes that write, look and end in any order, and whose tasks and disks may go at any moment.

use std::fs;
use std::time::SystemTime;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::stage_out::RunInfo;
use sstage_base::JobId;
use sstage_base::stored::Bytes;
use sstage_site::request::{Fields, JobOption, Place, Request};
use sstage_slurm::JobInfo;
use sstage_sys::{Owner, Unprivileged};

struct Run {
    top: tempfile::TempDir,
    nodes: usize,
    began: SystemTime,
    /// How many saves each node has written its shard of.
    written: Vec<usize>,
    marked: usize,
}

impl Run {
    fn new(nodes: usize) -> Self {
        let (top, began) =
            (tempfile::tempdir().unwrap(), SystemTime::now() - Duration::from_secs(1));
        let run = Self { top, nodes, began, written: vec![0; nodes], marked: 0 };
        (0..nodes).for_each(|rank| fs::create_dir_all(run.source(rank)).unwrap());
        run
    }

    fn source(&self, rank: usize) -> PathBuf {
        self.top.path().join(format!("n{rank}/ckpt"))
    }

    fn dest(&self) -> PathBuf {
        self.top.path().join("run")
    }

    /// A node writes its next shard. Rank 0 then marks each save that all have written, as a
    /// framework does after a barrier. The marker names no shard, so only the nodes' words protect it.
    fn write(&mut self, rank: usize) {
        self.written[rank] += 1;
        let save = self.source(rank).join(format!("step_{}", self.written[rank]));
        fs::create_dir_all(&save).unwrap();
        fs::write(save.join(format!("__{rank}_0.distcp")), "weights").unwrap();
        while self.written.iter().all(|written| *written > self.marked) {
            self.marked += 1;
            let name = format!("step_{}", self.marked);
            fs::write(self.source(0).join(&name).join(".metadata"), "index").unwrap();
            fs::write(self.source(0).join("latest"), name).unwrap();
        }
    }

    fn copy(&self, rank: usize, restarts: u32, caller: Caller) {
        let given = [(JobOption::StageOut, "ckpt:run:merge+live".into())];
        let request =
            Request::from_options(&given, &Place { work_dir: self.top.path().into(), home: None });
        let node = Bytes::from(&format!("n{rank}"));
        let fields = Fields { job: JobId(7), user: "u".into(), node: node.0.clone(), names: None };
        let nodes = format!("n[0-{}]", self.nodes - 1);
        let job = JobInfo {
            id: JobId(7),
            restarts,
            node,
            several_nodes: true,
            nodes,
            ..JobInfo::default()
        };
        let mut config = Config::default();
        config.tmp.sweep.clear();
        config.scratch.live_interval.0 = Duration::ZERO;
        let all = CopyOut {
            config,
            run: RunInfo::new(job, self.began),
            outputs: request.unwrap().outputs(&fields, true).unwrap(),
            scratch: Some(Bytes::from(tree::parent(&self.source(rank)))),
            caller,
        };
        let as_self =
            Unprivileged::already().unwrap_or_else(|| Owner::alone(0, 0).assume().unwrap());
        let context = WorkerContext::unsupervised(as_self);
        if caller == Caller::Live {
            let report = Look { all, is_due: true }.at_all_entries(&context, &|| true);
            return assert_eq!(report.failures, []);
        }
        let entry = Entry::find(0, &all.outputs[0], all.scratch());
        finish(&entry, &all, &context, &|| true, &mut Vec::new()).unwrap();
    }

    /// Every save at DEST is whole, and `latest` names one. Returns how many there are.
    fn saves_at_dest(&self) -> usize {
        let mut saves = tree::names(&self.dest()).unwrap();
        saves.retain(|name| name.to_string_lossy().starts_with("step_"));
        for save in &saves {
            let files = tree::names(&self.dest().join(save)).unwrap();
            assert_eq!(files.len(), self.nodes + 1, "{save:?} has {files:?}");
        }
        if let Ok(latest) = fs::read_to_string(self.dest().join("latest")) {
            assert!(saves.contains(&latest.into()));
        }
        saves.len()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn dest_only_ever_holds_whole_saves_and_in_the_end_all_of_them(
        nodes in 1..5usize,
        events in vec((0..4usize, any::<bool>()), 0..30),
        dead in prop::option::of(0..4usize),
    ) {
        let mut run = Run::new(nodes);
        for (rank, writes) in events {
            match writes {
                true => run.write(rank % nodes),
                false => run.copy(rank % nodes, 0, Caller::Live),
            }
            run.saves_at_dest();
        }
        let dead = dead.map(|rank| rank % nodes);
        for rank in (0..nodes).filter(|rank| Some(*rank) != dead) {
            run.copy(rank, 0, Caller::Epilog(Duration::ZERO));
            run.saves_at_dest();
        }
        if dead.is_some() {
            (0..nodes).for_each(|rank| tree::remove(&run.source(rank)).unwrap());
            (0..nodes).for_each(|rank| run.copy(rank, 1, Caller::Epilog(Duration::ZERO)));
            run.saves_at_dest();
        } else {
            prop_assert_eq!(run.saves_at_dest(), run.marked);
            let latest = fs::read_to_string(run.dest().join("latest")).ok();
            prop_assert_eq!(latest, (run.marked > 0).then(|| format!("step_{}", run.marked)));
            let unfinished = tree::names(&run.top.path().join("run.unfinished/7.0")).unwrap();
            prop_assert_eq!(unfinished.len(), run.written.iter().max().unwrap() - run.marked);
        }
        let names = tree::names(run.top.path()).unwrap();
        prop_assert!(!names.iter().any(|name| name.to_string_lossy().starts_with('.')), "{:?}", names);
    }
}

#[test]
fn a_save_that_a_dead_node_was_moving_arrives_with_the_next_run() {
    let mut run = Run::new(1);
    run.write(0);
    run.copy(0, 0, Caller::Live);
    // As it stands between the two renames that replace a save.
    let base = run_dir::base(&Volume::Files, &run.dest());
    let own = base.join(&tree::names(&base).unwrap()[0]);
    fs::rename(run.dest().join("step_1"), own.join("old")).unwrap();
    fs::create_dir_all(own.join("tree/step_1")).unwrap();
    fs::write(own.join("tree/step_1/.metadata"), "new index").unwrap();
    let name = Bytes::from("step_1");
    let (members, series) = ([name.clone()].into(), String::new());
    let moving = Some(messages::Save { name, members, is_directory: true, series, number: (0, 1) });
    Volume::Files
        .write(&own.join("progress"), &messages::Progress { moving, ..Default::default() }, "n0")
        .unwrap();
    fs::write(own.join("turn"), "n9").unwrap();

    tree::remove(&run.source(0)).unwrap();
    run.copy(0, 1, Caller::Epilog(Duration::ZERO));
    assert_eq!(run.saves_at_dest(), 1);
    assert_eq!(fs::read_to_string(run.dest().join("step_1/.metadata")).unwrap(), "new index");
}
