//! A job's life on a node, in a temporary directory. These need neither root nor Slurm.

use super::*;
use sstage_site::config::Config;
use sstage_slurm::JobInfo;

fn node() -> (tempfile::TempDir, Node) {
    let dir = tempfile::tempdir().unwrap();
    let state = Dir::open(dir.path()).unwrap();
    (dir, Node { state, config: Config::default(), config_fault: None })
}

fn info(id: u32, restarts: u32) -> JobInfo {
    JobInfo {
        id: sstage_base::JobId(id),
        restarts,
        uid: 7,
        gid: nix::unistd::getegid().as_raw(),
        ..JobInfo::default()
    }
}

#[test]
fn each_hook_knows_its_own_run_by_the_count_that_slurm_gives_it() {
    use Relation::*;
    let (_dir, node) = node();
    let record = node.new_record(info(1, 2)).unwrap();
    let seen_by =
        |hook| [0, 2, 3, 4].map(|count| record.relation_to(&info(1, count), hook).unwrap());
    assert_eq!(seen_by(AskedBy::Prolog), [ThisRun, ThisRun, EarlierRun, EarlierRun]);
    assert_eq!(seen_by(AskedBy::Task), [ThisRun; 4]);
    assert_eq!(seen_by(AskedBy::Epilog), [LaterRun, ThisRun, ThisRun, EarlierRun]);
}

#[test]
fn a_record_from_before_a_reboot_or_of_another_user_is_of_an_earlier_run() {
    let (_dir, node) = node();
    let rebooted = Record { boot: "before".into(), ..node.new_record(info(1, 0)).unwrap() };
    let anothers = node.new_record(JobInfo { uid: 8, ..info(1, 0) }).unwrap();
    for hook in [AskedBy::Prolog, AskedBy::Task, AskedBy::Epilog] {
        for record in [&rebooted, &anothers] {
            assert_eq!(record.relation_to(&info(1, 0), hook), Ok(Relation::EarlierRun));
        }
    }
}

#[test]
fn a_job_is_registered_once_and_a_users_overlapping_jobs_share_their_start() {
    let (_dir, node) = node();
    let (_, first) = node.register(&info(1, 0)).unwrap();
    assert_eq!(node.register(&info(1, 0)).unwrap().1, first);
    assert_eq!(node.register(&info(2, 0)).unwrap().1.user_busy_since, first.began);
    let (_, anothers) = node.register(&JobInfo { uid: 8, ..info(3, 0) }).unwrap();
    assert_eq!(anothers.user_busy_since, anothers.began);
}

#[test]
fn only_one_process_ends_a_job_and_one_that_dies_at_it_is_noticed() {
    let (_dir, node) = node();
    let (job, _) = node.register(&info(1, 0)).unwrap();
    let ending = job.begin_ending().unwrap().unwrap();
    assert!(job.begin_ending().unwrap().is_none() && job.is_being_ended());
    drop(ending);
    assert!(job.is_ending() && !job.is_being_ended());
}

#[test]
fn forgetting_an_earlier_run_again_spares_the_next() {
    let (_dir, node) = node();
    let (earlier, _) = node.register(&info(1, 0)).unwrap();
    node.forget(&earlier, &node.lock().unwrap()).unwrap();
    let (next, _) = node.register(&info(1, 1)).unwrap();
    node.forget(&earlier, &node.lock().unwrap()).unwrap();
    assert!(earlier.is_ending() && !next.is_ending());
    assert_eq!(node.jobs().unwrap().len(), 1);
}

#[test]
fn a_damaged_record_is_rebuilt_and_says_so() {
    let (_dir, node) = node();
    let (job, record) = node.register(&info(1, 0)).unwrap();
    job.dir.replace("job.json", "{").unwrap();
    let rebuilt = node.record_or_rebuild(&job, Some(&info(1, 0))).unwrap();
    assert!(rebuilt.rebuilt && rebuilt.scratch_root == record.scratch_root);
}

#[test]
fn a_job_is_still_ending_while_its_state_is_being_removed() {
    let (dir, node) = node();
    let (job, _) = node.register(&info(1, 0)).unwrap();
    assert!(!job.is_ending());
    std::fs::rename(dir.path().join("jobs/1"), dir.path().join("jobs/gone")).unwrap();
    assert!(job.is_ending());
    let (next_run, _) = node.register(&info(1, 1)).unwrap();
    assert!(job.is_ending() && !next_run.is_ending());
}
