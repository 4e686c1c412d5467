//! Carries the library's requests, and finds their failures again among its errors.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, HeaderValue};
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, RetryConfig};

use crate::failure::{Attempt, Failure, Refusal, causes, innermost};
use crate::network::{self, Progress};
use sstage_base::message::Problem;
use sstage_files::walk::lock;

const LARGEST_PAGE: usize = 32 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Transport {
    /// Google unpacks an object that is stored with gzip, and ignores its ranges, unless told this.
    pub accepts_gzip: bool,
}

/// As an extension of a request, it gets the text of the answer.
#[derive(Clone, Default)]
pub struct AnswerText(pub Arc<Mutex<Bytes>>);

/// The library's own retries stop at a deadline that counts from a download's start, and leave out
/// a listing that breaks off. So they are off, and `retry` wraps its calls.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

fn wrapped(failure: Failure) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, failure)
}

impl Transport {
    async fn carry(&self, request: HttpRequest) -> Attempt<HttpResponse> {
        let ((mut parts, body), progress) = (request.into_parts(), Progress::new());
        let text = parts.extensions.remove::<AnswerText>();
        if self.accepts_gzip
            && text.is_none()
            && parts.uri.query().is_none()
            && parts.method.is_safe()
        {
            parts.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let body = match body.as_bytes() {
            Some(bytes) => bytes.clone().into(),
            None => progress.of(body),
        };
        let response = network::send_direct(network::request(parts, body)?, progress).await?;
        let (mut parts, body) = response.into_parts();
        // The library fails on an object whose metadata is not ASCII.
        let foreign = parts.headers.iter().filter(|(_, value)| value.to_str().is_err());
        for name in foreign.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            parts.headers.remove(name);
        }
        let body = match text {
            Some(AnswerText(text)) => {
                let bytes = body.bytes(LARGEST_PAGE).await?;
                *lock(&text) = bytes.clone();
                bytes.into()
            }
            None => HttpResponseBody::new(body.map_err(wrapped)),
        };
        Ok(HttpResponse::from_parts(parts, body))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.carry(request).await.map_err(wrapped)
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(*self))
    }
}

pub fn failure(error: object_store::Error) -> Failure {
    if let Some(failure) = causes(&error).find_map(|cause| cause.downcast_ref::<Failure>()) {
        return failure.clone();
    }
    let refused = |status, code: &str| {
        let (host, code) = ("the store".into(), code.into());
        Failure::Refused(Box::new(Refusal { host, status, code, ..Refusal::default() }))
    };
    // S3 reports some failures inside a success, and Azure a directory as an object.
    let why = innermost(&error);
    let inside = [
        (500, "InternalError"),
        (503, "SlowDown"),
        (403, "AccessDenied"),
        (403, "AuthorizationPermissionMismatch"),
    ];
    match inside.into_iter().find(|(_, code)| why.contains(code)) {
        Some((status, code)) => refused(status, code),
        None if matches!(error, object_store::Error::NotFound { .. }) => {
            refused(404, "PathNotFound")
        }
        None => Problem::new(format!("the answer is not that of an object store: {why:.200}"))
            .hint("check the endpoint and the proxy")
            .into(),
    }
}
