//! Examines one machine's installation. It changes nothing.

mod cgroups;
mod exchange;
mod finding;
mod images;
mod installation;
mod job_container;
mod job_container_conf;
mod optional;
mod plugin;
mod plugstack;
mod scripts;
mod slurm;
mod storage;

use std::path::Path;
use std::time::Duration;

use serde::Serialize;

pub use finding::{Finding, Health};
pub use installation::Installation;
pub use slurm::Release;
use slurm::{Role, Slurm};
use sstage_base::message::{Context, Result, counted, quoted, shown};
use sstage_site::config::{self, Config};
use sstage_sys::installed::Installed;

pub const PROGRAMS: &[sstage_sys::spawn::Registered] =
    &[sstage_sys::spawn::register::<crate::volume_survey::Probing<storage::Protect>>()];

#[derive(Serialize)]
pub struct Diagnosis {
    pub host: String,
    pub roles: Vec<Role>,
    pub findings: Vec<Finding>,
    #[serde(flatten)]
    pub installation: Installation,
}

/// What the checks look at.
struct Site {
    config: Config,
    roles: Vec<Role>,
    installed: Installed,
    /// How long a volume or a command may take to answer.
    timeout: Duration,
}

impl Site {
    fn is(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }
}

pub fn examine(config_file: Option<&Path>, timeout: Duration) -> Result<Diagnosis> {
    let host = nix::unistd::gethostname().doing("learn the host name")?;
    let host = host.to_string_lossy().into_owned();
    let command = std::env::current_exe().doing("find sstage's own path")?;
    let installed = Installed::around(&command.with_file_name("sstage/sstage"));

    let loaded = Config::load(config_file);
    let installation = Installation::here(&command, loaded.as_ref().ok())?;
    let mut findings = vec![check_config(&loaded, config_file)];
    // The defaults would be judged in place of what the admin meant.
    let Ok(config) = loaded else {
        let roles =
            slurm::roles(&host, Slurm::ask(&Config::default(), &host, timeout).ok().as_ref());
        return Ok(Diagnosis { host, roles, findings, installation });
    };

    let slurm = Slurm::ask(&config, &host, timeout);
    let site = Site { roles: slurm::roles(&host, slurm.as_ref().ok()), config, installed, timeout };
    match slurm {
        Ok(slurm) => {
            findings.push(Finding::ok("slurm", format!("release {}", slurm.release)));
            let stack = plugstack::read(&slurm.plugstack_file());
            findings.extend(plugin::check(&site, &slurm, &stack));
            findings.extend(scripts::check(&site, &slurm));
            findings.extend(optional::check(&site, &slurm, &stack));
            if site.is(Role::Worker) {
                findings.extend(job_container::check(&site, &slurm));
                findings.extend(cgroups::check(&site, &slurm));
            }
        }
        Err(problem) => findings.push(Finding::of_problem("slurm", problem)),
    }
    findings.extend(site.is(Role::Worker).then(|| exchange::check(&site)));
    findings.extend(site.is(Role::Worker).then(|| images::check(&site)));
    findings.extend(storage::check(&site)?);
    Ok(Diagnosis { host, roles: site.roles, findings, installation })
}

fn check_config(loaded: &Result<Config>, file: Option<&Path>) -> Finding {
    let file = file.unwrap_or(config::DEFAULT_PATH.as_ref());
    let name = shown(file);
    match loaded {
        Err(problem) => Finding::of_problem("config", problem.clone()),
        Ok(_) if !file.exists() => {
            Finding::ok("config", format!("there is no {name}, so the defaults apply"))
        }
        Ok(_) if !storage::is_readable_by_all(file) => Finding::fault(
            "config",
            format!("users cannot read {name}, and their sbatch and srun must"),
            format!("chmod 644 {}", quoted(file)),
        ),
        Ok(config) if !config.enabled => Finding::warning(
            "config",
            format!("{name} switches sstage off"),
            "remove `enabled = false` to switch it on",
        ),
        Ok(config) => {
            let volumes =
                counted((config.volumes.len() + config.url_volumes.len()) as u64, "volume");
            Finding::ok("config", format!("{name}, with {volumes}"))
        }
    }
}
