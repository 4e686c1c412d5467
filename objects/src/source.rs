//! The one bucket, repository or web server that this program was started for.

use crate::bucket::Bucket;
use crate::content::{Content, Wanted};
use crate::failure::{Attempt, Failure};
use crate::hub::Hub;
use crate::retry::retried;
use crate::web::Web;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::url::{Scheme, Url};
use sstage_files::objects::{Object, Opening};

pub struct Source {
    url: Url,
    kind: Kind,
}

enum Kind {
    Bucket(Bucket),
    Hub(Hub),
    Web(Web),
}

impl Source {
    pub async fn open(opening: &Opening) -> Result<Self> {
        let url = opening.url.clone();
        let kind = match url.scheme {
            Scheme::S3 | Scheme::Google | Scheme::Azure => {
                Bucket::open(opening).await.map(Kind::Bucket)
            }
            Scheme::Hub => Hub::open(opening).await.map(Kind::Hub),
            Scheme::Http => Web::open(opening).map(Kind::Web),
        };
        let within =
            |problem: Problem| problem.within(format!("cannot open {}", shown(&url.to_string())));
        Ok(Self { kind: kind.map_err(within)?, url })
    }

    pub fn commit(&self) -> Option<String> {
        match &self.kind {
            Kind::Hub(hub) => Some(hub.commit.clone()),
            _ => None,
        }
    }

    pub fn bucket(&self) -> Result<&Bucket> {
        match &self.kind {
            Kind::Bucket(bucket) => Ok(bucket),
            _ => Err(Problem::new(format!("{} can only be read", shown(&self.url.root)))
                .hint("write to s3://, gs:// or az://")),
        }
    }

    pub async fn head(&self, key: &str) -> Attempt<Option<Object>> {
        retried(|| async {
            match &self.kind {
                Kind::Bucket(bucket) => bucket.head(key).await,
                Kind::Hub(hub) => hub.head(key).await,
                Kind::Web(web) => web.head(key).await,
            }
        })
        .await
    }

    /// One try. `None` if the object is gone, or the server says that it has changed.
    pub async fn get(&self, wanted: Wanted<'_>) -> Attempt<Option<Content>> {
        match &self.kind {
            Kind::Bucket(bucket) => bucket.get(wanted).await,
            Kind::Hub(hub) => hub.get(wanted).await,
            Kind::Web(web) => web.get(wanted).await,
        }
    }

    pub async fn list(&self, prefix: &str, send: impl Fn(&[Object]) -> Attempt<()>) -> Attempt<()> {
        match &self.kind {
            Kind::Bucket(bucket) => bucket.list(prefix, send).await,
            Kind::Hub(hub) => send(&hub.list(prefix).await?),
            Kind::Web(_) => Ok(()),
        }
    }

    pub fn problem(&self, verb: &str, key: &str, failure: Failure) -> Problem {
        let problem = failure.explained(|refusal| match &self.kind {
            Kind::Bucket(bucket) => bucket.explain(refusal),
            Kind::Hub(hub) => hub.explain(refusal),
            Kind::Web(web) => web.explain(refusal),
        });
        problem.within(format!("cannot {verb} {}", shown(&self.url.with_key(key))))
    }
}
