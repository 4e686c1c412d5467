//! A program written against the library's first release, which uses every documented item.
//! It must compile and pass unchanged: add to it, and never edit it to fit a new signature.

use std::error::Error;
use std::ffi::OsStr;
use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sstage::copy::{
    self, Control, Excludes, FileStat, Hooks, Options, Progress, Report, Seen, Source, Totals,
};
use sstage::{Problem, Result};

type Run = fn(&Source, BorrowedFd, &OsStr, &Options, &Control, &dyn Hooks) -> Result<Report>;
type Visit<'a> = dyn Fn(&Seen) -> Result<()> + Sync + 'a;

const RUN: Run = copy::run;
const SURVEY: fn(&Source, &Options, &Control, &Visit) -> Result<Totals> = copy::survey;

/// Holds `set/a` of 3 bytes, `set/b` of 4 and `set/c.tmp`.
fn directory() -> tempfile::TempDir {
    let top = tempfile::tempdir().unwrap();
    fs::create_dir(top.path().join("set")).unwrap();
    for (name, text) in [("a", "one"), ("b", "four"), ("c.tmp", "left out")] {
        fs::write(top.path().join("set").join(name), text).unwrap();
    }
    top
}

fn options() -> Options {
    let mut options = Options::default();
    options.exclude = Excludes::new(&["*.tmp"]).unwrap();
    (options.merge, options.flush, options.confined) = (false, true, true);
    options.parent_label = PathBuf::from("the top");
    options
}

/// Offers the file `a` of an earlier copy, and notes what arrives.
struct Reuse {
    earlier: File,
    arrived: Mutex<Vec<PathBuf>>,
}

impl Hooks for Reuse {
    fn admit(&self, _disk_bytes: u64, _inodes: u64) -> Result<()> {
        Ok(())
    }

    fn reuses(&self) -> bool {
        true
    }

    fn earlier_copy(&self, path: &Path, _stat: &FileStat) -> Option<BorrowedFd<'_>> {
        (path == Path::new("a")).then(|| self.earlier.as_fd())
    }

    fn copied(&self, path: &Path, _stat: &FileStat) {
        self.arrived.lock().unwrap().push(path.into());
    }
}

/// Every method has a default.
struct Silent;

impl Hooks for Silent {}

#[test]
fn a_tree_is_copied_and_then_reused() -> Result<(), Box<dyn Error + Send + Sync>> {
    let top = directory();
    let (source, control) = (Source::plain(top.path().join("set")), Control::default());
    control.set_max_requests(4_usize);
    control.set_bandwidth(Some(1_u64 << 30));
    let parent = File::open(top.path())?;
    RUN(&source, parent.as_fd(), "first".as_ref(), &options(), &control, &())?;
    let Progress { files, bytes, filled_bytes, activity, .. } = control.progress();
    assert_eq!([files, bytes], [2_u64, 7]);
    assert!(filled_bytes > 0_u64 && activity > 0_u64);
    assert_eq!(control.in_flight(), 0_usize);

    fs::create_dir(top.path().join("second"))?;
    let second = File::open(top.path().join("second"))?;
    let hooks = Reuse { earlier: parent, arrived: Mutex::default() };
    let Report { files, bytes, reused_files, reused_bytes, warnings, .. } =
        RUN(&source, second.as_fd(), "first".as_ref(), &options(), &control, &hooks)?;
    assert_eq!([files, bytes, reused_files, reused_bytes], [2_u64, 7, 1, 3]);
    assert_eq!(warnings, Vec::<Problem>::new());
    assert_eq!(hooks.arrived.lock().unwrap().len(), 2);
    assert_eq!(fs::read_to_string(top.path().join("second/first/b"))?, "four");

    let clash = RUN(&source, second.as_fd(), "first".as_ref(), &options(), &control, &Silent);
    assert_eq!(clash.unwrap_err().errno, Some(libc::EEXIST));
    Ok(())
}

#[test]
fn a_tree_is_surveyed() -> Result<()> {
    let top = directory();
    let seen = Mutex::new(Vec::new());
    let visit = |entry: &Seen<'_>| {
        let Seen { dir, name, path, stat, .. } = *entry;
        let _: (BorrowedFd, &OsStr, &Path, &libc::stat) = (dir, name, path, stat);
        seen.lock().unwrap().push(path.to_owned());
        Ok(())
    };
    let source = Source::plain(top.path().join("set"));
    let Totals { files, bytes, inodes, disk_bytes, .. } =
        copy::survey(&source, &options(), &Control::default(), &visit)?;
    assert_eq!([files, bytes, inodes], [2_u64, 7, 3]);
    assert!(disk_bytes >= bytes);
    assert!(seen.lock().unwrap().contains(&PathBuf::from("b")));

    let pattern = Source::named(top.path().join("set/[ab]"), false);
    assert_eq!(SURVEY(&pattern, &options(), &Control::default(), &|_| Ok(()))?.files, 2);
    let Source { path, glob, extract, .. } = pattern;
    assert_eq!((path, glob, extract), (top.path().join("set/[ab]"), true, false));
    Ok(())
}

#[test]
fn excludes_match_names() {
    let excludes: Result<Excludes> = Excludes::new(&[OsStr::new("logs/")]);
    let excludes = excludes.unwrap();
    assert!(excludes.matches(Path::new("a/logs"), true));
    assert!(!excludes.matches(Path::new("a/logs"), false));
    assert!(!excludes.is_empty() && Excludes::default().is_empty());
}

#[test]
fn a_problem_has_a_cause_and_a_hint() {
    let problem = Problem::new("it broke").hint("mend it").within(format_args!("in {}", 1));
    assert_eq!(problem.to_string(), "in 1: it broke");
    assert_eq!(problem.as_error(), "sstage: error: in 1: it broke\nhint: mend it");
    assert_eq!(problem.as_warning(), "sstage: warning: in 1: it broke\nhint: mend it");

    let Problem { cause, hint, errno, .. } =
        Problem::io("read a", io::Error::from_raw_os_error(libc::EACCES));
    let parts: (String, Option<String>, Option<i32>) = (cause, hint, errno);
    assert_eq!(parts, ("cannot read a: Permission denied".into(), None, Some(libc::EACCES)));

    let stored = r#"{"cause":"it broke","hint":null,"rule":null,"errno":null}"#;
    assert_eq!(serde_json::from_str::<Problem>(stored).unwrap(), Problem::new("it broke"));
}

#[test]
fn the_types_keep_their_traits() {
    fn shared<T: Default + Send + Sync + 'static>() {}
    fn value<T: Clone + Debug + Default + Send + Sync + 'static>() {}
    fn comparable<T: Eq>() {}
    fn copied<T: Copy + Eq>() {}
    fn error<T: Error + Clone + Eq + Send + Sync + Serialize + DeserializeOwned + 'static>() {}

    shared::<Control>();
    let _ = [value::<Source>, value::<Options>, value::<Excludes>, value::<Report>];
    let _ = [value::<Totals>, value::<Progress>, copied::<Totals>, copied::<Progress>];
    comparable::<Source>();
    error::<Problem>();
    let _: std::result::Result<(), Problem> = Result::<()>::Ok(());
}
