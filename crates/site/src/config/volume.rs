//! The `[[volume]]` tables.

use std::num::NonZeroU32;
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::units::{AbsolutePath, Size};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub path: Spanned<AbsolutePath>,
    pub kind: Kind,
    /// What belongs there, as `sstage volumes` tells users.
    pub description: Option<String>,
    /// Requests in flight from one node, over all its jobs.
    pub max_requests: Option<NonZeroU32>,
    /// Bytes a second to one node, over all its jobs.
    pub max_bandwidth: Option<Size>,
    /// Stands in for `exchange.min_nodes`.
    pub min_nodes: Option<usize>,
    /// Groups that may write to a dataset volume.
    #[serde(default)]
    pub writers: Vec<String>,
    #[serde(default)]
    pub cache: bool,
    /// Nothing here ever changes, so a cached copy needs no check.
    #[serde(default)]
    pub immutable: bool,
    /// The kernel may mount the images here. It does not promise to withstand a hostile one.
    #[serde(default)]
    pub trusted_images: bool,
}

impl Volume {
    pub fn path(&self) -> &Path {
        self.path.get_ref()
    }

    /// `max_bandwidth`, where zero means no limit.
    pub fn bandwidth(&self) -> Option<u64> {
        self.max_bandwidth.map(|size| size.0).filter(|&rate| rate > 0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Kind {
    Pfs,
    Sfs,
    Object,
    Dataset,
    Local,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Pfs, Self::Sfs, Self::Object, Self::Dataset, Self::Local];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pfs => "pfs",
            Self::Sfs => "sfs",
            Self::Object => "object",
            Self::Dataset => "dataset",
            Self::Local => "local",
        }
    }
}

impl TryFrom<String> for Kind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::ALL.into_iter().find(|kind| text.trim().eq_ignore_ascii_case(kind.name())).ok_or_else(
            || format!("`{text}` is not a kind: use {}", Self::ALL.map(Self::name).join(", ")),
        )
    }
}
