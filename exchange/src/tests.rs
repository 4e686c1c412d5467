//! Servers and clients on loopback, in one process.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use tokio::runtime::Runtime;

use crate::listing::asked_by;
use crate::offer::{Answer, Content, Head, Offer, Offers, Supply, Wanted};
use crate::peers::Peers;
use crate::server;
use crate::tls::Key;
use sstage_files::copy::listed::{Listing, Pieces, Stock};

/// It has one piece in memory, and knows the keys of `friends`.
fn server(runtime: &Runtime, own: &Key, friends: &[&Key], piece: Content) -> SocketAddr {
    let (offers, file) = (Arc::new(Offers::default()), || tempfile::tempfile().unwrap());
    let head = Head { pages: 0, digest: 7, measured: Default::default(), warnings: Vec::new() };
    let offer = Offer::new(head, Listing::new(file()));
    let stock = Stock::whole(
        offer.listing.clone(),
        Pieces::cut(&offer.listing, 0, 2).unwrap(),
        file().into(),
    );
    offers.supply(&offer, Supply::Stock(stock.into()));
    offers.add(0, offer);
    offers.remember(0, 0, piece);
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, keys) = (listener.local_addr().unwrap(), friends.iter().map(|key| key.public()));
    runtime.spawn(server::serve(listener, own.configs(keys.collect()).unwrap().0, offers));
    address
}

fn client(runtime: &Runtime, own: &Key, friend: &Key, address: SocketAddr) -> Peers {
    let config = own.configs([friend.public()].into()).unwrap().1;
    Peers::new(vec![Some(address), None], 1, config, runtime.handle().clone())
}

fn piece(peers: &Peers) -> Option<Bytes> {
    peers.wait_for(0, &Wanted::Piece(0).path(0, 7), || {}).map(|content| content.bytes)
}

#[test]
fn each_end_talks_only_to_the_keys_that_it_was_told() {
    let runtime = Runtime::new().unwrap();
    let [first, second, stranger] = [(); 3].map(|()| Key::generate().unwrap());
    let address = server(&runtime, &first, &[&second], Bytes::from("data").into());
    assert_eq!(piece(&client(&runtime, &second, &first, address)).unwrap(), "data");
    for (own, expected) in [(&stranger, &first), (&second, &stranger)] {
        let peers = client(&runtime, own, expected, address);
        assert_eq!((piece(&peers), peers.missed().silent), (None, vec![0]));
    }
}

#[test]
fn a_damaged_or_oversized_body_is_not_taken() {
    let (runtime, key) = (Runtime::new().unwrap(), Key::generate().unwrap());
    let damaged = Content { bytes: "dada".into(), ..Bytes::from("data").into() };
    for content in [damaged, Bytes::from(vec![0; 16 << 20]).into()] {
        let peers = client(&runtime, &key, &key, server(&runtime, &key, &[&key], content));
        assert!(piece(&peers).is_none() && peers.is_lost(0));
    }
}

#[test]
fn what_is_not_on_offer_is_refused_without_ending_the_server() {
    let (runtime, key) = (Runtime::new().unwrap(), Key::generate().unwrap());
    let peers = client(&runtime, &key, &key, server(&runtime, &key, &[&key], Bytes::new().into()));
    let far = usize::MAX;
    let wanted = [
        Wanted::Page(far),
        Wanted::Piece(far),
        Wanted::StandIn(far),
        Wanted::Changes(far),
        Wanted::File { entry: far, offset: 0 },
    ];
    let paths = wanted.map(|wanted| wanted.path(0, 7));
    for path in
        paths.iter().map(String::as_str).chain(["/0/8/piece/0", "/0/7/file/../../etc/passwd"])
    {
        assert!(matches!(peers.ask(0, path), Answer::Never) && !peers.is_lost(0), "{path}");
    }
    assert!(matches!(peers.ask(0, &Wanted::Head.path(1, 0)), Answer::NotYet));
}

#[test]
fn a_listing_is_asked_of_few_nodes_and_only_of_earlier_ones() {
    assert_eq!([0, 1, 2, 9].map(asked_by), [vec![], vec![0], vec![0, 1], vec![4, 1, 0, 2]]);
}
