//! When `live` takes its next look, and what the job's log is told of the last.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::stage_out::live::Report;
use sstage_base::message::{Problem, Result, shown};
use sstage_state::Record;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const MAX_WARNINGS: usize = 100;

pub struct Looks {
    interval: Duration,
    due: Instant,
    last_look: Instant,
    /// When something last moved, here or on another node.
    last_news: Instant,
    /// Why results are not getting home.
    pub failure: Option<Problem>,
    told: HashSet<String>,
}

impl Looks {
    pub fn new(interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            interval,
            due: now,
            last_look: now,
            last_news: now,
            failure: None,
            told: HashSet::new(),
        }
    }

    pub fn expect_news(&mut self) {
        self.last_news = Instant::now();
    }

    /// Between its own looks, a node answers the others: often after news, and then less and less.
    fn next(&self, record: &Record) -> Option<Instant> {
        let mut live =
            record.outputs.iter().filter(|output| output.live || output.resume).peekable();
        live.peek()?;
        let pause =
            (self.last_look.saturating_duration_since(self.last_news) / 2).min(self.interval / 4);
        let answers = self.failure.is_none() && live.any(|output| output.is_merged());
        let answer = answers.then(|| self.last_look + pause.max(SHORTEST_PAUSE));
        Some(answer.map_or(self.due, |answer| answer.min(self.due)))
    }

    pub fn time_to_next(&self, record: &Record) -> Duration {
        self.next(record)
            .map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()))
    }

    /// `Some` if it is time for a look, with whether that is one of the node's own.
    pub fn take_next(&mut self, record: &Record) -> Option<bool> {
        let now = Instant::now();
        self.next(record).filter(|next| *next <= now)?;
        let is_due = self.due <= now;
        if is_due {
            self.due = now + self.interval;
        }
        Some(is_due)
    }

    /// Returns the lines for the job's log. A failure that lasts is told once.
    pub fn hear(&mut self, report: Result<Report>, record: &Record, was_due: bool) -> Vec<String> {
        let report = report
            .unwrap_or_else(|problem| Report { failures: vec![problem], ..Report::default() });
        let (now, node) = (Instant::now(), shown(&*record.job.node));
        self.last_look = now;
        if report.was_busy {
            self.last_news = now;
        }
        if let Some(wait) = report.look_again_in.filter(|_| report.failures.is_empty()) {
            self.due = self.due.min(now + wait);
        }
        self.due = self.due.max(now + SHORTEST_PAUSE);
        let mut lines = report.lines;
        for warning in report.warnings.iter().map(Problem::as_warning) {
            if self.told.len() < MAX_WARNINGS && self.told.insert(warning.clone()) {
                lines.push(warning);
            }
        }
        match report.failures.into_iter().next() {
            Some(problem) if self.failure.is_none() => {
                log::warn!("{problem}");
                self.failure = Some(problem.clone());
                let problem =
                    problem.within(format_args!("results of node {node} are not getting home"));
                lines.push(problem.hint("mend the cause; sstage keeps trying, and keeps on the node what is left at the job's end").as_warning());
            }
            None if self.failure.is_some() && was_due => {
                lines.push(format!("sstage: results of node {node} are getting home again"));
                self.failure = None;
            }
            _ => {}
        }
        lines
    }
}
