//! Google and Azure, whose stores, logins and metadata addresses are all mocks.

use super::lab::{Lab, assert_denied, assert_fails, names};
use super::mock::{Mock, Reply, Request, hello};

fn gives_tokens(request: &Request) -> Reply {
    match request.target.contains("wrong") {
        true => Reply::new(401, "client-secret"),
        false => Reply::new(
            200,
            r#"{"access_token": "given", "expires_in": 3600, "expires_on": "4000000000"}"#,
        ),
    }
}

fn authorization(lab: &Lab, url: &str, store: &Mock) -> String {
    assert_eq!(lab.head(url).unwrap().unwrap().size, 5);
    store.last("authorization")
}

fn with_google() -> (Lab, Mock, Mock) {
    let mut lab = Lab::new();
    let (store, metadata) = (Mock::start(&lab, hello), Mock::start(&lab, gives_tokens));
    let host = metadata.url.trim_start_matches("http://");
    lab.set("GCE_METADATA_HOST", host).set("GCE_METADATA_IP", host);
    lab.set("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", &format!("{}/storage/v1/", store.url));
    (lab, store, metadata)
}

fn with_azure(handler: fn(&Request) -> Reply) -> (Lab, Mock, Mock) {
    let mut lab = Lab::new();
    let (store, login) = (Mock::start(&lab, handler), Mock::start(&lab, gives_tokens));
    lab.set("IDENTITY_ENDPOINT", &login.url).set("AZURE_AUTHORITY_HOST", &login.url);
    lab.set("AZURE_STORAGE_SERVICE_ENDPOINT", &store.url);
    (lab, store, login)
}

#[test]
fn the_nodes_identity_is_used_only_if_the_site_allows_it() {
    for url in ["gs://b/k", "az://b/k"] {
        let (mut lab, store, metadata) =
            if url.starts_with("gs") { with_google() } else { with_azure(hello) };
        assert_eq!((authorization(&lab, url, &store), metadata.seen().len()), (String::new(), 0));
        lab.instance_credentials = true;
        assert_eq!(authorization(&lab, url, &store), "Bearer given");
    }
}

#[test]
fn googles_default_credentials_are_found() {
    let (mut lab, store, _metadata) = with_google();
    let file = ".config/gcloud/application_default_credentials.json";
    lab.write(file, r#"{"type": "external_account"}"#);
    assert_fails(lab.open("gs://b"), &["external_account, which is not supported", "gcloud auth"]);
    lab.write(file, r#"{"type": "service_account", "private_key": ["key-secret"]}"#);
    assert_fails(lab.open("gs://b"), &["is incomplete"]);

    // A service account signs its own tokens.
    let made = std::process::Command::new("openssl").args(["genrsa", "2048"]).output().unwrap();
    let key = String::from_utf8(made.stdout).unwrap();
    let account = serde_json::json!({"type": "service_account", "private_key": key, "private_key_id": "1", "client_email": "a@b"});
    lab.write(file, account.to_string());
    assert!(authorization(&lab, "gs://b/k", &store).starts_with("Bearer ey"));
    assert_eq!((&*store.seen()[0].target, &*store.last("accept-encoding")), ("/b/k", "gzip"));

    lab.set("GOOGLE_APPLICATION_CREDENTIALS", "~/typo");
    assert_fails(lab.open("gs://b"), &["typo does not exist"]);
    lab.set("STORAGE_EMULATOR_HOST", store.url.trim_start_matches("http://"));
    assert_eq!(authorization(&lab, "gs://b/k", &store), "");
}

#[test]
fn azures_credentials_are_found() {
    let (mut lab, store, _login) = with_azure(|request| match request.target.contains("denied") {
        true => Reply::error(403, "AuthenticationFailed"),
        false => hello(request),
    });
    lab.set("AZURE_CLIENT_SECRET", "client-secret").set("AZURE_CLIENT_ID", "id");
    assert_fails(lab.open("az://b"), &["lacks AZURE_TENANT_ID"]);
    assert_denied(lab.set("AZURE_TENANT_ID", "wrong").open("az://b"), &["wrong or have expired"]);
    assert_eq!(
        authorization(lab.set("AZURE_TENANT_ID", "ours"), "az://b/k", &store),
        "Bearer given"
    );

    lab.write(".azure/config", "[storage]\naccount = saved\nkey = a2V5\n");
    assert!(authorization(&lab, "az://b/k", &store).starts_with("SharedKey saved:"));
    lab.set("AZURE_STORAGE_ACCOUNT", "other").set("AZURE_STORAGE_KEY", "key-secret");
    assert_fails(lab.open("az://b"), &["is malformed"]);

    let text = format!("BlobEndpoint={};SharedAccessSignature=sv=1&sig=sas-secret", store.url);
    assert_denied(
        lab.set("AZURE_STORAGE_CONNECTION_STRING", &text).head("az://b/denied"),
        &["does not accept"],
    );
    assert_eq!(store.seen().last().unwrap().target, "/b/denied?sv=1&sig=sas-secret");
}

#[test]
fn azures_directories_are_folders() {
    let (lab, _store, _login) = with_azure(|request| {
        let blob = |(name, kind)| {
            format!(
                "<Blob><Name>{name}</Name><Properties><Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified>\
                 <Etag>1</Etag><Content-Length>0</Content-Length><Content-Type>a</Content-Type>\
                 <ResourceType>{kind}</ResourceType></Properties></Blob>"
            )
        };
        let blobs =
            [("empty", "file"), ("marked", "file"), ("real", "directory")].map(blob).concat();
        match &*request.target {
            "/b/empty" => Reply::object(request, b"", "1"),
            "/b/marked" => Reply::object(request, b"", "1").with("x-ms-meta-hdi_isfolder", "true"),
            "/b/real" => Reply::object(request, b"", "1").with("x-ms-resource-type", "directory"),
            _ => Reply::new(
                200,
                format!(
                    "<EnumerationResults ContainerName=\"b\"><Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
                ),
            ),
        }
    });
    let store = lab.open("az://b").unwrap();
    assert_eq!(names(&store, ""), ["empty", "marked/", "real/"]);
    assert_eq!((store.head("marked"), store.head("real")), (Ok(None), Ok(None)));
    assert_eq!(store.head("empty").unwrap().unwrap().tag, "1");
}
