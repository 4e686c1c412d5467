//! The progress of `sstage copy` and `sstage pack`: a bar on a terminal, and elsewhere a rare line.

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use sstage_base::message::{ERASE_LINE, Problem, bytes, counted, progress_bar};
use sstage_files::copy::{self, Control, Options, Report, Seen, Source};

/// A quicker copy is not worth sizing for its bar.
const SIZE_AFTER: Duration = Duration::from_secs(1);

pub struct CopyProgress<'a> {
    doing: &'static str,
    source: &'a Source,
    options: &'a Options,
    control: &'a Control,
    began: Instant,
}

impl<'a> CopyProgress<'a> {
    pub fn new(
        doing: &'static str,
        source: &'a Source,
        options: &'a Options,
        control: &'a Control,
    ) -> Self {
        Self { doing, source, options, control, began: Instant::now() }
    }

    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        sstage_files::walk::prepare_descriptors();
        thread::scope(|scope| {
            let (_working, ended) = mpsc::channel();
            // Without a thread to spare, the work matters more than its progress.
            let _ = thread::Builder::new().spawn_scoped(scope, || self.show(ended));
            work()
        })
    }

    /// Returns once `ended` is hung up.
    fn show(&self, ended: Receiver<()>) {
        let goes_on_after = |pause| ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        if std::io::stderr().is_terminal() {
            return self.show_bar(goes_on_after);
        }
        while goes_on_after(Duration::from_secs(30)) {
            eprintln!("sstage: {}: {}", self.doing, self.so_far());
        }
    }

    fn show_bar(&self, goes_on_after: impl Fn(Duration) -> bool) {
        let (total, has_ended) = (OnceLock::new(), AtomicBool::new(false));
        let go_on = |_: &Seen| match has_ended.load(Relaxed) {
            true => Err(Problem::new("the copy has ended")),
            false => Ok(()),
        };
        let size = || {
            let totals = copy::survey(self.source, self.options, self.control, &go_on);
            totals.map(|totals| total.set(totals.bytes.max(1)))
        };
        thread::scope(|scope| {
            let mut sizing = None;
            while goes_on_after(Duration::from_millis(200)) {
                if self.began.elapsed() > SIZE_AFTER {
                    sizing.get_or_insert_with(|| thread::Builder::new().spawn_scoped(scope, size));
                }
                let part =
                    total.get().map(|&all| self.control.progress().bytes as f64 / all as f64);
                eprint!("{}", progress_bar(&format!("{}: {}", self.doing, self.so_far()), part));
            }
            has_ended.store(true, Relaxed);
        });
        eprint!("{ERASE_LINE}");
    }

    fn so_far(&self) -> String {
        let done = self.control.progress();
        self.summary(done.files, done.bytes)
    }

    /// Prints the warnings, and one line that begins with `verb`.
    pub fn conclude(&self, verb: &str, report: &Report) {
        for warning in &report.warnings {
            eprintln!("{}", warning.as_warning());
        }
        eprintln!("sstage: {verb} {}", self.summary(report.files, report.bytes));
    }

    fn summary(&self, files: u64, size: u64) -> String {
        let seconds = self.began.elapsed().as_secs_f64();
        let rate = bytes((size as f64 / seconds) as u64);
        format!("{}, {} in {seconds:.1} s ({rate}/s)", counted(files, "file"), bytes(size))
    }
}
