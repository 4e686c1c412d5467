//! One file on a web server.

use std::time::UNIX_EPOCH;

use http::header::{ACCEPT_ENCODING, AUTHORIZATION, RANGE};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use reqwest::{Request, Url};

use crate::content::{Content, Wanted};
use crate::failure::{Attempt, Refusal};
use crate::network::{self, Body, Progress, header};
use sstage_base::message::{Problem, Result};
use sstage_files::objects::{Object, Opening};

const MOST_REDIRECTS: usize = 20;

/// An Authorization header, and the one server that may see it.
pub struct Token {
    pub server: Url,
    pub header: HeaderValue,
}

/// The answer at the end of the redirects.
pub struct Answer {
    pub url: Url,
    pub response: Response<Body>,
    /// The headers of the redirects, in order.
    pub redirects: Vec<HeaderMap>,
}

pub async fn fetch(url: Url, range: Option<&str>, token: Option<&Token>) -> Attempt<Answer> {
    follow(Method::GET, url, range, token).await
}

pub async fn follow(
    method: Method,
    mut url: Url,
    range: Option<&str>,
    token: Option<&Token>,
) -> Attempt<Answer> {
    let mut redirects = Vec::new();
    while redirects.len() <= MOST_REDIRECTS {
        let mut request = Request::new(method.clone(), url.clone());
        let headers = request.headers_mut();
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.extend(range.and_then(|range| Some((RANGE, range.parse().ok()?))));
        if let Some(token) = token.filter(|token| token.server.origin() == url.origin()) {
            headers.insert(AUTHORIZATION, token.header.clone());
        }
        let response = network::send(request, Progress::new()).await?;
        let Some(location) = network::location(&response) else {
            return Ok(Answer { url, response, redirects });
        };
        let is_web = |url: &Url| ["http", "https"].contains(&url.scheme());
        url = url.join(location).ok().filter(is_web).ok_or_else(|| {
            Problem::new("the server redirects to what is no http(s) URL").hint("check the URL")
        })?;
        let (parts, body) = response.into_parts();
        // Once it is read, the connection can be used again.
        let _ = body.bytes(1 << 16).await;
        redirects.push(parts.headers);
    }
    let problem = Problem::new(format!("the server redirects more than {MOST_REDIRECTS} times"));
    Err(problem.hint("use the file's own URL; a page that needs cookies cannot be read").into())
}

/// Asks for one byte, as a signed URL allows no HEAD.
pub async fn probe(url: &Url, token: Option<&Token>) -> Attempt<Answer> {
    match fetch(url.clone(), Some("bytes=0-0"), token).await {
        // An empty file has no first byte.
        Err(failure) if failure.has_status(&[416]) => fetch(url.clone(), None, token).await,
        answer => answer,
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(self.response.headers(), name)
    }

    fn is_partial(&self) -> bool {
        self.response.status() == StatusCode::PARTIAL_CONTENT
    }

    /// Of the whole file.
    pub fn size(&self) -> Option<u64> {
        match self.is_partial() {
            true => self.header("content-range")?.rsplit_once('/')?.1.parse().ok(),
            false => self.header("content-length")?.parse().ok(),
        }
    }

    fn time(&self, name: &str) -> Option<i64> {
        let time = httpdate::parse_http_date(self.header(name)?).ok()?;
        Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs() as i64)
    }

    /// A weak ETag stays the same for different bytes.
    fn strong_etag(&self) -> Option<&str> {
        self.header("etag").filter(|etag| !etag.starts_with("W/") && !etag.is_empty())
    }

    fn version(&self) -> String {
        match (self.strong_etag(), self.time("last-modified"), self.size()) {
            (Some(etag), ..) => etag.into(),
            (None, Some(time), Some(size)) => format!("{time}-{size}"),
            _ => String::new(),
        }
    }

    /// Reads a probe's one byte, so that the connection can be used again.
    pub async fn finish(self) {
        if self.is_partial() {
            let _ = self.response.into_body().bytes(1).await;
        }
    }

    /// Whether the server honoured the range and told the size.
    pub fn has_ranges(&self) -> bool {
        self.size().is_some_and(|size| self.is_partial() || size == 0)
    }

    pub fn content(self, version: String) -> Attempt<Content> {
        let first = || self.header("content-range")?.strip_prefix("bytes ")?.split('-').next();
        let start = match self.response.status() {
            StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION => Some(0),
            StatusCode::PARTIAL_CONTENT => first().and_then(|first| first.parse().ok()),
            _ => None,
        };
        let start = start.ok_or_else(|| {
            Problem::new(format!("the server answers {} without the file", self.response.status()))
                .hint("check the URL")
        })?;
        Ok(Content { version, start, size: self.size(), body: self.response.into_body().stream() })
    }
}

pub struct Web {
    url: Url,
    key: String,
}

impl Web {
    pub fn open(opening: &Opening) -> Result<Self> {
        network::configure(opening.instance_credentials, None)?;
        let given = &opening.url;
        let query = given.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
        let url = Url::parse(&format!("{}/{}{query}", given.root, given.key)).map_err(|error| {
            Problem::new(format!("it is malformed: {error}")).hint("write https://HOST[:PORT]/PATH")
        })?;
        Ok(Self { url, key: given.key.clone() })
    }

    pub async fn head(&self, key: &str) -> Attempt<Option<Object>> {
        if key != self.key {
            return Ok(None);
        }
        let answer = match probe(&self.url, None).await {
            Err(failure) if failure.has_status(&[404, 410]) => return Ok(None),
            answer => answer?,
        };
        let version = answer.version();
        let object = Object {
            key: key.into(),
            size: answer.size().unwrap_or(0),
            modified: answer.time("last-modified"),
            tag: version.clone(),
            is_stream: !answer.has_ranges() || version.is_empty(),
            version,
            is_folder: false,
        };
        answer.finish().await;
        Ok(Some(object))
    }

    pub async fn get(&self, wanted: Wanted<'_>) -> Attempt<Option<Content>> {
        if wanted.key != self.key {
            return Ok(None);
        }
        match fetch(self.url.clone(), wanted.range().as_deref(), None).await {
            Err(failure) if failure.has_status(&[404, 410, 416]) => Ok(None),
            Err(failure) => Err(failure),
            Ok(answer) => {
                let version = answer.version();
                answer.content(version).map(Some)
            }
        }
    }

    pub fn explain(&self, refusal: &Refusal) -> Problem {
        if !refusal.is_denial() {
            return refusal.in_general();
        }
        refusal.denies("access is denied").hint(match self.url.query() {
            Some(_) => "if the URL is signed, it may have expired or been cut short; sign it anew",
            None => "use a public or a signed URL; no login is sent to web servers",
        })
    }
}
