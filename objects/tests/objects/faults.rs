//! Stores that throttle, break off, change or are elsewhere.

use super::lab::{Lab, MIB, assert_fails, list, pattern, read};
use super::mock::{Reply, hello, with_s3};

#[test]
fn throttling_and_passing_errors_are_tried_again() {
    let (lab, mock) = with_s3(|request| match request.number {
        0 => Reply::error(503, "SlowDown"),
        1 => Reply::new(429, "").with("Retry-After", "0"),
        2 | 4 => Reply::error(500, "InternalError"),
        5 => Reply::error(400, "RequestTimeout"),
        _ => hello(request),
    });
    let store = lab.open("s3://b").unwrap();
    assert_eq!(store.bytes("k").unwrap().unwrap(), b"hello");
    assert!(store.put_bytes("k", b"new", false).unwrap());
    assert_eq!(mock.seen().len(), 7);
}

#[test]
fn a_read_goes_on_from_where_it_broke_however_often() {
    let (lab, mock) =
        with_s3(|request| Reply::object(request, &pattern(3 * MIB), "1").cut_after(100_000));
    let store = lab.open("s3://b").unwrap();
    assert!(store.bytes("k").unwrap().unwrap() == pattern(3 * MIB));
    assert_eq!(mock.seen()[1].header("range"), "bytes=100000-");
    let object = store.head("k").unwrap().unwrap();
    assert!(read(&store, &object, Some(5..300_000)).unwrap().unwrap() == pattern(300_000)[5..]);
}

#[test]
fn an_object_that_changes_during_a_read_is_never_mixed() {
    let (lab, _mock) = with_s3(|request| {
        Reply::object(request, &pattern(MIB), &request.number.to_string()).cut_after(500_000)
    });
    assert_eq!(lab.open("s3://b").unwrap().bytes("k"), Ok(None));
}

#[test]
fn metadata_that_is_not_ascii_does_no_harm() {
    let (lab, _mock) = with_s3(|request| hello(request).with("x-amz-meta-author", "Zoë"));
    assert_eq!(lab.open("s3://b").unwrap().bytes("k").unwrap().unwrap(), b"hello");
}

#[test]
fn one_connection_serves_many_requests() {
    let (lab, mock) = with_s3(|request| match &*request.target {
        "/b/none" => Reply::error(404, "NoSuchKey"),
        _ => hello(request),
    });
    let store = lab.open("s3://b").unwrap();
    for _ in 0..5 {
        let object = store.head("k").unwrap().unwrap();
        assert_eq!(read(&store, &object, Some(1..3)).unwrap().unwrap(), b"el");
        assert_eq!(store.head("none"), Ok(None));
        assert!(store.put_bytes("k", b"new", false).unwrap());
    }
    assert_eq!(mock.seen().last().unwrap().connection, 0);
}

#[test]
fn a_bucket_is_followed_to_the_region_that_the_server_names() {
    let (mut lab, mock) = with_s3(|request| match request.header("authorization") {
        _ if request.target.starts_with("/lost") => Reply::error(301, "PermanentRedirect"),
        signature if signature.contains("/eu-north-1/") => hello(request),
        _ => Reply::error(301, "PermanentRedirect").with("x-amz-bucket-region", "eu-north-1"),
    });
    lab.set("AWS_ACCESS_KEY_ID", "id-secret").set("AWS_SECRET_ACCESS_KEY", "key-secret");
    let store = lab.open("s3://b").unwrap();
    assert!(store.head("k").unwrap().is_some() && store.head("k").unwrap().is_some());
    assert_eq!(mock.seen().len(), 3);
    assert_fails(lab.head("s3://lost/k"), &["s3://lost/k", "another region", "AWS_REGION"]);
}

#[test]
fn a_stores_redirect_is_not_followed() {
    let (lab, mock) = with_s3(|_| Reply::redirect("/elsewhere?token-secret"));
    assert_fails(lab.head("s3://b/k"), &["another endpoint"]);
    assert_eq!(mock.seen().len(), 1);
}

#[test]
fn a_web_server_does_not_pass_for_an_empty_bucket() {
    let (lab, _mock) = with_s3(|_| Reply::new(404, "<html>Not found</html>"));
    assert_fails(lab.head("s3://b/k"), &["no object store", "endpoint_url"]);
    let (lab, _mock) = with_s3(|_| Reply::new(200, "<html><body>Sign in</body></html>"));
    assert_fails(list(&lab.open("s3://b").unwrap(), "dir"), &["no listing", "endpoint"]);
}

#[test]
fn an_unreachable_host_is_named_without_the_query() {
    let lab = Lab::new();
    let outcome = lab.head("http://127.0.0.1:9/file?sig=query-secret");
    assert_fails(outcome, &["http://127.0.0.1:9/file:", "cannot reach", "proxy"]);
}
