//! The table of rules. A new rule needs an entry here, its name in the config's `RULE_NAMES`, a
//! test and a row in docs/checks.md.

mod archives;
mod indices;
mod local;
mod made;
mod mounts;
mod permissions;
mod scope;
mod sources;
mod spelling;
mod staged;
mod urls;
mod violation;
mod wording;
mod writes;

use super::job::SubmittedJob;
use scope::Scope;
use sstage_base::message::Problem;
use sstage_base::url::without_secrets;
use sstage_site::config::Level::{self, Deny, Warn};
use sstage_site::submission::{CheckFinding, Word};
use violation::Violation;

pub struct Rule {
    pub name: &'static str,
    /// Its level unless the config gives another.
    pub level: Level,
    find: fn(&Scope) -> Vec<Violation>,
    /// Whether it also looks at commands that may not be reached.
    is_for_branches: bool,
}

const fn rule(name: &'static str, level: Level, find: fn(&Scope) -> Vec<Violation>) -> Rule {
    Rule { name, level, find, is_for_branches: false }
}

impl Rule {
    const fn also_in_branches(self) -> Self {
        Self { is_for_branches: true, ..self }
    }
}

pub const RULES: &[Rule] = &[
    rule("write-to-read-only", Deny, writes::to_read_only),
    rule("unwritable-path", Deny, permissions::unwritable),
    rule("bad-mount-list", Deny, mounts::bad_list),
    rule("missing-mount-source", Deny, sources::missing_mount).also_in_branches(),
    rule("missing-image", Deny, sources::missing_image).also_in_branches(),
    rule("missing-stage-source", Deny, sources::missing_stage),
    rule("bad-archive", Deny, archives::unreadable),
    rule("stage-collision", Deny, sources::stage_collision),
    rule("path-not-mounted", Warn, mounts::path_not_mounted),
    rule("unknown-mount-flag", Warn, mounts::unknown_flag),
    rule("repeated-mounts", Warn, spelling::repeated_mounts),
    rule("covered-mount", Warn, mounts::covered),
    rule("mount-on-root", Warn, mounts::on_root),
    rule("mounts-without-image", Warn, mounts::without_image),
    rule("writable-dataset-mount", Warn, mounts::writable_dataset),
    rule("unexpanded-directive", Warn, spelling::unexpanded),
    rule("image-cut-at-hash", Warn, spelling::cut_at_hash),
    rule("node-local-output", Warn, local::output),
    rule("node-local-image", Warn, local::image),
    rule("node-local-index", Warn, indices::node_local),
    rule("missing-log-directory", Warn, writes::missing_log_directory),
    rule("volume-nearly-full", Warn, writes::nearly_full),
    rule("cache-on-dataset", Warn, writes::cache_on_dataset),
    rule("url-on-dataset", Deny, urls::to_dataset),
    rule("keys-in-variables", Deny, urls::keys_in_variables),
    rule("unreachable-url", Warn, urls::unreachable),
];

/// What the rules find in one launch, each with its file and line if it has one.
pub(super) fn apply(job: &SubmittedJob, index: usize) -> Vec<(CheckFinding, Option<String>)> {
    let (earlier, [launch, later @ ..]) = job.launches.split_at(index) else { return Vec::new() };
    let scope = Scope { job, site: job.site, launch, earlier, later };
    let mut findings = Vec::new();
    for rule in RULES.iter().filter(|rule| rule.is_for_branches || !launch.is_conditional) {
        let level = job.site.config.checks.get(rule.name).copied().unwrap_or(rule.level);
        for Violation { problem, may_refuse, line } in
            if level == Level::Off { Vec::new() } else { (rule.find)(&scope) }
        {
            let level = if may_refuse && launch.line.is_none() { level } else { Warn };
            // Paths and mount entries still hold the placeholders of their words.
            let [cause, hint] = [problem.cause, problem.hint.unwrap_or_default()]
                .map(|text| without_secrets(&Word::from(text).to_string()));
            let place = line.or(launch.line).map(|line| format!("{}:{line}", job.script_name()));
            let problem = Problem::new(cause).hint(hint).rule(rule.name);
            findings.push((CheckFinding { level, problem }, place));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_config_knows_every_rule() {
        assert!(
            super::RULES.iter().map(|rule| rule.name).eq(sstage_site::config::checks::RULE_NAMES)
        );
    }
}
