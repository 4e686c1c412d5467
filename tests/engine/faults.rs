//! Sources that fail, lack a feature, or change under the copy.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use sstage::copy::{Hooks, Options};
use sstage_base::message::Result;

use crate::lab::{Lab, assert_mentions};

fn lab_with_slowfs() -> Lab {
    let lab = Lab::after(
        "mkdir -p src/data/{a,b/c}; cd src/data; head -c 5000000 /dev/urandom > big
         for n in {1..9}; do echo $n | tee a/$n b/c/$n; done; ln -s ../big a/link; ln big b/big",
    );
    lab.mount_slowfs("src", "delay_us=50,ttl=0");
    lab
}

#[test]
fn passing_errors_are_retried() {
    let lab = lab_with_slowfs();
    for error in ["EIO", "ESTALE", "EINTR"] {
        for request in ["lookup", "getattr", "open", "opendir", "readdir", "read", "readlink"] {
            lab.set_faults(&format!("fail={request},error={error},times=2,match=data"));
            lab.user(&format!("sstage copy slow/data {request}-{error}"));
            lab.assert_same("src/data", &format!("{request}-{error}"));
        }
    }
}

#[test]
fn a_file_whose_handle_stays_stale_is_opened_again() {
    let lab = lab_with_slowfs();
    lab.set_faults("fail=read,error=ESTALE,times=5");
    lab.user("sstage copy slow/data/a/1 copy");
    assert_eq!((lab.root("cat copy").as_str(), lab.slowfs_count("open")), ("1\n", 2));
}

#[test]
fn a_lasting_error_fails_the_copy_and_leaves_no_part_of_the_file() {
    let lab = lab_with_slowfs();
    lab.set_faults("fail=read,match=big");
    lab.user_fails("sstage copy slow/data one", &["cannot read slow/data/", "big: I/O error"]);
    assert_eq!(lab.root("find one -name big"), "");
    lab.set_faults("fail=readdir,match=b/c");
    lab.user_fails("sstage copy slow/data two", &["cannot read slow/data/b/c: I/O error"]);
}

#[test]
fn one_range_that_fails_fails_the_file() {
    let lab = lab_with_slowfs();
    lab.set_faults("fail=read,error=EACCES,every=3,times=1");
    lab.user_fails("sstage copy slow/data/big copy", &["big: Permission denied"]);
    assert!(!lab.path("copy").exists());
}

#[test]
fn a_source_may_lack_direct_reads_entry_types_and_a_listable_root() {
    let lab = lab_with_slowfs();
    lab.set_faults("nodirect,nodtype,unlistable");
    lab.user(
        "ls slow && exit 1; sstage copy slow/data copy; sstage copy slow/data less --exclude c/",
    );
    lab.assert_same("src/data", "copy");
    assert_eq!(lab.root("ls less/b"), "big\n");
}

#[test]
fn a_volume_gets_its_writes_a_mebibyte_at_a_time() {
    let lab = Lab::after("mkdir -m 777 server; head -c 8M /dev/urandom >big");
    lab.mount_slowfs("server", "writable");
    lab.root("sstage copy big slow/big; cmp big server/big");
    let writes = lab.slowfs_count("write");
    assert!((8..=16).contains(&writes), "{writes} writes");
}

/// Rewrites the source once the engine has opened it, the first few times that it does.
struct Rewriter {
    source: File,
    times: AtomicUsize,
}

impl Rewriter {
    fn of(lab: &Lab, path: &str, times: usize) -> Self {
        let source = OpenOptions::new().write(true).open(lab.path(path)).unwrap();
        Self { source, times: times.into() }
    }
}

impl Hooks for Rewriter {
    fn admit(&self, _: u64, _: u64) -> Result<()> {
        if let Ok(left) = self.times.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
            self.source.write_all_at(format!("version {left}").as_bytes(), 0).unwrap();
        }
        Ok(())
    }
}

#[test]
fn a_file_that_changes_is_read_again() {
    let lab =
        Lab::after("mkdir src; head -c 3M /dev/urandom | tee src/remote > local; echo > grows");
    lab.mount_slowfs("src", "delay_us=50,ttl=3600");
    for (source, behind) in [("local", "local"), ("grows", "grows"), ("slow/remote", "src/remote")]
    {
        let report = lab.copy(source, "copy", &Options::default(), &Rewriter::of(&lab, behind, 1));
        // The copy of a mix would have the old time.
        lab.assert_same(behind, "copy");
        assert_eq!(report.unwrap().bytes, lab.path("copy").metadata().unwrap().len());
        lab.root("rm copy");
    }
}

#[test]
fn a_small_file_that_grew_behind_cached_attributes_is_copied_whole() {
    for size in ["0", "6", "1M"] {
        let lab = Lab::after(&format!("mkdir src; head -c {size} /dev/urandom > src/f"));
        lab.mount_slowfs("src", "delay_us=50,ttl=3600");
        lab.root("stat slow/f; echo and longer >> src/f");
        lab.user("sstage copy slow/f copy");
        lab.assert_same("src/f", "copy");
    }
}

#[test]
fn a_file_that_keeps_changing_fails_the_copy() {
    let lab = Lab::after("head -c 100000 /dev/urandom > log");
    let outcome = lab.copy("log", "copy", &Options::default(), &Rewriter::of(&lab, "log", 99));
    assert_mentions(&outcome.unwrap_err().as_error(), &["log: it keeps changing", "hint: "]);
    assert!(!lab.path("copy").exists());
}
