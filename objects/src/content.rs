//! What every kind of source is asked for when an object is read, and what it gives.

use bytes::Bytes;
use futures_util::stream::BoxStream;

use crate::failure::Attempt;

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub key: &'a str,
    /// Empty for whichever is there.
    pub version: &'a str,
    pub start: u64,
    /// Beyond `start`. `None` reads to the object's end.
    pub end: Option<u64>,
}

impl Wanted<'_> {
    /// The Range header, unless the whole object is wanted.
    pub fn range(&self) -> Option<String> {
        match (self.start, self.end) {
            (0, None) => None,
            (start, None) => Some(format!("bytes={start}-")),
            (start, Some(end)) => Some(format!("bytes={start}-{}", end - 1)),
        }
    }
}

pub struct Content {
    pub version: String,
    /// Where in the object `body` begins. A server that ignores ranges begins at zero.
    pub start: u64,
    /// Of the whole object.
    pub size: Option<u64>,
    pub body: BoxStream<'static, Attempt<Bytes>>,
}
