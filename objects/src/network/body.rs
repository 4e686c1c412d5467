//! A response's body, which fails if its server falls silent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::time::{Sleep, sleep};

use crate::failure::{Attempt, Failure, innermost};
use sstage_base::message::{Problem, bytes};

pub struct Body {
    inner: reqwest::Body,
    silence: Duration,
    /// It runs only while bytes are awaited, as a slow reader is not the server's fault.
    timer: Option<Pin<Box<Sleep>>>,
}

pub fn silent(time: Duration) -> Failure {
    Failure::Broken { why: format!("the server was silent for {} s", time.as_secs()) }
}

impl Body {
    pub fn new(inner: reqwest::Body, silence: Duration) -> Self {
        Self { inner, silence, timer: None }
    }

    pub fn stream(self) -> BoxStream<'static, Attempt<Bytes>> {
        self.into_data_stream().boxed()
    }

    /// All of it, unless that is more than `limit`.
    pub async fn bytes(self, limit: usize) -> Attempt<Bytes> {
        let (mut all, mut pieces) = (Vec::new(), self.stream());
        while let Some(piece) = pieces.next().await {
            all.extend_from_slice(&piece?);
            if all.len() > limit {
                let cause = format!("the server's answer is over {}", bytes(limit as u64));
                return Err(Problem::new(cause).hint("check the endpoint").into());
            }
        }
        Ok(all.into())
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Attempt<Frame<Bytes>>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.inner).poll_frame(context) {
            self.timer = None;
            let broken = |error: reqwest::Error| Failure::Broken { why: innermost(&error) };
            return Poll::Ready(frame.map(|frame| frame.map_err(broken)));
        }
        let silence = self.silence;
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(silence))).as_mut().poll(context));
        Poll::Ready(Some(Err(silent(silence))))
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
