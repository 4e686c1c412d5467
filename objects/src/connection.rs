//! Answers the requests that come on one of the caller's sockets.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{setsockopt, sockopt};
use serde::Serialize;

use crate::download::download;
use crate::failure::Attempt;
use crate::network;
use crate::source::Source;
use crate::upload::upload;
use sstage_base::message::{Context, Problem, Result};
use sstage_files::objects::Object;
use sstage_files::objects::messages::{MAX_CHUNK, Request};
use sstage_sys::channel::Channel;
use sstage_sys::{Descriptor, spawn};

/// So many of the longest keys fit in a message.
const OBJECTS_IN_A_MESSAGE: usize = 1000;

pub fn start(source: &'static Source, socket: Descriptor) {
    let own = socket.clone();
    let run = move || serve(source, own);
    if let Err(problem) = std::thread::Builder::new().spawn(run).doing("start a thread") {
        refuse(&socket, problem);
    }
}

/// It hears the request first, as the caller would else fail to send it.
fn refuse(socket: impl AsFd, problem: Problem) {
    if let Ok(mut caller) = Channel::of(socket) {
        spawn::receive::<Request>(&mut caller);
        caller.send(&Err::<(), _>(problem));
    }
}

fn serve(source: &Source, socket: Descriptor) {
    let prepare = || {
        let bytes = OwnedFd::from(socket.try_clone().doing("use a socket")?);
        Ok((network::runtime()?, Channel::of(&socket)?, UnixStream::from(bytes)))
    };
    let (runtime, mut caller, bytes) = match prepare() {
        Ok(prepared) => prepared,
        Err(problem) => return refuse(&socket, problem),
    };
    drop(socket);
    // With room for a whole chunk, the two ends wake each other less often.
    let _ = setsockopt(&bytes, sockopt::SndBuf, &MAX_CHUNK);
    while let Some(request) = spawn::receive(&mut caller) {
        if let Err(problem) = runtime.block_on(answer(source, request, &caller, &bytes)) {
            caller.send(&Err::<(), _>(problem));
        }
    }
    runtime.shutdown_background();
}

fn reply(caller: &Channel, answer: impl Serialize) -> Attempt<()> {
    match caller.send(&Result::<_>::Ok(answer)) {
        true => Ok(()),
        false => Err(Problem::new("the caller is gone").into()),
    }
}

async fn answer(
    source: &Source,
    request: Request,
    caller: &Channel,
    bytes: &UnixStream,
) -> Result<()> {
    let (verb, key, outcome) = match request {
        Request::Head { key } => {
            let found = source.head(&key).await;
            ("read", key, found.and_then(|found| reply(caller, found)))
        }
        Request::List { prefix } => {
            let send = |objects: &[Object]| {
                objects.chunks(OBJECTS_IN_A_MESSAGE).try_for_each(|page| reply(caller, page))
            };
            let listed = source.list(&prefix, send).await;
            ("list", prefix, listed.and_then(|()| reply(caller, [(); 0])))
        }
        Request::Read { key, version, range } => {
            let outcome = download(source, (&key, version), range, bytes).await;
            ("read", key, outcome)
        }
        Request::Put { key, file, bytes, only_if_new } => {
            let put = upload(source.bucket()?, &key, (file, bytes), only_if_new, caller).await;
            ("write", key, put.and_then(|outcome| reply(caller, outcome)))
        }
        Request::Copy { from, to } => {
            let copied = source.bucket()?.copy(&from, &to).await;
            ("copy to", to, copied.and_then(|()| reply(caller, ())))
        }
        Request::Delete { keys } => {
            let deleted = source.bucket()?.delete(&keys).await;
            let only = if let [only] = &keys[..] { only.clone() } else { String::new() };
            let verb = if only.is_empty() { "delete from" } else { "delete" };
            (verb, only, deleted.and_then(|()| reply(caller, ())))
        }
    };
    outcome.map_err(|failure| source.problem(verb, &key, failure))
}
