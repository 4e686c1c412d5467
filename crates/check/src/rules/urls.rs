//! URLs as sources and as DESTs.

use std::sync::mpsc;
use std::time::Instant;

use super::scope::Scope;
use super::violation::Violation;
use crate::saved_keys;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::url::Url;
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
    let judge = |url: Url| {
        let has_password =
            |(name, value): &(&String, &String)| url_access::is_proxy(name) && value.contains('@');
        let (name, fix) = saved_keys::only_in_variable(url.scheme, submission).or_else(|| {
            let (name, _) = submission.environment.iter().find(has_password)?;
            let fix =
                "use a proxy that needs no password, or copy in the script with `sstage copy`";
            Some((name, fix))
        })?;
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
        Some((url, entry.glob, entry.optional, environment.clone()))
    });
    // A DEST need not be there yet, but its bucket must. The epilog will have no secret variable.
    let mut settings = environment.clone();
    settings.retain(|name, value| url_access::is_setting(name, value));
    let dests = dests(scope).into_iter().map(|url| {
        (
            Url {
                key: url.key.split('%').next().unwrap_or_default().trim_end_matches('/').into(),
                is_prefix: true,
                ..url
            },
            false,
            true,
            settings.clone(),
        )
    });
    let (answers, heard) = mpsc::channel();
    let mut asked = Vec::new();
    for (url, is_glob, may_be_missing, variables) in
        sources.chain(dests).take(MAX_ASKED).filter(|_| scope.launch.line.is_none())
    {
        asked.push(url.to_string());
        let opening = Opening {
            may_run_programs: false,
            ..Opening::new(url, scope.site.config.objects.instance_credentials)
        };
        let answers = answers.clone();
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
            .hint("the job will still work if the compute nodes can reach it")
    }));
    problems.into_iter().map(|problem| Violation::from(problem).refusing_if(false)).collect()
}

fn look(opening: Opening, variables: &Variables, is_glob: bool) -> Result<()> {
    remote::locate(&Store::open(opening, Some(variables))?, is_glob).map(drop)
}
