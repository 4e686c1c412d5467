//! A DEST in an object store, by paths that are URLs. It has no directories, links or renames.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::paths::is_whole_bucket;
use super::tree::{self, FileInfo};
use super::{Caller, CopyOut};
use crate::access::Access;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::url::Url;
use sstage_files::copy::remote::as_key;
use sstage_files::copy::side_by_side;
use sstage_files::objects::{Object, Store};
use sstage_files::walk::while_flushing;
use sstage_prune::saves;
use sstage_site::request::Output;
use sstage_site::url_access;

const COPIES_AT_ONCE: usize = 32;

#[derive(Clone)]
pub struct Bucket {
    pub store: Store,
    /// Holds the hidden directories of the job's nodes.
    pub home: PathBuf,
}

fn info(object: &Object) -> FileInfo {
    let seconds = object.modified.unwrap_or(0).max(0) as u64;
    FileInfo { bytes: object.size, modified: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) }
}

/// Where the hidden directories of an entry lie. A user may have leave to write nowhere but below DEST.
pub fn home(output: &Output) -> PathBuf {
    let common = output.common.as_deref().map(Path::new);
    let top = common.filter(|top| matches!(Url::of(top), Ok(Some(_)))).unwrap_or(&output.dest);
    let is_prefix = output.inside || output.resume || top != output.dest || is_whole_bucket(top);
    if is_prefix { top } else { tree::parent(top) }.into()
}

impl Bucket {
    pub fn open(url: Url, output: &Output, all: &CopyOut) -> Result<Self> {
        all.config.require_writable(&url, &url_access::own_groups())?;
        let mut variables = output.settings.clone();
        if all.caller == Caller::Fetch {
            // The job's own credentials may be why its results were kept.
            variables
                .extend(url_access::variables(url_access::names(), |name| std::env::var_os(name)));
        }
        Ok(Self { store: Access::new(url, &all.config, &variables).open()?, home: home(output) })
    }

    pub fn key<'p>(&self, path: &'p Path) -> Result<&'p str> {
        let key = as_key(path)?.strip_prefix(&self.store.url().root);
        let elsewhere = || Problem::new(format!("{} is in another bucket", shown(path)));
        key.map(|key| key.trim_matches('/')).ok_or_else(elsewhere)
    }

    pub fn look_at(&self, path: &Path) -> Result<Option<FileInfo>> {
        let object = match self.key(path)? {
            "" => None,
            key => self.store.head(key)?,
        };
        Ok(object.filter(|object| !object.is_folder).as_ref().map(info))
    }

    /// The objects beneath `dir`, by their paths below it.
    pub fn beneath(&self, dir: &Path) -> Result<Vec<(PathBuf, FileInfo)>> {
        let (prefix, mut found) = (self.key(dir)?, Vec::new());
        self.store.list(prefix, |object| {
            let path = Path::new(&object.key).strip_prefix(prefix).ok();
            let is_plain = !object.key.split('/').any(|name| ["", ".", ".."].contains(&name));
            let path =
                path.filter(|path| is_plain && !object.is_folder && path.file_name().is_some());
            found.extend(path.map(|path| (path.into(), info(&object))));
            Ok(())
        })?;
        Ok(found)
    }

    /// The object `path`, or else those beneath it, as paths below `top`.
    pub fn files(&self, top: &Path, path: &Path) -> Result<Vec<(PathBuf, FileInfo)>> {
        let whole = tree::below(top, path);
        if let Some(object) = self.look_at(&whole)? {
            return Ok(vec![(path.into(), object)]);
        }
        Ok(self
            .beneath(&whole)?
            .into_iter()
            .map(|(below, object)| (path.join(below), object))
            .collect())
    }

    pub fn delete(&self, paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        let keys = paths.into_iter().map(|path| self.key(&path).map(String::from));
        self.store.delete(keys.collect::<Result<_>>()?)
    }

    pub fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let (from, to) = (self.key(from)?, self.key(to)?);
        // A large object takes long, and gives no sign meanwhile.
        while_flushing(|| self.store.copy(from, to))
    }

    /// As [`tree::merge`]. Nothing leaves `from` until all has arrived, so it can be done again.
    pub fn merge(&self, from: &Path, to: &Path, members: &[PathBuf]) -> Result<()> {
        let mut files = Vec::new();
        for member in members {
            files.extend(self.files(from, member)?.into_iter().map(|(path, _)| path));
        }
        let is_marker = |path: &&PathBuf| path.file_name().is_some_and(saves::is_marker);
        let (markers, others): (Vec<_>, Vec<_>) = files.iter().partition(is_marker);
        if !others.is_empty() {
            self.delete(markers.iter().map(|path| to.join(path)))?;
        }
        for paths in [others, markers] {
            side_by_side(&paths, COPIES_AT_ONCE, |_, path| {
                self.copy(&from.join(path), &to.join(path))
            })?;
        }
        self.delete(files.iter().map(|path| from.join(path)))
    }
}
