//! Many small pieces of work in one worker. A process for each would cost more than the work does,
//! and each would wait for its round trips alone.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::{Work, WorkerContext};
use sstage_base::message::{Problem, Result, counted};
use sstage_files::copy::side_by_side;
use sstage_files::walk::{lock, most_threads};

const AT_ONCE: usize = 32;

/// The pieces must all use one volume, as a worker holds a share of only one.
#[derive(Serialize, Deserialize)]
pub struct Batch<W>(pub Vec<W>);

impl<W: Work + Clone + Sync> Work for Batch<W>
where
    W::Output: Send,
{
    type Output = Vec<W::Output>;
    const FILLS_SCRATCH: bool = W::FILLS_SCRATCH;

    fn doing(&self) -> String {
        and_more(self.0.first().map(W::doing).unwrap_or_default(), self.0.len())
    }

    fn run(self, context: &WorkerContext) -> Result<Self::Output> {
        each(&self.0, |work| work.clone().run(context))
    }
}

/// Completes what [`Work::doing`] says of the first of `count` sources.
pub fn and_more(first: String, count: usize) -> String {
    match count {
        0 | 1 => first,
        _ => format!("{first} and {}", counted(count as u64 - 1, "more source")),
    }
}

/// Calls `work` for the items side by side. It fails with the first item in the list that does,
/// whichever failed soonest, so that a job fails in the same way each time.
pub fn each<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let outcomes = Mutex::new(Vec::new());
    let ended = side_by_side(items, AT_ONCE.min(most_threads()), |index, item| {
        let outcome = work(item);
        let goes_on = outcome.as_ref().map(drop).map_err(Problem::clone);
        lock(&outcomes).push((index, outcome));
        goes_on
    });
    let mut outcomes = std::mem::take(&mut *lock(&outcomes));
    outcomes.sort_by_key(|(index, _)| *index);
    let all = outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<_>>()?;
    ended.map(|()| all)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn outputs_keep_the_order_of_their_items() {
        let items: Vec<usize> = (0..200).collect();
        assert_eq!(each(&items, |item| Ok(*item)), Ok(items));
    }

    #[test]
    fn items_run_side_by_side_and_the_first_in_the_list_gives_the_error() {
        let both_run = Barrier::new(2);
        let failed = each(&["first", "second"], |name| {
            both_run.wait();
            Err::<(), _>(Problem::new(*name))
        });
        assert_eq!(failed.unwrap_err().cause, "first");
    }
}
