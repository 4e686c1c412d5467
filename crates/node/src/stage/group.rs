//! The nodes of a step that stage the same sources. They meet in two rounds of the barrier: before
//! the copy, to learn each other's ports and keys, and after it, to compare what they have.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exchange::{Listening, PROTOCOL, Peer};
use super::input::Input;
use super::reader::Reader;
use super::verdict::{Outcome, Verdict};
use crate::transfer::Transfer;
use sstage_base::message::Result;
use sstage_base::stored::{self, Bytes};
use sstage_site::volume::MountTable;
use sstage_state::task::{Gathered, LONGEST_VALUE};
use sstage_sys::Descriptor;
use sstage_sys::channel::{Channel, Received};

/// So many fit in a value.
const MAX_COMMITS: usize = 12;
const POLL: Duration = Duration::from_millis(20);

/// What a task of the barrier step hands to the copy that it begins.
#[derive(Serialize, Deserialize)]
pub struct Barrier {
    /// Each value that is sent on it is answered with a [`Gathered`]. The user can forge that.
    pub channel: Descriptor,
    pub nodes: Vec<String>,
    pub sources_by_node: Vec<Bytes>,
}

/// What this node's cache has of a source.
#[derive(Clone, Copy, PartialEq)]
pub enum Cached {
    Nothing,
    SomeVersion,
    /// The source is immutable, so the node needs no listing.
    ThisVersion,
}

/// A node's value in the first round. Every node gets every node's, so it is short.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Contact {
    node: String,
    listening: Option<Listening>,
    /// A bit for each of the first 64 exchanged sources.
    some_version: u64,
    this_version: u64,
    /// What the first node found the Hub's revisions to stand for, by source.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    commits: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Value<T> {
    /// A digest. Nodes whose sources or programs differ make a group of their own.
    group: String,
    #[serde(flatten)]
    value: T,
}

pub struct Group {
    /// `None` once this node has left the rounds.
    channel: Option<Channel>,
    nodes: Vec<String>,
    sources_by_node: Vec<Bytes>,
    addresses: BTreeMap<String, IpAddr>,
    digest: String,
    /// Those that listen, by rank.
    peers: Vec<Contact>,
    /// The nodes that never came to the first round.
    absent: Vec<String>,
}

impl Group {
    pub fn new(barrier: Option<Barrier>) -> Result<Self> {
        let (addresses, digest, peers, absent) = Default::default();
        let (channel, nodes, sources_by_node) = match barrier {
            Some(barrier) => {
                (Some(Channel::of(barrier.channel)?), barrier.nodes, barrier.sources_by_node)
            }
            None => Default::default(),
        };
        Ok(Self { channel, nodes, sources_by_node, addresses, digest, peers, absent })
    }

    pub fn would_exchange(&self, input: &Input, transfer: &Transfer, mounts: &MountTable) -> bool {
        self.channel.is_some()
            && !input.location.is_stream
            && !self.sources_by_node.contains(&input.item.source)
            && transfer.node.config.exchanges(&input.location.real, self.nodes.len(), mounts)
    }

    /// `None` outside a barrier.
    pub fn first_node(&self) -> Option<&str> {
        self.nodes.first().map(String::as_str)
    }

    /// What this node alone knows, for a copy that outlasts the barrier.
    pub fn own_verdict(&self, reader: &mut Reader, node: &str) -> Result<Option<Verdict>> {
        let own = (self.peers.len() > 1).then(|| self.outcome(reader, node, 0)).transpose()?;
        Ok(own.map(|own| Verdict::of(&[own], &[])))
    }

    fn outcome(&self, reader: &mut Reader, node: &str, version: u64) -> Result<Outcome> {
        Outcome::of(reader, node, version, |rank| Some(self.peers.get(rank)?.node.clone()))
    }

    /// Numbers the inputs that are exchanged, and has the reader meet the other nodes' readers.
    pub fn meet(
        &mut self,
        reader: &mut Reader,
        node: &str,
        inputs: &mut [(Input, Cached)],
        mounts: &MountTable,
    ) -> Result<()> {
        let mut exchanged = Vec::new();
        for (input, cached) in inputs.iter_mut() {
            if self.would_exchange(input, &reader.transfer, mounts) && input.trusted_image.is_none()
            {
                input.exchanged = Some(exchanged.len());
                exchanged.push(*cached);
            }
        }
        let common = inputs.iter().map(|(input, _)| input).filter(|input| input.is_common());
        let facts: Vec<_> = common
            .map(|Input { item, location, wants_cache, is_immutable, exchanged, .. }| {
                let flags = [
                    item.glob,
                    item.extract,
                    item.subdirs,
                    item.nested,
                    item.split.is_some(),
                    item.background,
                    item.follow,
                    *wants_cache,
                    *is_immutable,
                ];
                (Bytes::from(&location.real), flags, &item.exclude, exchanged, &item.query)
            })
            .collect();
        if facts.is_empty() || self.channel.is_none() {
            self.channel = None;
            return Ok(());
        }
        self.digest = stored::digest(stored::json(&(PROTOCOL, facts)));
        let bits = |wanted: Cached| {
            exchanged
                .iter()
                .take(64)
                .rev()
                .fold(0, |bits, &cached| bits << 1 | u64::from(cached == wanted))
        };
        let commits = inputs.iter().filter_map(|(input, _)| input.location.commit.clone());
        let own = Contact {
            commits: commits
                .filter(|_| self.first_node() == Some(node))
                .take(MAX_COMMITS)
                .collect(),
            node: node.into(),
            listening: if exchanged.is_empty() { None } else { reader.listen()? },
            some_version: bits(Cached::SomeVersion),
            this_version: bits(Cached::ThisVersion),
        };
        let (members, silent) = self.gather::<Contact>(&mut reader.transfer, &own)?;
        // A node that came too late finds the others' values without its own.
        if !members.contains(&own) {
            self.channel = None;
        }
        let on_hub = inputs.iter_mut().filter(|(input, _)| input.location.commit.is_some());
        for ((input, _), commit) in on_hub.zip(members.iter().flat_map(|member| &member.commits)) {
            input.pin(commit, &reader.transfer)?;
        }
        let is_absent =
            |node: &&String| silent > 0 && !members.iter().any(|member| member.node == **node);
        self.absent = self.nodes.iter().filter(is_absent).cloned().collect();
        self.peers = members.into_iter().filter(|member| member.listening.is_some()).collect();
        match self.peers.iter().position(|peer| *peer == own).filter(|_| self.peers.len() > 1) {
            Some(rank) => {
                reader.meet(self.peers.iter().filter_map(|peer| self.reach(peer)).collect(), rank)
            }
            None => {
                reader.go_on_alone(None);
                Ok(())
            }
        }
    }

    pub fn leave(&mut self) {
        (self.channel, self.peers) = (None, Vec::new());
    }

    fn reach(&self, contact: &Contact) -> Option<Peer> {
        let Listening { address, port, key } = contact.listening.clone()?;
        let address = address.or_else(|| self.addresses.get(&contact.node).copied());
        Some(Peer { address: address.map(|address| SocketAddr::new(address, port)), key })
    }

    /// The ranks whose cache has some version of `input`. `None` if no node needs its listing.
    pub fn holders(&self, input: &Input) -> Option<Vec<usize>> {
        let number = input.exchanged?;
        let has = |bits: u64| bits.checked_shr(number as u32).is_some_and(|bits| bits & 1 == 1);
        let is_holder =
            |&rank: &usize| has(self.peers[rank].some_version | self.peers[rank].this_version);
        let is_needed = !self.peers.iter().all(|peer| has(peer.this_version));
        is_needed.then(|| (0..self.peers.len()).filter(is_holder).collect())
    }

    /// Serves the others until all have their copies. `None` if this node is in no group.
    pub fn compare(
        &mut self,
        reader: &mut Reader,
        node: &str,
        version: u64,
    ) -> Result<Option<Verdict>> {
        if self.channel.is_none() {
            return Ok(None);
        }
        let own = self.outcome(reader, node, version)?;
        let (outcomes, _) = self.gather(&mut reader.transfer, &own)?;
        Ok((!outcomes.is_empty()).then(|| Verdict::of(&outcomes, &self.absent)))
    }

    /// The group's values in this round, and how many nodes stayed silent.
    fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        transfer: &mut Transfer,
        value: &T,
    ) -> Result<(Vec<T>, usize)> {
        let mut answer: Option<Gathered> = None;
        if let Some(channel) = &mut self.channel {
            channel.send(&Value { group: self.digest.clone(), value });
            answer = loop {
                match channel.receive(POLL) {
                    Received::Message(answer) => break answer,
                    Received::Closed => break None,
                    Received::Nothing => transfer.tick_if_due(Some("the job's other nodes"))?,
                }
            };
        }
        let Gathered { values, silent, addresses } = answer.unwrap_or_default();
        self.addresses.extend(addresses);
        let values = values
            .into_iter()
            .take(self.nodes.len())
            .filter(|value| value.to_string().len() <= LONGEST_VALUE)
            .filter_map(|value| serde_json::from_value::<Value<T>>(value).ok());
        Ok((
            values.filter(|value| value.group == self.digest).map(|value| value.value).collect(),
            silent,
        ))
    }
}
