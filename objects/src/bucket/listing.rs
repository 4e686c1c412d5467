//! Lists a prefix page by page, and tells folders' markers from files.

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::list::PaginatedListOptions;
use serde::Deserialize;

use super::transport::AnswerText;
use super::{Bucket, object};
use crate::failure::Attempt;
use crate::keys;
use crate::retry::retried;
use sstage_base::message::Problem;
use sstage_base::url::Scheme;
use sstage_files::objects::Object;
use sstage_files::walk::lock;

/// Hadoop's marker of the folder before it.
const FOLDER_SUFFIX: &str = "_$folder$";
const LOOKUPS_AT_ONCE: usize = 32;

/// A page's keys as they are stored. The library drops a slash at either end of each.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Page {
    contents: Vec<Entry>,
    blobs: Blobs,
    /// Only a listing has one of these.
    name: Option<String>,
    is_truncated: Option<bool>,
    next_marker: Option<String>,
    #[serde(rename = "@ContainerName")]
    container: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Blobs {
    blob: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "Key", alias = "Name")]
    key: String,
}

fn folder(key: &str) -> Object {
    Object { key: key.into(), is_folder: true, ..Object::default() }
}

impl Bucket {
    pub async fn list(&self, prefix: &str, send: impl Fn(&[Object]) -> Attempt<()>) -> Attempt<()> {
        let prefix = (!prefix.is_empty()).then(|| format!("{prefix}/"));
        let mut token = None;
        loop {
            let (mut objects, next) = retried(|| self.page(prefix.as_deref(), &token)).await?;
            if self.scheme == Scheme::Azure {
                self.find_directories(&mut objects).await?;
            }
            send(&objects)?;
            match next {
                None => return Ok(()),
                next if next == token => return Err(unusable("repeats a page").into()),
                next => token = next,
            }
        }
    }

    /// Also gives the next page's token.
    async fn page(
        &self,
        prefix: Option<&str>,
        token: &Option<String>,
    ) -> Attempt<(Vec<Object>, Option<String>)> {
        let text = AnswerText::default();
        let mut options = PaginatedListOptions { page_token: token.clone(), ..Default::default() };
        options.extensions.insert(text.clone());
        let options = &options;
        let listed = self
            .ask(|client| async move { client.list_paginated(prefix, options.clone()).await })
            .await;
        let page: Page = quick_xml::de::from_reader(&lock(&text.0)[..]).unwrap_or_default();
        let stored = || page.contents.iter().chain(&page.blobs.blob).map(|entry| &*entry.key);
        // The library fails on some of these too, but in words of its own.
        stored().filter(|key| *key != "/").try_for_each(keys::check)?;
        let listed = listed?;
        let next = listed.page_token.filter(|token| !token.is_empty());
        if page.name.is_none()
            && page.is_truncated.is_none()
            && page.next_marker.is_none()
            && page.container.is_none()
        {
            return Err(unusable("is no listing").into());
        } else if page.is_truncated == Some(true) && next.is_none() {
            return Err(unusable("is cut short, as the store lacks ListObjectsV2").into());
        }
        let mut found = listed.result.objects.iter().peekable();
        let mut objects = Vec::new();
        for stored in stored() {
            let key = stored.strip_suffix('/').unwrap_or(stored);
            objects.push(match found.next_if(|found| found.location.as_ref() == key) {
                Some(found) if key == stored => match key.strip_suffix(FOLDER_SUFFIX) {
                    Some(key) if found.size == 0 => folder(key.trim_end_matches('/')),
                    _ => object(key, found),
                },
                // The library leaves out Azure's directories.
                _ => folder(key),
            });
        }
        if found.next().is_some() {
            return Err(unusable("is malformed").into());
        }
        objects.retain(|object| !object.key.is_empty());
        Ok((objects, next))
    }

    /// Without a hierarchical namespace, a directory is an empty blob whose metadata says so.
    async fn find_directories(&self, objects: &mut [Object]) -> Attempt<()> {
        let empty = objects.iter_mut().filter(|object| object.size == 0 && !object.is_folder);
        stream::iter(empty)
            .map(Ok)
            .try_for_each_concurrent(LOOKUPS_AT_ONCE, |object| async move {
                object.is_folder = retried(|| self.is_directory(&object.key)).await?;
                Ok(())
            })
            .await
    }

    async fn is_directory(&self, key: &str) -> Attempt<bool> {
        let found = self.fetch(&super::path(key)?, Default::default()).await?;
        Ok(found.is_some_and(|found| super::marks_directory(&found)))
    }
}

fn unusable(why: &str) -> Problem {
    Problem::new(format!("the server's answer {why}")).hint("check the endpoint and the proxy")
}
