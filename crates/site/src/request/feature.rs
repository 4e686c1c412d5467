//! What a request may need that the first release could not do.

use serde::de::value::{Error, StrDeserializer};
use serde::{Deserialize, Serialize};

/// A node refuses a request that needs a feature which it does not know, and shows the user its name.
///
/// When an older node would get a new option or flag wrong, add a variant here, put it in
/// `Request::needs` where the option is parsed, and list it under upgrades in
/// `docs/administration.md`. The version stays 2. What an older node may safely ignore needs none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    /// `--stage-to-scratch=FILE:DIR/`
    StageFileIntoDirectory,
    /// `--stage-out=FILE:DIR/`
    StageOutFileIntoDirectory,
    /// `--stage-out=GLOB:DIR`
    StageOutGlob,
    /// `--stage-to-scratch=SRC:DEST:split`
    Split,
    /// The flag of that name.
    Background,
    /// The flag of that name.
    Mount,
    /// The flag of that name.
    Optional,
    /// The flag of that name.
    Resume,
    /// The flag of that name.
    Live,
    /// The flag of that name.
    Subdirs,
    /// The flag of that name.
    Nested,
    /// A source or a DEST that is a URL.
    Url,
    /// The flag of that name.
    Follow,
    /// `**` or `{0..9}` in a SRC.
    GlobTreeOrRange,
    /// `sstage cache warm`
    CacheWarm,
}

impl Feature {
    pub(super) fn exists(name: &str) -> bool {
        Self::deserialize(StrDeserializer::<Error>::new(name)).is_ok()
    }
}
