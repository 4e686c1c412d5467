//! Uploads a file in one request or in parts, so that the object appears whole or not at all.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::PutPayload;
use object_store::multipart::PartId;
use rustix::buffer::spare_capacity;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::bucket::{Bucket, Parts};
use crate::ending::Delay;
use crate::failure::Attempt;
use crate::retry::retried;
use sstage_base::message::{Context, Problem, Result, bytes};
use sstage_files::objects::messages::Upload;
use sstage_files::walk::lock;
use sstage_sys::Descriptor;
use sstage_sys::channel::Channel;

const MIB: u64 = 1 << 20;
const LARGEST_SINGLE: u64 = 16 * MIB;
/// S3 and Google want 5 MiB at least.
const SMALLEST_PART: u64 = 8 * MIB;
/// Azure's limit. The others allow 5 GiB.
const LARGEST_PART: u64 = 4000 * MIB;
/// The limit of S3 and Google. Azure allows 50,000.
const MOST_PARTS: u64 = 10_000;
/// A file is read in pieces of this size. Each one that is sent shows that the server still listens.
const PIECE: u64 = 512 << 10;
const MEMORY: u64 = 96 * MIB;

/// The bytes that all uploads together may hold.
static ROOM: Semaphore = Semaphore::const_new(MEMORY as usize);

async fn room_for(bytes: u64) -> SemaphorePermit<'static> {
    ROOM.acquire_many(bytes.min(MEMORY) as u32).await.expect("it is never closed")
}

/// All parts but the last have this size, as Cloudflare's R2 demands.
fn part_size(size: u64) -> Result<u64> {
    let part = size.div_ceil(MOST_PARTS).next_multiple_of(MIB).max(SMALLEST_PART);
    Some(part).filter(|part| *part <= LARGEST_PART).ok_or_else(|| {
        Problem::new(format!("{} is too much for one object", bytes(size))).hint("split the file")
    })
}

#[derive(Clone)]
struct Input {
    file: Descriptor,
    size: u64,
    /// `None` if the file may grow.
    modified: Option<(i64, i64)>,
}

impl Input {
    fn new(file: Descriptor, bytes: Option<u64>) -> Result<Self> {
        let found = file.metadata().doing("read the file")?;
        let modified = bytes.is_none().then(|| (found.mtime(), found.mtime_nsec()));
        Ok(Self { file, size: bytes.unwrap_or(found.len()), modified })
    }

    fn has_changed(&self) -> Result<bool> {
        let now = self.file.metadata().doing("read the file")?;
        Ok(match self.modified {
            Some(then) => (now.len(), (now.mtime(), now.mtime_nsec())) != (self.size, then),
            None => now.len() < self.size,
        })
    }

    /// `None` if the file has changed.
    fn read(&self, range: Range<u64>) -> Result<Option<PutPayload>> {
        let mut pieces = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let length = (range.end - at).min(PIECE) as usize;
            let mut piece = Vec::with_capacity(length);
            rustix::io::pread(&self.file, spare_capacity(&mut piece), at).doing("read the file")?;
            piece.truncate(length);
            if piece.is_empty() {
                return Ok(None);
            }
            at += piece.len() as u64;
            pieces.push(Bytes::from(piece));
        }
        Ok((!self.has_changed()?).then(|| pieces.into_iter().collect()))
    }
}

pub async fn upload(
    bucket: &Bucket,
    key: &str,
    (file, bytes): (Descriptor, Option<u64>),
    only_if_new: bool,
    caller: &Channel,
) -> Attempt<Upload> {
    let input = Input::new(file, bytes)?;
    if input.size <= LARGEST_SINGLE {
        let _room = room_for(input.size).await;
        let Some(payload) = input.read(0..input.size)? else { return Ok(Upload::Changed) };
        let is_stored = bucket.put(key, payload, only_if_new).await?;
        return Ok(if is_stored { Upload::Done } else { Upload::Exists });
    }
    let (part, caller) = (part_size(input.size)?, Arc::new(Some(Channel::of(caller)?).into()));
    let big = InParts { bucket, key, input, part, only_if_new, caller };
    if big.is_taken().await? {
        return Ok(Upload::Exists);
    }
    let stopped = || Problem::new("the upload was stopped").hint("try again");
    let mut delay = Delay::new().ok_or_else(stopped)?;
    let parts = bucket.begin_parts(key).await?;
    let outcome = tokio::select! {
        outcome = big.send(&parts) => outcome,
        () = delay.until_ending() => Err(stopped().into()),
    };
    if !matches!(outcome, Ok(Upload::Done)) {
        parts.abort().await;
    }
    drop(delay);
    // This waits for the answer to a question that is still open, which would else pass for a request.
    lock(&big.caller).take();
    outcome
}

struct InParts<'a> {
    bucket: &'a Bucket,
    key: &'a str,
    input: Input,
    part: u64,
    only_if_new: bool,
    /// `None` once the upload is over.
    caller: Arc<Mutex<Option<Channel>>>,
}

/// Runs `work` on another thread, so that the parts under way go on meanwhile.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.doing("read the file")?
}

impl InParts<'_> {
    /// The library cannot make the last request depend on it, so this is asked just before.
    async fn is_taken(&self) -> Attempt<bool> {
        Ok(self.only_if_new && retried(|| self.bucket.head(self.key)).await?.is_some())
    }

    async fn ask(&self, question: Upload) -> Result<()> {
        let caller = self.caller.clone();
        aside(move || {
            let mut caller = lock(&caller);
            let asked = caller.as_mut().filter(|caller| caller.send(&Result::<_>::Ok(question)));
            asked.and_then(Channel::wait).ok_or_else(|| Problem::new("the caller is gone"))
        })
        .await
    }

    async fn send(&self, parts: &Parts<'_>) -> Attempt<Upload> {
        let count = self.input.size.div_ceil(self.part);
        let range = |index: u64| index * self.part..self.input.size.min((index + 1) * self.part);
        // One question at a time, and before the part takes memory, as its answer may be long in coming.
        let allowed = stream::iter(0..count).then(|index| async move {
            self.ask(Upload::Part(range(index).end - range(index).start)).await?;
            Ok(self.send_part(parts, index, range(index)))
        });
        let mut sent = pin!(allowed.try_buffer_unordered((MEMORY / self.part).max(1) as usize));
        let mut ids = Vec::new();
        while let Some(part) = sent.try_next().await? {
            let Some(part) = part else { return Ok(Upload::Changed) };
            ids.push(part);
        }
        self.ask(Upload::Complete).await?;
        if self.is_taken().await? {
            return Ok(Upload::Exists);
        } else if self.input.has_changed()? {
            return Ok(Upload::Changed);
        }
        ids.sort_unstable_by_key(|(index, _)| *index);
        parts.complete(ids.into_iter().map(|(_, id)| id).collect()).await?;
        Ok(Upload::Done)
    }

    /// `None` if the file has changed.
    async fn send_part(
        &self,
        parts: &Parts<'_>,
        index: u64,
        range: Range<u64>,
    ) -> Attempt<Option<(u64, PartId)>> {
        let (_room, input) = (room_for(range.end - range.start).await, self.input.clone());
        let Some(payload) = aside(move || input.read(range)).await? else { return Ok(None) };
        Ok(Some((index, parts.put(index as usize, payload).await?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_to_every_services_limits() {
        for size in [LARGEST_SINGLE + 1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40] {
            let part = part_size(size).unwrap();
            assert!((5 * MIB..=4000 * MIB).contains(&part) && size.div_ceil(part) <= 10_000);
        }
        assert!(part_size(40 << 40).is_err());
    }
}
