//! Keeps a copy's status up to date, for waiting tasks and `sstage status`.

use std::time::SystemTime;

use super::status::{CopyDir, Progress, State, Status};
use sstage_base::amount::Amount;
use sstage_base::message::Result;

pub struct StatusWriter {
    copy: CopyDir,
    /// As it was before the running worker began.
    status: Status,
    by_worker: Amount,
    copying_since: Option<SystemTime>,
}

impl StatusWriter {
    pub fn new(copy: &CopyDir, status: Status) -> Self {
        Self { copy: copy.clone(), status, by_worker: Amount::default(), copying_since: None }
    }

    /// It shows from the next [`StatusWriter::save`] on.
    pub fn set(&mut self, state: State) {
        if matches!(state, State::Copying { .. }) {
            self.copying_since.get_or_insert_with(SystemTime::now);
        }
        (self.status.state, self.by_worker) = (state, Amount::default());
    }

    pub fn is_publishing(&self) -> bool {
        self.status.state == State::Publishing
    }

    pub fn count(&mut self, by_worker: Amount) {
        self.by_worker = by_worker;
    }

    pub fn end_worker(&mut self) {
        self.set(self.state());
    }

    pub fn save(&self, waiting_for: Option<&str>) -> Result<()> {
        let waiting = waiting_for.map(|reason| State::Waiting { reason: reason.into() });
        let progress = match (self.state(), self.copying_since) {
            (State::Copying { done, total }, Some(since)) => Some(Progress { done, total, since }),
            _ => None,
        };
        let state = waiting.unwrap_or_else(|| self.state());
        self.copy.save(&Status { state, progress, ..self.status.clone() })
    }

    pub fn state(&self) -> State {
        match self.status.state {
            State::Sizing { found } => State::Sizing { found: found + self.by_worker.files },
            State::Copying { done, total } => State::Copying { done: done + self.by_worker, total },
            ref other => other.clone(),
        }
    }
}
