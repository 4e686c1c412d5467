//! How values are written to disk and handed between processes: versioned JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::message::{Problem, Result};

/// A format that later releases must still open. A sample of each is in `tests/fixtures`.
pub trait Format: Serialize + DeserializeOwned {
    const NAME: &str;
    /// The newest version that this sstage reads.
    const VERSION: u32;

    /// The oldest version that holds this value, which is the one that is written.
    fn lowest_version(&self) -> u32 {
        Self::VERSION
    }

    /// A value may list under `needs` the features that its reader must have. Is this one ours?
    fn has_feature(_name: &str) -> bool {
        false
    }

    /// One line of JSON.
    fn encode(&self) -> String {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            version: u32,
            #[serde(flatten)]
            value: &'a T,
        }
        json(&Versioned { version: self.lowest_version(), value: self })
    }

    fn decode(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
            #[serde(default)]
            needs: Vec<String>,
        }
        let (name, known) = (Self::NAME, Self::VERSION);
        let damaged = |error| Problem::new(format!("the {name} is damaged: {error}"));
        let too_new = |why: String| {
            Problem::new(format!("the {name} {why}"))
                .hint("ask an admin to upgrade sstage on this machine")
        };
        let Header { version, mut needs } = serde_json::from_slice(text).map_err(damaged)?;
        needs.retain(|feature| !Self::has_feature(feature));
        if !needs.is_empty() {
            let lacking = needs.join("` and `");
            return Err(too_new(format!("needs `{lacking}`, which this sstage lacks")));
        }
        if version > known {
            let why = format!("has version {version}, and this sstage reads up to {known}");
            return Err(too_new(why));
        }
        serde_json::from_slice(text).map_err(damaged)
    }
}

/// One line of JSON. Paths in `value` must use [`path`], as JSON holds only Unicode.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("sstage's types have string keys and encoded paths")
}

/// A file name that stands for `text`, however long that is.
pub fn digest(text: impl AsRef<std::ffi::OsStr>) -> String {
    format!("{:x}", Sha256::digest(text.as_ref().as_encoded_bytes()))
}

/// `#[serde(with = "stored::path")]`: any bytes as a JSON string, percent-encoded where needed.
pub mod path {
    use std::ffi::{OsStr, OsString};
    use std::os::unix::ffi::{OsStrExt, OsStringExt};

    use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
    use serde::{Deserialize, Deserializer, Serializer};

    const ENCODED: &AsciiSet = &CONTROLS.add(b'%');

    pub fn serialize<S: Serializer>(path: &impl AsRef<OsStr>, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&percent_encode(path.as_ref().as_bytes(), ENCODED))
    }

    pub fn deserialize<'de, T: From<OsString>, D: Deserializer<'de>>(
        input: D,
    ) -> Result<T, D::Error> {
        let text = String::deserialize(input)?;
        Ok(OsString::from_vec(percent_decode_str(&text).collect()).into())
    }
}

/// A path or other bytes that serialise as [`path`] does, for use inside `Vec` and `Option`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bytes(#[serde(with = "path")] pub std::ffi::OsString);

impl<T: AsRef<std::ffi::OsStr> + ?Sized> From<&T> for Bytes {
    fn from(text: &T) -> Self {
        Self(text.as_ref().to_owned())
    }
}

impl std::ops::Deref for Bytes {
    type Target = std::ffi::OsStr;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
