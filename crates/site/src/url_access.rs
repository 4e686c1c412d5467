//! What a job needs to reach a URL. Settings travel in its request. Secrets travel only in its
//! variables, and on a node only from process to process.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::config::{Config, Kind};
use crate::volume::is_writer;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::stored;
use sstage_base::url::{Scheme, Url};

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

/// Those of `names` that `get` knows.
pub fn variables(
    names: impl Iterator<Item = String>,
    get: impl Fn(&str) -> Option<OsString>,
) -> Variables {
    names
        .filter_map(|name| Some((get(&name)?.into_string().ok()?, name)))
        .map(|(value, name)| (name, value))
        .collect()
}

/// Whether it may be stored. The address of a proxy or a server may hold a password.
pub fn is_setting(name: &str, value: &str) -> bool {
    let is_address = is_proxy(name) || value.contains("://");
    (is_proxy(name) || SETTINGS.split_whitespace().any(|setting| setting == name))
        && !(is_address && value.contains(['@', '?']))
}

/// Whether the parameter `name` of a query signs it, and so differs each time it is signed.
fn signs(name: &str) -> bool {
    const NAMES: &str = "awsaccesskeyid expires googleaccessid key-pair-id policy signature token se sig sp spr sr st sv";
    let name = name.to_ascii_lowercase();
    name.starts_with("x-amz-")
        || name.starts_with("x-goog-")
        || NAMES.split(' ').any(|known| known == name)
}

fn parameters(query: &str) -> impl Iterator<Item = (&str, bool)> {
    query.split('&').map(|pair| (pair, signs(pair.split('=').next().unwrap_or(pair))))
}

pub fn is_signed(query: &str) -> bool {
    parameters(query).any(|(_, signs)| signs)
}

/// The variable that carries the query of `url`. Its name stays when the URL is signed again, so
/// that the cache finds it.
pub fn query_variable(url: &Url) -> Option<String> {
    let plain = parameters(url.query.as_ref()?).filter(|(_, signs)| !signs).map(|(pair, _)| pair);
    Some(format!(
        "{QUERY}{:.16}",
        stored::digest(format!("{url}?{}", plain.collect::<Vec<_>>().join("&")))
    ))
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
