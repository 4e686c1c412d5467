//! What one worker node knows of its jobs: small files in a directory of root's. There is no daemon.

mod dir;
mod job;
pub mod processes;
mod record;
pub mod task;

pub use dir::{Dir, Lock};
pub use job::Job;
pub use record::Record;
use sstage_base::message::{Context, Problem, Result};
use sstage_site::config::{self, Config, LAST_GOOD_CONFIG, state_path};

pub struct Node {
    pub state: Dir,
    pub config: Config,
    /// Why the config file cannot be used. `config` is then the last one that could.
    pub config_fault: Option<Problem>,
}

impl Node {
    /// For root's helpers. A broken config does not stop them from cleaning up.
    pub fn for_hook() -> Result<Self> {
        let state = make_state()?;
        let (config, config_fault) = match load_and_remember(&state) {
            Ok(config) => (config, None),
            Err(fault) => (last_good_config(), Some(fault)),
        };
        Ok(Self { state, config, config_fault })
    }

    /// For commands. `None` if no job has run here.
    pub fn existing(config: Config) -> Result<Option<Self>> {
        let state = absent_is_none(Dir::open(&state_path()?))?;
        Ok(state.map(|state| Self { state, config, config_fault: None }))
    }

    /// Guards the list of jobs, the ledger and the cache's catalogue. It is held only briefly.
    pub fn lock(&self) -> Result<Lock> {
        self.state.lock("lock")
    }

    pub fn job(&self, id: u32) -> Result<Option<Job>> {
        let dir =
            absent_is_none(self.state.child("jobs").and_then(|jobs| jobs.child(id.to_string())))?;
        Ok(dir.map(|dir| Job { id, dir }))
    }

    /// The jobs that the caller may see: for root, all.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        let Some(jobs) = absent_is_none(self.state.child("jobs"))? else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for id in jobs.numbers()? {
            match self.job(id) {
                Err(problem) if problem.is(nix::errno::Errno::EACCES) => {}
                job => found.extend(job?),
            }
        }
        Ok(found)
    }
}

/// The site's config, or the last good one if it is broken. It writes nothing.
pub fn usable_config() -> Config {
    Config::load(None).unwrap_or_else(|_| last_good_config())
}

fn make_state() -> Result<Dir> {
    let path = state_path()?;
    std::fs::create_dir_all(&path).on("make", &path)?;
    Dir::open(&path)
}

fn load_and_remember(state: &Dir) -> Result<Config> {
    let text = config::read_text(None)?;
    let config = Config::parse(&text, config::DEFAULT_PATH.as_ref())?;
    if state.text(LAST_GOOD_CONFIG).as_ref() != Some(&text)
        && let Err(problem) = state.replace(LAST_GOOD_CONFIG, &text)
    {
        log::warn!("{problem}");
    }
    Ok(config)
}

/// With none, sstage is off: defaults might name a scratch root that the site never meant.
fn last_good_config() -> Config {
    let loaded = state_path().and_then(|path| Config::load(Some(&path.join(LAST_GOOD_CONFIG))));
    loaded.unwrap_or_else(|_| Config { enabled: false, ..Config::default() })
}

pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(std::fs::read_to_string(PATH).on("read", PATH)?.trim().into())
}

pub fn absent_is_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(problem) if problem.is(nix::errno::Errno::ENOENT) => Ok(None),
        other => other.map(Some),
    }
}
