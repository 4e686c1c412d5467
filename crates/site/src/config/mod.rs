//! The site's settings. Every key has a default, so the file is optional.

pub mod checks;
mod exchange;
mod file;
mod last_good;
mod load;
pub mod prune;
mod save_pattern;
pub mod units;
mod volume;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};
use toml::Spanned;

pub use exchange::ExchangeConfig;
pub use file::DEFAULT_PATH;
pub use last_good::{LAST_GOOD_CONFIG, state_path};
pub use load::{as_text, read_text};
pub use save_pattern::SavePattern;
use units::{AbsolutePath, Share, Span};
pub use volume::{Kind, Volume};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    /// The directory that holds `squeue` and `scontrol`.
    pub slurm_bin: AbsolutePath,
    pub scratch: ScratchConfig,
    pub cache: CacheConfig,
    pub exchange: ExchangeConfig,
    pub tmp: TmpConfig,
    #[serde(rename = "volume")]
    pub volumes: Vec<Volume>,
    /// The volumes that are prefixes of URLs. They are taken out of `volumes` once the file is read.
    #[serde(skip)]
    pub url_volumes: Vec<Volume>,
    pub objects: ObjectsConfig,
    pub metrics: MetricsConfig,
    pub checks: BTreeMap<Spanned<String>, Level>,
    pub containers: ContainerConfig,
    pub prune: prune::PruneConfig,
    /// What it was read from, for [`as_text`].
    #[serde(skip)]
    pub text: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: true,
            slurm_bin: AbsolutePath::known("/usr/bin"),
            scratch: ScratchConfig::default(),
            cache: CacheConfig::default(),
            exchange: ExchangeConfig::default(),
            tmp: TmpConfig::default(),
            volumes: Vec::new(),
            url_volumes: Vec::new(),
            objects: ObjectsConfig::default(),
            metrics: MetricsConfig::default(),
            checks: BTreeMap::new(),
            containers: ContainerConfig::default(),
            prune: prune::PruneConfig::default(),
            text: String::new(),
        }
    }
}

impl Config {
    pub fn switched_off() -> Self {
        Self { enabled: false, text: "enabled = false".into(), ..Self::default() }
    }

    /// Equal for files that differ only in comments, spacing and the order of their keys.
    pub fn digest(&self) -> String {
        let table = toml::from_str::<toml::Table>(&self.text).unwrap_or_default();
        format!("{:.8}", sstage_base::stored::digest(table.to_string()))
    }

    /// One of Slurm's commands, with an environment that holds only the way to slurm.conf.
    pub fn slurm_command(&self, name: &str) -> Command {
        sstage_sys::command::clean(self.slurm_bin.join(name))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ScratchConfig {
    pub root: AbsolutePath,
    pub reserve: Share,
    pub max_files: u64,
    #[serde(deserialize_with = "units::longer_than_zero")]
    pub stall_timeout: Span,
    #[serde(deserialize_with = "units::longer_than_zero")]
    pub stage_out_timeout: Span,
    pub keep_failed: Span,
    /// Of one user's results whose copy-out failed.
    pub max_kept: Share,
    /// What one job may hold, where the disk has project quotas. Zero is no limit.
    pub job_limit: Share,
    /// How often `live` looks for finished files.
    #[serde(deserialize_with = "units::longer_than_zero")]
    pub live_interval: Span,
}

impl Default for ScratchConfig {
    fn default() -> Self {
        Self {
            root: AbsolutePath::known("/scratch"),
            reserve: Share::Percent(5.0),
            max_files: 10_000_000,
            stall_timeout: Span::minutes(10),
            stage_out_timeout: Span::minutes(30),
            keep_failed: Span::days(3),
            max_kept: Share::Percent(25.0),
            job_limit: Share::Bytes(0),
            live_interval: Span::minutes(1),
        }
    }
}

impl ScratchConfig {
    pub fn of_job(&self, job: impl std::fmt::Display) -> PathBuf {
        self.root.join(job.to_string())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheConfig {
    pub max_size: Share,
    /// The unprivileged account that owns entries shared between users.
    pub account: Option<String>,
}

impl Default for CacheConfig {
    fn default() -> Self {
        Self { max_size: Share::Percent(50.0), account: None }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ObjectsConfig {
    /// Whether users' copies may use the node's own identity in its cloud.
    pub instance_credentials: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    /// A file for node_exporter's collector.
    #[serde(deserialize_with = "units::path_unless_empty")]
    pub textfile: Option<AbsolutePath>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TmpConfig {
    pub sweep: Vec<AbsolutePath>,
    #[serde(deserialize_with = "units::globs")]
    pub keep: Vec<globset::Glob>,
    /// Accounts below this are the system's, and their files are never swept.
    pub min_uid: u32,
}

impl Default for TmpConfig {
    fn default() -> Self {
        Self {
            sweep: ["/tmp", "/dev/shm"].map(AbsolutePath::known).into(),
            keep: ["enroot*", "krb5cc*"].into_iter().flat_map(globset::Glob::new).collect(),
            min_uid: 1000,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerConfig {
    /// For a site with no pyxis: sstage offers `--container-mounts`, and hands it to Apptainer.
    pub offer_mounts: bool,
    /// Where enroot's `hooks.d` and `mounts.d` may be.
    pub enroot_config: Vec<AbsolutePath>,
    /// Where apptainer.conf and singularity.conf may be.
    pub apptainer_config: Vec<AbsolutePath>,
    /// What the site mounts in every container, at the same path.
    pub site_mounts: Vec<AbsolutePath>,
}

impl Default for ContainerConfig {
    fn default() -> Self {
        Self {
            offer_mounts: false,
            enroot_config: ["/etc/enroot", "/usr/local/etc/enroot"].map(AbsolutePath::known).into(),
            apptainer_config: [
                "/etc/apptainer/apptainer.conf",
                "/etc/singularity/singularity.conf",
                "/usr/local/etc/apptainer/apptainer.conf",
                "/usr/local/etc/singularity/singularity.conf",
            ]
            .map(AbsolutePath::known)
            .into(),
            site_mounts: Vec::new(),
        }
    }
}

/// What a check's finding does to a submission, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Level {
    Off,
    Warn,
    Deny,
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "warn" => Ok(Self::Warn),
            "deny" => Ok(Self::Deny),
            _ => Err(format!("`{text}` is not a level: use deny, warn or off")),
        }
    }
}
