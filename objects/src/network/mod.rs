//! Sends every request of this program, for whichever library made it.
//!
//! Each thread has a runtime and a pool of connections of its own, so no byte passes between threads.

mod body;
mod metadata;
mod refusal;
mod trust;

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response};
use http_body_util::BodyExt;
use reqwest::{Client, Request};
use tokio::runtime::Runtime;
use tokio::time::{Instant, timeout_at};

use crate::failure::{Attempt, Failure, causes, innermost};
pub use body::Body;
use sstage_base::message::{Context, Problem, Result};
use sstage_files::walk::lock;
use trust::Trust;

const TIME_TO_CONNECT: Duration = Duration::from_secs(6);
/// How long a server may neither take nor send a byte. No transfer has a limit as a whole.
const SILENCE: Duration = Duration::from_secs(30);
/// An upload's last megabytes wait unseen in the kernel, and a store may take minutes to join parts.
const SILENCE_AFTER_WRITING: Duration = Duration::from_secs(300);

struct Settings {
    trust: Trust,
    may_ask_metadata: bool,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static HAS_ANSWERED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CLIENT: OnceCell<Result<Client>> = const { OnceCell::new() };
}

/// Comes before the first request. `authorities` is a further file of CA certificates.
pub fn configure(may_ask_metadata: bool, authorities: Option<PathBuf>) -> Result<()> {
    let _ = SETTINGS.set(Settings { trust: Trust::load(authorities)?, may_ask_metadata });
    Ok(())
}

pub fn runtime() -> Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().max_io_events_per_tick(64).build().doing("start the network's runtime")
}

pub fn has_answered() -> bool {
    HAS_ANSWERED.load(Ordering::Relaxed)
}

fn client(settings: &Settings, use_proxy: bool) -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("sstage/", env!("CARGO_PKG_VERSION")))
        .tls_backend_preconfigured(settings.trust.config.clone())
        .dns_resolver(metadata::Resolver { may_ask_metadata: settings.may_ask_metadata })
        // The library would take a store's session token along to another host.
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(TIME_TO_CONNECT)
        // S3 closes a connection after about 20 idle seconds.
        .pool_idle_timeout(Duration::from_secs(15));
    let builder = if use_proxy { builder } else { builder.no_proxy() };
    builder.build().map_err(|error| {
        Problem::new(format!("cannot set up HTTP: {}", innermost(&error)))
            .hint("check the proxy variables")
    })
}

/// When a request's body last gave a piece to the connection.
#[derive(Clone)]
pub struct Progress(Arc<Mutex<Instant>>);

impl Progress {
    pub fn new() -> Self {
        Self(Arc::new(Instant::now().into()))
    }

    /// The request needs a Content-Length of its own.
    pub fn of<B>(&self, body: B) -> reqwest::Body
    where
        B: hyper::body::Body<Data = Bytes> + Send + Sync + 'static,
        B::Error: std::error::Error + Send + Sync,
    {
        let last = self.0.clone();
        reqwest::Body::wrap(body.map_frame(move |frame| {
            *lock(&last) = Instant::now();
            frame
        }))
    }
}

/// Sends it once. An answer is a success, or a redirect that says where to.
pub async fn send(request: Request, progress: Progress) -> Attempt<Response<Body>> {
    let settings = SETTINGS.get().expect("the network is configured first");
    let host = request.url().authority().rsplit('@').next().unwrap_or_default().to_owned();
    let client = match metadata::is_named_by(request.url()) {
        true if settings.may_ask_metadata => client(settings, false)?,
        true => return Err(metadata::forbidden(&host)),
        false => CLIENT.with(|own| own.get_or_init(|| client(settings, true)).clone())?,
    };
    let is_writing = [Method::PUT, Method::POST].contains(request.method()) && has_answered();
    let silence = if is_writing { SILENCE_AFTER_WRITING } else { SILENCE };
    let mut answer = std::pin::pin!(client.execute(request));
    let response = loop {
        let last = *lock(&progress.0);
        match timeout_at(last + silence, &mut answer).await {
            Ok(response) => break response.map_err(|error| failure(error, &host, settings))?,
            Err(_) if *lock(&progress.0) == last => return Err(body::silent(silence)),
            Err(_) => {}
        }
    };
    HAS_ANSWERED.store(true, Ordering::Relaxed);
    let response = Response::from(response).map(|body| Body::new(body, silence));
    if response.status().is_success() || location(&response).is_some() {
        return Ok(response);
    }
    Err(refusal::of(host, response).await)
}

/// As [`send`], for a service that has no reason to redirect.
pub async fn send_direct(request: Request, progress: Progress) -> Attempt<Response<Body>> {
    let host = request.url().host_str().unwrap_or_default().to_owned();
    match send(request, progress).await? {
        response if response.status().is_success() => Ok(response),
        response => Err(refusal::of(host, response).await),
    }
}

/// Turns a library's request into reqwest's.
pub fn request(parts: http::request::Parts, body: reqwest::Body) -> Attempt<Request> {
    Request::try_from(http::Request::from_parts(parts, body)).map_err(|_| {
        Problem::new("the server's address is malformed").hint("check the endpoint").into()
    })
}

pub fn header<'a>(headers: &'a http::HeaderMap, name: &str) -> Option<&'a str> {
    std::str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

pub fn location(response: &Response<Body>) -> Option<&str> {
    header(response.headers(), "location").filter(|_| response.status().is_redirection())
}

fn failure(error: reqwest::Error, host: &str, settings: &Settings) -> Failure {
    let error = error.without_url();
    if let Some(failure) = causes(&error).find_map(|cause| cause.downcast_ref::<Failure>()) {
        return failure.clone();
    }
    let tls = causes(&error).find_map(|cause| cause.downcast_ref::<rustls::Error>());
    let why = if error.is_timeout() { "it does not answer".into() } else { innermost(&error) };
    match tls {
        Some(tls) if error.is_connect() => settings.trust.explain(tls, host).into(),
        _ if error.is_connect() => Failure::Unreachable { host: host.into(), why },
        _ => Failure::Broken { why },
    }
}
