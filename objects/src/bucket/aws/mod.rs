//! Finds the endpoint, the region and the credentials for S3.

mod context;
mod credentials;
mod profile;

use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3Builder, AwsCredential};

use super::service::{Client, Service};
use super::transport::{Transport, no_retries};
use crate::environment::expanded;
use crate::network;
use credentials::Credentials;
use profile::Profile;
use sstage_base::message::{Problem, Result};
use sstage_files::objects::Opening;

/// The bucket's URL. A name with a dot does not match Amazon's certificates as a host.
fn address(bucket: &str, region: &str, endpoint: Option<&str>, style: Option<&str>) -> String {
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let fits_host = bucket.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let is_host =
        style == Some("virtual") || style != Some("path") && endpoint.is_none() && fits_host;
    let endpoint = endpoint.map_or_else(|| format!("https://s3.{region}.{domain}"), String::from);
    match is_host {
        true => endpoint.replacen("://", &format!("://{bucket}."), 1),
        false => format!("{endpoint}/{bucket}"),
    }
}

pub async fn open(opening: &Opening) -> Result<Service> {
    let profile = Profile::load()?;
    network::configure(opening.instance_credentials, profile.get("ca_bundle").map(expanded))?;
    let (region, endpoint) = (profile.region()?, profile.endpoint()?);
    let style = profile.for_s3("addressing_style").map(String::from);
    let bucket = opening.url.container().to_owned();
    let builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket)
        .with_http_connector(Transport::default())
        .with_retry(no_retries())
        // Hashing would cost more than sending, and TLS guards the bytes.
        .with_unsigned_payload(true)
        // This makes the library take the endpoint for the bucket's whole URL.
        .with_virtual_hosted_style_request(true);
    let credentials = Credentials::find(&profile, &region, opening).await?;
    let identity = credentials.as_ref().map(|credentials| credentials.identity.clone());
    // Given credentials, even empty ones, the library looks for no others.
    let builder = match credentials {
        Some(credentials) => builder.with_credentials(Arc::new(credentials)),
        None => {
            let none =
                AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
            builder
                .with_credentials(Arc::new(StaticCredentialProvider::new(none)))
                .with_skip_signature(true)
        }
    };
    let client_for = move |region: &str| {
        let address = address(&bucket, region, endpoint.as_deref(), style.as_deref());
        let address =
            crate::environment::endpoint(&address, "the bucket's name with the endpoint")?;
        let client = builder.clone().with_region(region).with_endpoint(address).build();
        let client = client.map_err(|_| Problem::new("cannot set up the S3 client"))?;
        Ok(Arc::new(client) as Arc<dyn Client>)
    };
    Ok(Service {
        client_for: Box::new(client_for),
        region,
        identity,
        login: "run `aws configure` or `aws sso login`, and set AWS_PROFILE unless the profile is the default",
        endpoint_settings: "the profile's endpoint_url and region (or AWS_ENDPOINT_URL and AWS_REGION)",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_a_host_only_where_that_works() {
        let own = Some("http://store:9000");
        for (bucket, region, endpoint, style, expected) in [
            ("data", "eu-west-1", None, None, "https://data.s3.eu-west-1.amazonaws.com"),
            ("a.b", "cn-north-1", None, None, "https://s3.cn-north-1.amazonaws.com.cn/a.b"),
            ("data", "any", own, None, "http://store:9000/data"),
            ("data", "any", own, Some("virtual"), "http://data.store:9000"),
        ] {
            assert_eq!(address(bucket, region, endpoint, style), expected);
        }
    }
}
