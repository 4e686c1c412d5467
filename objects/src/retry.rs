//! Which failures are tried again, and for how long.

use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};

use crate::failure::{Attempt, Failure};
use crate::network;

const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// No try starts later than this after the first failure.
fn patience(failure: &Failure) -> Duration {
    Duration::from_secs(match failure {
        // The Hub counts requests over five minutes.
        Failure::Refused(refusal) if refusal.status == 429 => 330,
        Failure::Refused(refusal) if refusal.is_throttling() => 120,
        Failure::Refused(refusal) if refusal.is_passing() => 30,
        // A server that has answered before may be restarting. Any other is likely a mistake.
        Failure::Unreachable { .. } | Failure::Broken { .. } if !network::has_answered() => 1,
        Failure::Unreachable { .. } => 6,
        Failure::Broken { .. } => 30,
        Failure::Refused(_) | Failure::Final(_) => 0,
    })
}

pub async fn retried<T, F: Future<Output = Attempt<T>>>(attempt: impl FnMut() -> F) -> Attempt<T> {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(5))
        .with_jitter()
        .without_max_times();
    let mut first_failure = None;
    let adjust = move |failure: &Failure, wait: Option<Duration>| {
        let spent = first_failure.get_or_insert_with(Instant::now).elapsed();
        let asked = failure.refusal().and_then(|refusal| refusal.retry_after);
        let wait = wait?.max(asked.unwrap_or_default().min(LONGEST_WAIT));
        patience(failure)
            .checked_sub(spent)
            .filter(|left| !left.is_zero())
            .map(|left| wait.min(left))
    };
    attempt.retry(backoff).adjust(adjust).await
}
