//! Where AWS credentials and endpoints come from. Every service that they name is a mock.

use super::lab::{Lab, assert_denied, assert_fails};
use super::mock::{Mock, Reply, hello, with_s3};

/// The id of the key that a request is signed with.
fn signer(lab: &Lab, store: &Mock) -> String {
    lab.head("s3://b/k").unwrap().unwrap();
    store.last("authorization").split(['=', '/']).nth(1).unwrap_or_default().into()
}

#[test]
fn the_nodes_identity_is_used_only_if_the_site_allows_it() {
    let (mut lab, store) = with_s3(hello);
    let metadata = Mock::start(&lab, |request| match request.target.rsplit('/').next() {
        Some("token") => Reply::new(200, "session"),
        Some("") => Reply::new(200, "role"),
        _ => Reply::new(
            200,
            r#"{"Code": "Success", "AccessKeyId": "node", "SecretAccessKey": "s", "Token": "t", "Expiration": "2099-01-01T00:00:00Z"}"#,
        ),
    });
    lab.set("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.url);
    for container in [format!("{}/task", metadata.url), String::new()] {
        let asked = metadata.seen().len();
        lab.set("AWS_CONTAINER_CREDENTIALS_FULL_URI", &container).instance_credentials = false;
        assert_eq!((signer(&lab, &store), metadata.seen().len()), (String::new(), asked));
        lab.instance_credentials = true;
        assert_eq!(signer(&lab, &store), "node");
    }
    lab.set("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:9");
    assert_eq!(signer(&lab, &store), "");
}

#[test]
fn a_profile_gives_keys_a_region_and_an_endpoint() {
    let mut lab = Lab::new();
    let store = Mock::start(&lab, hello);
    let config = format!(
        "[profile work]\nregion = eu-west-3\nservices = own\nendpoint_url = http://127.0.0.1:9\n\n\
         [services own]\ns3 =\n  endpoint_url = {}\n",
        store.url
    );
    lab.write(".aws/config", config);
    let keys = lab.write(
        "keys",
        "[work]\naws_access_key_id=work\naws_secret_access_key=s\naws_session_token=t\n",
    );
    lab.set("AWS_PROFILE", "work").set("AWS_SHARED_CREDENTIALS_FILE", &keys);
    assert_eq!(
        (signer(&lab, &store), store.last("x-amz-security-token")),
        ("work".into(), "t".into())
    );
    assert!(store.last("authorization").contains("/eu-west-3/"));
}

#[test]
fn a_credential_process_runs_only_where_allowed_and_again_when_its_keys_expire() {
    let (mut lab, store) = with_s3(hello);
    let script = lab.write(
        "script",
        r#"echo >>~/runs; printf '{"Version": 1, "AccessKeyId": "run%s", "SecretAccessKey": "s", "Expiration": "%s"}' $(wc -l <~/runs) $(date -u -d '1 min' +%FT%TZ)"#,
    );
    lab.write(".aws/config", format!("[default]\ncredential_process = /bin/sh {script}\n"));
    assert_fails(lab.open("s3://b"), &["credential_process", "runs no programs"]);
    assert!(!lab.path("runs").exists());
    lab.set("PATH", "/usr/bin:/bin").may_run_programs = true;
    assert_eq!(signer(&lab, &store), "run2");
    lab.write("script", "echo key-secret >&2; exit 3");
    assert_fails(lab.open("s3://b"), &["/bin/sh failed", "by hand"]);
}

#[test]
fn web_identity_and_sso_are_traded_for_keys() {
    let (mut lab, store) = with_s3(hello);
    let service = Mock::start(&lab, |request| match request.header("x-amz-sso_bearer_token") {
        "" => Reply::new(
            200,
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
             <AccessKeyId>web</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>\
             <Expiration>2099-01-01T00:00:00Z</Expiration>\
             </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
        ),
        "good-secret" => Reply::new(
            200,
            r#"{"roleCredentials": {"accessKeyId": "sso", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4000000000000}}"#,
        ),
        token => Reply::new(401, token),
    });
    lab.set("AWS_ENDPOINT_URL_STS", &service.url).set("AWS_SSO_ENDPOINT", &service.url);
    lab.write("token", "web-secret");
    lab.write(
        ".aws/config",
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/r\nweb_identity_token_file = ~/token",
    );
    assert_eq!(signer(&lab, &store), "web");

    lab.write(
        ".aws/config",
        "[default]\nsso_start_url = start\nsso_region = r\nsso_account_id = 1\nsso_role_name = n",
    );
    assert_fails(lab.open("s3://b"), &["profile default", "aws sso login"]);
    // The file's name is the SHA-1 of the start URL.
    let log_in = |token: &str| {
        let text = format!(r#"{{"accessToken": "{token}", "expiresAt": "2099-01-01T00:00:00Z"}}"#);
        lab.write(".aws/sso/cache/2b020927d3c6eb407223a1baa3d6ce3597a3f88d.json", text)
    };
    log_in("good-secret");
    assert_eq!(signer(&lab, &store), "sso");
    log_in("old-secret");
    assert_denied(lab.open("s3://b"), &["login is refused", "aws sso login"]);
}

#[test]
fn a_profile_that_cannot_be_used_is_never_passed_over() {
    let (mut lab, store) = with_s3(hello);
    for (profile, words) in [
        ("role_arn = r\nsource_profile = p\nmfa_serial = 1", "mfa_serial, which is not supported"),
        ("role_arn = r\ncredential_source = Ec2InstanceMetadata", "credential_source"),
        ("role_arn = r", "requires source_profile"),
        ("aws_access_key_id = id-secret", "half of a key"),
        ("region = a/b", "not the name of a region"),
        ("[key-secret", "is malformed"),
    ] {
        lab.write(".aws/config", format!("[default]\n{profile}\n"));
        assert_fails(lab.open("s3://b"), &["cannot open s3://b", words]);
    }
    lab.write(".aws/config", "");
    assert_fails(lab.set("AWS_PROFILE", "typo").open("s3://b"), &["profile typo is in neither"]);
    lab.set("AWS_PROFILE", "").set("AWS_ENDPOINT_URL_S3", "http://me:my-secret@127.0.0.1");
    assert_fails(lab.open("s3://b"), &["AWS_ENDPOINT_URL_S3 is not the address"]);
    assert!(store.seen().is_empty());
}
