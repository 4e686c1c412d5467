//! What a worker and its supervisor tell each other.

use serde::{Deserialize, Serialize};

use sstage_base::amount::{Amount, Space};
use sstage_base::message::Result;
use sstage_base::stored::Bytes;

/// A volume's limits for one node, or a share of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeLimits {
    pub path: Bytes,
    pub requests: Option<u64>,
    pub bandwidth: Option<u64>,
}

impl VolumeLimits {
    pub fn allow_nothing(&self) -> bool {
        [self.requests, self.bandwidth].contains(&Some(0))
    }
}

/// What a worker may use. The supervisor sends it again whenever it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    /// Other copies on the node may use the same volumes, so the worker must wait for its `share`.
    pub is_shared: bool,
    pub share: Option<VolumeLimits>,
    /// On scratch.
    pub space: Space,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    pub done: Amount,
    /// It rises whenever anything moves.
    pub activity: u64,
    /// The volume with limits that it uses, or waits to use.
    pub volume: Option<Bytes>,
    /// The most requests that it may have in flight, until it obeys another quota.
    pub requests: u64,
    /// All the space that it has asked for. Past its quota, it waits for more.
    pub wanted: Space,
    /// About how much of that the disk already counts as taken.
    pub filled: Space,
}

#[derive(Serialize, Deserialize)]
pub enum FromWorker<T> {
    Heartbeat(Heartbeat),
    Done(Result<T>),
}
