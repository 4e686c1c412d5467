//! The helpers' log: the local syslog, with job, uid and node on every line.

use std::sync::RwLock;
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};
use syslog::{Facility, Formatter3164, LoggerBackend};

use sstage_base::JobId;
use sstage_base::message::shown;

static SUBJECT: RwLock<String> = RwLock::new(String::new());

/// Sends `log`'s macros and panics to syslog.
pub fn init() {
    if log::set_logger(&Syslog).is_ok() {
        log::set_max_level(LevelFilter::Info);
        std::panic::set_hook(Box::new(|panic| log::error!("internal error: {panic}")));
    }
}

/// Names the job that the following lines are about.
pub fn about(job: JobId, uid: u32) {
    set_subject(format!("job={job} uid={uid} "));
}

pub(crate) fn set_subject(text: String) {
    if let Ok(mut subject) = SUBJECT.write() {
        *subject = text;
    }
}

pub(crate) fn subject() -> String {
    SUBJECT.read().map(|subject| subject.clone()).unwrap_or_default()
}

struct Syslog;

impl Log for Syslog {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    /// Connects for each line, as lines are few and the plugin must hold no socket of its own in Slurm's processes.
    fn log(&self, record: &Record) {
        let pid = std::process::id();
        let format = Formatter3164 {
            facility: Facility::LOG_DAEMON,
            hostname: None,
            process: "sstage".into(),
            pid,
        };
        let Ok(mut syslog) = syslog::unix(format) else { return };
        if let LoggerBackend::Unix(socket) = &syslog.backend {
            let _ = socket.set_write_timeout(Some(Duration::from_millis(200)));
        }
        let subject = subject();
        let node = nix::unistd::gethostname().unwrap_or_default();
        let line = format!("{subject}node={}: {}", shown(&node), shown(&record.args().to_string()));
        let _ = match record.level() {
            Level::Error => syslog.err(line),
            Level::Warn => syslog.warning(line),
            _ => syslog.info(line),
        };
    }

    fn flush(&self) {}
}
