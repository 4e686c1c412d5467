//! slurm.conf's prolog and epilog settings, where they bear on a worker's helpers.

use std::path::Path;

use super::slurm::{Role, Slurm};
use super::{Finding, Site, plugstack};
use sstage_base::message::shown;
use sstage_slurm::deadline::EPILOG_MARGIN;

pub fn check(site: &Site, slurm: &Slurm) -> Vec<Finding> {
    if !site.is(Role::Worker) {
        return Vec::new();
    }
    vec![run_in_job(site, slurm), epilog_timeout(site, slurm)]
}

fn run_in_job(site: &Site, slurm: &Slurm) -> Finding {
    const CHECK: &str = "prolog-flags";
    if !slurm.value("PrologFlags").is_some_and(|flags| flags.contains("RunInJob")) {
        return Finding::ok(CHECK, "the plugin runs sstage's prolog and epilog itself");
    }
    let missing: Vec<String> = [("Prolog", "prolog"), ("Epilog", "epilog")]
        .into_iter()
        .filter(|(key, helper)| !runs_helper(slurm, key, helper))
        .map(|(key, helper)| format!("{key}={}", shown(&site.installed.helper(helper))))
        .collect();
    if missing.is_empty() {
        return Finding::ok(CHECK, "RunInJob is set, and Prolog and Epilog run sstage's helpers");
    }
    Finding::fault(
        CHECK,
        "under RunInJob, Slurm skips the plugin's prolog and epilog",
        format!("add {} to slurm.conf, beside any that you have", missing.join(" and ")),
    )
}

/// Whether the scripts under a slurm.conf key are, link to or mention one of our helpers.
pub fn runs_helper(slurm: &Slurm, key: &str, helper: &str) -> bool {
    let tail = format!("libexec/sstage/{helper}");
    let mentions = |script: &Path| {
        let text = std::fs::read_to_string(script).unwrap_or_default();
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        code.flat_map(|line| line.split([' ', '\t', '"', '\'', ';']))
            .any(|word| word.ends_with(&tail))
    };
    slurm.values(key).any(|pattern| {
        pattern.ends_with(&tail)
            || plugstack::matches(pattern.as_ref()).iter().any(|script| {
                script.canonicalize().is_ok_and(|real| real.ends_with(&tail)) || mentions(script)
            })
    })
}

fn epilog_timeout(site: &Site, slurm: &Slurm) -> Finding {
    const CHECK: &str = "timeouts";
    /// How Slurm prints a timeout that was never set.
    const UNSET: u64 = 65_534;
    let ours = site.config.scratch.stage_out_timeout;
    let margin = 2 * EPILOG_MARGIN;
    let needed = (ours.0 + margin).as_secs();
    let theirs = ["EpilogTimeout", "PrologEpilogTimeout"].into_iter().find_map(|key| {
        let seconds: u64 = slurm.value(key)?.split(' ').next()?.parse().ok()?;
        (1..UNSET).contains(&seconds).then_some((key, seconds))
    });
    match theirs {
        Some((key, seconds)) if seconds < needed => Finding::fault(
            CHECK,
            format!("{key}={seconds} would cut short a --stage-out, which may take {ours}"),
            format!(
                "raise it to {needed} in slurm.conf, or set [scratch] stage_out_timeout {} s below it",
                margin.as_secs()
            ),
        ),
        _ => Finding::ok(CHECK, format!("Slurm lets an epilog copy results out for {ours}")),
    }
}
