//! Messages between two of sstage's processes: a line of JSON each.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Descriptor;
use sstage_base::message::{Context, Result};
use sstage_base::stored;

/// Bounds what a less trusted peer can make root hold.
pub const MAX_MESSAGE_BYTES: u64 = 16 << 20;

pub struct Channel {
    reader: BufReader<UnixStream>,
    unfinished: Vec<u8>,
    pub max_message_bytes: u64,
}

pub enum Received<T> {
    Message(T),
    Nothing,
    /// The peer is gone, or sent what is no message.
    Closed,
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self {
            reader: BufReader::new(socket.into()),
            unfinished: Vec::new(),
            max_message_bytes: MAX_MESSAGE_BYTES,
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.get_ref().as_fd()
    }
}

impl Channel {
    /// One end, and the descriptor for the other process to make its end from.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (near, far) = UnixStream::pair().doing("make a socket pair")?;
        // A stopped peer must not be able to block this end for good.
        near.set_write_timeout(Some(Duration::from_secs(10))).doing("make a socket pair")?;
        Ok((OwnedFd::from(near).into(), far.into()))
    }

    /// As [`Channel::pair`], for a process that gets its end inside a message.
    pub fn pair_to_send() -> Result<(Self, Descriptor)> {
        Self::pair().map(|(near, far)| (near, File::from(far).into()))
    }

    pub fn of(socket: impl AsFd) -> Result<Self> {
        socket.as_fd().try_clone_to_owned().doing("use a socket").map(Self::from)
    }

    /// Whether it was sent. A peer that is gone also shows when receiving.
    pub fn send(&self, message: &impl Serialize) -> bool {
        self.send_json(stored::json(message)).is_ok()
    }

    pub(crate) fn send_json(&self, text: String) -> std::io::Result<()> {
        self.send_bytes((text + "\n").as_bytes())
    }

    /// For bytes that the message before them has announced.
    pub fn send_bytes(&self, mut left: &[u8]) -> std::io::Result<()> {
        while !left.is_empty() {
            // The plugin's process does not ignore SIGPIPE.
            match send(self.as_fd().as_raw_fd(), left, MsgFlags::MSG_NOSIGNAL) {
                Err(Errno::EINTR) => {}
                sent => left = &left[sent?..],
            }
        }
        Ok(())
    }

    /// Waits for the bytes that the last message has announced.
    pub fn receive_bytes(&mut self, bytes: &mut [u8]) -> std::io::Result<()> {
        self.reader.read_exact(bytes)
    }

    /// For a channel that carries nothing else. It never waits.
    pub fn send_file(&self, file: File) -> Result<()> {
        crate::descriptor::send(self, &[file.into()]).doing("hand a file over")
    }

    pub fn receive_file(&self) -> Result<Descriptor> {
        let received = crate::descriptor::receive(self)
            .and_then(|mut files| files.pop().ok_or(ErrorKind::UnexpectedEof.into()));
        received.doing("take a file over")
    }

    /// Waits for about `timeout`, which is not zero.
    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Received<T> {
        let room = self.max_message_bytes - self.unfinished.len() as u64;
        let read =
            self.reader.get_ref().set_read_timeout(Some(timeout)).and_then(|()| {
                (&mut self.reader).take(room).read_until(b'\n', &mut self.unfinished)
            });
        match read {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Received::Nothing,
            Err(_) => Received::Closed,
            Ok(_) => serde_json::from_slice(&std::mem::take(&mut self.unfinished))
                .map_or(Received::Closed, Received::Message),
        }
    }

    /// Waits until a message comes or the peer is gone.
    pub fn wait<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            match self.receive(Duration::from_secs(3600)) {
                Received::Message(message) => return Some(message),
                Received::Nothing => {}
                Received::Closed => return None,
            }
        }
    }
}
