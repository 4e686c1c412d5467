//! Reads the config file, and says where it is wrong.

use std::ops::Range;
use std::path::Path;

use toml::Spanned;

use super::Config;
use super::checks::key_fault;
use super::file::{DEFAULT_PATH, read_file};
use sstage_base::message::{Problem, Result, shown};
use sstage_base::url::is_url;

const LONGEST_QUOTE: usize = 100;

impl Config {
    /// Reads `path`, or else the site's file, which need not exist.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        Self::parse(&read_text(path)?, path.unwrap_or(DEFAULT_PATH.as_ref()))
    }

    /// `path` is for messages.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let at = |span: Range<usize>, why: &str| {
            let number = text[..span.start].matches('\n').count();
            let line = text.lines().nth(number).unwrap_or_default();
            let quote: String = line.trim().chars().take(LONGEST_QUOTE).collect();
            let place = format!("{}, line {}", shown(path), number + 1);
            Problem::new(format!("{place}: `{quote}`: {}", why.trim()))
                .hint(format!("an admin must {}; see sstage.toml(5)", fix_for(line, why)))
        };
        let config: Self = toml::from_str(text)
            .map_err(|error| at(error.span().unwrap_or_default(), error.message()))?;
        match config.first_fault() {
            Some((span, why)) => Err(at(span, &why)),
            None => {
                let (url_volumes, volumes) =
                    config.volumes.into_iter().partition(|volume| is_url(volume.path()));
                Ok(Self { text: text.into(), volumes, url_volumes, ..config })
            }
        }
    }

    /// What is wrong between keys that are each well formed.
    fn first_fault(&self) -> Option<(Range<usize>, String)> {
        let unknown_rule = |key: &Spanned<String>| Some((key.span(), key_fault(key.get_ref())?));
        if let Some(fault) = self.checks.keys().find_map(unknown_rule) {
            return Some(fault);
        }
        self.volumes.iter().enumerate().find_map(|(index, volume)| {
            let repeated = self.volumes[..index].iter().any(|other| other.path() == volume.path());
            repeated.then(|| (volume.path.span(), "another volume has the same path".into()))
        })
    }
}

/// `#[serde(with = "as_text")]`: a child process gets its parent's config, whatever the file says now.
pub mod as_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::{Config, DEFAULT_PATH};

    pub fn serialize<S: Serializer>(config: &Config, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&config.text)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Config, D::Error> {
        Config::parse(&String::deserialize(input)?, DEFAULT_PATH.as_ref()).map_err(D::Error::custom)
    }
}

/// Names the slips that are hard to see in a quoted line.
fn fix_for(line: &str, why: &str) -> &'static str {
    if line.contains('\r') {
        "save the file with Unix or Windows line ends"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "replace the no-break space in that line with a plain one"
    } else if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes in that line with straight ones"
    } else if why.starts_with("invalid type: string") && why.contains("sequence") {
        "write that value as a list, in [ ]"
    } else if why.starts_with("invalid type: string") {
        "write numbers, true and false without quotes"
    } else {
        "mend that line"
    }
}

/// The text of `path`, or else of the site's file, which is empty if there is none.
pub fn read_text(path: Option<&Path>) -> Result<String> {
    let text = read_file(path.unwrap_or(DEFAULT_PATH.as_ref()), path.is_some())?;
    if path.is_none()
        && text.trim().is_empty()
        && let Some(last_good) = super::last_good::replacement()
    {
        log::warn!(
            "{DEFAULT_PATH} is empty or missing, so the last one holds; for the defaults, put a comment in it"
        );
        return Ok(last_good);
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Kind;
    use crate::config::units::{Share, Span};

    fn parse(text: &str) -> Result<Config> {
        Config::parse(text, "sstage.toml".as_ref())
    }

    #[test]
    fn a_config_as_people_save_it_means_the_same() {
        let config = parse(
            "\u{feff}[scratch]\r\nreserve = \"10 GiB\"\r\nstall_timeout = \"5M\"\r\n\
             [cache]\r\nmax_size = \"10g\"\r\n[[volume]]\r\npath = \"/pfs\"\r\nkind = \"PFS\"\r\n",
        )
        .unwrap();
        assert_eq!(config.scratch.reserve, Share::Bytes(10 << 30));
        assert_eq!(config.cache.max_size, Share::Bytes(10 << 30));
        assert_eq!(config.scratch.stall_timeout, Span::minutes(5));
        assert_eq!(config.volumes[0].kind, Kind::Pfs);
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line() {
        let cause = parse("enabled = true\n[scratch]\nrot = \"/x\"\n").unwrap_err().cause;
        assert!(cause.contains("line 3") && cause.contains("unknown field `rot`"), "{cause}");
    }

    #[test]
    fn a_slip_that_is_hard_to_see_is_named() {
        for (text, fix) in [
            ("enabled = true\r[scratch]\r", "line ends"),
            ("enabled =\u{a0}true", "no-break space"),
            ("scratch.root = “/x”", "curly quotes"),
            ("scratch.max_files = \"100\"", "without quotes"),
            ("tmp.sweep = \"/tmp\"", "as a list"),
        ] {
            assert!(parse(text).unwrap_err().hint.unwrap().contains(fix), "{text}");
        }
    }

    #[test]
    fn a_number_without_a_unit_is_refused_unless_it_is_zero() {
        assert!(parse("[scratch]\nreserve = 10").unwrap_err().cause.contains("a unit"));
        assert!(parse("[scratch]\nkeep_failed = 10").unwrap_err().cause.contains("a unit"));
        assert_eq!(parse("[cache]\nmax_size = 0").unwrap().cache.max_size, Share::Bytes(0));
        assert!(parse("[prune]\ngrace = \"0\"").unwrap().prune.grace.0.is_zero());
    }

    #[test]
    fn a_volume_path_has_one_spelling_and_one_volume() {
        let volume = |path| format!("[[volume]]\npath = \"{path}\"\nkind = \"pfs\"\n");
        for path in ["pfs", "/", "/a//b", "/pfs/", "/p fs", "/a/../b"] {
            let cause = parse(&volume(path)).unwrap_err().cause;
            assert!(cause.contains("line 2") && cause.contains("must"), "{cause}");
        }
        let cause = parse(&volume("/pfs").repeat(2)).unwrap_err().cause;
        assert!(cause.contains("line 5") && cause.contains("same path"), "{cause}");
    }
}
