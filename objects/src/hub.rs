//! One commit of a repository on the Hugging Face Hub.

use std::path::PathBuf;

use http::{HeaderValue, Method};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::content::{Content, Wanted};
use crate::environment::{self, expanded, first_variable, path_in, variable};
use crate::failure::{Attempt, Failure, Refusal};
use crate::network::{self, header};
use crate::retry::retried;
use crate::web::{Answer, Token, fetch, follow, probe};
use sstage_base::message::{Problem, Result, shown};
use sstage_files::objects::{Object, Opening};

const LARGEST_PAGE: usize = 32 << 20;

pub struct Hub {
    endpoint: Url,
    token: Option<Token>,
    /// `models`, `datasets` or `spaces`.
    kind: &'static str,
    /// `ORG/NAME`.
    name: String,
    pub commit: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

fn token_file() -> PathBuf {
    let home = variable("HF_HOME").map(|home| expanded(&home));
    let home = home.unwrap_or_else(|| path_in("XDG_CACHE_HOME", "~/.cache").join("huggingface"));
    variable("HF_TOKEN_PATH").map_or(home.join("token"), |path| expanded(&path))
}

fn token(server: &Url) -> Result<Option<Token>> {
    let text = match first_variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        Some(text) => text,
        None => environment::text_of(&token_file())?.unwrap_or_default().trim().into(),
    };
    environment::check_printable(&text, "the Hub's token")?;
    let header = HeaderValue::try_from(format!("Bearer {text}")).ok().filter(|_| !text.is_empty());
    Ok(header.map(|header| Token { server: server.clone(), header }))
}

/// The target of `rel="next"` in a Link header.
fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.contains("rel=\"next\"")).map(|(target, _)| target)
}

fn is_id(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The Hub's redirect tells them best, as the server that holds a large file has ETags of its own.
fn id_and_size(answer: &Answer) -> Option<(String, u64)> {
    let all = || answer.redirects.iter().chain([answer.response.headers()]);
    let first = |name| all().find_map(|headers| header(headers, name));
    let id = first("x-linked-etag").or(answer.header("etag"))?;
    let size = answer.size().or_else(|| first("x-linked-size")?.parse().ok())?;
    Some((id.trim_start_matches("W/").trim_matches('"').into(), size))
}

fn not_the_hub() -> Problem {
    Problem::new("the server does not answer as the Hub does")
        .hint("check HF_ENDPOINT and the proxy")
}

impl Hub {
    pub async fn open(opening: &Opening) -> Result<Self> {
        network::configure(opening.instance_credentials, None)?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = environment::endpoint(&endpoint, "HF_ENDPOINT")?;
        let endpoint = Url::parse(&endpoint).map_err(|_| not_the_hub())?;
        let container = opening.url.container();
        let (name, revision) = container.split_once('@').unwrap_or((container, "main"));
        let (kind, name) = match name.split_once('/') {
            Some(("datasets", name)) => ("datasets", name),
            Some(("spaces", name)) => ("spaces", name),
            _ => ("models", name),
        };
        let (token, commit) = (token(&endpoint)?, opening.commit.clone().unwrap_or_default());
        let mut hub = Self { endpoint, token, kind, name: name.into(), commit };
        if hub.commit.is_empty() {
            let mut url =
                hub.api("revision", &percent_decode_str(revision).decode_utf8_lossy(), "");
            // Without this the answer lists every file.
            url.set_query(Some("expand=sha"));
            let found = retried(|| hub.page::<Revision>(&url)).await;
            let (found, _) = found.map_err(|failure| failure.explained(|it| hub.explain(it)))?;
            hub.commit = Some(found.sha).filter(|sha| is_id(sha)).ok_or_else(not_the_hub)?;
        }
        Ok(hub)
    }

    fn url(&self, before: &[&str], action: &str, revision: &str, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut names) = url.path_segments_mut() {
            names.pop_if_empty().extend(before).extend(self.name.split('/'));
            names.extend([action, revision]).extend(path.split_terminator('/'));
        }
        url
    }

    fn api(&self, action: &str, revision: &str, path: &str) -> Url {
        self.url(&["api", self.kind], action, revision, path)
    }

    fn file(&self, commit: &str, key: &str) -> Url {
        let kind = [self.kind];
        self.url(if self.kind == "models" { &[] } else { &kind }, "resolve", commit, key)
    }

    /// Also gives the next page's URL.
    async fn page<T: DeserializeOwned>(&self, url: &Url) -> Attempt<(T, Option<Url>)> {
        let answer = fetch(url.clone(), None, self.token.as_ref()).await?;
        let next = answer.header("link").and_then(next_page).map(|next| answer.url.join(next));
        let next = next.transpose().map_err(|_| not_the_hub())?;
        let text = answer.response.into_body().bytes(LARGEST_PAGE).await?;
        Ok((serde_json::from_slice(&text).map_err(|_| not_the_hub())?, next))
    }

    /// A missing repository or revision is a 404 too, but must not pass for a missing file.
    fn is_missing_file(failure: &Failure) -> bool {
        let is_about_file = |it: &Refusal| ["EntryNotFound", ""].contains(&&*it.code);
        failure.has_status(&[404]) && failure.refusal().is_some_and(is_about_file)
    }

    fn object(&self, key: String, size: u64, tag: String) -> Object {
        Object { key, size, tag, version: self.commit.clone(), ..Object::default() }
    }

    pub async fn head(&self, key: &str) -> Attempt<Option<Object>> {
        if key.is_empty() {
            return Ok(None);
        }
        let (url, token) = (self.file(&self.commit, key), self.token.as_ref());
        let answer = match probe(&url, token).await {
            Err(failure) if Self::is_missing_file(&failure) => return Ok(None),
            answer => answer?,
        };
        let (mut about, is_stream) = (id_and_size(&answer), !answer.has_ranges());
        answer.finish().await;
        if about.is_none() {
            // A mirror may tell these only when asked as the Hub's own client asks.
            about = id_and_size(&follow(Method::HEAD, url, None, token).await?);
        }
        let (tag, size) = about.ok_or_else(not_the_hub)?;
        Ok(Some(Object { is_stream, ..self.object(key.into(), size, tag) }))
    }

    pub async fn get(&self, wanted: Wanted<'_>) -> Attempt<Option<Content>> {
        let commit = if wanted.version.is_empty() { &self.commit } else { wanted.version };
        let url = self.file(commit, wanted.key);
        match fetch(url, wanted.range().as_deref(), self.token.as_ref()).await {
            Err(failure) if Self::is_missing_file(&failure) || failure.has_status(&[416]) => {
                Ok(None)
            }
            answer => answer?.content(commit.into()).map(Some),
        }
    }

    /// The Hub lists level by level, so all of it is held and sorted.
    pub async fn list(&self, prefix: &str) -> Attempt<Vec<Object>> {
        let mut first = self.api("tree", &self.commit, prefix);
        first.set_query(Some("recursive=true"));
        let (mut next, mut objects) = (Some(first.clone()), Vec::new());
        let below = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        while let Some(url) = next {
            let entries: Vec<Entry>;
            (entries, next) = match retried(|| self.page(&url)).await {
                Err(failure)
                    if url == first && !prefix.is_empty() && Self::is_missing_file(&failure) =>
                {
                    break;
                }
                page => page?,
            };
            for entry in entries {
                if entry.r#type == "file" && entry.path.starts_with(&below) {
                    crate::keys::check(&entry.path)?;
                    // A gated repository hides its large files' ids from those who may not read them.
                    let large = entry.lfs.map(|large| large.oid).filter(|id| is_id(id));
                    objects.push(self.object(entry.path, entry.size, large.unwrap_or(entry.oid)));
                }
            }
        }
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(objects)
    }

    pub fn explain(&self, refusal: &Refusal) -> Problem {
        let login = match self.token {
            Some(_) => "check that your token is valid and may read it",
            None => "run `hf auth login` or set HF_TOKEN, as no token was found",
        };
        let name = shown(&self.name);
        match &*refusal.code {
            "GatedRepo" => refusal
                .denies(&format!("the repository {name} is gated"))
                .hint(format!("ask for access on its page, and {login}")),
            "RevisionNotFound" => refusal
                .means(&format!("the repository {name} has no such revision"))
                .hint("put a branch, a tag or a commit after the @"),
            "" if refusal.status == 404 => refusal
                .means(&format!("there is no repository {name}, or no such revision of it"))
                .hint(format!("check both, and HF_ENDPOINT; if it is private, {login}")),
            "RepoNotFound" => refusal
                .means(&format!("the repository {name} does not exist, or is private"))
                .hint(format!(
                    "check the name (a data set is hf://datasets/ORG/NAME); if it is private, {login}"
                )),
            _ if refusal.is_denial() => refusal
                .denies(&format!("access to {name} is denied, or there is no such repository"))
                .hint(format!("check the name; if it is private, {login}")),
            _ => refusal.in_general(),
        }
    }
}
