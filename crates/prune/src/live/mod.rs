//! Finds the paths that live jobs name, so that pruning leaves those runs alone.

mod named;
mod words;

use std::collections::{HashMap, hash_map};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::unistd::{User, geteuid};
use serde::{Deserialize, Serialize};

pub use named::NamedPaths;
use sstage_base::JobId;
use sstage_base::message::{Problem, Result};
use sstage_base::stored::Bytes;
use sstage_files::walk::note_step;
use sstage_site::config::Config;
use sstage_site::request::{Fields, JobNames, Pattern};
use sstage_site::volume::follow_links;
use sstage_slurm::controller::{self, LiveJob};

/// How long one look-up is trusted.
const MAX_ANSWER_AGE: Duration = Duration::from_secs(60);
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(300);
/// Past this many tasks of one array, the index counts as unknown.
const MAX_TASKS: usize = 1000;

/// What to ask about live jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LiveJobQuery {
    /// The job that this command runs in, which is not "another job".
    pub own_job: Option<JobId>,
    /// An array, and the directories that its request names for each of its tasks.
    pub siblings: Option<(JobId, Vec<Pattern>)>,
}

/// Looks live jobs up when that is first needed, and again once the answer is stale.
pub struct LiveJobs<'a> {
    query: Option<LiveJobQuery>,
    config: &'a Config,
    answer: Option<(Instant, Result<NamedPaths>)>,
}

impl<'a> LiveJobs<'a> {
    /// Without a query, no job counts as live.
    pub fn new(query: Option<LiveJobQuery>, config: &'a Config) -> Self {
        Self { query, config, answer: None }
    }

    pub fn named(&mut self) -> Result<&NamedPaths> {
        self.answer.take_if(|(since, answer)| answer.is_ok() && since.elapsed() > MAX_ANSWER_AGE);
        let (_, answer) = self.answer.get_or_insert_with(|| {
            let answer = self.query.as_ref().map_or(Ok(NamedPaths::default()), |query| {
                ask_with_timeout(query.clone(), self.config.clone())
            });
            (Instant::now(), answer.map_err(|problem| problem.within("cannot look up live jobs")))
        });
        answer.as_ref().map_err(Problem::clone)
    }
}

/// Asks on another thread, because a job may name a path on a volume that hangs.
fn ask_with_timeout(query: LiveJobQuery, config: Config) -> Result<NamedPaths> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(query.ask(&config)));
    let began = Instant::now();
    while began.elapsed() < LOOK_UP_TIMEOUT {
        // This wait has its own timeout and message, so it must not look like a stall.
        note_step();
        match receiver.recv_timeout(Duration::from_millis(250)) {
            Ok(answer) => return answer,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    Err(Problem::new("it took too long"))
}

impl LiveJobQuery {
    fn ask(&self, config: &Config) -> Result<NamedPaths> {
        let mut jobs = controller::live_jobs(config)?;
        jobs.retain(|job| Some(job.id) != self.own_job);
        let mut named = NamedPaths::default();
        if jobs.is_empty() {
            return Ok(named);
        }
        let submit_lines = controller::submit_lines(config)?;
        let user = User::from_uid(geteuid()).ok().flatten();
        let mut scripts = HashMap::new();
        let mut links = Links::default();
        let mut budgets = HashMap::new();
        for job in &jobs {
            let own = job.uid == geteuid().as_raw();
            let (script, tasks) = match scripts.entry(job.array.map_or(job.id, |array| array.0)) {
                hash_map::Entry::Occupied(seen) => seen.into_mut(),
                hash_map::Entry::Vacant(new) if own && job.has_script => {
                    new.insert((controller::batch_script(config, job.id)?, 0))
                }
                hash_map::Entry::Vacant(new) => new.insert((Vec::new(), 0)),
            };
            *tasks += 1;
            let mut literal = self.requested_by(job, user.as_ref());
            if *tasks <= MAX_TASKS {
                let texts = job.texts.iter().chain(submit_lines.get(&job.id)).chain([&*script]);
                let text = texts.map(Vec::as_slice).collect::<Vec<_>>().join(&b'\n');
                let variables = variables(job, user.as_ref().filter(|_| own), *tasks < MAX_TASKS);
                // All the jobs of another user share one budget, so that nobody can fill our
                // memory.
                let budget = budgets.entry(job.uid).or_insert(words::MAX_BYTES);
                if own {
                    *budget = words::MAX_BYTES;
                }
                let paths = words::paths(&text, &job.work_dir, variables, budget);
                if own && paths.is_none() {
                    return Err(Problem::new(format!("job {} names too many paths", job.id)));
                }
                for path in paths.unwrap_or_default() {
                    let real = links.follow(&path);
                    *budget = budget.saturating_sub(real.as_os_str().len());
                    // Only our own wildcards count, as another user's could stop all pruning.
                    if own && path.as_os_str().as_bytes().contains(&b'*') {
                        named.wildcards.insert(real, job.id);
                    } else if own || *budget > 0 {
                        named.paths.insert(real, job.id);
                    } else {
                        break;
                    }
                }
                // Each of these fields may also be one path that contains spaces.
                literal.extend(job.texts.iter().map(|t| job.work_dir.join(OsStr::from_bytes(t))));
                literal.push(job.work_dir.clone());
            }
            named.paths.extend(literal.iter().map(|path| (links.follow(path), job.id)));
        }
        Ok(named)
    }

    fn requested_by(&self, job: &LiveJob, user: Option<&User>) -> Vec<PathBuf> {
        let Some(((array, task), (own, directories))) = job.array.zip(self.siblings.as_ref())
        else {
            return Vec::new();
        };
        let (array_job, array_task) = (Some(array), Some(task));
        let names = Some(JobNames { name: Bytes(job.name.clone()), array_job, array_task });
        let user = user.map(|user| user.name.clone().into()).unwrap_or_default();
        let fields = Fields { job: job.id, user, node: "*".into(), names };
        directories.iter().filter(|_| array == *own).map(|dir| dir.expand(&fields)).collect()
    }
}

fn variables(job: &LiveJob, user: Option<&User>, index_known: bool) -> words::JobVariables {
    let mut variables = words::JobVariables::new();
    let mut set = |names: &[&str], value: &OsStr| {
        variables.extend(names.iter().map(|&name| (name.into(), value.as_bytes().into())));
    };
    set(&["PWD", "SLURM_SUBMIT_DIR"], job.work_dir.as_ref());
    set(&["%x", "SLURM_JOB_NAME"], &job.name);
    set(&["%A", "SLURM_ARRAY_JOB_ID"], job.array.map_or(job.id, |a| a.0).to_string().as_ref());
    if index_known {
        set(&["%j", "SLURM_JOB_ID", "SLURM_JOBID"], job.id.to_string().as_ref());
    }
    if let Some((_, task)) = job.array.filter(|_| index_known) {
        set(&["%a", "SLURM_ARRAY_TASK_ID"], task.to_string().as_ref());
    }
    if let Some(user) = user {
        set(&["%u", "USER", "LOGNAME", "SLURM_JOB_USER"], user.name.as_ref());
        set(&["HOME"], user.dir.as_ref());
    }
    variables
}

/// For each path that was looked at: `None` if nothing is there, or else its target if it is a link.
#[derive(Default)]
struct Links(HashMap<PathBuf, Option<Option<PathBuf>>>);

impl Links {
    /// Follows links as far as `path` exists.
    fn follow(&mut self, path: &Path) -> PathBuf {
        let mut exists = path.is_absolute();
        follow_links(path, |name| {
            let look_up = || name.exists().then(|| name.read_link().ok());
            let found =
                exists.then(|| self.0.entry(name.into()).or_insert_with(look_up).clone()).flatten();
            exists = found.is_some();
            found.flatten().into()
        })
    }
}
