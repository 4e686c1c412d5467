//! The chosen profile of `~/.aws`, and the variables that override it.

use std::collections::HashMap;

use crate::environment::{self, first_variable, ini_file, path_in, variable};
use sstage_base::message::{Problem, Result, shown};

pub struct Profile {
    pub name: String,
    values: HashMap<String, String>,
    /// The lines under `s3 =` in the `services` section that it names.
    service: String,
}

/// A value among the indented lines under a key.
fn nested<'a>(lines: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = lines.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

impl Profile {
    pub fn load() -> Result<Self> {
        let chosen = first_variable(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
        let name = chosen.unwrap_or("default".into());
        let config_file = path_in("AWS_CONFIG_FILE", "~/.aws/config");
        let keys_file = path_in("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
        let (config, keys) = (ini_file(&config_file)?, ini_file(&keys_file)?);
        let sections = [
            config.section(Some("default")).filter(|_| name == "default"),
            config.section(Some(format!("profile {name}"))),
            keys.section(Some(&name)),
        ];
        if name != "default" && sections.iter().all(Option::is_none) {
            let (config_file, keys_file) = (shown(&config_file), shown(&keys_file));
            return Err(Problem::new(format!(
                "the AWS profile {} is in neither {config_file} nor {keys_file}",
                shown(&name)
            ))
            .hint("correct or unset AWS_PROFILE"));
        }
        let pairs = sections.into_iter().flatten().flat_map(|section| section.iter());
        let values: HashMap<_, String> =
            pairs.map(|(key, value)| (key.to_lowercase(), value.into())).collect();
        let service = values
            .get("services")
            .and_then(|name| config.get_from(Some(format!("services {name}")), "s3"));
        Ok(Self { name, service: service.unwrap_or_default().into(), values })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn for_s3(&self, key: &str) -> Option<&str> {
        nested(self.get("s3")?, key)
    }

    pub fn region(&self) -> Result<String> {
        let given = first_variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]);
        let region = given.as_deref().or(self.get("region")).unwrap_or("us-east-1");
        if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
            return Err(Problem::new(format!("{} is not the name of a region", shown(region)))
                .hint("correct AWS_REGION or the profile's region; one is eu-west-1"));
        }
        Ok(region.into())
    }

    /// `None` for Amazon's own.
    pub fn endpoint(&self) -> Result<Option<String>> {
        let ignore = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
        let ignore = ignore.as_deref().or(self.get("ignore_configured_endpoint_urls"));
        if ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        for name in ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"] {
            if let Some(url) = variable(name) {
                return environment::endpoint(&url, name).map(Some);
            }
        }
        let saved = nested(&self.service, "endpoint_url")
            .or(self.for_s3("endpoint_url"))
            .or(self.get("endpoint_url"));
        saved.map(|url| environment::endpoint(url, "the profile's endpoint_url")).transpose()
    }
}
