//! What a job needs to reach a URL. Settings travel in its request. Secrets travel only in its
//! variables, and on a node only from process to process.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::config::{Config, Kind};
use crate::volume::is_writer;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored;
use sstage_base::url::{Scheme, Url, parameters};

pub type Variables = BTreeMap<String, String>;

/// With a digest after it, a variable that holds the query of one http(s) source.
const QUERY: &str = "SLURM_SSTAGE_QUERY_";

/// They say where credentials, servers and certificates are, and are no secrets themselves.
const SETTINGS: &str = "HOME XDG_CACHE_HOME XDG_CONFIG_HOME \
    AWS_CA_BUNDLE AWS_CONFIG_FILE AWS_DEFAULT_PROFILE AWS_DEFAULT_REGION AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 \
    AWS_PROFILE AWS_REGION AWS_ROLE_ARN AWS_ROLE_SESSION_NAME AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE \
    AWS_IGNORE_CONFIGURED_ENDPOINT_URLS AZURITE_BLOB_STORAGE_URL CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE \
    AZURE_AUTHORITY_HOST AZURE_CLIENT_ID AZURE_CONFIG_DIR AZURE_FEDERATED_TOKEN_FILE AZURE_STORAGE_ACCOUNT \
    AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ENDPOINT AZURE_STORAGE_SERVICE_ENDPOINT AZURE_TENANT_ID \
    CLOUDSDK_CONFIG CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE GOOGLE_APPLICATION_CREDENTIALS STORAGE_EMULATOR_HOST \
    HF_ENDPOINT HF_HOME HF_TOKEN_PATH CURL_CA_BUNDLE REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE";
const PROXIES: [&str; 4] = ["ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

/// The variables that hold a store's keys. Each store's tools take these before any file.
pub fn secrets_of(scheme: Scheme) -> &'static [&'static str] {
    match scheme {
        Scheme::S3 => &[
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "AWS_SECURITY_TOKEN",
        ],
        Scheme::Azure => &[
            "AZURE_CLIENT_SECRET",
            "AZURE_STORAGE_ACCOUNT_KEY",
            "AZURE_STORAGE_CONNECTION_STRING",
            "AZURE_STORAGE_KEY",
            "AZURE_STORAGE_SAS_TOKEN",
        ],
        Scheme::Hub => &["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"],
        Scheme::Google => &["CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"],
        Scheme::Http => &[],
    }
}

pub fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| name.eq_ignore_ascii_case(proxy))
}

/// Every variable that may bear on a URL, but for the queries.
pub fn names() -> impl Iterator<Item = String> {
    let secrets = [Scheme::S3, Scheme::Google, Scheme::Azure, Scheme::Hub]
        .into_iter()
        .flat_map(secrets_of)
        .copied();
    let upper = SETTINGS.split_whitespace().chain(secrets).chain(PROXIES).map(String::from);
    upper.chain(PROXIES.map(str::to_ascii_lowercase))
}

/// Those of `names` that `get` knows. Paths become absolute, as a worker has no working directory.
pub fn variables(
    names: impl Iterator<Item = String>,
    get: impl Fn(&str) -> Option<OsString>,
) -> Variables {
    const OF_PATHS: [&str; 7] =
        ["_BUNDLE", "_CONFIG", "_CREDENTIALS", "_DIR", "_FILE", "_HOME", "_PATH"];
    let text = |name: &str| get(name)?.into_string().ok();
    let variable = |name: String| {
        let value = text(&name)?;
        let is_relative = OF_PATHS.iter().any(|end| name.ends_with(end))
            && !value.is_empty()
            && !value.starts_with(['/', '~']);
        let dir = text("PWD").filter(|_| is_relative);
        Some((name, dir.map(|dir| format!("{dir}/{value}")).unwrap_or(value)))
    };
    names.filter_map(variable).collect()
}

/// Whether it may be stored. The address of a proxy or a server may hold a password.
pub fn is_setting(name: &str, value: &str) -> bool {
    let is_address = is_proxy(name) || value.contains("://");
    (is_proxy(name) || SETTINGS.split_whitespace().any(|setting| setting == name))
        && !(is_address && value.contains(['@', '?']))
}

/// The variable that carries the query of `url`. Its name stays when the URL is signed again, so
/// that the cache finds it.
fn query_variable(url: &Url) -> Option<String> {
    let plain = parameters(url.query.as_ref()?).filter(|(_, signs)| !signs).map(|(pair, _)| pair);
    Some(variable_for(&format!("{url}?{}", plain.collect::<Vec<_>>().join("&"))))
}

/// Notes the query of a source, and returns its variable. What looks like a signature may name the
/// file, so two queries never share one.
pub fn add_query(queries: &mut Variables, url: &Url) -> Option<String> {
    let (mut name, query) = (query_variable(url)?, url.query.clone()?);
    while *queries.entry(name.clone()).or_insert_with(|| query.clone()) != query {
        name = variable_for(&name);
    }
    Some(name)
}

fn variable_for(text: &str) -> String {
    format!("{QUERY}{:.16}", stored::digest(text))
}

pub fn is_query_variable(name: &str) -> bool {
    name.strip_prefix(QUERY)
        .is_some_and(|digest| digest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

impl Config {
    /// Refuses a URL that cannot be written, by its scheme or as one of the site's datasets.
    pub fn require_writable(&self, url: &Url, groups: &[u32]) -> Result<()> {
        let text = url.to_string();
        let volume = self.volume_of_url(text.as_ref());
        match volume.filter(|volume| volume.kind == Kind::Dataset && !is_writer(volume, groups)) {
            _ if !url.is_writable() => Err(only_for_reading(url)),
            Some(volume) => Err(Problem::new(format!(
                "{} lies in {}, a read-only dataset",
                shown(&text),
                shown(volume.path())
            ))
            .hint("write to another bucket or prefix; `sstage volumes` lists the site's")),
            None => Ok(()),
        }
    }
}

pub fn only_for_reading(url: &Url) -> Problem {
    Problem::new(format!("{} can only be read", shown(&url.to_string())))
        .hint("write to a path, or to s3://, gs:// or az://")
}

/// The groups of this process.
pub fn own_groups() -> Vec<u32> {
    let groups = nix::unistd::getgroups().unwrap_or_default().into_iter();
    groups.chain([nix::unistd::getegid()]).map(|group| group.as_raw()).collect()
}
