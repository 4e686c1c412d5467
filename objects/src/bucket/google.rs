//! Finds the endpoint and the credentials for Google Cloud Storage.

use std::path::Path;
use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::gcp::{GcpCredential, GoogleCloudStorage, GoogleCloudStorageBuilder};
use serde::Deserialize;

use super::service::{Service, always, check_login};
use super::transport::{Transport, no_retries};
use crate::environment::{self, expanded, first_variable, path_in, variable};
use crate::network;
use sstage_base::message::{Problem, Result, shown};
use sstage_files::objects::Opening;

const LOGIN: &str =
    "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";
const EMULATOR: &str = "STORAGE_EMULATOR_HOST";
const ENDPOINT: &str = "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE";

#[derive(Deserialize)]
struct CredentialsFile {
    r#type: String,
}

pub async fn open(opening: &Opening) -> Result<Service> {
    network::configure(opening.instance_credentials, None)?;
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(opening.url.container())
        .with_http_connector(Transport { accepts_gzip: true })
        .with_retry(no_retries());
    if let Some((name, host)) =
        [EMULATOR, ENDPOINT].into_iter().find_map(|name| Some((name, variable(name)?)))
    {
        let host = if host.contains("://") { host } else { format!("http://{host}") };
        builder = builder
            .with_base_url(environment::endpoint(&host, name)?.trim_end_matches("/storage/v1"));
    }
    // Google's own libraries send an emulator no credentials.
    let signed = match variable(EMULATOR) {
        Some(_) => None,
        None => with_credentials(builder.clone(), opening).await?,
    };
    let (client, identity) = match signed {
        Some((client, identity)) => (client, Some(identity)),
        None => (with_token(builder.with_skip_signature(true), String::new())?, None),
    };
    Ok(Service {
        client_for: always(client),
        region: String::new(),
        identity,
        login: LOGIN,
        endpoint_settings: "whether STORAGE_EMULATOR_HOST is set",
    })
}

/// Given a token, even an empty one, the library looks for no other.
fn with_token(builder: GoogleCloudStorageBuilder, bearer: String) -> Result<GoogleCloudStorage> {
    environment::check_printable(&bearer, "the access token")?;
    let token = Arc::new(StaticCredentialProvider::new(GcpCredential { bearer }));
    builder
        .with_credentials(token)
        .build()
        .map_err(|_| Problem::new("cannot set up Google's client"))
}

async fn with_credentials(
    builder: GoogleCloudStorageBuilder,
    opening: &Opening,
) -> Result<Option<(GoogleCloudStorage, String)>> {
    if let Some(token) =
        first_variable(&["CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"])
    {
        return Ok(Some((with_token(builder, token)?, "the credentials in the variables".into())));
    }
    let named = variable("GOOGLE_APPLICATION_CREDENTIALS").map(|path| expanded(&path));
    let default = || {
        path_in("CLOUDSDK_CONFIG", "~/.config/gcloud").join("application_default_credentials.json")
    };
    let path = named.clone().unwrap_or_else(default);
    match environment::text_of(&path)? {
        Some(text) => {
            let client = from_file(builder, &path, &text)?;
            let identity = format!("the credentials in {}", shown(&path));
            check_login(client.credentials(), &identity, LOGIN).await?;
            Ok(Some((client, identity)))
        }
        None if named.is_some() => {
            Err(Problem::new(format!("the credentials file {} does not exist", shown(&path)))
                .hint("correct or unset GOOGLE_APPLICATION_CREDENTIALS"))
        }
        // Given nothing, the library asks the metadata address.
        None if opening.instance_credentials => {
            let (Ok(client), identity) = (builder.build(), "the node's own credentials") else {
                return Ok(None);
            };
            let has_some = check_login(client.credentials(), identity, LOGIN).await.is_ok();
            Ok(has_some.then(|| (client, identity.into())))
        }
        None => Ok(None),
    }
}

fn from_file(
    builder: GoogleCloudStorageBuilder,
    path: &Path,
    text: &str,
) -> Result<GoogleCloudStorage> {
    // The parsers' own words may quote a key.
    let refuse =
        |why: &str| Problem::new(format!("the credentials file {} {why}", shown(path))).hint(LOGIN);
    let file: CredentialsFile = serde_json::from_str(text).map_err(|_| refuse("is malformed"))?;
    if !["service_account", "authorized_user"].contains(&&*file.r#type) {
        return Err(refuse(&format!("has the type {:.40}, which is not supported", file.r#type)));
    }
    let builder = builder.with_application_credentials(path.to_string_lossy());
    builder.build().map_err(|_| refuse("is incomplete, or its key is malformed"))
}
