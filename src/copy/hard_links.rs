//! Remembers files that have several names, so that each is copied once.

use std::collections::HashMap;
use std::sync::Mutex;

use nix::sys::stat::FileStat;

use super::{Identity, identity};
use crate::walk::lock;

/// Bounds memory when the other names lie outside the source, as in a snapshot. Past it, further
/// files are copied once for each name.
const MAX_REMEMBERED: usize = 400_000;

pub enum Claim<C> {
    /// Copy it; nobody waits for it.
    Alone,
    /// Copy it, then call [`HardLinks::publish`].
    First,
    /// It is being copied, and the waiter was queued.
    Queued,
    Copied(C),
}

enum State<C, W> {
    Copying(Vec<W>),
    Copied(C),
}

struct Known<C, W> {
    state: State<C, W>,
    names_to_come: u32,
}

/// `C` says where a copy is, and `W` who waits for one.
pub struct HardLinks<C, W>(Mutex<HashMap<Identity, Box<Known<C, W>>>>);

impl<C, W> Default for HardLinks<C, W> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<C: Clone, W> HardLinks<C, W> {
    /// A file reached through a symbolic link is not one of its own names, and is left alone.
    pub fn claim(&self, stat: &FileStat, followed: bool, waiter: impl FnOnce() -> W) -> Claim<C> {
        if stat.st_nlink < 2 || followed {
            return Claim::Alone;
        }
        let mut files = lock(&self.0);
        let Some(known) = files.get_mut(&identity(stat)) else {
            if files.len() >= MAX_REMEMBERED {
                return Claim::Alone;
            }
            let names_to_come = (stat.st_nlink - 1) as u32;
            let known = Known { state: State::Copying(Vec::new()), names_to_come };
            files.insert(identity(stat), Box::new(known));
            return Claim::First;
        };
        known.names_to_come = known.names_to_come.saturating_sub(1);
        match &mut known.state {
            State::Copying(waiters) => {
                waiters.push(waiter());
                Claim::Queued
            }
            State::Copied(copy) => {
                let copy = copy.clone();
                if known.names_to_come == 0 {
                    files.remove(&identity(stat));
                }
                Claim::Copied(copy)
            }
        }
    }

    /// Ends a [`Claim::First`], with the copy or without one, and returns who waited.
    pub fn publish(&self, stat: &FileStat, copy: Option<C>) -> Vec<W> {
        let mut files = lock(&self.0);
        let Some(Known { state, names_to_come }) =
            files.remove(&identity(stat)).map(|known| *known)
        else {
            return Vec::new();
        };
        if let (Some(copy), 1..) = (copy, names_to_come) {
            let known = Known { state: State::Copied(copy), names_to_come };
            files.insert(identity(stat), Box::new(known));
        }
        match state {
            State::Copying(waiters) => waiters,
            State::Copied(_) => Vec::new(),
        }
    }
}
