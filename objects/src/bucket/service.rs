//! What the settings of each cloud come down to.

use std::sync::Arc;

use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{CredentialProvider, ObjectStore};

use super::transport::failure;
use crate::retry::retried;
use sstage_base::message::Result;

pub trait Client: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Client for T {}

type ForRegion = dyn Fn(&str) -> Result<Arc<dyn Client>> + Send + Sync;

pub struct Service {
    pub client_for: Box<ForRegion>,
    /// Only S3 has one.
    pub region: String,
    /// Where the credentials are from, in words. `None` if there are none.
    pub identity: Option<String>,
    /// How a user gets credentials.
    pub login: &'static str,
    /// The settings that choose the server.
    pub endpoint_settings: &'static str,
}

/// For a service that has no regions.
pub fn always(client: impl Client) -> Box<ForRegion> {
    let client: Arc<dyn Client> = Arc::new(client);
    Box::new(move |_| Ok(client.clone()))
}

/// Gets the first token, so that a failed login is not taken for the store's answer.
pub async fn check_login<C>(
    credentials: &Arc<dyn CredentialProvider<Credential = C>>,
    identity: &str,
    login: &str,
) -> Result<()> {
    let token = retried(|| async { credentials.get_credential().await.map(drop).map_err(failure) });
    token.await.map_err(|failed| {
        failed.explained(|refusal| match refusal.is_passing() {
            true => refusal.in_general(),
            false => refusal.denies(&format!("{identity} are wrong or have expired")).hint(login),
        })
    })
}
