//! Reaches object stores, web servers and the Hugging Face Hub for a `Store`, as whoever runs it.
//!
//! Each `connection` from the caller asks one `source`: a `bucket`, the `hub` or a `web` server.
//! They share the `network`, and a request that meets a passing `failure` is left to `retry`.

mod bucket;
mod connection;
mod content;
mod download;
mod ending;
mod environment;
mod failure;
mod hub;
mod keys;
mod network;
mod retry;
mod source;
mod upload;
mod web;

use std::io::stdin;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{getsockopt, sockopt};

use source::Source;
use sstage_base::message::{Context, Result};
use sstage_files::objects::messages::{Opened, Opening};
use sstage_sys::channel::Channel;

fn main() {
    // Its memory will hold keys, which belong in no core file.
    let hidden = nix::sys::prctl::set_dumpable(false).doing("forbid core files");
    let (Ok(_), Ok(mut caller)) = (getsockopt(&stdin(), sockopt::SockType), Channel::of(stdin()))
    else {
        eprintln!("sstage: error: this program is for sstage to run");
        std::process::exit(2);
    };
    sstage_sys::process::keep_freed_buffers();
    // Each connection takes several descriptors.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    let Some(opening) = caller.wait::<Opening>() else { return };
    let source = hidden.and_then(|()| open(&opening));
    caller.send(&source.as_ref().map(|source| Opened { commit: source.commit() }));
    if let Ok(source) = source {
        let source = &*Box::leak(Box::new(source));
        while let Ok(socket) = caller.receive_file() {
            connection::start(source, socket);
        }
    }
    ending::exit()
}

fn open(opening: &Opening) -> Result<Source> {
    ending::watch()?;
    let runtime = network::runtime()?;
    let source = runtime.block_on(Source::open(opening));
    // A look-up of a name may still hang.
    runtime.shutdown_background();
    source
}
