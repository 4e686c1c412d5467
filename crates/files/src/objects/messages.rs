//! What a [`super::Store`] and the program `objects` tell each other.
//!
//! The program's standard input is a socket. On it comes one [`Opening`], which it answers with a
//! `Result<Opened>`, and then any number of further sockets, by `Channel::send_file`. On each of
//! those comes one [`Request`] at a time, by `spawn::send`. When standard input ends, the program
//! aborts the uploads that are under way, and exits.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use sstage_base::url::Url;
use sstage_sys::Descriptor;

/// No [`Chunk::Bytes`] is longer.
pub const MAX_CHUNK: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Opening {
    /// Keys are below its root. An http(s) URL has only its own, which is asked for with its query.
    pub url: Url,
    /// Whether the cloud's metadata address may be asked for credentials or a region.
    pub instance_credentials: bool,
    /// Whether the user's config may have other programs run, as `credential_process` does. In a
    /// job those would run outside its cgroup.
    pub may_run_programs: bool,
    /// For the Hub: the commit that stands for the URL's revision, if that is known already.
    pub commit: Option<String>,
}

impl Opening {
    pub fn new(url: Url, instance_credentials: bool) -> Self {
        Self { url, instance_credentials, may_run_programs: true, commit: None }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Opened {
    /// For the Hub: the commit that all requests go to.
    pub commit: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// It has no slash at either end.
    pub key: String,
    /// Zero if a web server does not tell.
    pub size: u64,
    /// In seconds since 1970, if the store tells.
    pub modified: Option<i64>,
    /// It differs if the content does, and is the same from a listing as from [`Request::Head`].
    /// It is empty if a web server gives nothing of the kind.
    pub tag: String,
    /// What [`Request::Read`] needs to get this very content, also on another node.
    pub version: String,
    /// It can be read only whole: its web server knows no ranges, or tells no size or tag.
    pub is_stream: bool,
    /// It only marks a folder, as a key that ends in a slash does.
    pub is_folder: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gives a `Result<Option<Object>>`. It fails unless the user may read the object's content.
    Head { key: String },
    /// The objects whose keys begin with `prefix` and a slash, or all if it is empty. They come in
    /// the order of their keys' bytes. Gives `Result<Vec<Object>>` pages, until one is empty or fails.
    List { prefix: String },
    /// Gives `Result<Chunk>`s, until one is no [`Chunk::Bytes`]. With no range it reads the whole
    /// object, and with an empty version whatever is there.
    Read { key: String, version: String, range: Option<Range<u64>> },
    /// Uploads the file from its start. Gives `Result<Upload>`s, until one asks nothing. With
    /// `bytes` it takes only so many, and the file may grow meanwhile.
    Put { key: String, file: Descriptor, bytes: Option<u64>, only_if_new: bool },
    /// Within the store. Gives a `Result<()>`.
    Copy { from: String, to: String },
    /// Gives a `Result<()>`. A key that is not there is no error.
    Delete { keys: Vec<String> },
}

#[derive(Serialize, Deserialize)]
pub enum Chunk {
    /// So many bytes follow the message.
    Bytes(usize),
    /// All that was asked for has come.
    End,
    /// The object is gone, or is no longer that version.
    Changed,
}

/// The first two are questions, and are answered with `()`. If the socket ends instead, the upload
/// is aborted. An upload that is one request asks neither.
#[derive(Serialize, Deserialize)]
pub enum Upload {
    /// May a part of so many bytes be sent?
    Part(u64),
    /// All parts are there. May the object appear?
    Complete,
    Done,
    /// With `only_if_new`: the key is taken.
    Exists,
    /// The file changed while it was read, and nothing was stored.
    Changed,
}
