//! The files in an owner's notes that say which saves wait for which job.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, renameat};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};
use serde::{Deserialize, Serialize};

use crate::notes::{self, Notes};
use crate::trash::open_file;
use sstage_base::JobId;
use sstage_base::message::{Context, Result};
use sstage_base::stored::{Bytes, Format};
use sstage_site::config::SavePattern;
use sstage_site::config::prune::PruneConfig;
use sstage_site::request::Pattern;

const LIST: &str = "postponed.json";
const NEW_LIST: &str = "postponed.new";
const LOCK: &str = "postponed.lock";
/// Its time is when a job's end last asked about all the jobs that are waited for.
const ASKED: &str = "postponed.asked";
const ASKING_INTERVAL: Duration = Duration::from_secs(600);

/// The part of one job's prune that waits for one other job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Postponed {
    pub after: JobId,
    /// The job that asked for the prune. `log` is its log.
    pub job: Option<JobId>,
    pub dir: Bytes,
    pub keep: NonZeroU32,
    pub patterns: Vec<SavePattern>,
    pub siblings: Option<(JobId, Vec<Pattern>)>,
    /// Only these may go. Later saves belong to a job that did not ask for pruning.
    pub saves: BTreeSet<Bytes>,
    pub log: Option<Bytes>,
}

#[derive(Serialize, Deserialize)]
struct List {
    prunes: Vec<Postponed>,
}

impl Format for List {
    const NAME: &str = "list of postponed prunes";
    const VERSION: u32 = 1;
}

fn marker(job: JobId) -> String {
    format!("after-{job}")
}

fn has(notes: &Path, name: &str) -> bool {
    notes.join(name).symlink_metadata().is_ok()
}

fn is_time_to_ask(notes: &Path) -> bool {
    let asked = notes.join(ASKED).symlink_metadata().and_then(|stamp| stamp.modified());
    let age = asked.ok().and_then(|time| time.elapsed().ok());
    has(notes, LIST) && age.is_none_or(|age| age >= ASKING_INTERVAL)
}

/// Whether the end of this job of `uid` has postponed prunes to see to. Any user can check this, so
/// most epilogs need no sudo.
pub fn is_due(config: &PruneConfig, uid: u32, job: JobId) -> bool {
    notes::directory(config, uid).is_some_and(|dir| has(&dir, &marker(job)) || is_time_to_ask(&dir))
}

fn own_notes(config: &PruneConfig, test: impl Fn(&Path) -> bool) -> bool {
    notes::directory(config, geteuid().as_raw()).is_some_and(|dir| test(&dir))
}

/// Whether any prune of `uid` is postponed.
pub fn exists(config: &PruneConfig, uid: u32) -> bool {
    notes::directory(config, uid).is_some_and(|dir| has(&dir, LIST))
}

pub fn waits_for(config: &PruneConfig, job: JobId) -> bool {
    own_notes(config, |dir| has(dir, &marker(job)))
}

/// The jobs that this user's saves wait for.
pub fn all_jobs(config: &PruneConfig) -> Result<BTreeSet<JobId>> {
    change(config, |all| jobs_of(all))
}

/// As [`all_jobs`] once in an interval, and otherwise none.
pub fn all_jobs_if_due(config: &PruneConfig) -> Result<BTreeSet<JobId>> {
    if !own_notes(config, is_time_to_ask) {
        return Ok(BTreeSet::new());
    }
    let notes = Notes::open(config)?;
    let _lock = lock(&notes)?;
    if !is_time_to_ask(&notes.path) {
        return Ok(BTreeSet::new());
    }
    write(&notes, ASKED, "\n")?;
    Ok(jobs_of(&read(&notes)?))
}

fn jobs_of(all: &[Postponed]) -> BTreeSet<JobId> {
    all.iter().map(|postponed| postponed.after).collect()
}

/// Edits the list under its lock. An entry that is left without saves is dropped.
pub fn change<T>(config: &PruneConfig, edit: impl FnOnce(&mut Vec<Postponed>) -> T) -> Result<T> {
    let notes = Notes::open(config)?;
    let _lock = lock(&notes)?;
    let mut prunes = read(&notes)?;
    let before = jobs_of(&prunes);
    let outcome = edit(&mut prunes);
    prunes.retain(|postponed| !postponed.saves.is_empty());
    let after = jobs_of(&prunes);
    // A kill may leave a marker too many, which costs little, but never one too few.
    after.difference(&before).try_for_each(|&job| write(&notes, &marker(job), ""))?;
    let mut unwanted: Vec<String> = before.difference(&after).copied().map(marker).collect();
    if prunes.is_empty() {
        unwanted.splice(..0, [LIST.into(), ASKED.into()]);
    } else {
        write(&notes, NEW_LIST, &List { prunes }.encode())?;
        renameat(&notes.dir, NEW_LIST, &notes.dir, LIST).on("write in", &notes.path)?;
    }
    for name in unwanted {
        let _ = unlinkat(&notes.dir, &*name, UnlinkatFlags::NoRemoveDir);
    }
    Ok(outcome)
}

fn lock(notes: &Notes) -> Result<std::fs::File> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT;
    let file = open_file(&notes.dir, LOCK, flags).on("write in", &notes.path)?;
    file.lock().on("lock", &notes.path).map(|()| file)
}

/// A list that cannot be understood counts as empty, since forgetting it only keeps saves.
fn read(notes: &Notes) -> Result<Vec<Postponed>> {
    let (mut text, path) = (Vec::new(), notes.path.join(LIST));
    match open_file(&notes.dir, LIST, OFlag::O_RDONLY) {
        Err(Errno::ENOENT) => return Ok(Vec::new()),
        file => file.on("read", &path)?.read_to_end(&mut text).on("read", &path)?,
    };
    let list = List::decode(&text).inspect_err(|problem| log::warn!("{problem}"));
    Ok(list.map_or(Vec::new(), |list| list.prunes))
}

fn write(notes: &Notes, name: &str, text: &str) -> Result<()> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC;
    let mut file = open_file(&notes.dir, name, flags).on("write in", &notes.path)?;
    file.write_all(text.as_bytes()).on("write in", &notes.path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_list_format_still_opens() {
        let text = r#"{"version":1,"prunes":[{"after":9,"job":7,"dir":"/run","keep":2,"patterns":["m_{n}.pt"],"siblings":[5,["/run/%25a"]],"saves":["/run/m_1.pt"],"log":"/log"}]}"#;
        assert_eq!(List::decode(text.as_bytes()).unwrap().encode(), text);
    }
}
