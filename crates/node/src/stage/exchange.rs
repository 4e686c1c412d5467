//! What a supervisor and its `exchange` worker tell each other. That worker is a program of its
//! own, so that no network code is ever loaded into a process that stays root.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use super::input::{Copied, CopyIn, Input, Measure, Measurement};
pub use super::share::Divide;
use sstage_base::message::Problem;
use sstage_state::Dir;
use sstage_sys::Descriptor;

pub const PROGRAM: &str = "exchange";
/// Nodes with another never meet. It rises with each change to what they send each other.
pub const PROTOCOL: u32 = 2;

/// Where a source's archives lie in the work directory, for the other nodes to fetch.
pub fn packed_name(number: usize) -> String {
    format!("packed-{number}")
}

/// A source goes by its [`Input::exchanged`].
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Gives a [`Listening`].
    Listen { interface: Option<String>, ports: RangeInclusive<u16> },
    /// Answers `peers` from now on, and no one else. This node is the one at `rank`.
    Meet { peers: Vec<Peer>, rank: usize, work_dir: Dir },
    /// Gets the listing, or makes it. Gives an [`Attempt`] at a [`Measurement`].
    List(Measure),
    /// Goes by the listing. Gives an [`Attempt`] at a `Division`.
    Divide(Divide),
    /// Gives an [`Attempt`] at a [`Copied`]. The caches of `holders` may have this version.
    Copy { work: CopyIn, holders: Vec<usize> },
    /// Hands out pieces of a copy that is whole already. With none, the others must not wait.
    Serve { number: usize, tree: Option<Descriptor> },
    /// Goes on serving until every other node is done too, for copies that outlast the barrier.
    Linger,
    /// Gives the [`Missed`] nodes.
    Report,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Listening {
    /// `None` if it is the node's address in Slurm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The public half of a key that lives only in the worker's memory.
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    /// `None` if it is not known.
    pub address: Option<SocketAddr>,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub enum Attempt<T> {
    Done(T),
    /// The node would fail in the same way alone.
    Failed(Problem),
    /// The node must read for itself. With no reason of its own, it reaches no other.
    Alone(Option<Problem>),
}

/// The ranks of the nodes that a worker has given up on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Missed {
    pub silent: Vec<usize>,
    pub slow: Vec<usize>,
}
