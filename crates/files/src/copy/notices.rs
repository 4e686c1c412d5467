//! What a copy tells once at its end, however many entries it concerns.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use nix::sys::stat::FileStat;

use sstage_base::message::{Problem, counted, shown};

/// Each node has its own of these, so a link such as an environment's `bin/python` is as it should be.
const OF_THE_SYSTEM: &str = "/bin /dev /etc /lib /lib64 /opt /proc /run /sbin /sys /usr";

#[derive(Default)]
struct Tally {
    count: AtomicU64,
    first: OnceLock<PathBuf>,
}

impl Tally {
    fn add(&self, path: impl FnOnce() -> PathBuf) {
        self.count.fetch_add(1, Relaxed);
        self.first.get_or_init(path);
    }

    fn text(&self, noun: &str) -> Option<String> {
        let (count, first) = (self.count.load(Relaxed), shown(self.first.get()?));
        Some(format!(
            "{} ({}{first})",
            counted(count, noun),
            if count > 1 { "such as " } else { "" }
        ))
    }
}

pub struct Notices {
    began: SystemTime,
    absolute_links: Tally,
    newer_files: Tally,
}

impl Notices {
    pub fn new() -> Self {
        let (absolute_links, newer_files) = Default::default();
        Self { began: SystemTime::now(), absolute_links, newer_files }
    }

    pub fn see_link(&self, target: &Path, label: impl FnOnce() -> PathBuf) {
        if target.is_absolute() && !OF_THE_SYSTEM.split(' ').any(|top| target.starts_with(top)) {
            self.absolute_links.add(label);
        }
    }

    /// A rename sets the change time too. One in the future only shows that the clocks differ.
    pub fn see_file(&self, stat: &FileStat, label: impl FnOnce() -> PathBuf) {
        let changed =
            Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32 % 1_000_000_000);
        let changed = SystemTime::UNIX_EPOCH.checked_add(changed);
        if changed.is_some_and(|changed| self.began < changed && changed <= SystemTime::now()) {
            self.newer_files.add(label);
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = Problem> {
        let links = self.absolute_links.text("absolute link").map(|links| {
            Problem::new(format!("the copy has {links}, through which the original storage is still read"))
                .hint("to copy what they lead to, add the flag `follow`, as in SRC:DEST:follow, or --follow to the command")
        });
        let files = self.newer_files.text("file").map(|files| {
            Problem::new(format!(
                "{files} changed after the copy began, so it may mix old and new files"
            ))
            .hint(
                "copy again once nothing writes there, or give each version a directory of its own",
            )
        });
        links.into_iter().chain(files)
    }
}
