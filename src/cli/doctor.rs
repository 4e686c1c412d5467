//! `sstage doctor`: whether sstage is set up right on this machine.

use std::process::ExitCode;

use super::Global;
use crate::doctor::{self, Health};
use sstage_base::message::{Result, counted, shown};
use sstage_base::stored;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Give up on a volume or on Slurm if it has not answered in this time
    #[arg(long, value_name = "TIME", default_value = "15s")]
    timeout: humantime::Duration,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let report = doctor::examine(global.config.as_deref(), *args.timeout)?;
    let faults = report.findings.iter().filter(|finding| finding.status == Health::Fault).count();
    if args.json {
        super::print(&stored::json(&report));
    } else {
        let roles: Vec<_> = report.roles.iter().map(|role| role.phrase()).collect();
        super::print(&format!("{} is {}.", shown(&report.host), roles.join(" and ")));
        for finding in &report.findings {
            let (status, check) = (finding.status.name(), finding.check);
            super::print(&format!("{status:<8} {check:<12} {}", shown(&finding.message)));
            if let Some(hint) = &finding.hint {
                super::print(&format!("{:<21} hint: {}", "", shown(hint)));
            }
        }
        super::print(&format!("{}.", counted(faults as u64, "fault")));
    }
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
