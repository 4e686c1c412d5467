//! Answers the other nodes. A request only ever reads, and names no path of the file system.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::offer::{Answer, Content, Found, Offers, Wanted};

/// The XXH3 of the body, as the node that read it had it.
pub const CHECKSUM: &str = "sstage-checksum";
/// How long a request waits for what is not there yet.
const HOLD: Duration = Duration::from_millis(100);
/// Strangers can hold only so many descriptors, and only so long.
const HANDSHAKES_AT_ONCE: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn serve(listener: TcpListener, config: ServerConfig, offers: Arc<Offers>) {
    let (tls, handshakes) =
        (TlsAcceptor::from(Arc::new(config)), Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE)));
    while let Ok(permit) = handshakes.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(HOLD).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        let (handshake, offers) = (timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)), offers.clone());
        tokio::spawn(async move {
            let Ok(Ok(stream)) = handshake.await else { return };
            drop(permit);
            let service = service_fn(|request| respond(request, offers.clone()));
            let _ = http1::Builder::new()
                .auto_date_header(false)
                .serve_connection(TokioIo::new(stream), service)
                .await;
        });
    }
}

async fn respond(
    request: Request<Incoming>,
    offers: Arc<Offers>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let mut response = Response::default();
    match answer(request.uri().path(), &offers).await {
        Answer::Is(Content { bytes, checksum }) => {
            response.headers_mut().insert(CHECKSUM, checksum.into());
            *response.body_mut() = bytes.into();
        }
        Answer::NotYet => *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE,
        Answer::Never => *response.status_mut() = StatusCode::NOT_FOUND,
    }
    Ok(response)
}

async fn answer(path: &str, offers: &Arc<Offers>) -> Answer {
    let Some((source, digest, wanted)) = Wanted::parse(path) else { return Answer::Never };
    let deadline = Instant::now() + HOLD;
    loop {
        let changed = offers.changed.notified();
        match offers.find(source, digest, wanted) {
            Answer::Is(Found::InMemory(content)) => return Answer::Is(content),
            Answer::Is(Found::OnDisk(load)) => {
                let loaded = tokio::task::spawn_blocking(load).await;
                return loaded.ok().and_then(Result::ok).map_or(Answer::Never, Answer::Is);
            }
            Answer::NotYet if timeout_at(deadline, changed).await.is_ok() => {}
            Answer::NotYet => return Answer::NotYet,
            Answer::Never => return Answer::Never,
        }
    }
}
