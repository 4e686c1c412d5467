//! Which certificate authorities are believed: the system's, and those that the user's tools add.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};

use crate::environment::{expanded, variable};
use sstage_base::message::{Problem, Result, shown};

const BUNDLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
];

pub struct Trust {
    pub config: ClientConfig,
    /// A stale variable matters only if a certificate is then refused.
    unusable: Option<PathBuf>,
}

impl Trust {
    pub fn load(further: Option<PathBuf>) -> Result<Self> {
        let (mut roots, mut unusable) = (RootCertStore::empty(), None);
        roots.add_parsable_certificates(load_native_certs().certs);
        let named = BUNDLES.into_iter().filter_map(variable).map(|path| expanded(&path));
        for path in named.chain(further).collect::<BTreeSet<_>>() {
            let found = match path.is_dir() {
                true => load_certs_from_paths(None, Some(&path)),
                false => load_certs_from_paths(Some(&path), None),
            };
            if roots.add_parsable_certificates(found.certs).0 == 0 {
                unusable = Some(path);
            }
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Problem::new(format!("cannot set up TLS: {error}")))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { config, unusable })
    }

    /// Says why a handshake failed.
    pub fn explain(&self, error: &rustls::Error, host: &str) -> Problem {
        let rustls::Error::InvalidCertificate(why) = error else {
            return Problem::new(format!("cannot speak TLS with {host}: {error}"))
                .hint("check the port, and whether the server wants http://");
        };
        let fix = match &self.unusable {
            Some(path) => format!("the CA bundle {} is unreadable or empty; fix that", shown(path)),
            None => "name the file of its authority in SSL_CERT_FILE or AWS_CA_BUNDLE".into(),
        };
        Problem::new(format!("the certificate of {host} is not trusted: {why}")).hint(fix)
    }
}
