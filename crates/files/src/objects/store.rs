//! The caller's end of the program `objects`. Any thread may ask, and each gets a socket of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;

use super::messages::{Chunk, MAX_CHUNK, Object, Opened, Opening, Request, Upload};
use crate::walk::{lock, note_step};
use sstage_base::message::{Context, Problem, Result};
use sstage_base::url::Url;
use sstage_sys::channel::Channel;
use sstage_sys::{command, spawn};

const PROGRAM: &str = "objects";

/// One bucket, web server or repository. The program ends when the last clone is dropped.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    url: Url,
    commit: Option<String>,
    program: Mutex<Channel>,
    idle: Mutex<Vec<Connection>>,
}

struct Connection {
    channel: Channel,
    buffer: Vec<u8>,
}

/// How an upload ended, if it did not fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Put {
    Done,
    Exists,
    Changed,
}

/// By this error number, a supervisor takes it as the death of its own worker.
fn gone() -> Problem {
    Problem::new("the process that talks to the object store has ended")
        .hint("try again")
        .errno(nix::errno::Errno::ECHILD)
}

/// It lies beside the helpers, and in a build directory beside the command too.
fn program() -> Result<PathBuf> {
    let own = std::env::current_exe().doing("find sstage's programs")?;
    let places = [PROGRAM.into(), format!("../libexec/sstage/{PROGRAM}"), format!("../{PROGRAM}")];
    places.iter().map(|place| own.with_file_name(place)).find(|path| path.is_file()).ok_or_else(
        || {
            Problem::new(format!(
                "URLs need sstage's program `{PROGRAM}`, which is not installed here"
            ))
            .hint("install sstage from a package or with `make install`")
        },
    )
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.url.fmt(f)
    }
}

impl Connection {
    fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let answer: Result<T> = self.channel.wait().ok_or_else(gone)?;
        note_step();
        answer
    }
}

impl Store {
    /// The program gets only `variables`, or with `None` this process's own.
    pub fn open(opening: Opening, variables: Option<&BTreeMap<String, String>>) -> Result<Self> {
        let (path, (mut channel, far)) = (program()?, Channel::pair()?);
        let mut program = Command::new(&path);
        variables.inspect(|variables| _ = program.env_clear().envs(*variables));
        // In a group of its own, it outlives a Ctrl-C and can abort its uploads.
        let started = command::silenced(program.stdin(far).process_group(0)).spawn();
        let mut child = started.on("run", &path)?;
        drop(program);
        std::thread::Builder::new().spawn(move || child.wait()).doing("start a thread")?;
        channel.send(&opening);
        let Opened { commit } = channel.wait::<Result<Opened>>().ok_or_else(gone)??;
        let (url, program, idle) = (opening.url, channel.into(), Mutex::default());
        Ok(Self(Arc::new(Shared { url, commit, program, idle })))
    }

    pub fn url(&self) -> &Url {
        &self.0.url
    }

    pub fn commit(&self) -> Option<&str> {
        self.0.commit.as_deref()
    }

    /// After a failure, answers may still be on their way, so that socket is not used again.
    fn ask<T>(
        &self,
        request: &Request,
        hear: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let idle = lock(&self.0.idle).pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => {
                let (channel, far) = Channel::pair()?;
                lock(&self.0.program).send_file(far.into()).map_err(|_| gone())?;
                Connection { channel, buffer: Vec::new() }
            }
        };
        spawn::send(&connection.channel, request).map_err(|_| gone())?;
        hear(&mut connection).inspect(|_| lock(&self.0.idle).push(connection))
    }

    pub fn head(&self, key: &str) -> Result<Option<Object>> {
        self.ask(&Request::Head { key: key.into() }, Connection::answer)
    }

    /// See [`Request::List`].
    pub fn list(&self, prefix: &str, mut visit: impl FnMut(Object) -> Result<()>) -> Result<()> {
        self.ask(&Request::List { prefix: prefix.into() }, |connection| {
            loop {
                let page: Vec<Object> = connection.answer()?;
                if page.is_empty() {
                    return Ok(());
                }
                page.into_iter().try_for_each(&mut visit)?;
            }
        })
    }

    /// Shows `take` the bytes in order. False if the object is gone, or is not that version.
    pub fn read(
        &self,
        (key, version): (&str, &str),
        range: Option<Range<u64>>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        self.ask(&Request::Read { key: key.into(), version: version.into(), range }, |connection| {
            loop {
                let length = match connection.answer()? {
                    Chunk::Bytes(length @ ..=MAX_CHUNK) => length,
                    Chunk::Bytes(_) => return Err(gone()),
                    Chunk::End => return Ok(true),
                    Chunk::Changed => return Ok(false),
                };
                let Connection { channel, buffer } = connection;
                buffer.resize(buffer.len().max(length), 0);
                channel.receive_bytes(&mut buffer[..length]).map_err(|_| gone())?;
                take(&buffer[..length])?;
            }
        })
    }

    /// A small object's bytes. `None` if it is not there.
    pub fn bytes(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        let add = |chunk: &[u8]| {
            bytes.extend(chunk);
            Ok(())
        };
        Ok(self.read((key, ""), None, add)?.then_some(bytes))
    }

    /// `allow` is asked as [`Upload`] says, and an error from it aborts the upload.
    pub fn put(
        &self,
        key: &str,
        (file, bytes): (File, Option<u64>),
        only_if_new: bool,
        mut allow: impl FnMut(&Upload) -> Result<()>,
    ) -> Result<Put> {
        let request = Request::Put { key: key.into(), file: file.into(), bytes, only_if_new };
        self.ask(&request, |connection| {
            loop {
                match connection.answer()? {
                    Upload::Done => return Ok(Put::Done),
                    Upload::Exists => return Ok(Put::Exists),
                    Upload::Changed => return Ok(Put::Changed),
                    question => allow(&question).map(|()| _ = connection.channel.send(&()))?,
                }
            }
        })
    }

    /// False if `only_if_new`, and the key is taken.
    pub fn put_bytes(&self, key: &str, bytes: &[u8], only_if_new: bool) -> Result<bool> {
        let file = command::memory_file_with(bytes).doing("make a file in memory")?;
        Ok(self.put(key, (file, None), only_if_new, |_| Ok(()))? == Put::Done)
    }

    pub fn copy(&self, from: &str, to: &str) -> Result<()> {
        self.ask(&Request::Copy { from: from.into(), to: to.into() }, Connection::answer)
    }

    pub fn delete(&self, keys: Vec<String>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        self.ask(&Request::Delete { keys }, Connection::answer)
    }
}
