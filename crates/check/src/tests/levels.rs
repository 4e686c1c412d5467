//! How a site and a job change what a finding does.

use super::Lab;
use crate::rules::RULES;
use sstage_site::config::Config;

const REFUSED: &str = "srun t --save @/datasets/x";

#[test]
fn a_job_can_soften_the_checks_but_not_sharpen_them() {
    let lab = Lab::new();
    lab.finds(
        "warning",
        "write-to-read-only",
        &[("srun --storage-checks=warn t --save @/datasets/x", "")],
    );
    lab.finds(
        "warning",
        "node-local-output",
        &[("srun --storage-checks=deny t --save @/tmp/x", "")],
    );
    lab.is_silent(&["srun --storage-checks=off t --save @/datasets/x"]);
}

#[test]
fn a_site_sets_each_rules_level_and_a_ceiling_over_all() {
    Lab::new().configured("checks.write-to-read-only = 'off'").is_silent(&[REFUSED]);
    Lab::new().configured("enabled = false").is_silent(&[REFUSED]);
    let trial = Lab::new().configured("checks = { at_most = 'warn', write-to-read-only = 'deny' }");
    trial.finds("warning", "write-to-read-only", &[(REFUSED, "")]);

    let strict = Lab::new().configured("checks.node-local-output = 'deny'");
    strict.finds("error", "node-local-output", &[("srun t --save @/tmp/x", "")]);
    strict.finds("warning", "node-local-output", &[("\nsrun t --save @/tmp/x", "job.sh:3")]);
}

#[test]
fn a_submission_from_inside_a_container_is_never_refused() {
    let mut lab = Lab::new();
    lab.mounts += "\n9 1 0:9 / /.lock ro - ext4 disk rw";
    lab.finds("warning", "write-to-read-only", &[(REFUSED, "")]);
}

#[test]
fn a_variable_counts_as_its_option_does() {
    Lab::new().with("SLURM_CLUSTERS", "other").finds(
        "warning",
        "write-to-read-only",
        &[(REFUSED, "")],
    );
}

#[test]
fn a_flood_of_warnings_is_cut_short() {
    let script: String = (0..100).map(|number| format!("touch @/datasets/{number}\n")).collect();
    let said = Lab::new().says(&script);
    assert!(
        said.ends_with("only the first 20 warnings are shown") && said.lines().count() == 41,
        "{said}"
    );
}

#[test]
fn an_unknown_rule_in_the_config_is_named_with_its_line() {
    let cause =
        Config::parse("[checks]\nwrite_to_read_only = 'off'", "f".as_ref()).unwrap_err().cause;
    assert!(
        cause.contains("line 2") && cause.contains("did you mean `write-to-read-only`"),
        "{cause}"
    );
}

#[test]
fn the_manual_lists_every_rule_with_its_level() {
    let manual = include_str!("../../../../docs/checks.md");
    let rows = manual.lines().filter_map(|line| {
        let mut cells = line.strip_prefix("| `")?.split(" | ");
        Some((
            cells.next()?.trim_end_matches('`'),
            cells.next().filter(|level| ["deny", "warn"].contains(level))?.to_owned(),
        ))
    });
    let rules = RULES.iter().map(|rule| (rule.name, format!("{:?}", rule.level).to_lowercase()));
    assert_eq!(rows.collect::<Vec<_>>(), rules.collect::<Vec<_>>());
}
