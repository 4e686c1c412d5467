//! Copies an object within its bucket.

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, ObjectStoreExt, PutPayload};

use super::{Bucket, Parts, failure, path, tag};
use crate::failure::Attempt;
use crate::retry::retried;
use sstage_base::message::Problem;
use sstage_files::objects::Object;

/// S3 copies at most 5 GiB itself, and stays silent while it does.
const LARGEST_IN_STORE: u64 = 1 << 30;
const SMALLEST_PART: u64 = 16 << 20;
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

fn changed() -> Problem {
    Problem::new("the object changed or went while it was copied").hint("try again")
}

impl Bucket {
    pub async fn copy(&self, from: &str, to: &str) -> Attempt<()> {
        let object = retried(|| self.head(from)).await?.ok_or_else(changed)?;
        if object.size <= LARGEST_IN_STORE {
            let (from, to) = (&path(from)?, &path(to)?);
            return retried(|| self.ask(|client| async move { client.copy(from, to).await })).await;
        }
        let parts = self.begin_parts(to).await?;
        let copied = self.copy_in_parts(&object, &parts).await;
        if copied.is_err() {
            parts.abort().await;
        }
        copied
    }

    async fn copy_in_parts(&self, object: &Object, parts: &Parts<'_>) -> Attempt<()> {
        let (from, length) =
            (&path(&object.key)?, object.size.div_ceil(MOST_PARTS).max(SMALLEST_PART));
        let read = |start: u64| async move {
            let range = GetOptions::new().with_range(Some(start..object.size.min(start + length)));
            let found =
                self.fetch(from, range).await?.filter(|found| tag(&found.meta) == object.tag);
            found.ok_or_else(changed)?.bytes().await.map(PutPayload::from).map_err(failure)
        };
        let copy = |index: u64| async move {
            parts.put(index as usize, retried(|| read(index * length)).await?).await
        };
        let ids = stream::iter(0..object.size.div_ceil(length)).map(copy).buffered(PARTS_AT_ONCE);
        parts.complete(ids.try_collect().await?).await
    }
}
