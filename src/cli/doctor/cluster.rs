//! Runs the doctor on the workers, and groups those whose answers are equal.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cli::on_nodes::{self, Patience, Worker};
use crate::doctor::{Finding, Health, Installation};
use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_slurm::host_list::compress;

#[derive(Serialize)]
pub struct Group {
    /// A host list.
    pub nodes: String,
    pub count: usize,
    #[serde(flatten)]
    installation: Installation,
    /// The warnings and faults, or one line that says there are none.
    pub findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Answer {
    findings: Vec<Finding>,
    #[serde(flatten)]
    installation: Installation,
}

/// Each worker is compared with `here`. The largest group comes first.
pub fn ask(
    config: &Config,
    list: Option<&str>,
    here: &Installation,
    timeout: Duration,
    patience: Patience,
) -> Result<Vec<Group>> {
    let nodes = on_nodes::look_up(config, list)?;
    let admit = |node: &Worker| {
        node.require_in_service()?;
        let full = Problem::new("not asked, as jobs leave no CPU free there")
            .hint("add --wait to queue for it");
        if node.is_full() && !patience.waits_in_queue { Err(full) } else { Ok(()) }
    };
    // These are options that every release has.
    let timeout = format!("--timeout={}", humantime::format_duration(timeout));
    let arguments = ["doctor", "--json", &timeout].map(OsString::from);
    let answers = on_nodes::ask_each::<Answer>(config, &nodes, admit, &arguments, patience)?;

    let mut groups: BTreeMap<(Installation, Vec<Finding>), Vec<&str>> = BTreeMap::new();
    for (node, answer) in nodes.iter().zip(answers) {
        let (installation, mut findings) = match answer {
            Ok(answer) => (answer.installation.clone(), judge(answer, here)),
            Err(problem) => (Installation::default(), vec![unanswered(problem, admit(node), node)]),
        };
        findings
            .iter_mut()
            .for_each(|finding| finding.message = without_name(&finding.message, &node.name));
        groups.entry((installation, findings)).or_default().push(&node.name);
    }
    let group = |((installation, findings), nodes): (_, Vec<&str>)| Group {
        nodes: compress(&nodes),
        count: nodes.len(),
        installation,
        findings,
    };
    let mut groups: Vec<Group> = groups.into_iter().map(group).collect();
    groups.sort_by_key(|group| (std::cmp::Reverse(group.count), group.nodes.clone()));
    Ok(groups)
}

fn judge(
    Answer { mut findings, installation: there }: Answer,
    here: &Installation,
) -> Vec<Finding> {
    findings.retain(|finding| finding.status >= Health::Warning);
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let (version, upgrade) = (text(&here.version), "install the same package everywhere");
    findings.extend(match &there.version {
        None => Some(Finding::fault("version", "its sstage is older than this machine's", upgrade)),
        Some(other) if *other != version => Some(Finding::fault(
            "version",
            format!("it has sstage {other}, and this machine {version}"),
            upgrade,
        )),
        _ if there.build != here.build => Some(Finding::warning(
            "version",
            format!("it has another build of sstage {version} than this machine"),
            upgrade,
        )),
        _ => None,
    });
    if there.config.is_some() && there.config != here.config {
        let cause = format!(
            "its settings ({}) are not this machine's ({})",
            text(&there.config),
            text(&here.config)
        );
        findings.push(Finding::warning(
            "config",
            cause,
            "unless that is meant, copy one sstage.toml to all",
        ));
    }
    if findings.is_empty() {
        findings
            .push(Finding::ok("all", "no fault, and the same sstage and settings as this machine"));
    }
    findings
}

/// A node that is busy or out of service is not at fault, but one that got its job and is silent is.
fn unanswered(problem: Problem, admitted: Result<()>, node: &Worker) -> Finding {
    let is_busy = problem.is(nix::errno::Errno::EBUSY);
    let is_excused = is_busy || (admitted.is_err() && node.require_known().is_ok());
    let fix = problem.hint.unwrap_or_else(|| match is_busy {
        true => "add --wait to queue for it".into(),
        false => {
            "check that slurmd runs there, and that sstage is installed in the same place".into()
        }
    });
    if is_excused {
        Finding::warning("worker", problem.cause, fix)
    } else {
        Finding::fault("worker", problem.cause, fix)
    }
}

fn without_name(message: &str, node: &str) -> String {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    let pieces = message.split_inclusive(|c| !is_in_name(c));
    pieces
        .map(|piece| {
            if piece.trim_end_matches(|c| !is_in_name(c)) == node {
                piece.replacen(node, "NODE", 1)
            } else {
                piece.into()
            }
        })
        .collect()
}
