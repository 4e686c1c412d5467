//! Reads from a server's error what is safe to show.

use std::time::{Duration, SystemTime};

use http::Response;

use super::{Body, header};
use crate::failure::{Failure, Refusal};

pub async fn of(host: String, response: Response<Body>) -> Failure {
    let (parts, body) = response.into_parts();
    let body = body.bytes(1 << 16).await.unwrap_or_default();
    let body = String::from_utf8_lossy(&body);
    let named = |name| header(&parts.headers, name);
    let element = |name: &str| body.split_once(&format!("<{name}>"))?.1.split('<').next();
    // A web server's page could echo the query in such an element.
    let is_word = |text: &&str| {
        (1..64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphabetic())
    };
    let is_region = |text: &&str| {
        (1..64).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let code = named("x-error-code").or(named("x-ms-error-code")).or_else(|| element("Code"));
    let region = named("x-amz-bucket-region").or_else(|| element("Region"));
    Failure::Refused(Box::new(Refusal {
        host,
        status: parts.status.as_u16(),
        code: code.filter(is_word).unwrap_or_default().into(),
        region: region.filter(is_region).map(Into::into),
        retry_after: named("retry-after").and_then(wait),
    }))
}

fn wait(text: &str) -> Option<Duration> {
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}
