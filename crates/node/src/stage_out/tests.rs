//! More nodes than a test cluster has, as threads that copy out at the same moment.

use std::fs;
use std::path::PathBuf;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use sstage_site::request::{Fields, JobOption, Place, Request};
use sstage_sys::{Owner, Unprivileged};

const NAMES: [&str; 4] = ["a", "b", "d/a", "d/b"];

/// What each node writes under each name, if anything. Equal numbers are equal bytes.
type Writes = Vec<Vec<Option<u8>>>;

fn copy_out(top: &Path, rank: usize, writes: &Writes, began: SystemTime) -> Outcomes {
    let (node, scratch) = (format!("n{rank}"), top.join(format!("scratch{rank}")));
    fs::create_dir(&scratch).unwrap();
    for (name, content) in NAMES.iter().zip(&writes[rank]) {
        if let Some(content) = content {
            let file = scratch.join("out").join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, [*content]).unwrap();
        }
    }
    let given = [(JobOption::StageOut, "out:home/run:merge".into())];
    let request = Request::from_options(&given, &Place { work_dir: top.into(), home: None });
    let fields = Fields {
        job: sstage_base::JobId(7),
        user: "u".into(),
        node: node.clone().into(),
        names: None,
    };
    let outputs = request.unwrap().outputs(&fields, true).unwrap();
    let nodes = format!("n[0-{}]", writes.len() - 1);
    let job = JobInfo {
        id: sstage_base::JobId(7),
        node: Bytes::from(&node),
        several_nodes: true,
        nodes,
        ..JobInfo::default()
    };
    let run = RunInfo::new(job, began);
    let mut config = Config::default();
    config.tmp.sweep.clear();
    let caller = Caller::Epilog(Duration::from_secs(60));
    let as_self = Unprivileged::already().unwrap_or_else(|| Owner::alone(0, 0).assume().unwrap());
    let context = WorkerContext::unsupervised(as_self);
    CopyOut { config, run, outputs, scratch: Some((&scratch).into()), caller }
        .copy_all(&context, &|| true)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_lowest_rank_keeps_a_name_and_no_other_content_is_lost(
        writes in vec(vec(prop::option::of(0..4u8), NAMES.len()), 2..9),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let (top, began, writes) = (dir.path(), SystemTime::now() - Duration::from_secs(1), &writes);
        let reports: Vec<Outcomes> = std::thread::scope(|threads| {
            let start = |rank| threads.spawn(move || copy_out(top, rank, writes, began));
            let nodes: Vec<_> = (0..writes.len()).rev().map(start).collect();
            nodes.into_iter().map(|node| node.join().unwrap()).collect()
        });
        let told: String = reports.iter().flat_map(|report| &report.warnings).map(|warning| &*warning.cause).collect();
        let read = |path: &Path| fs::read(path).ok().map(|content| content[0]);
        for (index, name) in NAMES.iter().enumerate() {
            let written: Vec<u8> = writes.iter().filter_map(|node| node[index]).collect();
            prop_assert_eq!(read(&top.join("home/run").join(name)), written.first().copied());
            let aside = |rank| top.join(format!("home/run.conflicts/7/n{rank}/{name}"));
            let aside: Vec<PathBuf> = (0..writes.len()).map(aside).collect();
            for content in written.iter().filter(|content| **content != written[0]) {
                let is_told = |path: &PathBuf| told.contains(path.to_str().unwrap());
                prop_assert!(aside.iter().any(|path| read(path) == Some(*content) && is_told(path)));
            }
        }
        let is_anywhere = writes.iter().flatten().any(Option::is_some);
        for outcome in reports.iter().flat_map(|report| &report.outcomes) {
            let is_home = matches!(outcome, Outcome::Copied(_) | Outcome::Elsewhere);
            prop_assert_eq!(is_home, is_anywhere, "{:?}", outcome);
        }
        for entry in fs::read_dir(top.join("home")).unwrap() {
            prop_assert!(!entry.unwrap().file_name().to_string_lossy().starts_with('.'));
        }
    }
}
