//! A place in an object store, on a web server or on the Hugging Face Hub, as users write it.

use std::ffi::OsStr;
use std::fmt;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::message::{Problem, Result, shown};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheme {
    S3,
    Google,
    Azure,
    /// `https://` too.
    Http,
    Hub,
}

/// It is shown without its query, which may be a signature.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Url {
    pub scheme: Scheme,
    /// `s3://BUCKET`, `https://HOST[:PORT]` or `hf://[datasets/]ORG/NAME[@REVISION]`.
    pub root: String,
    /// What follows the root and its slash. For http(s) it is percent-encoded as it was typed, and
    /// keeps a final slash. Any other has none.
    pub key: String,
    /// It ended in a slash, or is a whole bucket or repository.
    pub is_prefix: bool,
    pub query: Option<String>,
}

/// Whether `text` begins with a scheme, known or not.
pub fn is_url(text: impl AsRef<OsStr>) -> bool {
    scheme_of(text.as_ref().as_encoded_bytes()).is_some()
}

pub fn scheme_of(text: &[u8]) -> Option<&[u8]> {
    let length =
        text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'+').count();
    (length > 0 && text[length..].starts_with(b"://")).then(|| &text[..length])
}

/// Refuses a beginning such as `s3:/bucket`, which Python's paths make of a URL.
pub fn refuse_lost_slash(text: &[u8]) -> Result<()> {
    let begins = |name: &&str| text.starts_with(format!("{name}:/").as_bytes());
    match ["s3", "gs", "az", "hf", "http", "https"].into_iter().find(begins) {
        Some(name) if scheme_of(text).is_none() => {
            Err(Problem::new(format!("a URL begins with only `{name}:/`"))
                .hint(format!("write {name}:// with two slashes")))
        }
        _ => Ok(()),
    }
}

/// Whether the parameter `name` of a query signs it, and so differs each time it is signed.
fn signs(name: &str) -> bool {
    const NAMES: &str = "awsaccesskeyid expires googleaccessid key-pair-id policy signature token se sig sp spr sr st sv";
    let name = name.to_ascii_lowercase();
    name.starts_with("x-amz-")
        || name.starts_with("x-goog-")
        || NAMES.split(' ').any(|known| known == name)
}

/// Each with whether it signs.
pub fn parameters(query: &str) -> impl Iterator<Item = (&str, bool)> {
    query.split('&').map(|pair| (pair, signs(pair.split('=').next().unwrap_or(pair))))
}

pub fn is_signed(query: &str) -> bool {
    parameters(query).any(|(_, signs)| signs)
}

/// In a bucket's URL, `?` is a wildcard unless a signature follows.
fn has_signature(text: &str) -> bool {
    let is_one = |(pair, signs): (&str, bool)| signs && pair.contains('=');
    text.split_once('?').is_some_and(|(_, query)| parameters(query).any(is_one))
}

/// `text` without the queries and passwords of the URLs in it.
pub fn without_secrets(text: &str) -> String {
    let hide = |word: &str| {
        let lower = word.to_ascii_lowercase();
        // The second slash may have been lost.
        let start = ["http:/", "https:/", "://"]
            .iter()
            .filter_map(|it| Some(lower.find(it)? + it.len()))
            .min()?;
        let is_web = lower[..start].contains("http");
        let host = start + usize::from(word[start..].starts_with('/'));
        let (start, rest) = word.split_at(host);
        match rest.split('/').next().is_some_and(|authority| authority.contains('@')) {
            true => Some(format!("{start}...")),
            false if !is_web && !has_signature(rest) => None,
            false => Some(format!("{start}{}?...", rest.split_once('?')?.0)),
        }
    };
    text.split(' ')
        .map(|word| hide(word).unwrap_or_else(|| word.into()))
        .collect::<Vec<_>>()
        .join(" ")
}

impl Url {
    /// `None` if `text` is a path.
    pub fn of(text: impl AsRef<OsStr>) -> Result<Option<Self>> {
        is_url(&text).then(|| Self::parse(text.as_ref())).transpose()
    }

    fn parse(text: &OsStr) -> Result<Self> {
        let refuse = |why: &str, fix: &str| {
            let text = without_secrets(&text.to_string_lossy());
            Problem::new(format!("the URL {} {why}", shown(&text))).hint(fix)
        };
        let text = text.to_str().filter(|text| !text.contains(|c: char| c.is_ascii_control()));
        let (name, rest) = (text.and_then(|text| text.split_once("://")))
            .ok_or_else(|| refuse("is not plain UTF-8 text", "check how it was typed or pasted"))?;
        let name = name.to_ascii_lowercase();
        let scheme = match &*name {
            "s3" => Scheme::S3,
            "gs" => Scheme::Google,
            "az" => Scheme::Azure,
            "http" | "https" => Scheme::Http,
            "hf" => Scheme::Hub,
            _ => {
                return Err(refuse(
                    "has an unknown scheme",
                    "use s3://, gs://, az://, hf://, https:// or http://",
                ));
            }
        };
        let (rest, query) = match (scheme, rest.split('#').next().unwrap_or(rest)) {
            (Scheme::Http, rest) => rest
                .split_once('?')
                .map_or((rest, None), |(path, query)| (path, Some(query.into()))),
            _ => (rest, None),
        };
        let names: Vec<&str> = rest.split('/').collect();
        let length = if scheme == Scheme::Hub { names_of_repository(&names) } else { 1 };
        let Some(root) =
            names.get(..length).filter(|root| !root.contains(&"")).map(|root| root.join("/"))
        else {
            return Err(match scheme {
                Scheme::Hub => refuse(
                    "names no repository",
                    "write hf://ORG/NAME[@REVISION][/PATH], or hf://datasets/ORG/NAME",
                ),
                Scheme::Http => refuse("names no host", "write https://HOST/PATH"),
                _ => refuse("names no bucket", &format!("write {name}://BUCKET/KEY")),
            });
        };
        let mut key = names[length..].join("/");
        let is_prefix = key.is_empty() || key.ends_with('/');
        if scheme == Scheme::Http && root.contains('@') {
            return Err(refuse("holds a password, which others could read", "use a signed URL"));
        } else if scheme != Scheme::Http {
            if has_signature(rest) || names[0].contains('@') {
                return Err(refuse(
                    "holds a signature or an account, which has no place in it",
                    "leave that out, and give sstage your credentials as you give them to the store's own tools",
                ));
            }
            key.truncate(key.strip_suffix('/').unwrap_or(&key).len());
            if names.len() > length + 1
                && key.split('/').any(|name| ["", ".", ".."].contains(&name))
                || [".", ".."].contains(&&*key)
            {
                return Err(refuse(
                    "has a doubled slash, `.` or `..` in it",
                    "take that out of the URL; is a variable unset?",
                ));
            }
        }
        Ok(Self { scheme, root: format!("{name}://{root}"), key, is_prefix, query })
    }

    /// The bucket, the host or the repository.
    pub fn container(&self) -> &str {
        self.root.split_once("://").map_or("", |(_, container)| container)
    }

    /// What a copy of it is called. `None` if it has no name that a file could have.
    pub fn last_name(&self) -> Option<String> {
        let name = match (self.scheme, self.key.rsplit('/').next().unwrap_or_default()) {
            (Scheme::Http, name) => percent_decode_str(name).decode_utf8().ok()?.into(),
            (_, "") => self.container().split('@').next()?.rsplit('/').next()?.to_owned(),
            (_, name) => name.to_owned(),
        };
        (!["", ".", ".."].contains(&&*name) && !name.contains(['/', '\0'])).then_some(name)
    }

    /// In an http(s) URL nothing is a wildcard.
    pub fn has_wildcards(&self) -> bool {
        self.scheme != Scheme::Http && crate::wildcards::has_wildcards(self.key.as_ref())
    }

    pub fn is_writable(&self) -> bool {
        matches!(self.scheme, Scheme::S3 | Scheme::Google | Scheme::Azure)
    }

    /// Another key under the same root, as messages show it.
    pub fn with_key(&self, key: &str) -> String {
        if key.is_empty() { self.root.clone() } else { format!("{}/{key}", self.root) }
    }

    /// The key of `path` below this one. An empty `path` is this one.
    pub fn key_below(&self, path: &str) -> String {
        [&*self.key, path].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    }
}

/// How many of `names` make up a repository and its revision. Only the Hub's own revisions hold slashes.
fn names_of_repository(names: &[&str]) -> usize {
    let length = if ["datasets", "spaces"].contains(&names[0]) { 3 } else { 2 };
    let has_slashes = names.get(length - 1).is_some_and(|name| name.ends_with("@refs"))
        && names.get(length).is_some_and(|name| ["pr", "convert"].contains(name));
    if has_slashes { length + 2 } else { length }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.with_key(&self.key))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> (String, String, Option<String>) {
        let url = Url::of(text).unwrap().unwrap();
        (url.root.clone(), url.key.clone(), url.last_name())
    }

    #[test]
    fn a_url_has_a_root_a_key_and_a_name() {
        for (text, root, key, name) in [
            ("s3://data", "s3://data", "", "data"),
            ("S3://data/a b/c?/", "s3://data", "a b/c?", "c?"),
            ("hf://org/model@v1", "hf://org/model@v1", "", "model"),
            (
                "hf://datasets/org/set@refs/convert/parquet/en",
                "hf://datasets/org/set@refs/convert/parquet",
                "en",
                "en",
            ),
            (
                "https://host:8443/a//my%20set.tar?sig=x#top",
                "https://host:8443",
                "a//my%20set.tar",
                "my set.tar",
            ),
        ] {
            assert_eq!(parts(text), (root.into(), key.into(), Some(name.into())));
        }
        assert_eq!(parts("s3://b/year=202?/month=1").1, "year=202?/month=1");
        assert_eq!(parts("https://host/a/%2e%2e").2, None);
        assert_eq!(Url::of("./s3://data"), Ok(None));
        assert_eq!(without_secrets("at https:/h/a?secret"), "at https:/h/a?...");
    }

    #[test]
    fn a_bad_url_is_refused_and_its_secrets_are_not_shown() {
        for text in [
            "ftp://h/a",
            "s3:///a",
            "s3://b//a",
            "s3://b//",
            "s3://b/a/../c",
            "hf://gpt2",
            "https:///a?secret",
            "https://me:secret@h/a",
            "s3://me:secret@b/a",
            "az://c/data?sv=1&sig=secret",
        ] {
            let problem = Url::of(text).unwrap_err();
            assert!(problem.hint.is_some() && !problem.cause.contains("secret"), "{problem}");
        }
    }
}
