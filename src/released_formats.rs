//! What a released sstage stored must open whole in every later one. Never edit these samples:
//! a new version of a format gets a new one.

use std::time::{Duration, SystemTime};

use serde_json::Value;

use sstage_base::stored::Format;
use sstage_node::cache::About;
use sstage_node::clean::Note;
use sstage_node::counters::{Counters, Phase};
use sstage_node::transfer::{LedgerFile, State, Status};
use sstage_site::request::Request;
use sstage_state::Record;

/// Opens a sample, and checks that nothing in it was passed over.
fn open<T: Format>(sample: &str) -> T {
    let opened = T::decode(sample.as_bytes()).unwrap();
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(parse(&opened.encode()), parse(sample));
    opened
}

#[test]
fn a_queued_jobs_request() {
    let sample = include_str!("../tests/fixtures/request-1.json");
    assert_eq!(Request::receive(sample.as_bytes()).unwrap(), open(sample));
    assert_eq!(open::<Request>(sample).stage[0].dest.as_path().to_str(), Some("set-%a"));
}

#[test]
fn a_request_that_needs_later_features() {
    let sample = include_str!("../tests/fixtures/request-2.json");
    let request = Request::receive(sample.as_bytes()).unwrap();
    assert_eq!(request, open(sample));
    assert_eq!(request.needs.len(), 3);
    assert!(request.stage[0].inside && request.out[0].inside);
}

#[test]
fn a_running_jobs_record() {
    let record: Record = open(include_str!("../tests/fixtures/job-record-1.json"));
    assert_eq!(record.scratch_path().to_str(), Some("/scratch/42"));
    assert_eq!(record.outputs[0].dest.to_str(), Some("/pfs/résultats"));
}

#[test]
fn a_copy_in_each_state() {
    let samples = include_str!("../tests/fixtures/copy-status-1.jsonl");
    let states: Vec<State> = samples.lines().map(|sample| open::<Status>(sample).state).collect();
    assert!(
        matches!(&states[..], [.., State::Ready { summary }, State::Failed { .. }] if summary.views.len() == 1)
    );
}

#[test]
fn the_ledger() {
    open::<LedgerFile>(include_str!("../tests/fixtures/ledger-1.json"));
}

#[test]
fn a_cache_entry() {
    let about: About = open(include_str!("../tests/fixtures/cache-entry-1.json"));
    assert_eq!(about.contents.unwrap().amount.files, 4);
}

#[test]
fn a_note_on_kept_results() {
    let note: Note = open(include_str!("../tests/fixtures/kept-note-1.json"));
    assert_eq!(note.until, SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000));
}

#[test]
fn a_nodes_counters() {
    let counters: Counters = open(include_str!("../tests/fixtures/counters-1.json"));
    assert_eq!(counters.failures(Phase::StageIn, "missing"), 1);
}
