//! URLs as sources and as DESTs.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Instant;

use super::scope::Scope;
use super::violation::Violation;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::url::{Scheme, Url};
use sstage_files::copy::remote;
use sstage_files::objects::{Opening, Store};
use sstage_site::submission::DEADLINE;
use sstage_site::url_access::{self, Variables};

/// The others are found on the node.
const MAX_ASKED: usize = 8;

fn dests(scope: &Scope) -> Vec<Url> {
    let dests = scope.launch.request.out.iter();
    dests.filter_map(|entry| Url::of(entry.dest.as_path()).ok().flatten()).collect()
}

pub fn to_dataset(scope: &Scope) -> Vec<Violation> {
    let refusal =
        |url: Url| scope.site.config.require_writable(&url, &url_access::own_groups()).err();
    dests(scope).into_iter().filter_map(refusal).map(Violation::from).collect()
}

/// The epilog has none of the job's variables, and no secret is ever stored for it.
pub fn keys_in_variables(scope: &Scope) -> Vec<Violation> {
    let submission = scope.job.submission;
    let is_set = |name: &&str| submission.variable(name).is_some_and(|value| !value.is_empty());
    let place = |name: &str, usual: &str| {
        let home = Path::new(submission.variable("HOME").unwrap_or_default());
        submission.variable(name).map_or_else(|| home.join(usual), PathBuf::from)
    };
    let holds = |file: PathBuf, words: &[&str]| {
        std::fs::read_to_string(file).is_ok_and(|text| words.iter().any(|word| text.contains(word)))
    };
    let judge = |url: Url| {
        let has_password =
            |(name, value): &(&String, &String)| url_access::is_proxy(name) && value.contains('@');
        let (name, fix) = match url_access::secrets_of(url.scheme).iter().copied().find(is_set) {
            Some(name) if url.scheme == Scheme::S3 => {
                let files = [
                    place("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
                    place("AWS_CONFIG_FILE", ".aws/config"),
                ];
                (!files
                    .into_iter()
                    .any(|file| holds(file, &["aws_secret_access_key", "sso_", "role_arn"])))
                .then_some(())?;
                (name, "put the keys in ~/.aws/credentials, as `aws configure` does")
            }
            Some(name) if url.scheme == Scheme::Google => {
                let own = place("CLOUDSDK_CONFIG", ".config/gcloud");
                let has_file = is_set(&"GOOGLE_APPLICATION_CREDENTIALS")
                    || own.join("application_default_credentials.json").exists();
                (!has_file).then_some(())?;
                (name, "run `gcloud auth application-default login`")
            }
            Some(name) => {
                (!holds(
                    place("AZURE_CONFIG_DIR", ".azure").join("config"),
                    &["key", "sas_token", "connection_string"],
                ))
                .then_some(())?;
                (name, "put the key in ~/.azure/config, as `az config set storage.key=KEY` does")
            }
            None => {
                let (name, _) = submission.environment.iter().find(has_password)?;
                (
                    name.as_str(),
                    "use a proxy that needs no password, or copy in the script with `sstage copy`",
                )
            }
        };
        let cause = format!(
            "the secret in {name} cannot last until the copy to {}, which comes after the job's own processes",
            shown(&url.to_string())
        );
        Some(Violation::new(cause, fix.into()))
    };
    dests(scope).into_iter().filter_map(judge).collect()
}

/// The nodes' network is not this machine's, so nothing here refuses a job.
pub fn unreachable(scope: &Scope) -> Vec<Violation> {
    let (request, environment) = (&scope.launch.request, &scope.job.submission.environment);
    let sources = request.stage.iter().filter_map(|entry| {
        let mut url = Url::of(entry.source.fixed()?).ok()??;
        url.query = entry
            .query
            .as_ref()
            .and_then(|name| request.queries.get(name).or(environment.get(name)).cloned());
        Some((url, entry.glob, entry.optional))
    });
    // A DEST need not be there yet, but its bucket must.
    let dests = dests(scope).into_iter().map(|url| {
        (
            Url {
                key: url.key.split('%').next().unwrap_or_default().trim_end_matches('/').into(),
                is_prefix: true,
                ..url
            },
            false,
            true,
        )
    });
    let (answers, heard) = mpsc::channel();
    let mut asked = Vec::new();
    for (url, is_glob, may_be_missing) in
        sources.chain(dests).take(MAX_ASKED).filter(|_| scope.launch.line.is_none())
    {
        asked.push(url.to_string());
        let opening = Opening {
            may_run_programs: false,
            ..Opening::new(url, scope.site.config.objects.instance_credentials)
        };
        let (answers, variables) = (answers.clone(), environment.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            let name = opening.url.to_string();
            let fault = look(opening, &variables, is_glob).err();
            answers.send((
                name,
                fault.filter(|fault| !(may_be_missing && fault.is(nix::errno::Errno::ENOENT))),
            ))
        });
    }
    drop(answers);
    let (end, mut problems) = (Instant::now() + DEADLINE * 3 / 4, Vec::new());
    while let Ok((name, fault)) = heard.recv_timeout(end.saturating_duration_since(Instant::now()))
    {
        asked.retain(|other| *other != name);
        problems.extend(fault.map(|fault| fault.within("from this machine")));
    }
    problems.extend(asked.iter().map(|name| {
        Problem::new(format!("{} did not answer this machine in time", shown(name)))
            .hint("that is no fault if the nodes can reach it")
    }));
    problems.into_iter().map(|problem| Violation::from(problem).refusing_if(false)).collect()
}

fn look(opening: Opening, variables: &Variables, is_glob: bool) -> Result<()> {
    remote::locate(&Store::open(opening, Some(variables))?, is_glob).map(drop)
}
