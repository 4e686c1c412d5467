//! `sstage doctor`: whether sstage is set up right on this machine, or on all.

mod cluster;

use std::process::ExitCode;

use serde::Serialize;

use super::Global;
use super::on_nodes::{NO_PLUGIN, Patience};
use crate::doctor::{self, Diagnosis, Finding, Health};
use sstage_base::message::{self, Result, counted, shown};

#[derive(clap::Args)]
pub struct Args {
    /// Also check every compute node, by a short job on each
    #[arg(long)]
    cluster: bool,
    /// With --cluster: check only these nodes
    #[arg(long, value_name = "LIST", requires = "cluster")]
    nodes: Option<String>,
    /// With --cluster: wait in the queue for busy nodes, which are otherwise skipped
    #[arg(long, requires = "cluster")]
    wait: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Give up on a volume or on Slurm if it has not answered in this time
    #[arg(long, value_name = "TIME", default_value = "15s")]
    timeout: humantime::Duration,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    here: Diagnosis,
    #[serde(skip_serializing_if = "Option::is_none")]
    workers: Option<Vec<cluster::Group>>,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let mut here = doctor::examine(global.config.as_deref(), *args.timeout)?;
    let has_plugin_fault =
        here.findings.iter().any(|found| found.check == "plugin" && found.status == Health::Fault);
    if std::env::var_os("SSTAGE_DIR").is_some_and(|dir| dir == NO_PLUGIN) && !has_plugin_fault {
        let fix = "look for `spank` in slurmd's log";
        here.findings.push(Finding::fault("plugin", "Slurm did not load it for this job", fix));
    }
    // A worker may use up the time on Slurm, and again on a volume.
    let patience = Patience { waits_in_queue: args.wait, limit: args.timeout.saturating_mul(2) };
    let ask = || {
        let config = global.config().unwrap_or_default();
        cluster::ask(&config, args.nodes.as_deref(), &here.installation, *args.timeout, patience)
    };
    let workers = args.cluster.then(ask).transpose()?;
    let all =
        here.findings.iter().chain(workers.iter().flatten().flat_map(|group| &group.findings));
    let faults = all.filter(|finding| finding.status == Health::Fault).count();
    if args.json {
        super::print(&message::json(&Report { here, workers }));
    } else {
        let roles: Vec<_> = here.roles.iter().map(|role| role.phrase()).collect();
        super::print(&format!("{} is {}.", shown(&here.host), roles.join(" and ")));
        here.findings.iter().for_each(print_finding);
        for group in workers.iter().flatten() {
            super::print(&format!(
                "\n{} ({}):",
                shown(&group.nodes),
                counted(group.count as u64, "worker")
            ));
            group.findings.iter().for_each(print_finding);
        }
        super::print(&format!("{}.", counted(faults as u64, "fault")));
    }
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_finding(Finding { check, status, message, hint }: &Finding) {
    super::print(&format!(
        "{:<8} {:<12} {}",
        status.name(),
        shown(check).to_string(),
        shown(message)
    ));
    if let Some(hint) = hint {
        super::print(&format!("{:<21} hint: {}", "", shown(hint)));
    }
}
