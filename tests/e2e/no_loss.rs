//! The law of `--stage-out`: every byte that a job wrote under a SRC is at DEST, or lies where the
//! job's log says.

use std::collections::BTreeMap;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::cluster::{Cluster, Ended, NODES};

/// Few names, so that they clash often. `in` and `a` may be staged first.
const FILES: [&str; 9] =
    ["a/log", "a/d/x", "b/log", "b/d", "in/log", "in/old", "m.pt", "n.pt", "log"];
const SOURCES: [&str; 10] = ["a", "a/", "b", "in", "m.pt", "log", "*.pt", "*/log", ".", "typo"];
/// `set` is also what is staged, `file` is one, `shut` is read-only, and the rest are missing.
const DESTS: [&str; 9] =
    ["set", "set/", "new", "new/", "new/d", "deep/er/", "file", "shut/x", "by-%N"];
const STAGED: [&str; 4] = ["set:in", "set:a", "set/log:b/", "set:cached:cache"];
const PREPARE: &str = "mkdir -p set shut; echo old | tee set/{log,old} file; chmod 555 shut";

#[derive(Debug)]
struct Plan {
    staged: Vec<&'static str>,
    /// SRC, DEST, and whether to merge.
    entries: Vec<(&'static str, &'static str, bool)>,
    /// For each node, the files that it writes, and whether the others would write the same there.
    writes: Vec<BTreeMap<&'static str, bool>>,
}

fn plans() -> impl Strategy<Value = Plan> {
    let entry = (select(&SOURCES[..]), select(&DESTS[..]), any::<bool>());
    let writes = btree_map(select(&FILES[..]), prop::bool::weighted(0.2), 0..9);
    (prop::sample::subsequence(&STAGED[..], 0..3), vec(entry, 1..4), vec(writes, 1..=NODES.len()))
        .prop_map(|(staged, entries, writes)| Plan { staged, entries, writes })
}

impl Plan {
    fn options(&self) -> String {
        let staged = self.staged.iter().map(|entry| format!(" --stage-to-scratch={entry}"));
        let entries = self.entries.iter().map(|(source, dest, merge)| {
            format!(" --stage-out='{source}:{dest}{}'", if *merge { ":merge" } else { "" })
        });
        let options: String = staged.chain(entries).collect();
        format!("-N{} --storage-checks=off{options}", self.writes.len())
    }

    /// Rank, path and content.
    fn files(&self) -> impl Iterator<Item = (usize, &str, String)> {
        self.writes.iter().enumerate().flat_map(|(rank, files)| {
            files.iter().map(move |(path, is_equal)| {
                (
                    rank,
                    *path,
                    if *is_equal { format!("all:{path}") } else { format!("{rank}:{path}") },
                )
            })
        })
    }

    fn script(&self) -> String {
        let write = |(rank, path, content)| {
            format!(
                "[ $SLURM_NODEID != {rank} ] || {{ mkdir -p $(dirname {path}); echo {content} >{path}; }}\n"
            )
        };
        format!("srun bash -ec 'cd $SSTAGE_DIR\n{}'", self.files().map(write).collect::<String>())
    }

    fn is_result(&self, path: &str) -> bool {
        self.entries.iter().any(|(source, ..)| match *source {
            "." => true,
            glob if glob.starts_with('*') => path.ends_with(&glob[1..]),
            plain => std::path::Path::new(path).starts_with(plain),
        })
    }
}

/// The contents of the files at DEST and of those in the places that the log names.
fn found(cluster: &Cluster, dir: &str, job: &Ended) -> Vec<String> {
    let read = |host: &str, place: &str| {
        let all = cluster.alice().on(host).run(&format!("grep -r '' {place} || true")).stdout;
        let split =
            |line: &str| line.split_once(':').map(|(path, text)| (path.into(), text.into()));
        all.lines().filter_map(split).collect::<Vec<(String, String)>>()
    };
    let is_told = |path: &str| match path.split_once(".conflicts/") {
        Some((dest, _)) if job.output.contains("lost the name in the same way") => {
            job.output.contains(dest)
        }
        _ => !path.contains(".conflict") || job.output.contains(path),
    };
    let mut files = read("ctl", dir);
    files.retain(|(path, _)| is_told(path) && !path.contains("/.sstage"));
    let kept = format!("/scratch/.sstage/kept/{}.0", job.id);
    for node in
        NODES.iter().filter(|node| job.output.contains(&format!("stay on {node} in {kept}")))
    {
        files.extend(read(node, &kept));
    }
    files.into_iter().map(|(_, content)| content).collect()
}

/// For a longer run by hand.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn every_byte_is_at_dest_or_where_the_log_says() {
    let rng_seed = RngSeed::Fixed(setting("SSTAGE_TEST_SEED", 1));
    let mut runner = TestRunner::new(Config { rng_seed, ..Config::default() });
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let submit = |number| {
        let (plan, dir) =
            (plans().new_tree(&mut runner).unwrap().current(), format!("/pfs/alice/{number}"));
        alice.run(&format!("mkdir {dir}; cd {dir}; {PREPARE}")).ok();
        (alice.sbatch(&format!("-D {dir} {}", plan.options()), &plan.script()), plan, dir)
    };
    let jobs: Vec<_> = (0..setting("SSTAGE_TEST_JOBS", 40)).map(submit).collect();
    let (mut results, mut kept, mut clashes) = (0, 0, 0);
    for (job, plan, dir) in jobs {
        let job = job.wait().completed();
        let found = found(&cluster, &dir, &job);
        for (_, _, content) in plan.files().filter(|(_, path, _)| plan.is_result(path)) {
            assert!(
                found.contains(&content),
                "{content} is lost\n{}\n{plan:?}\n{job}",
                plan.options()
            );
            results += 1;
        }
        kept += usize::from(job.output.contains("the results stay"));
        clashes += usize::from(job.output.contains(".conflicts/"));
    }
    println!("{results} results; {kept} jobs had some kept, and {clashes} had a clash");
    assert!(results > 0 && kept > 0 && clashes > 0);
    cluster.assert_no_drain();
}

#[test]
fn a_training_run_that_is_requeued_halfway_ends_with_its_newest_checkpoint_at_home() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let train = "python3 /lab/tests/fixtures/fit_line.py";
    alice.run(&format!("mkdir straight; {train} straight --steps 200")).ok();
    let submit = |number: &u64| {
        alice.run(&format!("mkdir -p runs/{number}; {train} runs/{number} --steps 10")).ok();
        let options =
            format!("-N2 --stage-to-scratch=runs/{number}:out --stage-out=out:runs/{number}:merge");
        alice.sbatch(&options, &format!("srun {train} $SSTAGE_DIR/out --steps 200 --wait-at 100"))
    };
    let runs: Vec<u64> = (0..setting("SSTAGE_TEST_RUNS", 4)).collect();
    for together in runs.chunks(2) {
        let jobs: Vec<_> = together.iter().map(submit).collect();
        jobs.iter().for_each(|job| _ = job.wait_for("waiting at step 100").requeue());
        for (job, number) in jobs.iter().zip(together) {
            let job = job.wait().completed().says("rank 0 resumes at step 100");
            job.says("rank 1 resumes at step 100")
                .never_says("sstage: warning")
                .never_says("sstage: error");
            alice.run(&format!("cmp straight/last.json runs/{number}/last.json")).ok();
        }
    }
    cluster.assert_clean();
    alice.run("ls -A runs").never_says("conflicts").never_says(".sstage");
}
