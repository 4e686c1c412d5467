//! Chooses where AWS credentials come from, and renews those that expire.
//!
//! The library's own chain passes over a source that fails, and would so act as someone else.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use reqsign_aws_core::{
    AssumeRoleWithWebIdentityCredentialProvider as WebIdentity, Credential,
    DefaultCredentialProvider, ECSCredentialProvider, IMDSv2CredentialProvider,
    ProcessCredentialProvider, SSOCredentialProvider, StaticCredentialProvider,
};
use reqsign_core::{Context, ErrorKind, ProvideCredentialDyn, SigningCredential};
use tokio::sync::Mutex;

use super::context::System;
use super::profile::Profile;
use crate::environment::{check_printable, expanded, first_variable, variable};
use crate::failure::Failure;
use sstage_base::message::{Problem, Result, shown};
use sstage_files::objects::Opening;

type Provider = Box<dyn ProvideCredentialDyn<Credential = Credential>>;

#[derive(Debug)]
pub struct Credentials {
    /// Where they are from, in words.
    pub identity: String,
    /// What to do if they cannot be had.
    fix: String,
    provider: Provider,
    system: System,
    context: Context,
    current: Mutex<Credential>,
}

fn fixed_keys(
    id: Option<&str>,
    secret: Option<&str>,
    token: Option<&str>,
    place: &str,
) -> Result<Option<Provider>> {
    let keys = match (id, secret) {
        (Some(id), Some(secret)) => StaticCredentialProvider::new(id, secret),
        (None, None) => return Ok(None),
        _ => {
            return Err(Problem::new(format!("{place} only half of a key"))
                .hint("give both the access key's id and the secret access key"));
        }
    };
    Ok(Some(Box::new(match token {
        Some(token) => keys.with_session_token(token),
        None => keys,
    })))
}

fn web_identity(role: &str, token_file: &str, region: &str) -> Provider {
    let provider = WebIdentity::with_config(role.into(), expanded(token_file));
    Box::new(provider.with_region(region.into()).with_regional_sts_endpoint())
}

fn of_variables(region: &str) -> Result<Option<Provider>> {
    let [id, secret, role, token_file] = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_ROLE_ARN",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
    ]
    .map(variable);
    let token = first_variable(&["AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"]);
    let keys =
        fixed_keys(id.as_deref(), secret.as_deref(), token.as_deref(), "the variables hold")?;
    Ok(keys.or_else(|| Some(web_identity(&role?, &token_file?, region))))
}

fn of_profile(profile: &Profile, region: &str, opening: &Opening) -> Result<Option<Provider>> {
    let name = shown(&profile.name);
    let has = |key| profile.get(key).is_some();
    let unsupported = ["mfa_serial", "credential_source"].into_iter().filter(|_| has("role_arn"));
    if let Some(key) = unsupported.chain(["login_session"]).find(|key| has(key)) {
        return Err(Problem::new(format!(
            "the AWS profile {name} has {key}, which is not supported"
        ))
        .hint("save what `aws configure export-credentials` prints as keys of another profile"));
    }
    if let Some(role) = profile.get("role_arn") {
        return Ok(Some(match profile.get("web_identity_token_file") {
            Some(token_file) => web_identity(role, token_file, region),
            // Only the library's chain follows source_profile. It fails if that does.
            None => {
                let chain =
                    DefaultCredentialProvider::builder().no_env().no_web_identity().no_process();
                Box::new(chain.no_ecs().no_imds().build())
            }
        }));
    } else if has("sso_session") || has("sso_start_url") {
        return Ok(Some(Box::new(SSOCredentialProvider::new())));
    }
    let [id, secret, token] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
        .map(|key| profile.get(key));
    let keys = fixed_keys(id, secret, token, &format!("the AWS profile {name} has"))?;
    match profile.get("credential_process").filter(|_| keys.is_none()) {
        None => Ok(keys),
        Some(command) if opening.may_run_programs => {
            Ok(Some(Box::new(ProcessCredentialProvider::new().with_command(command))))
        }
        Some(_) => Err(Problem::new(format!(
            "the AWS profile {name} has a credential_process, and staging runs no programs of a user's"
        ))
        .hint("use a profile with keys, SSO or a role, or run `sstage copy` in the job's script")),
    }
}

fn of_node() -> Provider {
    match first_variable(&[
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    ]) {
        Some(_) => Box::new(ECSCredentialProvider::new()),
        None => Box::new(IMDSv2CredentialProvider::new()),
    }
}

impl Credentials {
    /// `None` if the user has none.
    pub async fn find(profile: &Profile, region: &str, opening: &Opening) -> Result<Option<Self>> {
        let load = async |provider, identity: &str, fix: &str| {
            let (system, current) = (System::default(), Mutex::default());
            let context = system.context(&profile.name, region);
            let (identity, fix) = (identity.into(), fix.into());
            let credentials = Self { identity, fix, provider, system, context, current };
            credentials.current().await.map(|_| Some(credentials))
        };
        if let Some(provider) = of_variables(region)? {
            load(provider, "the credentials in the variables", "check the AWS_ variables").await
        } else if let Some(provider) = of_profile(profile, region, opening)? {
            let identity = format!("the credentials of the AWS profile {}", shown(&profile.name));
            load(provider, &identity, "check the profile; if it uses SSO, run `aws sso login`")
                .await
        } else if opening.instance_credentials {
            // A node that has none can still read public data.
            Ok(load(of_node(), "the node's own credentials", "try again").await.unwrap_or(None))
        } else {
            Ok(None)
        }
    }

    async fn current(&self) -> Result<Credential> {
        let mut current = self.current.lock().await;
        if !current.is_valid() {
            *current = self
                .renew()
                .await
                .map_err(|problem| problem.within(format!("cannot get {}", self.identity)))?;
        }
        Ok(current.clone())
    }

    async fn renew(&self) -> Result<Credential> {
        let found = self.provider.provide_credential_dyn(&self.context).await;
        let problem = match (found, self.system.take_failure()) {
            (Ok(Some(found)), _) => {
                check_printable(&found.access_key_id, "the access key's id")?;
                check_printable(
                    found.session_token.as_deref().unwrap_or_default(),
                    "the session token",
                )?;
                return Ok(found);
            }
            (_, Some(failure)) => failure.explained(|refusal| match refusal.is_passing() {
                true => refusal.in_general(),
                false => refusal.denies("the login is refused").hint(&self.fix),
            }),
            // The library's other messages may quote an answer.
            (Err(error), None)
                if matches!(
                    error.kind(),
                    ErrorKind::ConfigInvalid | ErrorKind::CredentialInvalid
                ) =>
            {
                Problem::new(error.to_string()).hint(&self.fix)
            }
            _ => Problem::new("their source gave none, or malformed ones").hint(&self.fix),
        };
        Err(problem)
    }
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let found = self.current().await.map_err(|problem| object_store::Error::Generic {
            store: "S3",
            source: Box::new(Failure::from(problem)),
        })?;
        let Credential {
            access_key_id: key_id,
            secret_access_key: secret_key,
            session_token: token,
            ..
        } = found;
        Ok(Arc::new(AwsCredential { key_id, secret_key, token }))
    }
}
