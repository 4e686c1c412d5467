//! Against SeaweedFS. A server takes seconds to start, so each test tells several stories.

use std::os::unix::fs::FileExt;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::lab::{Lab, MIB, assert_denied, assert_fails, list, names, pattern, read};
use sstage_base::message::Problem;
use sstage_files::objects::Put;
use sstage_files::objects::messages::Upload;

struct Server(Pid);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

fn start() -> (Lab, Server) {
    let lab = Lab::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/s3-server.sh");
    let started = Command::new(script).arg(lab.path("server")).output().unwrap();
    assert!(started.status.success(), "{}", String::from_utf8_lossy(&started.stderr));
    let pid = String::from_utf8(started.stdout).unwrap().trim().parse().unwrap();
    let endpoint = "endpoint_url = http://127.0.0.1:8333";
    let profiles = ["default", "profile reader", "profile nobody"];
    lab.write(".aws/config", profiles.map(|name| format!("[{name}]\n{endpoint}\n")).concat());
    let keys = |profile, id| {
        format!("[{profile}]\naws_access_key_id = {id}\naws_secret_access_key = {id}-secret\n")
    };
    lab.write(".aws/credentials", keys("default", "writer") + &keys("reader", "reader"));
    (lab, Server(Pid::from_raw(pid)))
}

#[test]
fn objects_are_written_listed_read_copied_and_deleted() {
    let (lab, _server) = start();
    let store = lab.open("s3://private").unwrap();
    let keys = ["d/ a b ", "d/empty", "d/sub/x", "d/ü+%20&<?#*"];
    for key in keys {
        let content = if key == "d/empty" { "" } else { key };
        assert!(store.put_bytes(key, content.as_bytes(), true).unwrap());
    }
    store.put_bytes("d2", b"beside", false).unwrap();
    assert_eq!(names(&store, "d"), keys);
    for object in list(&store, "d").unwrap() {
        assert_eq!(store.head(&object.key).unwrap().as_ref(), Some(&object));
        assert_eq!(read(&store, &object, None).unwrap().unwrap().len() as u64, object.size);
        assert_eq!(read(&store, &object, Some(0..0)).unwrap().unwrap(), b"");
    }
    for missing in ["", "d", "d/none"] {
        assert_eq!(store.head(missing).unwrap(), None, "{missing}");
    }
    assert!(names(&store, "none").is_empty() && names(&store, "d2").is_empty());

    let old = store.head("d2").unwrap().unwrap();
    assert_eq!(read(&store, &old, Some(2..5)).unwrap().unwrap(), b"sid");
    assert!(!store.put_bytes("d2", b"second", true).unwrap());
    store.copy("d/sub/x", "d2").unwrap();
    assert_eq!(store.bytes("d2").unwrap().unwrap(), b"d/sub/x");
    assert_eq!(read(&store, &old, Some(2..5)).unwrap(), None);
    store.delete(["d2", "never"].map(String::from).into()).unwrap();
    assert_eq!(read(&store, &old, None).unwrap(), None);

    let many: Vec<_> = (0..1100).map(|number| format!("many/{number:04}")).collect();
    std::thread::scope(|scope| {
        for keys in many.chunks(20) {
            scope.spawn(|| {
                keys.iter().for_each(|key| _ = store.put_bytes(key, b"", false).unwrap())
            });
        }
    });
    assert_eq!(names(&store, "many"), many);
    store.delete(many).unwrap();
    assert!(list(&store, "many").unwrap().iter().all(|object| object.is_folder));
}

#[test]
fn a_big_file_appears_whole_or_not_at_all() {
    let (lab, _server) = start();
    let (store, content) = (lab.open("s3://private").unwrap(), pattern(17 * MIB + 5));
    let (file, mut asked) = (lab.file(&content), 0);
    let input = |bytes| (file.try_clone().unwrap(), bytes);
    let count = |question: &Upload| {
        asked += if let Upload::Part(bytes) = question { *bytes as usize } else { 0 };
        assert_eq!(store.head("big")?, None);
        Ok(())
    };
    assert_eq!(store.put("big", input(None), true, count), Ok(Put::Done));
    assert_eq!(asked, content.len());
    let big = store.head("big").unwrap().unwrap();
    assert_eq!(list(&store, "").unwrap()[0], big);
    assert!(read(&store, &big, None).unwrap().unwrap() == content);
    assert!(read(&store, &big, Some(7..9_000_000)).unwrap().unwrap() == content[7..9_000_000]);
    assert_eq!(store.put("big", input(None), true, |_| Ok(())), Ok(Put::Exists));

    let append = |_: &Upload| {
        file.write_all_at(b"more", file.metadata().unwrap().len()).unwrap();
        Ok(())
    };
    assert_eq!(store.put("changed", input(None), false, append), Ok(Put::Changed));
    assert_eq!(store.put("short", input(Some(99 << 20)), false, append), Ok(Put::Changed));
    assert_eq!(store.put("grown", input(Some(big.size)), false, append), Ok(Put::Done));
    assert!(store.bytes("grown").unwrap().unwrap() == content);
    let refuse = |question: &Upload| match question {
        Upload::Complete => Err(Problem::new("no")),
        _ => Ok(()),
    };
    assert_eq!(store.put("refused", input(None), false, refuse), Err(Problem::new("no")));
    assert_eq!(names(&store, ""), ["big", "grown"]);
}

#[test]
fn each_user_gets_what_their_keys_allow() {
    let (mut lab, _server) = start();
    for bucket in ["s3://private", "s3://public"] {
        lab.open(bucket).unwrap().put_bytes("file", b"hello", false).unwrap();
    }
    let missing = lab.open("s3://missing").unwrap();
    assert_fails(missing.head("file"), &["s3://missing/file", "no such bucket"]);
    assert_fails(missing.bytes("file"), &["no such bucket"]);
    assert_fails(list(&missing, "dir"), &["no such bucket"]);

    let reader = lab.set("AWS_PROFILE", "reader").open("s3://private").unwrap();
    assert_eq!(reader.bytes("file").unwrap().unwrap(), b"hello");
    assert_denied(
        reader.put_bytes("new", b"", false),
        &["write s3://private/new", "profile reader"],
    );
    assert_denied(reader.delete(vec!["file".into()]), &["delete s3://private/file"]);

    let public = lab.set("AWS_PROFILE", "nobody").open("s3://public").unwrap();
    assert_eq!(names(&public, ""), ["file"]);
    assert_eq!(public.bytes("file").unwrap().unwrap(), b"hello");
    assert_denied(lab.head("s3://private/file"), &["no credentials", "aws configure"]);

    lab.set("AWS_ACCESS_KEY_ID", "reader").set("AWS_SECRET_ACCESS_KEY", "wrong-secret");
    assert_denied(lab.head("s3://private/file"), &["does not accept", "in the variables"]);
    lab.set("AWS_SECRET_ACCESS_KEY", "reader-secret");
    assert_eq!(lab.head("s3://private/file").unwrap().unwrap().size, 5);
    lab.set("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9");
    assert_fails(lab.head("s3://private/file"), &["cannot reach 127.0.0.1:9", "refused"]);
}
