//! Live jobs, as stand-ins for squeue and scontrol show them. The real ones are in tests/e2e.

use crate::site::{Site, says};

/// Runs `a` and `b`, and job 7 in `work_dir`, whose script is `script`.
fn with_job(state: &str, work_dir: &str, script: &str) -> Site {
    Site::with(&format!(
        r#"hf a 1 2; hf b 1 2; echo '{script}' >../script
        echo "7|{state}|0|7|N/A|1|train|{work_dir}|/job.sh|/out|/out|(null)|" >../queue"#
    ))
}

/// Lightning-AI/pytorch-lightning#18750
#[test]
fn the_run_that_a_job_resumes_from_stays() {
    let site = with_job("PENDING", "$SITE", "train --resume vol/a/checkpoint-1");
    says(&site.prunes(". --keep 1", "b/checkpoint-1"), "live job 7");
}

#[test]
fn a_job_names_a_run_through_a_link() {
    let site = with_job("SUSPENDED", "$SITE/link", "train");
    site.sh("ln -s vol/a ../link");
    site.prunes(". --keep 1", "b/checkpoint-1");
}

#[test]
fn arguments_count_where_only_scontrol_shows_them() {
    let site = with_job("RUNNING", "/", "train $1");
    site.sh(r#"printf 'JobId=7 JobName=x\n   SubmitLine=sbatch job.sh %s\n' "$PWD/b" >../jobs"#);
    site.prunes(". --keep 1", "a/checkpoint-1");
}

#[test]
fn an_ended_job_and_the_job_that_asks_hold_nothing() {
    with_job("TIMEOUT", "$PWD/a", "train").prunes("a --keep 1", "a/checkpoint-1");
    let site = with_job("RUNNING", "$PWD/a", "train");
    says(&site.sh("SLURM_JOB_ID=7 sstage prune a --keep 1"), "moved 1 save");
}

#[test]
fn a_failed_look_up_removes_nothing() {
    let site = with_job("RUNNING", "/", "train");
    for (damage, why) in [("rm ../script", "scontrol failed"), ("rm ../queue", "Unable to contact")]
    {
        says(&site.exits(1, &format!("{damage}; sstage prune . --keep 1")), why);
    }
    site.prunes(". --keep 1 --ignore-jobs", "{a,b}/checkpoint-1");
}

#[test]
fn another_users_jobs_share_one_allowance_and_keep_their_work_directories() {
    let site = Site::with(
        r#"for run in a b c; do hf $run 1 2; done
        job() { echo "$1|PENDING|$2|$1|N/A|1|x|$3|$4|/out|/out|(null)|" >>../queue; }
        job 7 5 / "A=$(printf %04000d 0); echo $(printf '$A%.0s' {1..9000})"
        job 8 5 "$PWD/b" "train $PWD/a"; job 9 6 / "train $PWD/c""#,
    );
    site.prunes(". --keep 1", "a/checkpoint-1");
}
