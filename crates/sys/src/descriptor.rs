//! Open files that travel to another process inside a message.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::sync::Arc;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// The most that one message on a Unix socket can carry.
const MAX_DESCRIPTORS: usize = 253;

thread_local! {
    /// The descriptors of the message that this thread is writing or reading.
    static OF_MESSAGE: RefCell<Option<Vec<Descriptor>>> = const { RefCell::new(None) };
}

/// In JSON it is an index into the descriptors that are sent beside the text. So a child gets
/// exactly the descriptors that its message holds, each under the name of its field.
#[derive(Clone, Debug)]
pub struct Descriptor(Arc<File>);

impl From<File> for Descriptor {
    fn from(file: File) -> Self {
        Self(file.into())
    }
}

impl std::ops::Deref for Descriptor {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        OF_MESSAGE.with_borrow_mut(|all| {
            let all = all.as_mut().ok_or_else(|| ser::Error::custom("it cannot be stored"))?;
            // Clones travel once, as a message has room for few descriptors.
            let index = all.iter().position(|sent| Arc::ptr_eq(&sent.0, &self.0));
            let index = index.unwrap_or_else(|| {
                all.push(self.clone());
                all.len() - 1
            });
            index.serialize(out)
        })
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(input)?;
        let found = OF_MESSAGE.with_borrow(|all| all.as_ref()?.get(index).cloned());
        found.ok_or_else(|| de::Error::custom("the descriptor was not sent"))
    }
}

/// Runs `convert`, which may read the descriptors in `known` from JSON or add to them.
pub(crate) fn with<T>(known: Vec<Descriptor>, convert: impl FnOnce() -> T) -> (T, Vec<Descriptor>) {
    OF_MESSAGE.set(Some(known));
    (convert(), OF_MESSAGE.take().unwrap_or_default())
}

/// It never waits, and sends one byte beside them.
pub(crate) fn send(socket: impl AsFd, descriptors: &[Descriptor]) -> io::Result<()> {
    let numbers: Vec<RawFd> = descriptors.iter().map(|file| file.as_raw_fd()).collect();
    let (socket, rights) = (socket.as_fd().as_raw_fd(), [ControlMessage::ScmRights(&numbers)]);
    sendmsg::<()>(socket, &[IoSlice::new(&[0])], &rights, MsgFlags::MSG_DONTWAIT, None)?;
    Ok(())
}

pub(crate) fn receive(socket: impl AsFd) -> io::Result<Vec<Descriptor>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]));
    let (socket, mut text) = (socket.as_fd().as_raw_fd(), [IoSliceMut::new(&mut byte)]);
    let message = recvmsg::<()>(socket, &mut text, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let numbers = message.cmsgs()?.flat_map(|part| match part {
        ControlMessageOwned::ScmRights(numbers) => numbers,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just opened these for this process, so nothing else owns them.
    Ok(numbers.map(|number| unsafe { File::from_raw_fd(number) }.into()).collect())
}
