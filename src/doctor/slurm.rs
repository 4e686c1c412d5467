//! What Slurm says of itself, and what this machine is to it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_sys::command;

/// Year and month. A plugin loads only in the release that it was built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release(pub u32, pub u32);

impl Release {
    pub fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split([' ', '.']).filter_map(|word| word.parse().ok());
        Some(Self(numbers.next()?, numbers.next()?))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

pub struct Slurm {
    /// Of this machine's commands, which may lag behind the controller.
    pub release: Release,
    /// As `scontrol show config` prints them.
    settings: String,
    has_node_here: bool,
    /// This machine's short name.
    pub host: String,
    /// The names that Slurm has for it, or else `host`.
    pub nodes: Vec<String>,
}

impl Slurm {
    pub fn ask(config: &Config, host: &str, timeout: Duration) -> Result<Self> {
        let scontrol = |args: &[&str]| scontrol(config, args, timeout);
        let release = scontrol(&["--version"])
            .and_then(|version| {
                Release::parse(&version).ok_or(Problem::new("scontrol gave no version"))
            })
            .map_err(|problem| {
                problem.hint("set slurm_bin in sstage.toml to the directory of Slurm's commands")
            })?;
        let settings = scontrol(&["show", "config"])
            .map_err(|problem| problem.hint("check that slurmctld runs, with `scontrol ping`"))?;
        // Unless it is given the name, scontrol settles for any node that /etc/hosts ties to it.
        let host = host.split('.').next().unwrap_or(host);
        let aliases = scontrol(&["show", "aliases", host]).unwrap_or_default();
        let has_node_here = !aliases.is_empty();
        let nodes = if has_node_here { &aliases } else { host };
        let nodes = nodes.split_whitespace().map(Into::into).collect();
        Ok(Self { release, settings, has_node_here, host: host.into(), nodes })
    }

    /// The values of a key, which newer releases number when it is repeated, as in `Epilog[1]`.
    pub fn values<'s>(&'s self, key: &'s str) -> impl Iterator<Item = &'s str> {
        let pairs = self.settings.lines().filter_map(|line| line.split_once('='));
        pairs
            .filter(move |(name, _)| name.split([' ', '[']).next() == Some(key))
            .map(|(_, value)| value.trim())
            .filter(|value| !matches!(*value, "" | "(null)"))
    }

    pub fn value<'s>(&'s self, key: &'s str) -> Option<&'s str> {
        self.values(key).next()
    }

    pub fn plugstack_file(&self) -> PathBuf {
        self.value("PlugStackConfig").map_or_else(|| self.conf_file("plugstack.conf"), Into::into)
    }

    /// A file beside slurm.conf. A machine without one keeps the controller's files under /run.
    pub fn conf_file(&self, name: &str) -> PathBuf {
        let chosen = std::env::var("SLURM_CONF").ok();
        let usual = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"];
        let places = chosen.as_deref().into_iter().chain(self.value("SLURM_CONF")).chain(usual);
        let found = places.map(Path::new).find(|place| place.exists());
        found.unwrap_or(usual[0].as_ref()).with_file_name(name)
    }
}

/// The names in a list such as `n[1-4]`.
fn scontrol(config: &Config, args: &[&str], timeout: Duration) -> Result<String> {
    let ran = command::run(config.slurm_command("scontrol").args(args), b"", timeout)?;
    let [answer, errors] =
        [&ran.stdout, &ran.stderr].map(|text| String::from_utf8_lossy(text).trim().to_owned());
    let why = errors.lines().last().unwrap_or_default();
    let failed = || Problem::new(format!("`scontrol {}` failed: {why}", args.join(" ")));
    ran.status.success().then_some(answer).ok_or_else(failed)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Controller,
    Worker,
    Login,
}

impl Role {
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Controller => "the controller",
            Self::Worker => "a worker",
            Self::Login => "a login node",
        }
    }
}

pub fn roles(host: &str, slurm: Option<&Slurm>) -> Vec<Role> {
    let short = |name: &str| name.split(['.', '(']).next().map(str::to_owned);
    let controls = slurm
        .is_some_and(|slurm| slurm.values("SlurmctldHost").any(|name| short(name) == short(host)));
    let works = slurm.is_some_and(|slurm| slurm.has_node_here) || started("slurmd").is_some();
    match (controls, works) {
        (true, true) => vec![Role::Controller, Role::Worker],
        (true, false) => vec![Role::Controller],
        (false, true) => vec![Role::Worker],
        (false, false) => vec![Role::Login],
    }
}

/// When the running daemon of this name began.
pub fn started(daemon: &str) -> Option<SystemTime> {
    const START_TIME_AFTER_NAME: usize = 19;
    let ticks: u64 = std::fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let stat = std::fs::read_to_string(process.path().join("stat")).ok()?;
        let (_, fields) = stat.split_once(&format!(" ({daemon}) "))?;
        // One in a container has a second process id, and serves another node.
        let status = std::fs::read_to_string(process.path().join("status")).ok()?;
        status.lines().find(|line| line.starts_with("NSpid:") && line.split('\t').count() == 2)?;
        fields.split(' ').nth(START_TIME_AFTER_NAME)?.parse().ok()
    })?;
    let uptime = Duration::from(nix::time::ClockId::CLOCK_BOOTTIME.now().ok()?);
    SystemTime::now().checked_sub(uptime.saturating_sub(Duration::from_millis(ticks * 10)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_old_and_new_releases_print_them() {
        let settings = "Epilog[0]   = /a\nEpilog[1]   = /b\nEpilogSlurmctld = (null)\n\
                        Prolog      = /c\nSlurmctldHost[0] = head(10.0.0.1)\n";
        let release = Release::parse("slurm-wlm 22.05.8").unwrap();
        let (host, nodes) = ("head".into(), vec!["head".into()]);
        let slurm = Slurm { release, settings: settings.into(), has_node_here: true, host, nodes };
        assert_eq!(release.to_string(), "22.05");
        assert_eq!(slurm.values("Epilog").collect::<Vec<_>>(), ["/a", "/b"]);
        assert_eq!((slurm.value("Prolog"), slurm.value("EpilogSlurmctld")), (Some("/c"), None));
        assert_eq!(roles("head.example.org", Some(&slurm)), [Role::Controller, Role::Worker]);
    }
}
