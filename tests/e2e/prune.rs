//! Checkpoints are pruned when a job ends, by the controller's epilog as the job's owner.

use crate::cluster::{Builder, Cluster};

const RULE: &str = "install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage";

fn controller() -> Builder {
    Cluster::builder().slurm_conf("EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld").setup(
        "cp /lab/tests/prune/saves.sh /etc/saves.sh; echo 'CLOCK=$HOME/clock' >>/etc/saves.sh",
    )
}

/// Runs `script` with the functions of tests/prune/saves.sh.
fn saving(script: &str) -> String {
    format!(". /etc/saves.sh; {script}")
}

const EPILOGS: &str = "find /proc/[0-9]*/exe -lname '*/epilog-slurmctld' 2>/dev/null";

/// Waits in stages until `listing` prints nothing, so that only a lack of progress fails.
#[track_caller]
fn dwindles(cluster: &Cluster, listing: &str, from: u32) {
    for left in (0..from).step_by(20).rev() {
        cluster.root().eventually(&format!("test $({listing} | wc -l) -le {left}"));
    }
}

/// Waits until no job is completing and every detached epilog has ended.
fn settle(cluster: &Cluster) {
    cluster.root().eventually(&format!("{{ squeue -h -t CG; {EPILOGS}; }} | (! grep .)"));
}

#[track_caller]
fn holds(cluster: &Cluster, run: &str, steps: &str) {
    settle(cluster);
    cluster.alice().run(&format!("ls -v {run} | cut -d- -f2 | xargs")).stdout_is(steps);
}

fn prunes_as_the_owner_with_her_groups(cluster: &Cluster) {
    cluster.root().run("install -d -g data -m 770 /pfs/team").ok();
    let job = cluster.alice().sbatch(
        "-J big --prune-checkpoints=/pfs/team/%x-%j:2",
        &saving("hf /pfs/team/big-$SLURM_JOB_ID 1 2 3 10"),
    );
    let id = job.wait().completed().id;
    let run = format!("/pfs/team/big-{id}");
    holds(cluster, &run, "3 10");
    cluster.logs("ctl",
        &format!(
            "job={id} uid=2001 node=ctl: trashed owner=alice bytes=3000 path={run}/checkpoint-1 reason=older"
        ),
    );
    cluster.alice().run("stat -c %U /pfs/team/.sstage.trash-*").stdout_is("alice");
    cluster.alice().on("n1").run(&format!("sstage restore {run} checkpoint-2")).ok();
    holds(cluster, &run, "2 3 10");

    cluster.user("bob").run(&saving("umask 0; hf run 1 2")).ok();
    cluster.alice().sbatch("--prune-checkpoints=/pfs/bob/run:1", "true").wait();
    holds(cluster, "/pfs/bob/run", "1 2");
    let job =
        cluster.root().sbatch("-D /pfs --prune-checkpoints=/pfs/root:1", &saving("hf root 1 2"));
    job.wait().completed();
    holds(cluster, "/pfs/root", "1 2");
    cluster.logs("ctl", "never as root");
    cluster.assert_clean();
}

#[test]
fn a_jobs_end_prunes_through_sudo() {
    let cluster = controller().setup(RULE).start();
    prunes_as_the_owner_with_her_groups(&cluster);
    let helper = "/usr/libexec/sstage/epilog-slurmctld";
    for refused in [format!("-u root {helper} as-owner"), format!("-u alice {helper}")] {
        cluster.user("slurm").run(&format!("sudo -n {refused}")).fails().says("sudo:");
    }
}

#[test]
fn a_controller_that_is_root_needs_no_rule() {
    prunes_as_the_owner_with_her_groups(&controller().slurm_conf("SlurmUser=root").start());
}

#[test]
fn without_the_rule_or_the_volume_the_log_says_why_and_nothing_goes() {
    let cluster = controller().start();
    cluster.alice().run(&saving("hf v/run 1 2")).ok();
    cluster.alice().sbatch("--prune-checkpoints=v/run:1", "true").wait().completed();
    cluster.logs("ctl", "sudoers rule for slurm");
    holds(&cluster, "v/run", "1 2");

    let job = cluster.alice().sbatch("--hold --prune-checkpoints=v/run:1", "true");
    cluster
        .root()
        .run(&format!("{RULE}; mv /pfs/alice/{{v,away}}; scontrol release {}", job.id))
        .ok();
    cluster.logs("ctl", "its volume is mounted here");
    holds(&cluster, "away/run", "1 2");
}

#[test]
fn a_run_stays_while_another_job_names_it() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    alice.run(&saving("for run in script argument output dir free; do hf all/$run 1 2; done")).ok();
    alice.sbatch("--hold", "NAME=script\necho --resume \"$HOME/all/$NAME/checkpoint-1\"");
    alice.run("printf '#!/bin/sh\n' >job.sh; sbatch --hold job.sh all/argument").ok();
    alice.sbatch("--hold -o all/output/%j.log", "true");
    cluster
        .user("bob")
        .sbatch("-D /pfs/alice/all/dir -o /dev/null", "sleep 999")
        .wait_until_running();
    let shows_arguments = alice.run("scontrol show job").stdout.contains("all/argument");
    assert!(shows_arguments || cluster.slurm_release() >= (23, 2));

    alice.sbatch("--prune-checkpoints=all:1", "true").wait().completed();
    for run in ["script", "output", "dir"] {
        holds(&cluster, &format!("all/{run}"), "1 2");
    }
    holds(&cluster, "all/argument", if shows_arguments { "1 2" } else { "2" });
    holds(&cluster, "all/free", "2");
    cluster.logs("ctl", "names this run");
}

#[test]
fn overlapping_entries_keep_the_most_and_each_nodes_directory_is_pruned() {
    let cluster = controller().setup(RULE).start();
    let options = "-N2 --prune-checkpoints=all:1,all/dear:2,all/dear:3,%N:1";
    let script = saving("for run in all/plain all/dear n1 n2; do hf $run 1 2 3 4; done");
    cluster.alice().sbatch(options, &script).wait().completed();
    for (run, left) in [("all/plain", "4"), ("all/dear", "2 3 4"), ("n1", "4"), ("n2", "4")] {
        holds(&cluster, run, left);
    }
}

#[test]
fn a_requeued_job_keeps_its_saves_until_it_ends() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    let script = saving("test -d run || { hf run 1 2 3; echo saved; sleep 999; }");
    let job = alice.sbatch("--prune-checkpoints=run:1", &script);
    job.wait_for("saved");
    alice.run(&format!("scontrol requeue {}", job.id)).ok();
    cluster.logs("ctl", "was requeued");
    holds(&cluster, "run", "1 2 3");
    job.start_again().wait().completed();
    holds(&cluster, "run", "3");
}

#[test]
fn pruning_waits_for_the_nodes_epilogs_and_counts_what_stage_out_brought() {
    let gate = r"printf '#!/bin/sh\nuntil test -e /pfs/go; do /bin/sleep 0.1; done\n' >/etc/gate";
    let cluster = (controller().setup(RULE).setup(gate).setup("chmod +x /etc/gate"))
        .slurm_conf("Epilog=/etc/gate")
        .start();
    cluster.alice().run(&saving("hf run 1 2 3")).ok();
    let options = "--stage-out=out:run --prune-checkpoints=run:2";
    let job = cluster.alice().sbatch(options, &saving("hf $SSTAGE_DIR/out 4"));
    cluster.alice().eventually("test -f run/checkpoint-4/trainer_state.json; sleep 2");
    assert_eq!(job.state(), "COMPLETING");
    cluster.alice().run("test -d run/checkpoint-1; touch /pfs/go").ok();
    job.wait().completed();
    holds(&cluster, "run", "3 4");
}

#[test]
fn two_hundred_array_tasks_start_and_end_together() {
    let nodes = "NodeName=n[1-2] NodeHostname=n[1-2] NodeAddr=127.0.0.1,127.0.0.1 Port=[7001-7002] CPUs=100";
    let cluster = controller().setup(RULE).slurm_conf(nodes).start();
    let alice = cluster.alice();
    alice.run(&saving("hf shared 1 2 3 4; hf seed 1 2; mkdir own; touch gate")).ok();
    let gate = alice.spawn("exec flock gate sh -c 'echo shut; sleep infinity'");
    gate.wait_for("shut");
    let script = "#SBATCH --prune-checkpoints=shared:2,own/%a:1
        cp -a seed own/$SLURM_ARRAY_TASK_ID; flock -s gate true";
    alice.sbatch("--array=1-200 -o /dev/null", script);
    for started in (20..=200).step_by(20) {
        alice.eventually(&format!("test $(ls own | wc -l) -ge {started}"));
    }
    gate.signal("KILL");
    dwindles(&cluster, "squeue -h --array", 200);
    // Each job has one epilog on either side of sudo.
    dwindles(&cluster, EPILOGS, 400);
    cluster.wait_idle();
    holds(&cluster, "shared", "3 4");
    alice
        .run("ls -d own/*/* | grep -c -v -x 'own/.*/checkpoint-2' || ls -d own/*/* | wc -l")
        .stdout_is("0\n200");
    alice.run("sstage restore shared | wc -l; sstage restore own | wc -l").stdout_is("2\n200");
    cluster.assert_clean();
}

#[test]
fn a_policy_runs_at_a_jobs_end_for_that_owner_once_in_its_interval() {
    let policy = "[[prune.policy]]\nroot = '/pfs'\nkeep = 1\ninterval = '1d'";
    let cluster = controller().setup(RULE).config(policy).start();
    cluster.user("bob").run(&saving("umask 0; hf run 1 2")).ok();
    cluster.alice().run(&saving("hf run 1 2")).ok();
    cluster.alice().sbatch("", "true").wait().completed();
    holds(&cluster, "run", "2");
    cluster.alice().sbatch("", &saving("hf run 3")).wait().completed();
    holds(&cluster, "run", "2 3");
    holds(&cluster, "/pfs/bob/run", "1 2");

    cluster
        .root()
        .run("$(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/sstage-prune.service)")
        .ok();
    holds(&cluster, "run", "3");
    holds(&cluster, "/pfs/bob/run", "2");
    cluster.logs("ctl", "trashed owner=bob");
}

#[test]
fn a_forged_request_is_logged_and_removes_nothing() {
    let cluster = controller().setup(RULE).start();
    cluster.alice().run(&saving("hf run 1 2")).ok();
    let job = "SLURM_JOB_ID=9 SLURM_JOB_UID=2001 SLURM_JOB_GID=2001";
    for (entry, why) in [
        (r#""dir":"/pfs/alice/run","keep":0"#, "request is damaged"),
        (r#""dir":"pfs/alice/run","keep":1"#, "not an absolute path"),
    ] {
        let request = format!(r#"SPANK_SSTAGE_REQUEST='{{"version":1,"prune":[{{{entry}}}]}}'"#);
        cluster
            .user("slurm")
            .run(&format!("{job} {request} /usr/libexec/sstage/epilog-slurmctld"))
            .ok();
        cluster.logs("ctl", why);
    }
    holds(&cluster, "run", "1 2");
}

#[test]
fn a_policy_runs_once_in_its_interval_though_another_user_took_the_name_of_the_notes() {
    let policy = "[[prune.policy]]\nroot = '/pfs'\nkeep = 1\ninterval = '1d'";
    let cluster = controller().setup(RULE).config(policy).start();
    cluster.user("bob").run("mkdir /var/tmp/sstage-prune-2001").ok();
    cluster.alice().run(&saving("hf run 1 2")).ok();
    cluster.alice().sbatch("", "true").wait().completed();
    holds(&cluster, "run", "2");
    cluster.user("bob").run("rmdir /var/tmp/sstage-prune-2001").ok();
    cluster.alice().sbatch("", &saving("hf run 3")).wait().completed();
    holds(&cluster, "run", "2 3");
}

#[test]
fn a_config_that_is_empty_for_a_moment_neither_expires_trash_nor_switches_pruning_on() {
    let gate = r"printf '#!/bin/sh\nwhile test -e /pfs/wait; do /bin/sleep 0.1; done\n' >/etc/gate";
    let cluster = (controller().setup(RULE).setup(gate).setup("chmod +x /etc/gate"))
        .slurm_conf("Epilog=/etc/gate")
        .config("prune.grace = '30d'")
        .start();
    let alice = cluster.alice();
    alice.run(&saving("hf run 1 2; sstage prune run --keep 1")).ok();
    let age = r#"sed -i "s/\"trashed\":[0-9]*/\"trashed\":$(date -d -2days +%s)/""#;
    alice.run(&format!("{age} .sstage.trash-*/*/record.json")).ok();
    for replacing in [": >/etc/slurm/sstage.toml", "rm /etc/slurm/sstage.toml"] {
        cluster.root().run(&format!("{replacing}; sstage prune --policy")).ok();
        alice.sbatch("--prune-checkpoints=run:1", "true").wait().completed();
        settle(&cluster);
        alice.run("sstage restore run").says("checkpoint-1");
    }

    let job = alice.sbatch("--prune-checkpoints=run:1", &saving("hf run 3; touch /pfs/wait"));
    cluster.root().eventually("ps -u alice | grep epilog");
    cluster.configure("enabled = false");
    alice.run("rm /pfs/wait").ok();
    job.wait().completed();
    holds(&cluster, "run", "2 3");
}

#[test]
fn a_live_job_in_a_hidden_partition_keeps_its_run() {
    let hidden = "PartitionName=main Nodes=ALL Default=YES Hidden=YES";
    let cluster = controller().setup(RULE).slurm_conf(hidden).start();
    let alice = cluster.alice();
    alice.run(&saving("hf all/named 1 2; hf all/free 1 2")).ok();
    alice.sbatch("--hold", "echo all/named");
    alice.sbatch("--prune-checkpoints=all:1", "true").wait().completed();
    holds(&cluster, "all/named", "1 2");
    holds(&cluster, "all/free", "2");
}
