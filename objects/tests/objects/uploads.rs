//! An upload in parts that does not finish is aborted.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::lab::{Lab, MIB, assert_denied};
use super::mock::{Mock, Reply, Request, hello, with_s3};
use sstage_base::message::{Problem, Result};
use sstage_files::objects::Put;
use sstage_files::objects::messages::Upload;

fn takes_parts(request: &Request) -> Reply {
    match &*request.method {
        "POST" => Reply::new(200, "<Result><UploadId>7</UploadId><ETag>1</ETag></Result>"),
        _ => hello(request),
    }
}

fn put(lab: &Lab, allow: impl FnMut(&Upload) -> Result<()>) -> Result<Put> {
    let file = lab.file(b"");
    file.set_len(17 * MIB as u64).unwrap();
    lab.open("s3://b")?.put("k", (file, None), false, allow)
}

fn count(mock: &Mock, method: &str) -> usize {
    let is_it =
        |request: &&Request| request.method == method && request.target.contains("uploadId=7");
    mock.seen().iter().filter(is_it).count()
}

#[track_caller]
fn assert_aborted(mock: &Mock) {
    let began = Instant::now();
    while count(mock, "DELETE") == 0 {
        assert!(began.elapsed() < Duration::from_secs(120), "{:?}", mock.seen());
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(count(mock, "POST"), 0);
}

#[test]
fn a_part_and_a_completion_that_fail_once_are_sent_again() {
    let (lab, mock) = with_s3(|request| match request.number {
        1 => Reply::error(503, "SlowDown"),
        5 => Reply::error(200, "InternalError"),
        _ => takes_parts(request),
    });
    assert_eq!(put(&lab, |_| Ok(())), Ok(Put::Done));
    assert_eq!(["PUT", "POST", "DELETE"].map(|method| count(&mock, method)), [4, 2, 0]);
}

#[test]
fn a_refused_part_aborts_it() {
    let (lab, mock) = with_s3(|request| match request.target.contains("partNumber=2") {
        true => Reply::error(403, "AccessDenied"),
        false => takes_parts(request),
    });
    assert_denied(put(&lab, |_| Ok(())), &["cannot write s3://b/k"]);
    assert_aborted(&mock);
}

#[test]
fn a_file_that_changes_after_its_last_part_aborts_it() {
    let (lab, mock) = with_s3(takes_parts);
    let change = |question: &Upload| {
        matches!(question, Upload::Complete).then(|| lab.write("upload", "other"));
        Ok(())
    };
    assert_eq!(put(&lab, change), Ok(Put::Changed));
    assert_aborted(&mock);
}

#[test]
fn a_caller_that_leaves_aborts_it() {
    let (lab, mock) = with_s3(takes_parts);
    assert_eq!(put(&lab, |_| Err(Problem::new("no"))), Err(Problem::new("no")));
    assert_aborted(&mock);
}

/// The one program that has this lab's home.
fn program_of(lab: &Lab) -> Pid {
    let home = format!("HOME={}\0", lab.path("x").parent().unwrap().display());
    let is_it = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/environ"))
            .is_ok_and(|text| text.contains(&home))
    };
    let names = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    Pid::from_raw(names.filter_map(|name| name.to_str()?.parse().ok()).find(is_it).unwrap())
}

#[test]
fn sigterm_aborts_it() {
    let (lab, mock) = with_s3(takes_parts);
    let terminate = |question: &Upload| {
        if matches!(question, Upload::Complete) {
            kill(program_of(&lab), Signal::SIGTERM).unwrap();
            assert_aborted(&mock);
        }
        Ok(())
    };
    assert!(put(&lab, terminate).is_err());
    assert_aborted(&mock);
}
