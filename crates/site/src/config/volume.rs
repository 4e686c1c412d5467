//! The `[[volume]]` tables.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::units::{AbsolutePath, Size};
use sstage_base::url::Url;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub path: Spanned<VolumePath>,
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

/// An absolute path, or the beginning of URLs.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct VolumePath(PathBuf);

impl TryFrom<String> for VolumePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // All of an organisation's repositories may be one volume.
        match Url::of(format!("{}/name/name", text.trim_end_matches('/'))) {
            Ok(Some(url)) if url.query.is_none() => {
                Ok(Self(url.to_string().strip_suffix("/name/name").unwrap_or_default().into()))
            }
            Ok(Some(_)) | Err(_) => {
                Err("it must be a prefix such as s3://BUCKET or hf://ORG".into())
            }
            Ok(None) => AbsolutePath::try_from(text).map(|path| Self(path.to_path_buf())),
        }
    }
}

impl Volume {
    pub fn path(&self) -> &Path {
        &self.path.get_ref().0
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
