//! Finds how many threads a walk should use.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::limiter::RequestLimiter;

pub const INTERVAL: Duration = Duration::from_millis(40);
/// Where a walk starts on a network file system.
pub const THREADS_FOR_LATENCY: usize = 64;

/// Running totals, or what was added to them over one interval.
#[derive(Clone, Copy)]
pub struct Sample {
    seconds: f64,
    cpu_seconds: f64,
    /// Times that a thread gave up its core to wait.
    waits: f64,
    steps: f64,
}

impl Sample {
    pub fn take(start: Instant, limiter: &RequestLimiter) -> Self {
        let usage = getrusage(UsageWho::RUSAGE_SELF).ok();
        let cpu =
            usage.map_or(0, |used| (used.user_time() + used.system_time()).num_microseconds());
        Self {
            seconds: start.elapsed().as_secs_f64(),
            cpu_seconds: cpu as f64 / 1e6,
            waits: usage.map_or(0, |used| used.voluntary_context_switches()) as f64,
            steps: limiter.activity() as f64,
        }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            seconds: self.seconds - earlier.seconds,
            cpu_seconds: self.cpu_seconds - earlier.cpu_seconds,
            waits: self.waits - earlier.waits,
            steps: self.steps - earlier.steps,
        }
    }
}

/// Doubles the threads while they mostly wait and doubling pays, and halves them again while they
/// keep every core busy and halving costs nothing.
pub struct Pace {
    cores: usize,
    /// The threads and the rate from before a change that is on trial.
    trial: Option<(usize, f64)>,
    /// Intervals to sit out, and how many after the next trial that fails.
    rest: u32,
    next_rest: u32,
}

impl Pace {
    pub fn new(cores: usize) -> Self {
        Self { cores, trial: None, rest: 0, next_rest: 2 }
    }

    /// The threads to use next, given an interval in which `threads` all had work.
    pub fn adjust(&mut self, threads: usize, interval: Sample) -> usize {
        let rate = interval.steps / interval.seconds;
        if let Some((before, rate_before)) = self.trial.take()
            && threads <= 2 * before
            && rate < if threads < before { 0.9 } else { 1.25 } * rate_before
        {
            self.rest = self.next_rest;
            self.next_rest = (2 * self.next_rest).min(64);
            return before;
        }
        if self.rest > 0 {
            self.rest -= 1;
            return threads;
        }
        let cores_idle = interval.cpu_seconds < 0.8 * self.cores as f64 * interval.seconds;
        if cores_idle && interval.waits > interval.steps / 8.0 {
            self.trial = Some((threads, rate));
            return 2 * threads;
        }
        if !cores_idle && threads >= 2 * self.cores {
            self.trial = Some((threads, rate));
            return threads / 2;
        }
        threads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The usual number of threads on four cores, for steps that take `cpu` and wait `latency`.
    fn settles_at(cpu: f64, latency: f64, most_a_second: f64) -> usize {
        settles_from(4, cpu, latency, most_a_second)
    }

    fn settles_from(mut threads: usize, cpu: f64, latency: f64, most_a_second: f64) -> usize {
        let mut pace = Pace::new(4);
        let mut history: Vec<usize> = (0..200)
            .map(|_| {
                let steps = (threads as f64 / (cpu + latency)).min(4.0 / cpu).min(most_a_second);
                let waits = if latency > 0.0 { steps } else { 0.0 };
                let interval = Sample { seconds: 1.0, cpu_seconds: steps * cpu, waits, steps };
                threads = pace.adjust(threads, interval);
                threads
            })
            .collect();
        history.sort_unstable();
        history[100]
    }

    #[test]
    fn a_source_that_never_waits_gets_a_thread_a_core() {
        assert_eq!(settles_at(20e-6, 0.0, f64::MAX), 4);
        let cores_taken_by_others = 1000.0;
        assert_eq!(settles_at(20e-6, 0.0, cores_taken_by_others), 4);
    }

    #[test]
    fn threads_that_a_passing_stall_brought_go_again() {
        assert_eq!(settles_from(128, 20e-6, 0.0, f64::MAX), 4);
    }

    #[test]
    fn latency_is_met_with_threads() {
        assert_eq!(settles_at(50e-6, 2e-3, f64::MAX), 256);
    }

    #[test]
    fn a_saturated_server_gets_no_more_than_it_can_serve() {
        assert_eq!(settles_at(50e-6, 2e-3, 15_000.0), 32);
    }
}
