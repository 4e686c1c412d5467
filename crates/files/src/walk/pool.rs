//! The threads of a walk.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};
use std::time::Instant;

use super::dir_handle::{BUDGET, DirHandle, Opened, retry};
use super::limiter::RequestLimiter;
use super::pace::{INTERVAL, Pace, Sample, THREADS_FOR_LATENCY};
use super::queue::{Operation, WalkQueue, WalkTask};
use super::{Hold, Visitor, WalkDir, list, lock};
use sstage_base::message::{Context, Problem, Result};

/// It is asked once, as the answer is read from several files of the cgroup.
static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// A walk in progress.
pub struct Walk<'a, V: Visitor> {
    visitor: &'a V,
    limiter: &'a RequestLimiter,
    state: Mutex<State<V>>,
    ended: AtomicBool,
    wake_worker: Condvar,
    wake_supervisor: Condvar,
}

struct State<V: Visitor> {
    queue: WalkQueue<V::Note, V::Job>,
    /// How many threads should be at work.
    wanted: usize,
    /// How many there can be.
    most: usize,
    started: usize,
    busy: usize,
    outcome: Option<Result<()>>,
}

impl<'a, V: Visitor> Walk<'a, V> {
    /// Runs `first` in `start`, and all that follows from it.
    pub fn run(
        visitor: &'a V,
        limiter: &'a RequestLimiter,
        start: &Arc<WalkDir<V::Note>>,
        first: V::Job,
    ) -> Result<()> {
        let cores = *CORES;
        let mut queue = WalkQueue::new();
        queue.add_job(start.hold(), first);
        let most = BUDGET.threads;
        // Past this many, threads on a local disk mostly queue for its locks.
        let wanted = cores.min(32).min(most);
        let state = Mutex::new(State { queue, wanted, most, started: 0, busy: 0, outcome: None });
        let (ended, wake_worker, wake_supervisor) = Default::default();
        let walk = Self { visitor, limiter, state, ended, wake_worker, wake_supervisor };
        thread::scope(|scope| walk.supervise(scope, Pace::new(cores)));
        lock(&walk.state).outcome.take().expect("the supervisor waits for the outcome")
    }

    /// Goes into `place`, a directory in `parent`.
    pub fn descend(&self, parent: &Arc<WalkDir<V::Note>>, place: Arc<DirHandle>, note: V::Note) {
        let parent = Some(parent.hold().0);
        let dir = Arc::new(WalkDir { place, note, parent, pending: AtomicUsize::new(0) });
        self.add(|queue| queue.add_unlisted(dir.hold()));
    }

    /// Has an entry whose kind the listing did not give visited again, in its turn as a directory.
    pub fn revisit_as_directory(&self, dir: &Arc<WalkDir<V::Note>>, name: &OsStr) {
        self.add(|queue| queue.add_subdirectory(dir, name));
    }

    /// Hands the rest of some work to the next free thread, before anything new is begun.
    pub fn share(&self, hold: Hold<V::Note>, job: V::Job) {
        self.add(|queue| queue.add_begun(hold, job));
    }

    /// Ends the walk before the task that failed has returned.
    pub fn fail(&self, problem: Problem) {
        self.end(&mut lock(&self.state), Err(problem));
    }

    /// Whether the walk has failed, so that long work should stop.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }

    /// Queues new work.
    pub fn defer(&self, hold: Hold<V::Note>, job: V::Job) {
        self.add(|queue| queue.add_job(hold, job));
    }

    /// Says that requests go over a network, so that the walk need not find that out.
    pub fn expect_latency(&self) {
        let mut state = lock(&self.state);
        state.wanted = state.wanted.max(THREADS_FOR_LATENCY).min(state.most);
    }

    fn add(&self, work: impl FnOnce(&mut WalkQueue<V::Note, V::Job>)) {
        let mut state = lock(&self.state);
        work(&mut state.queue);
        self.call_for_help(&state);
    }

    fn limit(&self, state: &State<V>) -> usize {
        state.wanted.min(self.limiter.max_requests())
    }

    fn call_for_help(&self, state: &State<V>) {
        if state.busy < self.limit(state) && state.queue.backlog() > 0 {
            let idle_workers = state.started > state.busy;
            if idle_workers { &self.wake_worker } else { &self.wake_supervisor }.notify_one();
        }
    }

    fn end(&self, state: &mut State<V>, outcome: Result<()>) {
        state.outcome.get_or_insert(outcome);
        self.ended.store(true, Ordering::Relaxed);
        self.wake_worker.notify_all();
        self.wake_supervisor.notify_one();
    }

    /// Starts threads as they are needed, and keeps their number in step with the file system.
    fn supervise<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, mut pace: Pace) {
        let start = Instant::now();
        let mut last = (start, Sample::take(start, self.limiter));
        let mut state = lock(&self.state);
        while state.outcome.is_none() {
            let waiting = state.queue.backlog() > 0;
            if waiting && state.started == state.busy && state.started < self.limit(&state) {
                state = self.start_worker(scope, state);
                continue;
            }
            if last.0.elapsed() >= INTERVAL {
                let sample = Sample::take(start, self.limiter);
                if waiting && state.busy >= state.wanted {
                    state.wanted = pace.adjust(state.wanted, sample.since(last.1)).min(state.most);
                }
                last = (Instant::now(), sample);
                // The limit may have been raised, here or by the watcher.
                self.call_for_help(&state);
                continue;
            }
            let woken = self.wake_supervisor.wait_timeout(state, INTERVAL);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn start_worker<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        mut state: MutexGuard<'scope, State<V>>,
    ) -> MutexGuard<'scope, State<V>> {
        // Doubling at once is quicker than waiting for each new thread to ask for the next.
        let count = state.started.clamp(1, self.limit(&state).saturating_sub(state.started).max(1));
        state.started += count;
        drop(state);
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, || self.work()).err();
        let mut refusals: Vec<_> = (0..count).filter_map(spawn).collect();
        let mut state = lock(&self.state);
        state.started -= refusals.len();
        if let Some(error) = refusals.pop() {
            (state.most, state.wanted) = (state.started, state.started);
            if state.started == 0 {
                let refused = Err(error).doing("start a thread");
                let hint = "raise the limit on processes (ulimit -u)";
                self.end(&mut state, refused.map_err(|problem| problem.hint(hint)));
            }
        }
        state
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        while state.outcome.is_none() {
            let Some(task) = self.take(&mut state) else {
                state = self.wake_worker.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            let result = catch_unwind(AssertUnwindSafe(|| self.perform(task)))
                .unwrap_or_else(|_| Err(Problem::new("a thread crashed").hint("report this bug")));
            self.limiter.end();
            state = lock(&self.state);
            state.busy -= 1;
            if result.is_err() || (state.busy == 0 && state.queue.backlog() == 0) {
                self.end(&mut state, result);
            }
        }
    }

    fn take(&self, state: &mut State<V>) -> Option<WalkTask<V::Note, V::Job>> {
        if state.busy >= state.wanted || state.queue.backlog() == 0 || !self.limiter.try_begin() {
            return None;
        }
        let task = state.queue.take(state.wanted).expect("there is a backlog");
        state.busy += 1;
        self.call_for_help(state);
        Some(task)
    }

    fn perform(&self, (Hold(mut dir), work): WalkTask<V::Note, V::Job>) -> Result<()> {
        match work {
            Operation::Entry(name, kind) => self.visitor.entry(self, &dir, name, kind)?,
            Operation::Job(job) => self.visitor.job(self, &dir, job)?,
            Operation::List(opened) => {
                self.list(&dir, opened).or_else(|errno| self.visitor.unlistable(&dir, errno))?;
            }
        }
        self.limiter.tick();
        while dir.pending.fetch_sub(1, Ordering::AcqRel) == 1
            && let Some(parent) = dir.parent.clone()
        {
            self.visitor.leave(&dir)?;
            self.limiter.tick();
            dir = parent;
        }
        Ok(())
    }

    fn list(&self, dir: &Arc<WalkDir<V::Note>>, opened: Option<Arc<Opened>>) -> nix::Result<()> {
        let opened = opened.map_or_else(|| retry(|| dir.place.open()), Ok)?;
        if let Some(piece) = retry(|| list::read(opened.as_fd()))? {
            self.add(|queue| queue.add_piece(dir, piece, opened));
        }
        Ok(())
    }
}
