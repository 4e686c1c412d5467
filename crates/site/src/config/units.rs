//! Sizes, shares, times and paths, as admins write them.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// A value's text, whether or not it was quoted.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a quoted value with a unit, such as \"10G\" or \"30m\"")]
enum Written {
    Text(String),
    Number(i64),
}

impl Written {
    fn lowercase(self) -> String {
        match self {
            Self::Text(text) => text.trim().to_ascii_lowercase(),
            Self::Number(number) => number.to_string(),
        }
    }
}

/// A number of bytes. `K M G T P` are powers of 1024 however they are spelled, as in Slurm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Size(pub u64);

impl TryFrom<Written> for Size {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let text = written.lowercase();
        let wrong =
            || format!("`{text}` is not a size: write a number and a unit, such as \"10G\"");
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let number: f64 = text[..digits].parse().map_err(|_| wrong())?;
        let power = match text[digits..].trim_start() {
            "" if number == 0.0 => 0,
            "b" => 0,
            "k" | "kb" | "kib" => 1,
            "m" | "mb" | "mib" => 2,
            "g" | "gb" | "gib" => 3,
            "t" | "tb" | "tib" => 4,
            "p" | "pb" | "pib" => 5,
            _ => return Err(wrong()),
        };
        Ok(Self((number * 1024f64.powi(power)) as u64))
    }
}

/// A part of a disk: a percentage or a size.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
pub enum Share {
    Percent(f64),
    Bytes(u64),
}

impl Share {
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Percent(percent) => (total as f64 * percent / 100.0) as u64,
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl TryFrom<Written> for Share {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let text = written.lowercase();
        match text.strip_suffix('%').map(|number| number.trim_end().parse()) {
            None => Size::try_from(Written::Text(text))
                .map(|size| Self::Bytes(size.0))
                .map_err(|why| format!("{why}, or a percentage, such as \"5%\"")),
            Some(Ok(percent)) if (0.0..=100.0).contains(&percent) => Ok(Self::Percent(percent)),
            Some(_) => Err(format!("`{text}` is not a percentage from 0% to 100%")),
        }
    }
}

/// A length of time, such as `90s`, `10m` or `1d 12h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Written")]
pub struct Span(pub Duration);

impl Span {
    /// Far enough for "never", and near enough that adding it to a clock cannot overflow.
    const LONGEST: Self = Self::days(36_500);

    pub const fn minutes(minutes: u64) -> Self {
        Self(Duration::from_secs(minutes * 60))
    }

    pub const fn days(days: u64) -> Self {
        Self::minutes(days * 24 * 60)
    }
}

impl TryFrom<Written> for Span {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        // In lower case, `10M` is minutes and not months.
        let text = written.lowercase();
        humantime::parse_duration(&text).map(|span| Self(span).min(Self::LONGEST)).map_err(|_| {
            format!("`{text}` is not a time: write a number and a unit, such as \"30m\" or \"3d\"")
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

pub fn longer_than_zero<'de, D: Deserializer<'de>>(input: D) -> Result<Span, D::Error> {
    let span = Span::deserialize(input)?;
    if span.0.is_zero() {
        return Err(D::Error::custom("a timeout of 0 would fail every copy: give a longer one"));
    }
    Ok(span)
}

pub fn globs<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<globset::Glob>, D::Error> {
    let patterns = Vec::<String>::deserialize(input)?;
    patterns.iter().map(|pattern| globset::Glob::new(pattern).map_err(D::Error::custom)).collect()
}

pub fn path_unless_empty<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<AbsolutePath>, D::Error> {
    let text = Some(String::deserialize(input)?).filter(|text| !text.is_empty());
    text.map(AbsolutePath::try_from).transpose().map_err(serde::de::Error::custom)
}

/// A path with one spelling, so that comparing two says whether they are the same.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct AbsolutePath(PathBuf);

impl AbsolutePath {
    /// For paths written in the source.
    pub fn known(path: &'static str) -> Self {
        Self(path.into())
    }
}

impl TryFrom<String> for AbsolutePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let fault = match text.as_str() {
            path if !path.starts_with('/') => "must start with /",
            "/" => "must not be / itself",
            path if path.contains("//") => "must not hold //",
            path if path.ends_with('/') => "must not end with /",
            path if path.contains(|c: char| c.is_whitespace() || c.is_control()) => {
                "must not hold a space"
            }
            path if path.split('/').any(|name| name == "." || name == "..") => {
                "must not hold . or .."
            }
            _ => return Ok(Self(text.into())),
        };
        Err(format!("the path `{text}` {fault}"))
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<std::ffi::OsStr> for AbsolutePath {
    fn as_ref(&self) -> &std::ffi::OsStr {
        self.0.as_os_str()
    }
}
