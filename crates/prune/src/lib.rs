//! Prunes old checkpoints: `survey` reads a tree, `plan` decides, and `pass` acts.
//! The controller's epilog runs a `PruneTask`, the command goes through `owners`, and the timer
//! through `policy`.

mod contents;
mod layouts;
mod live;
pub mod name;
pub mod notes;
mod options;
pub mod owners;
mod pass;
mod plan;
mod pointer;
pub mod policy;
pub mod postponed;
mod references;
mod report;
pub mod restore;
mod run;
pub mod saves;
mod survey;
mod task;
mod trash;
mod verdict;

use std::path::Path;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::unistd::{User, geteuid};

pub use live::LiveJobQuery;
pub use options::PruneOptions;
pub use plan::KeepRules;
pub use report::PruneReport;
use sstage_base::message::shown;
pub use survey::PIN;
pub use task::PruneTask;
pub use verdict::{Fate, Reason, RunPlan};

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// The name of this process's user. It is cached, so call this only after privileges are dropped.
pub fn user_name() -> &'static str {
    static NAME: OnceLock<String> = OnceLock::new();
    NAME.get_or_init(|| {
        let user = User::from_uid(geteuid()).ok().flatten();
        user.map_or_else(|| geteuid().to_string(), |user| user.name)
    })
}

/// Writes one line of the audit log, to which the logger adds the job.
fn log_removal(verb: &str, path: &Path, bytes: u64, reason: &str) {
    log::info!("{verb} owner={} bytes={bytes} path={} reason={reason}", user_name(), shown(path));
}
