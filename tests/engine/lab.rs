//! A place to copy and delete in.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Uid, setfsuid};
use sstage::copy::{self, Control, Hooks, Options, Report, Source};
use sstage_base::message::Result;
use tempfile::TempDir;

/// A plain user, who needs no account.
pub const USER: u32 = 61_000;

static SLOWFS: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("tools/slowfs");
    let mut make = Command::new("make");
    make.args(["-s", "-C", env!("CARGO_MANIFEST_DIR")]).arg(&program).env_remove("MAKEFLAGS");
    assert!(make.status().unwrap().success());
    program
});

/// A tmpfs that anyone may write to, in a mount namespace of the test's own thread.
pub struct Lab {
    top: TempDir,
    daemons: RefCell<Vec<Child>>,
}

impl Lab {
    /// A new lab, in which root has run `script`.
    pub fn after(script: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).expect("these tests need root");
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        let top = tempfile::tempdir_in("/tmp").unwrap();
        mount(Some("lab"), top.path(), Some("tmpfs"), MsFlags::empty(), Some("mode=777")).unwrap();
        let lab = Self { top, daemons: RefCell::default() };
        // The user may not be able to reach the build directory.
        lab.root(&format!(
            "mkdir bin; touch bin/sstage config; mount --bind '{}' bin/sstage\n{script}",
            env!("CARGO_BIN_EXE_sstage")
        ));
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    pub fn open(&self, name: &str) -> File {
        File::open(self.path(name)).unwrap()
    }

    /// The script's exit status, and all that it printed.
    fn attempt(&self, uid: u32, script: &str) -> (Option<i32>, String) {
        let prelude = r#"exec 2>&1; umask 022; lab=$PWD
            sstage() { "$lab/bin/sstage" --config "$lab/config" "$@"; }"#;
        let output = Command::new("setpriv")
            .args([format!("--reuid={uid}"), format!("--regid={uid}"), "--clear-groups".into()])
            .args(["bash", "-euo", "pipefail", "-c", &format!("{prelude}\n{script}")])
            .env("LC_ALL", "C")
            .current_dir(&self.top)
            .output()
            .unwrap();
        (output.status.code(), String::from_utf8_lossy(&output.stdout).into())
    }

    #[track_caller]
    fn succeed(&self, uid: u32, script: &str) -> String {
        let (status, output) = self.attempt(uid, script);
        assert_eq!(status, Some(0), "{script}\n{output}");
        output
    }

    #[track_caller]
    pub fn root(&self, script: &str) -> String {
        self.succeed(0, script)
    }

    #[track_caller]
    pub fn user(&self, script: &str) -> String {
        self.succeed(USER, script)
    }

    /// The user's script must end with status 1, a hint, and all of `words`.
    #[track_caller]
    pub fn user_fails(&self, script: &str, words: &[&str]) {
        let (status, output) = self.attempt(USER, script);
        assert_eq!(status, Some(1), "{script}\n{output}");
        assert_mentions(&output, words);
        assert_mentions(&output, &["\nhint: "]);
    }

    /// Copies through the library, as root.
    pub fn copy(
        &self,
        from: &str,
        to: &str,
        options: &Options,
        hooks: &dyn Hooks,
    ) -> Result<Report> {
        let (source, parent) = (Source::plain(self.path(from)), self.open("."));
        copy::run(&source, parent.as_fd(), to.as_ref(), options, &Control::default(), hooks)
    }

    /// Compares names, kinds, modes, times, link targets, link counts and contents.
    #[track_caller]
    pub fn assert_same(&self, first: &str, second: &str) {
        self.root(&format!(
            r"list() {{ find $1 -printf '%P %y %m %T@ %l %n\0' | sort -z | tr '\0' '\n'; }}
              diff -a <(list {first}) <(list {second}); diff -r --no-dereference {first} {second}"
        ));
    }

    /// Shows the directory `source` at `slow`, with the faults that [`Lab::set_faults`] names.
    pub fn mount_slowfs(&self, source: &str, options: &str) {
        let (source, control) = (self.path(source), self.path("faults"));
        let options =
            format!("source={},control={},{options}", source.display(), control.display());
        fs::create_dir(self.path("slow")).unwrap();
        let daemon =
            Command::new(&*SLOWFS).args(["-f", "-o", &options]).arg(self.path("slow")).spawn();
        self.daemons.borrow_mut().push(daemon.unwrap());
        eventually("slowfs is mounted", || self.path("slow/.slowfs-stats").exists());
    }

    pub fn set_faults(&self, faults: &str) {
        fs::write(self.path("faults.new"), faults).unwrap();
        fs::rename(self.path("faults.new"), self.path("faults")).unwrap();
    }

    pub fn slowfs_count(&self, counter: &str) -> u64 {
        let all = fs::read_to_string(self.path("slow/.slowfs-stats")).unwrap();
        let count = all.lines().find_map(|line| line.strip_prefix(counter)?.strip_prefix(' '));
        count.unwrap().parse().unwrap()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for mut daemon in self.daemons.take() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
        let _ = umount2(self.top.path(), MntFlags::MNT_DETACH);
    }
}

/// Runs `work`, and the threads that it starts, with only the user's rights to files.
pub fn as_user<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let unprivileged = || {
            setfsuid(Uid::from_raw(USER));
            work()
        };
        scope.spawn(unprivileged).join().unwrap()
    })
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never true: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Makes `depth` directories, each in the last and beside a file.
pub fn dig(top: &File, depth: usize) {
    use nix::fcntl::{OFlag, openat};
    use nix::sys::stat::{Mode, mkdirat};
    let mut dir = top.as_fd().try_clone_to_owned().unwrap();
    for _ in 0..depth {
        let mode = Mode::from_bits_truncate(0o755);
        openat(&dir, "file", OFlag::O_CREAT | OFlag::O_CLOEXEC, mode).unwrap();
        mkdirat(&dir, "deeper", mode).unwrap();
        dir = openat(&dir, "deeper", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, mode).unwrap();
    }
}
