//! A bucket of S3 or Google, or a container of Azure, by way of `object_store`.

mod aws;
mod azure;
mod copy;
mod explain;
mod google;
mod listing;
mod parts;
mod service;
mod transport;

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{Attribute, GetOptions, GetRange, GetResult, ObjectMeta, PutMode, PutPayload};

use crate::content::{Content, Wanted};
use crate::failure::{Attempt, Failure};
use crate::keys;
use crate::retry::retried;
pub use parts::Parts;
use service::{Client, Service};
use sstage_base::message::{Problem, Result};
use sstage_base::url::Scheme;
use sstage_files::objects::{Object, Opening};
use sstage_files::walk::lock;
use transport::failure;

/// What S3 deletes in one request. The library cuts it further for the others.
const DELETED_AT_ONCE: usize = 1000;

pub struct Bucket {
    scheme: Scheme,
    service: Service,
    /// With its region. Both are replaced when S3 names another.
    client: Mutex<(String, Arc<dyn Client>)>,
}

fn path(key: &str) -> Result<Path> {
    keys::check(key)?;
    Path::parse(key).map_err(|error| Problem::new(error.to_string()))
}

/// Azure quotes an ETag in a header, but not in a listing.
fn tag(found: &ObjectMeta) -> String {
    found.e_tag.as_deref().unwrap_or_default().trim_matches('"').into()
}

fn object(key: &str, found: &ObjectMeta) -> Object {
    let (size, modified, tag) = (found.size, Some(found.last_modified.timestamp()), tag(found));
    Object { key: key.into(), size, modified, version: tag.clone(), tag, ..Object::default() }
}

fn marks_directory(found: &GetResult) -> bool {
    let marker = found.attributes.get(&Attribute::Metadata("hdi_isfolder".into()));
    found.meta.size == 0 && marker.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

impl Bucket {
    pub async fn open(opening: &Opening) -> Result<Self> {
        let (scheme, name) = (opening.url.scheme, opening.url.container());
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_$:".contains(&byte);
        if !name.bytes().all(is_plain) || name.starts_with('.') {
            return Err(Problem::new("no bucket can have that name")
                .hint("a bucket's name has only letters, digits, dots and dashes"));
        }
        let service = match scheme {
            Scheme::Google => google::open(opening).await?,
            Scheme::Azure => azure::open(opening).await?,
            _ => aws::open(opening).await?,
        };
        let client = (service.region.clone(), (service.client_for)(&service.region)?).into();
        Ok(Self { scheme, service, client })
    }

    /// One try, and another if the bucket turns out to be in another region.
    async fn ask<T, F>(&self, request: impl Fn(Arc<dyn Client>) -> F) -> Attempt<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let (region, client) = lock(&self.client).clone();
        let failed = match request(client).await {
            Ok(answer) => return Ok(answer),
            Err(error) => failure(error),
        };
        let named = failed.refusal().and_then(|refusal| refusal.region.clone());
        let Some(named) = named.filter(|named| *named != region && self.scheme == Scheme::S3)
        else {
            return Err(failed);
        };
        let client = (self.service.client_for)(&named)?;
        *lock(&self.client) = (named, client.clone());
        request(client).await.map_err(failure)
    }

    /// `None` if the bucket is there but the key is not.
    async fn fetch(&self, path: &Path, options: GetOptions) -> Attempt<Option<GetResult>> {
        let options = &options;
        let failed = match self
            .ask(|client| async move { client.get_opts(path, options.clone()).await })
            .await
        {
            Ok(found) => return Ok(Some(found)),
            Err(failed) => failed,
        };
        match failed.refusal().filter(|refusal| refusal.status == 404).map(|it| &*it.code) {
            Some("NoSuchKey" | "BlobNotFound" | "PathNotFound") => Ok(None),
            // It does not say what is missing, so the bucket must show that it is there.
            Some("") => {
                let one = || PaginatedListOptions { max_keys: Some(1), ..Default::default() };
                let list = |client: Arc<dyn Client>| async move {
                    client.list_paginated(Some(path.as_ref()), one()).await
                };
                self.ask(list).await.map(|_| None)
            }
            _ => Err(failed),
        }
    }

    /// One try. It reads a byte, as HEAD neither proves that one can be read nor says why it fails.
    pub async fn head(&self, key: &str) -> Attempt<Option<Object>> {
        if key.is_empty() {
            return Ok(None);
        }
        let (path, options) = (path(key)?, GetOptions::new());
        let found = match self.fetch(&path, options.clone().with_range(Some(0..1))).await {
            // An empty object has no first byte, and stores differ in how they say so.
            Err(failed) if failed.has_status(&[416]) || matches!(failed, Failure::Final(_)) => {
                self.fetch(&path, options).await?
            }
            found => found?,
        };
        let Some(found) = found else { return Ok(None) };
        let (object, is_folder) = (object(key, &found.meta), marks_directory(&found));
        if found.range.end <= 1 {
            // Once it is read, the connection can be used again.
            let _ = found.bytes().await;
        }
        Ok((!is_folder).then_some(object))
    }

    pub async fn get(&self, wanted: Wanted<'_>) -> Attempt<Option<Content>> {
        let range = match (wanted.start, wanted.end) {
            (0, None) => None,
            (start, None) => Some(GetRange::Offset(start)),
            (start, Some(end)) => Some(GetRange::Bounded(start..end)),
        };
        // The caller compares the answer's ETag. If-Match would add only the stores' quirks.
        let found = match self.fetch(&path(wanted.key)?, GetOptions::new().with_range(range)).await
        {
            Err(failed) if failed.has_status(&[416]) => None,
            found => found?,
        };
        Ok(found.map(|found| Content {
            version: tag(&found.meta),
            start: found.range.start,
            size: Some(found.meta.size),
            body: found.into_stream().map_err(failure).boxed(),
        }))
    }

    /// False if `only_if_new`, and the key is taken.
    pub async fn put(&self, key: &str, payload: PutPayload, only_if_new: bool) -> Attempt<bool> {
        let (path, payload) = (&path(key)?, &payload);
        let mode = || if only_if_new { PutMode::Create } else { PutMode::Overwrite };
        let put = |client: Arc<dyn Client>| async move {
            client.put_opts(path, payload.clone(), mode().into()).await
        };
        match retried(|| self.ask(put)).await {
            Err(Failure::Refused(refusal)) if only_if_new => match (refusal.status, &*refusal.code)
            {
                (304 | 412, _) | (409, "BlobAlreadyExists" | "FileAlreadyExists") => Ok(false),
                // Some stores know no conditional writes.
                (501, _) => match retried(|| self.head(key)).await? {
                    Some(_) => Ok(false),
                    None => Box::pin(self.put(key, payload.clone(), false)).await,
                },
                _ => Err(Failure::Refused(refusal)),
            },
            stored => stored.map(|_| true),
        }
    }

    pub async fn delete(&self, keys: &[String]) -> Attempt<()> {
        // Google takes a request for each key, and fails it for one that is missing.
        let at_once = if self.scheme == Scheme::Google { 1 } else { DELETED_AT_ONCE };
        let batches = stream::iter(keys.chunks(at_once)).map(Ok);
        batches.try_for_each_concurrent(16, |keys| self.delete_batch(keys)).await
    }

    async fn delete_batch(&self, keys: &[String]) -> Attempt<()> {
        let paths = &keys.iter().map(|key| path(key)).collect::<Result<Vec<_>>>()?;
        let delete = |client: Arc<dyn Client>| async move {
            let mut outcomes = client.delete_stream(stream::iter(paths.clone()).map(Ok).boxed());
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        };
        match retried(|| self.ask(delete)).await {
            Err(Failure::Refused(it))
                if it.status == 404
                    && ["NoSuchKey", ""].contains(&&*it.code)
                    && self.scheme == Scheme::Google =>
            {
                Ok(())
            }
            deleted => deleted,
        }
    }
}
