//! What must be the same on every machine.

use std::path::Path;

use serde::{Deserialize, Serialize};

use sstage_base::message::{Context, Result};
use sstage_site::config::Config;

/// The first release tells none of this.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Installation {
    pub version: Option<String>,
    /// A digest of the command, which tells two builds of one version apart.
    pub build: Option<String>,
    /// A digest of the settings. `None` if they cannot be read.
    pub config: Option<String>,
}

impl Installation {
    pub fn here(command: &Path, config: Option<&Config>) -> Result<Self> {
        let build = xxhash_rust::xxh3::xxh3_64(&std::fs::read(command).on("read", command)?);
        Ok(Self {
            version: Some(env!("CARGO_PKG_VERSION").into()),
            build: Some(format!("{:08x}", build as u32)),
            config: config.map(Config::digest),
        })
    }
}
