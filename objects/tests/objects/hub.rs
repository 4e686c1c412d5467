//! A mock of the Hub, which keeps large files on another server.

use serde_json::json;

use super::lab::{Lab, assert_denied, assert_fails, list, names, read};
use super::mock::{Mock, Reply, Request, hello};
use sstage_files::objects::Opening;

fn answer(request: &Request, storage: &str) -> Reply {
    let refuse = |status, code| Reply::new(status, "").with("X-Error-Code", code);
    let path =
        request.target.replace("/datasets/org/set", "/org/model").replace("/api/models", "/api");
    let file = |path| json!({"type": "file", "path": path, "size": 5, "oid": "1"});
    match &*path {
        _ if path.contains("/org/typo/") => refuse(401, "RepoNotFound"),
        _ if path.contains("/revision/typo") => refuse(404, "RevisionNotFound"),
        _ if path.contains("/revision/") => Reply::new(200, r#"{"sha": "c0ffee"}"#),
        "/api/org/model/tree/c0ffee?recursive=true" => {
            let page = json!([{"type": "directory", "path": "a"}, file("z #")]);
            Reply::new(200, page.to_string()).with("Link", "</second>; rel=\"next\"")
        }
        "/second" => {
            let large = json!({"type": "file", "path": "a/big", "size": 5, "oid": "2", "lfs": {"oid": "abc"}});
            Reply::new(200, json!([large]).to_string())
        }
        "/api/org/evil/tree/c0ffee?recursive=true" => {
            Reply::new(200, json!([file("../up")]).to_string())
        }
        "/org/model/resolve/c0ffee/z%20%23" => Reply::redirect("/cached"),
        "/cached" => hello(request),
        "/org/mirrored/resolve/c0ffee/file" if request.method == "HEAD" => hello(request),
        "/org/mirrored/resolve/c0ffee/file" => Reply::range(request, b"hello"),
        "/org/model/resolve/c0ffee/a/big" => {
            Reply::redirect(&format!("{storage}/first?sig=query-secret"))
                .with("X-Linked-Etag", "\"abc\"")
        }
        _ if path.starts_with("/org/gated/") => refuse(403, "GatedRepo"),
        _ => refuse(404, "EntryNotFound"),
    }
}

fn start() -> (Lab, Mock, Mock) {
    let mut lab = Lab::new();
    let storage = Mock::start(&lab, |request| match &*request.target {
        "/last" => Reply::object(request, b"large", "its own"),
        _ => Reply::redirect("/last"),
    });
    let url = storage.url.clone();
    let hub = Mock::start(&lab, move |request| answer(request, &url));
    lab.set("HF_ENDPOINT", &hub.url);
    (lab, hub, storage)
}

#[test]
fn a_repository_is_read_at_one_commit_and_its_token_stays_with_the_hub() {
    let (lab, hub, storage) = start();
    lab.write(".cache/huggingface/token", "file-secret\n");
    for url in ["hf://org/model", "hf://datasets/org/set@refs/pr/1"] {
        let store = lab.open(url).unwrap();
        assert_eq!(store.commit(), Some("c0ffee"));
        assert_eq!(names(&store, ""), ["a/big", "z #"]);
        for (object, bytes) in list(&store, "").unwrap().iter().zip([b"ar", b"el"]) {
            assert_eq!(store.head(&object.key).unwrap().as_ref(), Some(object));
            assert_eq!(read(&store, object, Some(1..3)).unwrap().unwrap(), bytes);
        }
        assert_eq!((store.head("a"), store.head("")), (Ok(None), Ok(None)));
        assert!(names(&store, "none").is_empty());
    }
    assert!(
        hub.seen()
            .iter()
            .any(|it| it.target.starts_with("/api/datasets/org/set/revision/refs%2Fpr%2F1"))
    );
    assert!(hub.seen().iter().all(|it| it.header("authorization") == "Bearer file-secret"));
    assert!(storage.seen().iter().all(|it| it.header("authorization").is_empty()));
}

#[test]
fn a_mirror_may_tell_a_files_id_only_in_answer_to_head() {
    let (lab, _hub, _storage) = start();
    let found = lab.head("hf://org/mirrored/file").unwrap().unwrap();
    assert_eq!((&*found.tag, found.size, found.is_stream), ("1", 5, false));
}

#[test]
fn a_known_commit_is_not_asked_for() {
    let (lab, hub, _storage) = start();
    let opening = Opening { commit: Some("beef".into()), ..lab.opening("hf://org/model") };
    assert_eq!(lab.open_with(opening).unwrap().commit(), Some("beef"));
    assert!(hub.seen().is_empty());
}

#[test]
fn the_token_is_found_where_the_hubs_own_tools_find_it() {
    let (mut lab, hub, _storage) = start();
    lab.write("hf/token", "home");
    lab.write("named", "path");
    for (name, value, token) in [
        ("HF_HOME", "~/hf", "home"),
        ("HF_TOKEN_PATH", "~/named", "path"),
        ("HF_TOKEN", "own", "own"),
    ] {
        lab.set(name, value).open("hf://org/model").unwrap();
        assert_eq!(hub.last("authorization"), format!("Bearer {token}"));
    }
}

#[test]
fn a_typo_or_a_gate_does_not_pass_for_a_missing_file() {
    let (mut lab, _hub, _storage) = start();
    assert_fails(lab.open("hf://org/typo"), &["hf://org/typo", "does not exist", "hf auth login"]);
    assert_fails(lab.open("hf://org/model@typo"), &["hf://org/model@typo", "no such revision"]);
    assert_fails(list(&lab.open("hf://org/evil").unwrap(), ""), &["../up"]);
    lab.set("HF_TOKEN", "token-secret");
    assert_denied(
        lab.head("hf://org/gated/file"),
        &["hf://org/gated/file", "is gated", "ask for access"],
    );
}
