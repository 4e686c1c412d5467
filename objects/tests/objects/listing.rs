//! Pages, folder markers and hostile keys.

use super::lab::{assert_fails, list, names};
use super::mock::{Reply, with_s3};

fn page(keys: &[&str], next: &str) -> Reply {
    let entry = |key: &&str| {
        format!(
            "<Contents><Key>{key}</Key><Size>0</Size><ETag>\"1\"</ETag>\
             <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        )
    };
    let (entries, is_truncated) = (keys.iter().map(entry).collect::<String>(), !next.is_empty());
    Reply::new(
        200,
        format!(
            "<ListBucketResult>{entries}<IsTruncated>{is_truncated}</IsTruncated>\
         <NextContinuationToken>{next}</NextContinuationToken></ListBucketResult>"
        ),
    )
}

#[test]
fn markers_are_told_from_empty_files_across_pages() {
    let (lab, mock) = with_s3(|request| match request.number {
        0 => page(&["d/", "d/both"], "second"),
        1 => page(&[], "third"),
        2 => page(&["d/lost"], "").cut_after(40),
        _ => page(&["d/both/", "d/empty", "d/old_$folder$", "d/sub/"], ""),
    });
    let found = names(&lab.open("s3://b").unwrap(), "d");
    assert_eq!(found, ["d/", "d/both", "d/both/", "d/empty", "d/old/", "d/sub/"]);
    let last = &mock.seen()[3].target;
    assert!(last.contains("token=third") && last.contains("prefix=d%2F"), "{last}");
}

#[test]
fn a_hostile_key_is_named() {
    for (key, words) in [
        ("d/../up", "d/../up has `.` or `..`"),
        ("d//x", "d//x has a doubled slash"),
        ("d//", "d// has a doubled slash"),
        ("/x", "/x has a leading slash"),
        ("d/a&#10;b", r"d/a\nb has a control character"),
        ("d/a&#x1b;b", r"d/a\u{1b}b has a control character"),
    ] {
        let (lab, _mock) = with_s3(move |_| page(&["d/fine", key], ""));
        assert_fails(list(&lab.open("s3://b").unwrap(), ""), &["cannot list s3://b", words]);
    }
}

#[test]
fn a_listing_that_cannot_be_finished_fails() {
    let (lab, _mock) = with_s3(|_| page(&["a"], "same"));
    assert_fails(list(&lab.open("s3://b").unwrap(), ""), &["repeats a page"]);
    let cut = "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>";
    let (lab, _mock) = with_s3(move |_| Reply::new(200, cut));
    assert_fails(list(&lab.open("s3://b").unwrap(), ""), &["cut short"]);
}
