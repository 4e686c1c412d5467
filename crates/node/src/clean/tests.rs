//! Clean-up and the cache on a node that is a temporary directory. These need neither root nor Slurm.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use super::results::Unfinished;
use super::*;
use crate::Scratch;
use crate::cache::{About, Cache, Contents, Fingerprint, Key};
use crate::stage_out::RunInfo;
use sstage_base::amount::Space;
use sstage_base::message::Problem;
use sstage_site::config::Config;
use sstage_site::request::{Item, ScratchPath};
use sstage_slurm::JobInfo;
use sstage_state::{Dir, Job, Node, Record};
use sstage_sys::Owner;

struct Fixture {
    dir: tempfile::TempDir,
    node: Node,
    scratch: Scratch,
}

impl Fixture {
    fn new(config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let text = format!("slurm_bin = {:?}\n{config}", dir.path());
        let config = Config::parse(&text, "test".as_ref()).unwrap();
        let make = |name| Dir::open(dir.path()).unwrap().ensure(name, 0o755).unwrap();
        let node = Node { state: make("state"), config, config_fault: None };
        Self { scratch: Scratch::at(make("scratch")), node, dir }
    }

    fn owner() -> Owner {
        Owner::alone(nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw())
    }

    fn job(&self, id: u32) -> (Job, Record) {
        let Owner { uid, gid, .. } = Self::owner();
        self.node
            .register(&JobInfo { id: sstage_base::JobId(id), uid, gid, ..JobInfo::default() })
            .unwrap()
    }

    fn squeue(&self, script: &str) {
        let path = self.dir.path().join("squeue");
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Why each leftover may go, and how many jobs could not be judged.
    fn leftovers(&self) -> (Vec<&'static str>, usize) {
        let (found, doubts) = find(&self.node, Some(&self.scratch), Asking::AtOnce).unwrap();
        (found.iter().map(|leftover| leftover.why()).collect(), doubts.len())
    }

    fn keep_results(&self, id: u32) -> Kept {
        let (job, record) = self.job(id);
        self.scratch.root.ensure(&id.to_string(), 0o700).unwrap();
        self.node.forget(&job, &self.node.lock().unwrap()).unwrap();
        let unfinished = Unfinished::all(&[], Problem::new("DEST is full"));
        Kept::keep(&self.node, &self.scratch, &RunInfo::of(&record, None), unfinished).unwrap()
    }

    /// Caches a source of 600 bytes for `job`.
    fn fill_cache(&self, source: &str, job: &Job) -> Key {
        let (owner, dest) = (Self::owner(), ScratchPath::new("set".as_ref()).unwrap());
        let item = Item::new(source.into(), dest);
        let key = Key::new(&owner, None, false, source.as_ref(), &item, false);
        let (cache, space) =
            (Cache::open(&self.node, &self.scratch).unwrap(), Space { bytes: 600, inodes: 1 });
        let _fill_lock = cache.try_fill_lock(&key, job).unwrap().unwrap();
        let about = About::unfinished(source.as_ref(), &owner, false, space).unwrap();
        let mut version = cache.begin(&key, about, &owner).unwrap();
        assert!(cache.take(&key, Fingerprint::default(), job).unwrap().is_none());
        let contents = Contents {
            fingerprint: Fingerprint::default(),
            amount: Default::default(),
            space,
            warnings: Vec::new(),
        };
        cache.finish(&mut version, contents, job).unwrap();
        key
    }
}

/// No real job on the machine that runs the tests has this id.
const JOB: u32 = 4_000_000_000;

#[test]
fn a_job_with_no_process_is_left_over_only_once_the_controller_says_so() {
    let fixture = Fixture::new("");
    fixture.job(JOB);
    fixture.squeue("echo cannot reach the controller >&2; exit 1");
    assert_eq!(fixture.leftovers(), (vec![], 1));
    fixture.squeue("echo Invalid job id specified >&2; exit 1");
    assert_eq!(fixture.leftovers(), (vec!["it ended without an epilog"], 0));
}

#[test]
fn a_job_whose_epilog_died_is_left_over_and_one_that_is_being_ended_is_not() {
    let fixture = Fixture::new("");
    let ending = fixture.job(JOB).0.begin_ending().unwrap();
    assert_eq!(fixture.leftovers(), (vec![], 0));
    drop(ending);
    // Another test's child may hold the lock for the moment between its fork and its exec.
    while fixture.job(JOB).0.is_being_ended() {}
    assert_eq!(fixture.leftovers(), (vec!["its epilog did not finish"], 0));
}

#[test]
fn a_node_that_lost_its_state_finds_its_jobs_again_in_scratch() {
    let fixture = Fixture::new("");
    let (job, record) = fixture.job(JOB);
    fixture.scratch.back_up(&Record { boot: "before".into(), ..record });
    fixture.node.forget(&job, &fixture.node.lock().unwrap()).unwrap();
    assert_eq!(fixture.leftovers(), (vec!["the node has rebooted since"], 0));
}

#[test]
fn kept_results_stay_until_their_time_is_up_or_they_are_fetched() {
    let fixture = Fixture::new("");
    let [first, second] = [(); 2].map(|()| fixture.keep_results(7));
    assert_eq!([&first.name, &second.name], ["7.0", "7.1"]);
    assert_eq!(fixture.leftovers(), (vec![], 0));
    fs::write(first.path.join(first.fetched_mark()), "").unwrap();
    assert_eq!(fixture.leftovers(), (vec!["its owner has fetched it"], 0));
    let until = second.note.until - Duration::from_secs(4 * 24 * 3600);
    assert!(!second.has_expired());
    assert!(Kept { note: Note { until, ..second.note.clone() }, ..second }.has_expired());
}

#[test]
fn the_cache_gives_up_only_what_no_job_uses_and_only_down_to_its_limit() {
    let fixture = Fixture::new("cache.max_size = '1K'");
    let [first, second] = [1, 2].map(|id| fixture.job(id).0);
    let keys =
        [("/a", &first), ("/b", &second)].map(|(source, job)| fixture.fill_cache(source, job));
    let cache = Cache::open(&fixture.node, &fixture.scratch).unwrap();
    cache.trim().unwrap();
    assert_eq!(cache.versions().unwrap().len(), 2);
    fixture.node.forget(&second, &fixture.node.lock().unwrap()).unwrap();
    cache.trim().unwrap();
    let is_served = |key| cache.take(&key, Fingerprint::default(), &first).unwrap().is_some();
    assert_eq!(keys.map(is_served), [true, false]);
}

#[test]
fn a_scratch_with_kept_results_or_another_jobs_record_needs_the_collector() {
    let (fixture, own) = (Fixture::new(""), sstage_base::JobId(1));
    fixture.scratch.back_up(&fixture.job(1).1);
    assert_eq!(fixture.scratch.holds_only(own), Ok(true));
    assert_eq!(fixture.scratch.holds_only(sstage_base::JobId(2)), Ok(false));
    fixture.keep_results(7);
    assert_eq!(fixture.scratch.holds_only(own), Ok(false));
}
