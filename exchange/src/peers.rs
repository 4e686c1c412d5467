//! Asks the other nodes, and remembers those that it has given up on.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::StatusCode;
use hyper::body::Body;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::ClientConfig;
use tokio::runtime::Handle;
use xxhash_rust::xxh3::Xxh3Default;

use crate::offer::{Answer, Content};
use crate::server::CHECKSUM;
use sstage_files::copy::listed::MAX_BYTES;
use sstage_files::walk::lock;
use sstage_node::stage::exchange::Missed;

/// The least time that another node is given for anything.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// A request may also take this many times as long as the others did.
const SLOWER: u64 = 8;
/// In a job of a thousand nodes, most connections are idle, and each has its buffers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 128 << 10;

pub struct Peers {
    pub rank: usize,
    addresses: Vec<Option<SocketAddr>>,
    client: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    runtime: Handle,
    is_lost: Vec<AtomicBool>,
    missed: Mutex<Missed>,
    answers: AtomicU64,
    microseconds: AtomicU64,
}

impl Peers {
    pub fn new(
        addresses: Vec<Option<SocketAddr>>,
        rank: usize,
        tls: ClientConfig,
        runtime: Handle,
    ) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_only()
            .enable_http1()
            .wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_buf_size(BUFFER_BYTES)
            .build(connector);
        let is_lost = addresses.iter().map(|_| AtomicBool::new(false)).collect();
        let (missed, answers, microseconds) = Default::default();
        Self { rank, addresses, client, runtime, is_lost, missed, answers, microseconds }
    }

    pub fn count(&self) -> usize {
        self.addresses.len()
    }

    /// Tries `ranks` all at once. If none answers, the ports are blocked, and no other is waited for.
    pub fn probe(self: &Arc<Self>, ranks: Vec<usize>) {
        let peers = self.clone();
        self.runtime.spawn(async move {
            join_all(ranks.into_iter().map(|rank| peers.request(rank, "/"))).await;
            if peers.answers.load(Relaxed) == 0 {
                peers.is_lost.iter().for_each(|is_lost| is_lost.store(true, Relaxed));
            }
        });
    }

    pub fn is_lost(&self, rank: usize) -> bool {
        self.is_lost[rank].load(Relaxed)
    }

    pub fn are_all_lost(&self) -> bool {
        (0..self.count()).all(|rank| rank == self.rank || self.is_lost(rank))
    }

    /// For a node that is silent, or sends what cannot be.
    pub fn lose(&self, rank: usize) {
        if !self.is_lost[rank].swap(true, Relaxed) {
            lock(&self.missed).silent.push(rank);
        }
    }

    pub fn note_slow(&self, rank: usize) {
        let slow = &mut lock(&self.missed).slow;
        slow.extend((!slow.contains(&rank)).then_some(rank));
    }

    pub fn missed(&self) -> Missed {
        lock(&self.missed).clone()
    }

    pub fn ask(&self, rank: usize, path: &str) -> Answer {
        self.runtime.block_on(self.request(rank, path))
    }

    /// Asks until the node has it, or never will. `waiting` is called between the requests.
    pub fn wait_for(&self, rank: usize, path: &str, waiting: impl Fn()) -> Option<Content> {
        loop {
            match self.ask(rank, path) {
                Answer::Is(content) => return Some(content),
                Answer::NotYet => waiting(),
                Answer::Never => return None,
            }
        }
    }

    async fn request(&self, rank: usize, path: &str) -> Answer {
        if self.is_lost(rank) {
            return Answer::Never;
        }
        let began = Instant::now();
        // A connection that broke, or a body that was damaged, is tried once more.
        let mut twice = std::pin::pin!(async {
            match self.get(rank, path).await {
                None => self.get(rank, path).await,
                answer => answer,
            }
        });
        let answer = loop {
            let usual = self.microseconds.load(Relaxed) / self.answers.load(Relaxed).max(1);
            let Some(left) =
                (PATIENCE + Duration::from_micros(SLOWER * usual)).checked_sub(began.elapsed())
            else {
                break None;
            };
            if let Ok(answer) = tokio::time::timeout(left, &mut twice).await {
                break answer;
            }
        };
        let Some(answer) = answer else {
            self.lose(rank);
            return Answer::Never;
        };
        self.microseconds.fetch_add(began.elapsed().as_micros() as u64, Relaxed);
        self.answers.fetch_add(1, Relaxed);
        answer
    }

    async fn get(&self, rank: usize, path: &str) -> Option<Answer> {
        let uri = format!("https://{}{path}", self.addresses[rank]?).parse().ok()?;
        let (head, mut body) = self.client.get(uri).await.ok()?.into_parts();
        match head.status {
            StatusCode::OK => {}
            StatusCode::SERVICE_UNAVAILABLE => return Some(Answer::NotYet),
            _ => return Some(Answer::Never),
        }
        let length = body.size_hint().exact().filter(|&length| length <= MAX_BYTES as u64)?;
        let (mut bytes, mut checksum) = (Vec::with_capacity(length as usize), Xxh3Default::new());
        while let Some(frame) = body.frame().await {
            // Each part is summed while it is still in the processor's cache.
            let part = frame.ok()?.into_data().ok()?;
            checksum.update(&part);
            bytes.extend_from_slice(&part);
        }
        let content = Content { bytes: bytes.into(), checksum: checksum.digest() };
        (head.headers.get(CHECKSUM)?.to_str().ok()?.parse() == Ok(content.checksum))
            .then_some(Answer::Is(content))
    }
}
