//! What a store's refusals mean, and what to do about them.

use super::Bucket;
use super::service::Service;
use crate::failure::Refusal;
use sstage_base::message::Problem;
use sstage_base::url::Scheme;

impl Bucket {
    pub fn explain(&self, refusal: &Refusal) -> Problem {
        let Service { identity, login, endpoint_settings, .. } = &self.service;
        let denied = || {
            match identity {
            Some(identity) => refusal
                .denies(&format!("access is denied to {identity}"))
                .hint("check the name and your permissions; without the right to list, a missing key is denied too"),
            None => refusal
                .denies("access is denied, and no credentials were found")
                .hint(*login),
        }
        };
        let identity = identity.as_deref().unwrap_or("the credentials");
        match (refusal.status, &*refusal.code) {
            (_, "NoSuchBucket" | "ContainerNotFound" | "InvalidBucketName") => refusal
                .means(match self.scheme {
                    Scheme::Azure => "there is no such container",
                    _ => "there is no such bucket",
                })
                .hint(format!("check its name, and {endpoint_settings}")),
            (
                _,
                "InvalidAccessKeyId"
                | "SignatureDoesNotMatch"
                | "AuthenticationFailed"
                | "InvalidToken",
            ) => refusal
                .denies(&format!("the store does not accept {identity}"))
                .hint(format!("check them, and that they are for this store: {endpoint_settings}")),
            (_, "ExpiredToken" | "TokenRefreshRequired") => {
                refusal.denies(&format!("{identity} have expired")).hint(*login)
            }
            (_, "RequestTimeTooSkewed") => refusal
                .means("this host's clock is too far off")
                .hint("ask the administrator to set it"),
            (_, "InvalidObjectState" | "BlobArchived") => {
                refusal.means("the object is archived").hint("restore it first")
            }
            (_, "NoSuchUpload") => refusal
                .means("the store has dropped the upload's parts")
                .hint("try again, and check the bucket's lifecycle rules"),
            (_, "EntityTooLarge" | "QuotaExceeded") | (413 | 507, _) => refusal
                .means("the store has no room for it")
                .hint("check the bucket's quota and the store's largest object"),
            (_, "NoSuchKey" | "BlobNotFound" | "CannotVerifyCopySource") => {
                refusal.means("the object is gone").hint("try again")
            }
            (301..=308, _)
            | (
                _,
                "AuthorizationHeaderMalformed"
                | "IllegalLocationConstraintException"
                | "InvalidRegion",
            ) => refusal
                .means("the bucket is in another region, or at another endpoint")
                .hint(format!("check {endpoint_settings}")),
            // Azure hides a private container from those who give no credentials.
            (401 | 403, _) | (_, "ResourceNotFound" | "PublicAccessNotPermitted") => denied(),
            (404 | 405, _) => refusal
                .means("there is no such bucket, or the server is no object store")
                .hint(format!("check its name, and {endpoint_settings}")),
            _ => refusal.in_general(),
        }
    }
}
