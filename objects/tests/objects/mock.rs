//! A small HTTP server on loopback, which answers as a test tells it to.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::lab::Lab;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    headers: BTreeMap<String, String>,
    /// How many came before it.
    pub number: usize,
    /// Which connection it came on.
    pub connection: usize,
}

impl Request {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    has_length: bool,
    cut_after: Option<usize>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: String::new(),
            body: body.into(),
            has_length: true,
            cut_after: None,
        }
    }

    /// The range of `content` that was asked for, with no validator.
    pub fn range(request: &Request, content: &[u8]) -> Self {
        let range = request.header("range").strip_prefix("bytes=");
        let Some((first, last)) = range.and_then(|range| range.split_once('-')) else {
            return Self::new(200, content);
        };
        let (first, size): (usize, _) = (first.parse().unwrap(), content.len());
        if first >= size {
            return Self::new(416, "");
        }
        let last = last.parse().unwrap_or(usize::MAX).min(size - 1);
        Self::new(206, &content[first..=last])
            .with("Content-Range", &format!("bytes {first}-{last}/{size}"))
    }

    pub fn object(request: &Request, content: &[u8], tag: &str) -> Self {
        let reply = Self::range(request, content).with("ETag", &format!("\"{tag}\""));
        reply.with("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
    }

    /// As S3's, it names the key's id.
    pub fn error(status: u16, code: &str) -> Self {
        Self::new(status, format!("<Error><Code>{code}</Code><Message>id-secret</Message></Error>"))
    }

    pub fn redirect(to: &str) -> Self {
        Self::new(302, "").with("Location", to)
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn without_length(self) -> Self {
        Self { has_length: false, ..self }
    }

    /// The connection ends after so many bytes of a longer body.
    pub fn cut_after(self, bytes: usize) -> Self {
        Self { cut_after: Some(bytes).filter(|bytes| *bytes < self.body.len()), ..self }
    }
}

type Handler = dyn Fn(&Request) -> Reply + Send + Sync;

pub struct Mock {
    pub url: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// It takes the lab to show that this thread is in a network of its own.
    pub fn start(lab: &Lab, handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_with(lab, None, Arc::new(handler))
    }

    pub fn start_with(_: &Lab, tls: Option<Arc<ServerConfig>>, handler: Arc<Handler>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mock = Self {
            url: format!("{scheme}://{}", listener.local_addr().unwrap()),
            seen: Arc::default(),
        };
        let seen = mock.seen.clone();
        std::thread::spawn(move || {
            for (number, stream) in listener.incoming().flatten().enumerate() {
                let (tls, handler, seen) = (tls.clone(), handler.clone(), seen.clone());
                stream.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                        Some(tls) => serve(StreamOwned::new(tls, stream), number, &*handler, &seen),
                        None => serve(stream, number, &*handler, &seen),
                    }
                });
            }
        });
        mock
    }

    pub fn seen(&self) -> Vec<Request> {
        self.seen.lock().unwrap().clone()
    }

    /// That header of the latest request.
    pub fn last(&self, header: &str) -> String {
        self.seen().last().unwrap().header(header).into()
    }
}

fn serve(
    stream: impl Read + Write,
    connection: usize,
    handler: &Handler,
    seen: &Mutex<Vec<Request>>,
) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut lines =
            (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
        };
        let (headers, mut words) =
            (lines.filter_map(header).collect(), first.split(' ').map(String::from));
        let mut request = Request {
            method: words.next()?,
            target: words.next()?,
            headers,
            number: 0,
            connection,
        };
        let length = request.header("content-length").parse().unwrap_or(0);
        stream.read_exact(&mut vec![0; length]).ok()?;
        {
            let mut seen = seen.lock().unwrap();
            request.number = seen.len();
            seen.push(request.clone());
        }
        let mut reply = handler(&request);
        if reply.has_length {
            reply.headers += &format!("Content-Length: {}\r\n", reply.body.len());
        }
        if request.method == "HEAD" {
            reply.body.clear();
        }
        let head = format!("HTTP/1.1 {} X\r\n{}\r\n", reply.status, reply.headers);
        stream.get_mut().write_all(head.as_bytes()).ok()?;
        stream
            .get_mut()
            .write_all(&reply.body[..reply.cut_after.unwrap_or(reply.body.len())])
            .ok()?;
        if reply.cut_after.is_some() || !reply.has_length {
            return None;
        }
    }
}

/// A lab whose S3 endpoint is a mock.
pub fn with_s3(handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> (Lab, Mock) {
    let mut lab = Lab::new();
    let mock = Mock::start(&lab, handler);
    lab.set("AWS_ENDPOINT_URL", &mock.url);
    (lab, mock)
}

/// Answers every request with the same small object.
pub fn hello(request: &Request) -> Reply {
    // A store answers a PUT without a body. One that comes late and unread costs the connection.
    Reply::object(request, if request.method == "PUT" { b"" } else { b"hello" }, "1")
}
