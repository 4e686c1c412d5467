//! The library's side: surveys, hooks and control.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sstage::copy::{self, Control, Excludes, FileStat, Hooks, Options, Seen, Source};
use sstage_base::message::{Problem, Result};

use crate::lab::{Lab, eventually};

#[derive(Default)]
struct Recorder {
    earlier: Option<File>,
    admitted: Mutex<(u64, u64)>,
    copied: Mutex<Vec<PathBuf>>,
}

impl Hooks for Recorder {
    fn admit(&self, disk_bytes: u64, inodes: u64) -> Result<()> {
        let mut admitted = self.admitted.lock().unwrap();
        *admitted = (admitted.0 + disk_bytes, admitted.1 + inodes);
        Ok(())
    }

    fn reuses(&self) -> bool {
        self.earlier.is_some()
    }

    fn earlier_copy(&self, path: &Path, _: &FileStat) -> Option<BorrowedFd<'_>> {
        self.earlier.as_ref().filter(|_| !path.ends_with("changed")).map(AsFd::as_fd)
    }

    fn copied(&self, path: &Path, _: &FileStat) {
        self.copied.lock().unwrap().push(path.into());
    }
}

fn listed(paths: Mutex<Vec<PathBuf>>) -> String {
    let mut paths = paths.into_inner().unwrap();
    paths.sort();
    paths.iter().map(|path| format!("<{}>", path.display())).collect()
}

#[test]
fn a_survey_foretells_the_copy() {
    let lab = Lab::after(
        "mkdir -p src/sub; head -c 5000 /dev/urandom | tee blob > src/a; cd src; ln a sub/b
         truncate -s 9M sparse; echo end >> sparse; ln -s a in; ln -s ../blob out; touch x.tmp",
    );
    let mut options = Options::default();
    options.exclude = Excludes::new(&["*.tmp"]).unwrap();
    let (seen, control, hooks) = (Mutex::new(Vec::new()), Control::default(), Recorder::default());
    let see = |entry: &Seen| {
        seen.lock().unwrap().push(entry.path.to_owned());
        Ok(())
    };
    let totals = copy::survey(&Source::plain(lab.path("src")), &options, &control, &see).unwrap();
    let report = lab.copy("src", "copy", &options, &hooks).unwrap();

    assert_eq!(listed(seen), "<><a><in><out><sparse><sub><sub/b>");
    assert_eq!(listed(hooks.copied), "<a><out><sparse><sub/b>");
    assert_eq!((totals.files, totals.bytes), (report.files, report.bytes));
    assert_eq!((totals.disk_bytes, totals.inodes), (7 * 4096, 6));
    assert_eq!(hooks.admitted.into_inner().unwrap(), (7 * 4096, 6));
    assert!(control.progress().activity > 0);
}

#[test]
fn a_survey_costs_one_request_a_file_and_opens_none() {
    let lab = Lab::after("mkdir src; touch src/{1..1000}");
    lab.mount_slowfs("src", "delay_us=100,ttl=3600");
    let source = Source::plain(lab.path("slow"));
    let totals = copy::survey(&source, &Options::default(), &Control::default(), &|_| Ok(()));
    assert_eq!((totals.unwrap().files, lab.slowfs_count("open")), (1000, 0));
    assert!(lab.slowfs_count("round_trips") <= 1050);
}

#[test]
fn a_refusal_ends_the_copy_before_the_file_is_made() {
    struct NoRoom;
    impl Hooks for NoRoom {
        fn admit(&self, disk_bytes: u64, _: u64) -> Result<()> {
            if disk_bytes > 4096 { Err(Problem::new("no room")) } else { Ok(()) }
        }
    }
    let lab = Lab::after("mkdir src; head -c 9000 /dev/urandom > src/f");
    let outcome = lab.copy("src", "copy", &Options::default(), &NoRoom);
    assert_eq!(outcome.unwrap_err(), Problem::new("no room"));
    assert_eq!(lab.root("ls copy"), "");
}

#[test]
fn an_earlier_copy_is_linked_and_a_lost_one_is_read() {
    let lab = Lab::after(
        "mkdir -p src/sub old; echo data | tee src/sub/{same,changed,lost} src/one
         cp -a src old/copy; cp -a src/one old; rm old/copy/sub/lost",
    );
    let hooks = Recorder { earlier: Some(lab.open("old")), ..Recorder::default() };
    let report = lab.copy("src", "copy", &Options::default(), &hooks).unwrap();
    assert_eq!((report.files, report.reused_files, report.reused_bytes), (4, 2, 10));
    assert_eq!(lab.root("stat -c %h copy/sub/{same,changed,lost} | xargs"), "2 1 1\n");
    assert_eq!(lab.copy("src/one", "one", &Options::default(), &hooks).unwrap().reused_files, 1);
    assert_eq!(hooks.copied.lock().unwrap().len(), 5);
}

/// Copies `slow` while `watch` runs.
fn watched(lab: &Lab, control: &Control, watch: impl FnOnce()) {
    /// Lets the copy end even if the watcher's assertions fail.
    struct Release<'a>(&'a Lab, &'a Control);
    impl Drop for Release<'_> {
        fn drop(&mut self) {
            self.0.set_faults("");
            self.1.set_bandwidth(None);
        }
    }
    let (source, parent, options) =
        (Source::plain(lab.path("slow")), lab.open("."), Options::default());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            copy::run(&source, parent.as_fd(), "copy".as_ref(), &options, control, &()).unwrap()
        });
        let _release = Release(lab, control);
        watch();
    });
    lab.assert_same("src", "copy");
}

#[test]
fn the_request_limit_can_be_raised_during_a_copy() {
    let lab = Lab::after("mkdir src; for n in {1..100}; do echo $n > src/$n; done");
    lab.mount_slowfs("src", "delay_us=100");
    lab.set_faults("hang=open");
    let control = Control::default();
    control.set_max_requests(2);
    watched(&lab, &control, || {
        for limit in [2, 40] {
            control.set_max_requests(limit);
            eventually("the limit is reached", || lab.slowfs_count("open") >= limit as u64);
            assert_eq!((control.in_flight(), lab.slowfs_count("open")), (limit, limit as u64));
        }
    });
    assert_eq!((control.progress().files, control.in_flight()), (100, 0));
}

#[test]
fn a_throttled_copy_shows_life_and_can_be_let_go() {
    let lab = Lab::after("mkdir src; head -c 8M /dev/urandom > src/f");
    lab.mount_slowfs("src", "delay_us=100");
    let control = Control::default();
    control.set_bandwidth(Some(1));
    watched(&lab, &control, || {
        eventually("the first chunk arrives", || control.progress().bytes > 0);
        let before = control.progress();
        eventually("activity rises", || control.progress().activity > before.activity + 5);
        assert_eq!(control.progress().bytes, 1 << 20);
    });
}

/// Renames its first path over its second, once the copy has begun.
struct Replacer(PathBuf, PathBuf);

impl Hooks for Replacer {
    fn admit(&self, _: u64, _: u64) -> Result<()> {
        if self.0.exists() {
            // File times advance in ticks.
            std::thread::sleep(std::time::Duration::from_millis(20));
            std::fs::rename(&self.0, &self.1).unwrap();
        }
        Ok(())
    }
}

#[test]
fn a_file_that_was_replaced_during_the_copy_is_told_of() {
    let lab = Lab::after("mkdir src; echo old | tee src/a >src/b; echo new >next");
    let replacer = Replacer(lab.path("next"), lab.path("src/b"));
    let warnings = lab.copy("src", "copy", &Options::default(), &replacer).unwrap().warnings;
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.cause.contains("src/b) changed after the copy began"), "{warning}");
    assert!(lab.copy("src", "again", &Options::default(), &()).unwrap().warnings.is_empty());
}
