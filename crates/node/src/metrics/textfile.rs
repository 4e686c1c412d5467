//! `metrics.textfile`. One process rewrites it for as long as the node has jobs, and then ends.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Scratch, counters};
use sstage_base::message::{Context, Result};
use sstage_site::config::Config;
use sstage_state::{Lock, Node};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program, Registered};

pub const PROGRAMS: &[Registered] = &[spawn::register::<Writer>()];

const LOCK: &str = "metrics.lock";
const POLL: Duration = Duration::from_millis(500);
/// What jobs write shows in no state of ours.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Does nothing unless the site has named a file. A failure is only logged.
pub fn write_textfile(config: &Config) {
    let Some(path) = &config.metrics.textfile else { return };
    let write = || {
        let text: String = super::gather(config)?.iter().map(ToString::to_string).collect();
        // The directory is often node_exporter's own, so root opens no name that is there.
        let replace = || {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(text.as_bytes())?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            file.persist(&**path).map(drop).map_err(|failed| failed.error)
        };
        replace().on("write", &**path)
    };
    write().unwrap_or_else(|problem| log::warn!("{problem}"));
}

/// For a prolog or an epilog. It returns at once.
pub fn keep_textfile_current(node: &Node) {
    let start = || {
        let Some(lock) = node.state.try_lock(LOCK)? else { return Ok(()) };
        spawn::detach(&Writer { lock }).map(drop)
    };
    if node.config.metrics.textfile.is_some() {
        start().unwrap_or_else(|problem| log::warn!("{problem}"));
    }
}

#[derive(Serialize, Deserialize)]
struct Writer {
    lock: Lock,
}

impl Program for Writer {
    fn main(self, _: Channel) -> Result<()> {
        let mut lock = self.lock;
        loop {
            // It may run for months, so it reads the config anew.
            let node = Node::for_hook()?;
            let (seen, began) = (last_changes(&node), Instant::now());
            let is_last = node.config.metrics.textfile.is_none() || is_idle(&node)?;
            write_textfile(&node.config);
            if is_last {
                // A hook that found the lock taken has left a change to be seen here.
                drop(lock);
                let again = (last_changes(&node) != seen).then(|| node.state.try_lock(LOCK));
                let Some(taken) = again.transpose()?.flatten() else { return Ok(()) };
                lock = taken;
            }
            // Measuring takes at most a tenth of the time.
            std::thread::sleep(began.elapsed() * 9);
            while !is_last && last_changes(&node) == seen && began.elapsed() < LONGEST_PAUSE {
                std::thread::sleep(POLL);
            }
        }
    }
}

fn scratch_of(node: &Node) -> Option<Scratch> {
    Scratch::existing(&node.config.scratch.root, &node.config).ok()?
}

fn is_idle(node: &Node) -> Result<bool> {
    Ok(node.jobs()?.is_empty() && !scratch_of(node).is_some_and(|scratch| scratch.has_trash()))
}

/// Whatever comes or goes changes one of these times.
fn last_changes(node: &Node) -> Vec<Option<SystemTime>> {
    let in_state = ["jobs", "kept", counters::FILE].map(|name| node.state.about_entry(name));
    let trash = scratch_of(node).and_then(|scratch| scratch.trash().ok()?.about().ok());
    in_state.into_iter().chain([trash]).map(|about| about?.modified().ok()).collect()
}
