//! Carries out the supervisor's orders, and keeps the socket, the key and the offers between them.

use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::copy::{self, Copy};
use crate::offer::{Offer, Offers, Supply, Wanted};
use crate::peers::Peers;
use crate::tls::Key;
use crate::{archives, changes, listing, pieces, server};
use sstage_base::message::{Context, Problem, Result};
use sstage_files::copy::Division;
use sstage_files::copy::listed::{Assembly, Stock};
use sstage_node::stage::exchange::{
    Attempt, Copied, CopyIn, Divide, Input, Listening, Measure, Measurement, Order, Peer,
};
use sstage_state::Dir;
use sstage_sys::{Descriptor, network};
use sstage_worker::WorkerContext;
use sstage_worker::lasting::Orders;

/// For encrypting and decrypting, and as many again for reading what is sent from the disk.
const MOST_THREADS: usize = 8;
/// Beside those that are asked for a listing, so many next nodes are tried at the start.
const NEIGHBOURS_PROBED: usize = 3;

#[derive(Default)]
pub enum Session {
    #[default]
    New,
    Listening(TcpListener, Key),
    Met(Group),
}

pub struct Group {
    peers: Arc<Peers>,
    offers: Arc<Offers>,
    work_dir: Dir,
    _runtime: Runtime,
}

impl Orders for Session {
    type Order = Order;

    fn run(&mut self, order: Order, context: &WorkerContext) -> Result<Value> {
        Ok(match (order, &*self) {
            (Order::Listen { interface, ports }, Self::New) => {
                json!(self.listen(interface.as_deref(), ports)?)
            }
            (Order::Meet { peers, rank, work_dir }, Self::Listening(listener, key)) => {
                *self = Self::Met(Group::meet(listener, key, peers, rank, work_dir)?);
                Value::Null
            }
            (Order::List(work), Self::Met(group)) => json!(attempt(group.list(&work, context))),
            (Order::Divide(work), Self::Met(group)) => json!(attempt(group.divide(&work, context))),
            (Order::Copy { work, holders }, Self::Met(group)) => {
                json!(group.copy(&work, &holders, context))
            }
            (Order::Serve { number, tree }, Self::Met(group)) => json!(group.serve(number, tree)?),
            (Order::Linger, Self::Met(group)) => {
                group.linger(context);
                Value::Null
            }
            (Order::Report, Self::Met(group)) => json!(group.peers.missed()),
            _ => return Err(out_of_order()),
        })
    }
}

fn out_of_order() -> Problem {
    Problem::new("internal error: the exchange got an order too early")
}

fn tls_failed(error: rustls::Error) -> Problem {
    Problem::new(format!("cannot set up TLS: {error}"))
}

/// Only a denial is sure to happen again when the node reads alone.
fn attempt<T>(result: Result<T>) -> Attempt<T> {
    match result {
        Ok(done) => Attempt::Done(done),
        Err(problem) if problem.is_denial() => Attempt::Failed(problem),
        Err(problem) => Attempt::Alone(Some(problem)),
    }
}

impl Session {
    fn listen(&mut self, interface: Option<&str>, ports: RangeInclusive<u16>) -> Result<Listening> {
        let (listener, key) =
            (network::listen(interface, ports)?, Key::generate().map_err(tls_failed)?);
        let own = listener.local_addr().doing("listen")?;
        let listening =
            Listening { address: interface.map(|_| own.ip()), port: own.port(), key: key.public() };
        *self = Self::Listening(listener, key);
        Ok(listening)
    }
}

impl Group {
    fn meet(
        listener: &TcpListener,
        key: &Key,
        peers: Vec<Peer>,
        rank: usize,
        work_dir: Dir,
    ) -> Result<Self> {
        // There may be a connection from every node, and one to it.
        getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most))
            .doing("raise the limit on open files")?;
        let (addresses, keys) = peers.into_iter().map(|peer| (peer.address, peer.key)).unzip();
        let (server, client) = key.configs(keys).map_err(tls_failed)?;
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .max_blocking_threads(MOST_THREADS)
            .enable_all()
            .build()
            .doing("start threads")?;
        let listener = {
            let _entered = runtime.enter();
            listener
                .set_nonblocking(true)
                .and_then(|()| tokio::net::TcpListener::from_std(listener.try_clone()?))
        };
        let offers = Arc::new(Offers::default());
        runtime.spawn(server::serve(listener.doing("listen")?, server, offers.clone()));
        let peers = Arc::new(Peers::new(addresses, rank, client, runtime.handle().clone()));
        let neighbours = (rank + 1..peers.count()).take(NEIGHBOURS_PROBED);
        peers.probe(listing::asked_by(rank).into_iter().chain(neighbours).collect());
        Ok(Self { peers, offers, work_dir, _runtime: runtime })
    }

    fn offer(&self, input: &Input) -> Result<(usize, Arc<Offer>)> {
        input
            .exchanged
            .and_then(|source| Some((source, self.offers.get(source)?)))
            .ok_or_else(out_of_order)
    }

    fn list(&self, work: &Measure, context: &WorkerContext) -> Result<Measurement> {
        let source = work.input.exchanged.ok_or_else(out_of_order)?;
        let offer = listing::obtain(source, work, &self.peers, &self.work_dir, context)?;
        let measured = offer.head.measured;
        self.offers.add(source, offer);
        Ok(measured)
    }

    fn divide(&self, work: &Divide, context: &WorkerContext) -> Result<Division> {
        let (_, offer) = self.offer(&work.input)?;
        work.by(|divider| {
            for page in 0..offer.listing.pages() {
                for entry in offer.listing.page(page)? {
                    let path = if work.input.item.extract { &entry.source } else { &entry.path };
                    divider.add(path.as_ref(), &entry.stat.full());
                }
                context.note_wait();
            }
            Ok(())
        })
    }

    fn linger(&self, context: &WorkerContext) {
        self.offers.is_done.store(true, SeqCst);
        let (rank, nodes) = (self.peers.rank, self.peers.count());
        for other in (rank + 1..nodes).chain(0..rank) {
            self.peers.wait_for(other, &Wanted::Done.path(0, 0), || context.note_wait());
        }
    }

    fn serve(&self, source: usize, tree: Option<Descriptor>) -> Result<()> {
        let offer = self.offers.get(source).ok_or_else(out_of_order)?;
        let whole = |tree: Descriptor| {
            let top = tree.as_fd().try_clone_to_owned().doing("open the cache")?;
            Ok(Supply::Stock(
                Stock::whole(offer.listing.clone(), copy::pieces(&offer, &self.peers)?, top).into(),
            ))
        };
        self.offers.supply(&offer, tree.map_or(Ok::<_, Problem>(Supply::None), whole)?);
        Ok(())
    }

    fn copy(&self, work: &CopyIn, holders: &[usize], context: &WorkerContext) -> Attempt<Copied> {
        if self.peers.are_all_lost() {
            return Attempt::Alone(None);
        }
        let copied = self.offer(&work.input).and_then(|(source, offer)| {
            let (offer, offers, peers) = (&*offer, &*self.offers, &*self.peers);
            let copy = Copy {
                source,
                work,
                holders,
                offer,
                offers,
                peers,
                context,
                began: Instant::now(),
                reading: 0.into(),
            };
            let fill = |assembly: &Assembly| {
                changes::settle(&copy, assembly, &pieces::gather(&copy, assembly)?)
            };
            work.with_hooks(context, |hooks| match work.input.item.extract {
                true => archives::unpack(&copy, &self.work_dir, hooks, fill),
                false => copy
                    .assemble(copy.place(), hooks, fill)
                    .map(|assembled| Ok(copy.copied(assembled))),
            })
        });
        match copied {
            Ok(Err(problem)) if !problem.is(Errno::ENOSPC) => Attempt::Failed(problem),
            copied => attempt(copied.flatten()),
        }
    }
}
