//! What the nodes do beside DEST, be that on a file system or in a bucket.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::bucket::Bucket;
use super::tree::{self, FileInfo};
use super::{CopyOut, private};
use sstage_base::message::{Context, Result};
use sstage_base::stored::Format;
use sstage_base::url::Url;
use sstage_files::walk::{note_step, while_flushing};
use sstage_site::request::Output;
use sstage_state::absent_is_none;
use sstage_sys::command::memory_file_with;

#[derive(Clone)]
pub enum Volume {
    Files,
    Bucket(Bucket),
}

impl Volume {
    pub fn of(output: &Output, all: &CopyOut) -> Result<Self> {
        let url = Url::of(&output.dest)?;
        url.map_or(Ok(Self::Files), |url| Bucket::open(url, output, all).map(Self::Bucket))
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        match self {
            Self::Files => None,
            Self::Bucket(bucket) => Some(bucket),
        }
    }

    /// `None` if nothing has that name. In a bucket, only an object counts.
    pub fn look_at(&self, path: &Path) -> Result<Option<FileInfo>> {
        match self {
            Self::Files => Ok(tree::look_at(path)?.as_ref().map(FileInfo::of)),
            Self::Bucket(bucket) => bucket.look_at(path),
        }
    }

    /// Whether it is a file or a directory.
    pub fn has(&self, path: &Path) -> Result<bool> {
        match self {
            Self::Files => Ok(tree::look_at(path)?.is_some()),
            Self::Bucket(bucket) => Ok(!bucket.files(path, Path::new(""))?.is_empty()),
        }
    }

    /// Sorted. A directory that is gone has none.
    pub fn names(&self, dir: &Path) -> Result<Vec<PathBuf>> {
        let Self::Bucket(bucket) = self else { return tree::names(dir) };
        let objects = bucket.beneath(dir)?;
        let names = objects.iter().filter_map(|(path, _)| path.iter().next());
        Ok(names.collect::<std::collections::BTreeSet<_>>().into_iter().map(Into::into).collect())
    }

    /// `path`, or all beneath it, as paths below `top`. Directories are left out.
    pub fn files(&self, top: &Path, path: &Path) -> Result<Vec<(PathBuf, FileInfo)>> {
        if let Self::Bucket(bucket) = self {
            return bucket.files(top, path);
        }
        let files = tree::walk(top, path)?.into_iter().filter(|(_, about)| !about.is_dir());
        Ok(files.map(|(path, about)| (path, FileInfo::of(&about))).collect())
    }

    /// Those of a small file. `None` if it is not there.
    pub fn bytes(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        note_step();
        match self {
            Self::Files => absent_is_none(fs::read(path).on("read", path)),
            Self::Bucket(bucket) => bucket.store.bytes(bucket.key(path)?),
        }
    }

    pub fn text(&self, path: &Path) -> Option<String> {
        String::from_utf8(self.bytes(path).ok()??).ok()
    }

    /// For a small file.
    pub fn open(&self, path: &Path) -> Option<File> {
        match self {
            Self::Files => File::open(path).ok(),
            Self::Bucket(_) => memory_file_with(&self.bytes(path).ok()??).ok(),
        }
    }

    pub fn read<T: Format>(&self, path: &Path) -> Result<Option<T>> {
        self.bytes(path)?.map(|text| T::decode(&text)).transpose()
    }

    /// Readers see the old value or the new. `writer` tells apart those who may write it at once.
    pub fn write<T: Format>(&self, path: &Path, value: &T, writer: &str) -> Result<()> {
        if self.bucket().is_some() {
            return self.put(path, &value.encode());
        }
        let temporary = path.with_file_name(format!(".{writer}"));
        let written = File::create(&temporary).and_then(|mut file| {
            file.write_all(value.encode().as_bytes())?;
            while_flushing(|| file.sync_all())
        });
        written.on("write", path).inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        tree::rename(&temporary, path)
    }

    pub fn put(&self, path: &Path, text: &str) -> Result<()> {
        match self {
            Self::Files => fs::write(path, text).on("write in", tree::parent(path)),
            Self::Bucket(bucket) => {
                bucket.store.put_bytes(bucket.key(path)?, text.as_bytes(), false).map(drop)
            }
        }
    }

    /// Of those who try it at once, only one gets true.
    pub fn put_new(&self, path: &Path, text: &str) -> Result<bool> {
        if let Self::Bucket(bucket) = self {
            return bucket.store.put_bytes(bucket.key(path)?, text.as_bytes(), true);
        }
        let made = File::create_new(path).and_then(|mut file| {
            let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
            written.inspect_err(|_| drop(fs::remove_file(path)))
        });
        match made {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|()| true).on("write in", tree::parent(path)),
        }
    }

    /// For a file. A link stays a link.
    pub fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        if let Self::Bucket(bucket) = self {
            return bucket.copy(from, to);
        }
        let _ = fs::remove_file(to);
        match from.read_link() {
            Ok(link) => std::os::unix::fs::symlink(link, to).on("write", to),
            Err(_) => fs::copy(from, to).map(drop).on("write", to),
        }
    }

    /// For a file.
    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        match self {
            Self::Files => tree::rename(from, to),
            Self::Bucket(bucket) => bucket.copy(from, to).and_then(|()| self.remove_file(from)),
        }
    }

    /// See [`tree::merge`].
    pub fn merge(&self, from: &Path, to: &Path, members: &[PathBuf]) -> Result<()> {
        match self {
            Self::Files => tree::merge(from, to, members),
            Self::Bucket(bucket) => bucket.merge(from, to, members),
        }
    }

    pub fn remove_file(&self, path: &Path) -> Result<()> {
        match self {
            Self::Files => absent_is_none(fs::remove_file(path).on("remove", path)).map(drop),
            Self::Bucket(bucket) => bucket.delete([path.into()]),
        }
    }

    /// With all that it holds.
    pub fn remove(&self, path: &Path) -> Result<()> {
        let Self::Bucket(bucket) = self else { return tree::remove(path) };
        let files = bucket.files(path, Path::new(""))?;
        bucket.delete(files.iter().map(|(below, _)| tree::below(path, below)))
    }

    /// Does `work`, which is about directories, unless this is a bucket.
    pub fn with_directories(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.bucket().is_some() { Ok(()) } else { work() }
    }

    pub fn make_dirs(&self, dir: &Path) -> Result<()> {
        self.with_directories(|| fs::create_dir_all(dir).on("make", dir))
    }

    /// `dest` is for the message.
    pub fn make_private_dir(&self, dir: &Path, dest: &Path) -> Result<()> {
        self.with_directories(|| private::make_dir(dir).on("write beside", dest))
    }

    pub fn remove_if_empty(&self, dir: &Path) {
        let _ = self.with_directories(|| fs::remove_dir(dir).on("remove", dir));
    }

    /// Opening a directory makes an NFS client ask its server what is in it now.
    pub fn refresh(&self, dir: &Path) {
        let _ = self.with_directories(|| File::open(dir).map(drop).on("open", dir));
    }
}
