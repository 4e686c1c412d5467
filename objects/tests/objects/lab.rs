//! A user with a home and variables, in a network that has only loopback. It needs root.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use sstage_base::message::{Problem, Result};
use sstage_base::url::Url;
use sstage_files::objects::{Object, Opening, Store};

pub const MIB: usize = 1 << 20;

pub struct Lab {
    home: TempDir,
    variables: BTreeMap<String, String>,
    pub instance_credentials: bool,
    pub may_run_programs: bool,
}

impl Lab {
    /// Moves this thread, and all that it starts, to a new network.
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("the tests run as root");
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let home = tempfile::tempdir().unwrap();
        let variables = [("HOME".into(), home.path().display().to_string())].into();
        Self { home, variables, instance_credentials: false, may_run_programs: false }
    }

    /// An empty value counts as unset.
    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Gives the path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
        self.path(name).display().to_string()
    }

    pub fn file(&self, content: &[u8]) -> File {
        File::options().read(true).write(true).open(self.write("upload", content)).unwrap()
    }

    pub fn opening(&self, url: &str) -> Opening {
        let Self { instance_credentials, may_run_programs, .. } = *self;
        let url = Url::of(url).unwrap().unwrap();
        Opening { url, instance_credentials, may_run_programs, commit: None }
    }

    pub fn open_with(&self, opening: Opening) -> Result<Store> {
        Store::open(opening, Some(&self.variables))
    }

    pub fn open(&self, url: &str) -> Result<Store> {
        self.open_with(self.opening(url))
    }

    /// Opens the URL and looks its key up.
    pub fn head(&self, url: &str) -> Result<Option<Object>> {
        let store = self.open(url)?;
        store.head(&store.url().key)
    }
}

/// Bytes in which a shifted range shows.
pub fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = (0..=250).collect::<Vec<u8>>().repeat(length.div_ceil(251));
    bytes.truncate(length);
    bytes
}

/// `None` if it has changed.
pub fn read(store: &Store, object: &Object, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let is_same = store.read((&object.key, &object.version), range, |chunk| {
        bytes.extend_from_slice(chunk);
        Ok(())
    })?;
    Ok(is_same.then_some(bytes))
}

pub fn list(store: &Store, prefix: &str) -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    store.list(prefix, |object| {
        objects.push(object);
        Ok(())
    })?;
    Ok(objects)
}

/// The keys, with a slash after each folder's.
pub fn names(store: &Store, prefix: &str) -> Vec<String> {
    let name = |object: Object| object.key + if object.is_folder { "/" } else { "" };
    list(store, prefix).unwrap().into_iter().map(name).collect()
}

/// Every key and token of the tests ends in `-secret`.
#[track_caller]
fn fails<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) -> Problem {
    let problem = outcome.unwrap_err();
    let text = problem.as_error();
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
    assert!(problem.hint.is_some() && !text.contains("-secret"), "{text}");
    problem
}

/// It fails with a fix and these words, and neither as a denial nor as a missing file.
#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) {
    assert_eq!(fails(outcome, words).errno, None);
}

#[track_caller]
pub fn assert_denied<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) {
    assert!(fails(outcome, words).is(Errno::EACCES));
}
