//! The parts that a site may leave out: the enroot hook, Apptainer's bind, and pruning at a job's end.

use std::path::Path;

use nix::unistd::{User, geteuid};

use super::plugin::is_program;
use super::plugstack::{self, PluginLine};
use super::slurm::{Role, Slurm};
use super::{Finding, Site, scripts};
use sstage_base::message::{quoted, shown};
use sstage_site::container::{PROGRAMS, site_binds};
use sstage_sys::command;

pub fn check(site: &Site, slurm: &Slurm, stack: &[PluginLine]) -> Vec<Finding> {
    let hook = site.is(Role::Worker).then(|| enroot_hook(site, stack));
    let bind = site.is(Role::Worker).then(|| apptainer_bind(site)).flatten();
    let pruning = site.is(Role::Controller).then(|| pruning(site, slurm));
    hook.into_iter().chain(bind).chain(pruning).collect()
}

fn enroot_hook(site: &Site, stack: &[PluginLine]) -> Finding {
    const CHECK: &str = "enroot-hook";
    if !stack.iter().any(|entry| entry.is("pyxis")) {
        return Finding::unused(CHECK, "pyxis is not in use");
    }
    let is_ours = |hook: &Path| {
        let is_link_to_ours =
            hook.read_link().is_ok_and(|to| to.ends_with("sstage/enroot-hook.sh"));
        is_link_to_ours || std::fs::read_to_string(hook).is_ok_and(|text| text.contains("SSTAGE_"))
    };
    let link = format!(
        "ln -s {} /etc/enroot/hooks.d/50-sstage.sh",
        quoted(&site.installed.shared("enroot-hook.sh"))
    );
    let folders = site.config.containers.enroot_config.iter();
    let mut hooks = folders.flat_map(|folder| plugstack::matches(&folder.join("hooks.d/*")));
    match hooks.find(|hook| is_ours(hook)) {
        None => Finding {
            hint: Some(format!("to have it mounted for them: {link}")),
            ..Finding::unused(CHECK, "not installed, so container users mount scratch themselves")
        },
        Some(hook) if is_program(&hook) && hook.extension().is_some_and(|end| end == "sh") => {
            Finding::ok(CHECK, format!("{} shows scratch to containers", shown(&hook)))
        }
        Some(hook) => Finding::fault(
            CHECK,
            format!("enroot skips {}: it runs only executable files named *.sh", shown(&hook)),
            format!("remove it, then {link}"),
        ),
    }
}

/// `None` on a node without Apptainer or Singularity.
fn apptainer_bind(site: &Site) -> Option<Finding> {
    const CHECK: &str = "apptainer";
    let root = &site.config.scratch.root;
    let (files, root) = (site_binds::read(&site.config.containers, root), shown(root));
    let suggest = |place: String| Finding {
        hint: Some(format!("to let every job do so, add `bind path = {root}` to {place}")),
        ..Finding::unused(
            CHECK,
            "sstage binds scratch, so a job can build or write to an image only if its script shows it",
        )
    };
    if let Some(file) = files.iter().find(|file| !file.binds_scratch) {
        return Some(suggest(shown(&file.path).to_string()));
    }
    if let Some(file) = files.first() {
        return Some(Finding::ok(CHECK, format!("{} binds {root}", shown(&file.path))));
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut programs = std::env::split_paths(&path).flat_map(|dir| PROGRAMS.map(|n| dir.join(n)));
    let program = programs.find(|program| is_program(program))?;
    Some(suggest(format!(
        "the config of {}, and name that file, or a copy on this node's own disk, in [containers] apptainer_config",
        shown(&program)
    )))
}

fn pruning(site: &Site, slurm: &Slurm) -> Finding {
    const CHECK: &str = "sudoers";
    let helper = site.installed.helper("epilog-slurmctld");
    let name = shown(&helper).to_string();
    if !scripts::runs_helper(slurm, "EpilogSlurmctld", "epilog-slurmctld") {
        return Finding {
            hint: Some(format!("to switch it on, set EpilogSlurmctld={name} in slurm.conf")),
            ..Finding::unused(CHECK, "nothing is pruned when a job ends")
        };
    }
    if !is_program(&helper) {
        return Finding::fault(CHECK, format!("{name} is missing"), "install sstage again");
    }
    // Printed as `slurm(64030)`.
    let account =
        slurm.value("SlurmUser").and_then(|user| user.split('(').next()).unwrap_or("root");
    if account == "root" {
        return Finding::ok(CHECK, "SlurmUser is root, so pruning needs no sudo rule");
    }
    let is_account =
        User::from_name(account).ok().flatten().is_some_and(|user| user.uid == geteuid());
    if !is_account && !geteuid().is_root() {
        return Finding::warning(CHECK, "only root can check the sudo rule", "run this as root");
    }
    let mut list = command::clean("sudo");
    let rules = command::run(list.args(["-n", "-ll", "-U", account]), b"", site.timeout);
    let rules =
        rules.map(|ran| String::from_utf8_lossy(&ran.stdout).into_owned()).unwrap_or_default();
    let allows =
        |rule: &str| rule.contains("!authenticate") && rule.contains(&format!("{name} as-owner"));
    if rules.split("Sudoers entry").any(allows) {
        return Finding::ok(CHECK, format!("{account} may prune as a job's owner"));
    }
    Finding::fault(
        CHECK,
        format!("sudo does not let {account} run `{name} as-owner`, so nothing is pruned"),
        format!(
            "install sudo; install -m 440 {} /etc/sudoers.d/sstage; see that it names {account}",
            quoted(&site.installed.shared("sudoers"))
        ),
    )
}
