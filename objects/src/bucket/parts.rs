//! The requests of an upload in parts.

use std::time::Duration;

use object_store::PutPayload;
use object_store::multipart::PartId;
use object_store::path::Path;

use super::{Bucket, path};
use crate::failure::Attempt;
use crate::retry::retried;

/// The failure that led to an abort should reach the user soon.
const TIME_TO_ABORT: Duration = Duration::from_secs(15);

pub struct Parts<'a> {
    bucket: &'a Bucket,
    path: Path,
    id: String,
}

impl Bucket {
    pub async fn begin_parts(&self, key: &str) -> Attempt<Parts<'_>> {
        let path = &path(key)?;
        let begin = || self.ask(|client| async move { client.create_multipart(path).await });
        Ok(Parts { bucket: self, id: retried(begin).await?, path: path.clone() })
    }
}

impl Parts<'_> {
    pub async fn put(&self, index: usize, payload: PutPayload) -> Attempt<PartId> {
        let (Self { bucket, path, id }, payload) = (self, &payload);
        retried(|| {
            bucket.ask(
                |client| async move { client.put_part(path, id, index, payload.clone()).await },
            )
        })
        .await
    }

    pub async fn complete(&self, ids: Vec<PartId>) -> Attempt<()> {
        let (Self { bucket, path, id }, ids) = (self, &ids);
        let complete = || {
            bucket
                .ask(|client| async move { client.complete_multipart(path, id, ids.clone()).await })
        };
        retried(complete).await.map(drop)
    }

    /// If this fails too, only the bucket's own rules can remove the parts.
    pub async fn abort(&self) {
        let Self { bucket, path, id } = self;
        let abort = || bucket.ask(|client| async move { client.abort_multipart(path, id).await });
        let _ = tokio::time::timeout(TIME_TO_ABORT, retried(abort)).await;
    }
}
