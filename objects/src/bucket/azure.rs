//! Finds the account, the endpoint and the credentials for Azure Blob Storage.

use std::collections::HashMap;

use object_store::azure::{AzureConfigKey, MicrosoftAzure, MicrosoftAzureBuilder};

use super::service::{Service, always, check_login};
use super::transport::{Transport, no_retries};
use crate::environment::{self, first_variable, path_in, variable};
use crate::network;
use sstage_base::message::{Problem, Result};
use sstage_files::objects::Opening;

const LOGIN: &str = "set AZURE_STORAGE_CONNECTION_STRING, or put `account` with `key` or `sas_token` \
                     under [storage] in ~/.azure/config";

#[derive(Default)]
struct Settings {
    account: Option<String>,
    key: Option<String>,
    sas: Option<String>,
    endpoint: Option<String>,
    is_emulator: bool,
}

impl Settings {
    /// The variables count as a whole, so that one account's key is never sent for another.
    fn find() -> Result<Self> {
        if let Some(text) = variable("AZURE_STORAGE_CONNECTION_STRING") {
            return Ok(Self::of_connection_string(&text));
        }
        let given = Self {
            account: first_variable(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]),
            key: first_variable(&["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"]),
            sas: variable("AZURE_STORAGE_SAS_TOKEN"),
            endpoint: first_variable(&["AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"]),
            is_emulator: false,
        };
        let file = environment::ini_file(&path_in("AZURE_CONFIG_DIR", "~/.azure").join("config"))?;
        let get = |name| {
            file.get_from(Some("storage"), name).filter(|value| !value.is_empty()).map(String::from)
        };
        let saved = get("connection_string").map_or_else(
            || Self {
                account: get("account"),
                key: get("key"),
                sas: get("sas_token"),
                endpoint: get("service_endpoint"),
                is_emulator: false,
            },
            |text| Self::of_connection_string(&text),
        );
        if given.account.is_some() && given.account != saved.account {
            return Ok(given);
        }
        let has_secret = given.key.is_some() || given.sas.is_some();
        let (key, sas) = if has_secret { (given.key, given.sas) } else { (saved.key, saved.sas) };
        Ok(Self { key, sas, endpoint: given.endpoint.or(saved.endpoint), ..saved })
    }

    fn of_connection_string(text: &str) -> Self {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        let fields: HashMap<_, _> =
            pairs.map(|(name, value)| (name.trim().to_lowercase(), value.trim())).collect();
        let get = |name: &str| fields.get(name).map(|value| value.to_string());
        let in_cloud = || {
            let scheme = get("defaultendpointsprotocol").unwrap_or("https".into());
            Some(format!("{scheme}://{}.blob.{}", get("accountname")?, get("endpointsuffix")?))
        };
        Self {
            account: get("accountname"),
            key: get("accountkey"),
            sas: get("sharedaccesssignature"),
            endpoint: get("blobendpoint").or_else(in_cloud),
            is_emulator: get("usedevelopmentstorage")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
        }
    }
}

/// The library's own words may quote a key.
fn build(builder: MicrosoftAzureBuilder) -> Result<MicrosoftAzure> {
    builder.build().map_err(|_| {
        Problem::new("the storage account's key or SAS token is malformed")
            .hint("check how it was typed or pasted")
    })
}

pub async fn open(opening: &Opening) -> Result<Service> {
    network::configure(opening.instance_credentials, None)?;
    let settings = Settings::find()?;
    let mut builder = MicrosoftAzureBuilder::new()
        .with_container_name(opening.url.container())
        .with_http_connector(Transport::default())
        .with_retry(no_retries());
    if let Some(endpoint) = &settings.endpoint {
        builder = builder.with_endpoint(environment::endpoint(endpoint, "Azure's blob endpoint")?);
    }
    builder = match &settings.account {
        _ if settings.is_emulator => builder.with_use_emulator(true),
        Some(account) if account.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            builder.with_account(account)
        }
        // Only a key's signature holds the account's name.
        None if settings.endpoint.is_some() && settings.key.is_none() => builder.with_account(""),
        _ => {
            return Err(Problem::new("no valid storage account is named").hint(
                "set AZURE_STORAGE_ACCOUNT, or `account` under [storage] in ~/.azure/config",
            ));
        }
    };
    let (client, identity) = match with_credentials(builder.clone(), settings, opening).await? {
        Some((client, identity)) => (client, Some(identity.into())),
        // Given a token, even an empty one, the library looks for no other.
        None => {
            (build(builder.with_bearer_token_authorization("").with_skip_signature(true))?, None)
        }
    };
    Ok(Service {
        client_for: always(client),
        region: String::new(),
        identity,
        login: LOGIN,
        endpoint_settings: "the storage account (AZURE_STORAGE_ACCOUNT or the connection string)",
    })
}

async fn with_credentials(
    mut builder: MicrosoftAzureBuilder,
    settings: Settings,
    opening: &Opening,
) -> Result<Option<(MicrosoftAzure, &'static str)>> {
    const OF_ACCOUNT: &str = "the storage account's credentials";
    const OF_PRINCIPAL: &str = "the credentials of AZURE_CLIENT_ID";
    const OF_NODE: &str = "the node's own credentials";
    for (name, key) in [
        ("AZURE_CLIENT_ID", AzureConfigKey::ClientId),
        ("AZURE_TENANT_ID", AzureConfigKey::AuthorityId),
        ("AZURE_CLIENT_SECRET", AzureConfigKey::ClientSecret),
        ("AZURE_FEDERATED_TOKEN_FILE", AzureConfigKey::FederatedTokenFile),
        ("AZURE_AUTHORITY_HOST", AzureConfigKey::AuthorityHost),
        ("IDENTITY_ENDPOINT", AzureConfigKey::MsiEndpoint),
    ] {
        if let Some(value) = variable(name) {
            builder = builder.with_config(key, value);
        }
    }
    // With the kind named, the library cannot fall back on the metadata address.
    let (builder, kind, identity) = match settings {
        Settings { key: Some(key), .. } => (builder.with_access_key(key), "access_key", OF_ACCOUNT),
        Settings { sas: Some(sas), .. } => {
            (builder.with_config(AzureConfigKey::SasKey, sas), "sas_token", OF_ACCOUNT)
        }
        Settings { is_emulator: true, .. } => (builder, "access_key", OF_ACCOUNT),
        _ if variable("AZURE_CLIENT_SECRET").is_some() => (builder, "client_secret", OF_PRINCIPAL),
        _ if variable("AZURE_FEDERATED_TOKEN_FILE").is_some() => {
            (builder, "workload_identity", OF_PRINCIPAL)
        }
        _ if opening.instance_credentials => (builder, "managed_identity", OF_NODE),
        _ => return Ok(None),
    };
    let is_unset = |name: &&str| variable(name).is_none();
    if identity == OF_PRINCIPAL
        && let Some(name) = ["AZURE_CLIENT_ID", "AZURE_TENANT_ID"].into_iter().find(is_unset)
    {
        return Err(Problem::new(format!("the service principal lacks {name}")).hint("set it"));
    }
    let client = build(builder.with_credential_type(kind))?;
    match check_login(
        client.credentials(),
        identity,
        "check AZURE_CLIENT_ID, AZURE_TENANT_ID and the secret",
    )
    .await
    {
        Err(_) if identity == OF_NODE => Ok(None),
        checked => checked.map(|()| Some((client, identity))),
    }
}
