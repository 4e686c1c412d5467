//! The `[exchange]` table: how a job's nodes pass a source among themselves.

use std::ops::RangeInclusive;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExchangeConfig {
    pub enabled: bool,
    /// On fewer nodes, each reads for itself.
    pub min_nodes: usize,
    pub ports: Ports,
    interface: String,
}

impl Default for ExchangeConfig {
    fn default() -> Self {
        Self { enabled: true, min_nodes: 2, ports: Ports(0..=0), interface: String::new() }
    }
}

impl ExchangeConfig {
    /// With none, a node is reached at its address in Slurm.
    pub fn interface(&self) -> Option<&str> {
        Some(self.interface.trim()).filter(|name| !name.is_empty())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Ports(pub RangeInclusive<u16>);

impl TryFrom<toml::Value> for Ports {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let (first, last) = text.split_once(['-', '–', ':']).unwrap_or((&text, &text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(0), Ok(0)) => Ok(Self(0..=0)),
            (Ok(first @ 1024..), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(format!(
                "`{text}` is not a range of users' ports: write \"60100-60199\", from 1024 up, or \"0\" for any"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn ports_are_read_as_people_write_them() {
        let ports = |value: &str| {
            let config =
                Config::parse(&format!("exchange.ports = {value}"), "sstage.toml".as_ref());
            config.map(|config| config.exchange.ports.0).map_err(|problem| problem.cause)
        };
        for (value, range) in
            [("0", 0..=0), ("60100", 60100..=60100), ("\"60100 - 60199\"", 60100..=60199)]
        {
            assert_eq!(ports(value), Ok(range));
        }
        for value in ["\"60199-60100\"", "\"80\"", "\"0-9000\"", "70000", "[1, 2]", "\"\""] {
            assert!(ports(value).unwrap_err().contains("not a range"), "{value}");
        }
    }
}
