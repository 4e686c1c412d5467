//! Checkpoints are pruned when a job ends, by the controller's epilog as the job's owner.

use crate::cluster::{Builder, Cluster};

pub const RULE: &str = "install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage";

pub fn controller() -> Builder {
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
    job.wait_for(&format!("pruned 2 saves (5.9 KiB) under {run}: checkpoint-1, checkpoint-2;"));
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
    let job = cluster.alice().sbatch("--prune-checkpoints=v/run:1", "true");
    job.wait().completed();
    cluster.logs("ctl", "sudoers rule for slurm");
    holds(&cluster, "v/run", "1 2");
    assert_eq!(job.output(), "");

    let job = cluster.alice().sbatch("--hold --prune-checkpoints=v/run:1", "true");
    cluster
        .root()
        .run(&format!("{RULE}; mv /pfs/alice/{{v,away}}; scontrol release {}", job.id))
        .ok();
    cluster.logs("ctl", "its volume is mounted here");
    job.wait_for("error: cannot open /pfs/alice/v/run");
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
    job.wait_for("sstage: the job was requeued");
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

#[test]
fn the_jobs_log_says_why_nothing_was_pruned() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    let cases = [
        ("few", "hf few 1", "kept 1 save: 1 as the newest"),
        ("empty", "mkdir empty", "holds no saves of yours that sstage knows"),
        (
            "ranked",
            "put ranked/epoch={1,2}.ckpt",
            "sstage prune /pfs/alice/ranked --keep 1 --ranked",
        ),
        ("bad/run", "hf bad/run 1 2; touch bad/run/latest", "bad/run/latest is empty"),
        ("cut", "put cut/checkpoint-{1,2}/training_args.bin", "2 not known to be whole"),
    ];
    for (dir, script, why) in cases {
        let job = alice.sbatch(&format!("--prune-checkpoints={dir}:1"), &saving(script));
        job.wait_for(&format!("pruned nothing under /pfs/alice/{dir}")).wait_for(why);
    }
}

#[test]
fn many_directories_take_few_lines_and_a_job_without_a_log_gets_one_only_for_problems() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    alice.run(&saving("for run in {1..9}; do hf all/$run 1 2; done; hf quiet 1 2")).ok();
    let dirs: Vec<_> = (1..=9).map(|run| format!("all/{run}:1")).collect();
    let options = format!("-J big -o %x-%N.log --prune-checkpoints={},typo", dirs.join(","));
    alice.sbatch(&format!("-w n2 {options}"), "true");
    let log = alice.eventually("grep -B99 'more DIRs' big-n2.log");
    assert!(log.stdout.lines().count() < 10, "{}", log.stdout);
    log.says("cannot open /pfs/alice/typo").says("pruned 7 saves (20.5 KiB) under 7 more DIRs");

    alice.run("srun --prune-checkpoints=quiet:1 true 2>/dev/null").ok();
    alice.eventually("test ! -e quiet/checkpoint-1");
    settle(&cluster);
    alice.run("ls slurm-*.out").fails();
    alice.sbatch("-o /dev/null --prune-checkpoints=typo", "true");
    alice.eventually("grep 'cannot open /pfs/alice/typo' slurm-*.out");
}

#[test]
fn the_option_that_the_log_suggests_prunes_the_next_job() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    let script =
        saving("put run-$SLURM_JOB_ID/{model_{1,2,3}.pt,step_{1,2}/model.pt,ckpt_{1,2}.pt}");
    let first = alice.sbatch("--prune-checkpoints=run-%j:1", &script);
    let output = first.wait_for("if they are").output();
    alice
        .run(&format!("ls run-{} | xargs", first.id))
        .stdout_is("ckpt_2.pt model_1.pt model_2.pt model_3.pt step_1 step_2");
    let (_, option) = output.trim().rsplit_once("if they are, use ").unwrap();
    let pasted =
        [alice.sbatch(option, &script), alice.sbatch("", &format!("#SBATCH {option}\n{script}"))];
    for job in pasted {
        job.wait_for("pruned 4 saves");
        alice.run(&format!("ls run-{} | xargs", job.id)).stdout_is("ckpt_2.pt model_3.pt step_2");
    }
}

const NO_NOTES_LEFT: &str = "! ls /var/tmp/sstage-prune-2001 | grep -e after -e json";

#[test]
fn a_run_is_pruned_once_the_last_job_that_names_it_has_ended() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    let train = alice.sbatch("--hold --prune-checkpoints=run:1", &saving("hf run 1 2 3"));
    let jobs =
        ["ls run", &saving("hf run 4 5"), "ls run"].map(|script| alice.sbatch("--hold", script));
    let release = |id: u32| alice.run(&format!("scontrol release {id}")).ok();
    release(train.id);
    train.wait_for("2 in a run that a live job names").wait_for("once that job has ended");
    for (index, left) in [(2, "1 2 3"), (0, "1 2 3"), (1, "3 4 5")] {
        release(jobs[index].id);
        jobs[index].wait().completed().never_says("sstage");
        holds(&cluster, "run", left);
    }
    train.wait_for(&format!("job {} has ended\nsstage: pruned 2 saves", jobs[1].id));
    alice.run(NO_NOTES_LEFT).ok();
}

#[test]
fn evaluations_that_end_at_once_are_not_missed() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    for run in 0..8 {
        let options = format!("--prune-checkpoints=run{run}:1");
        let train = alice.sbatch(&options, &saving(&format!("CLOCK=clock{run} hf run{run} 1 2")));
        alice.sbatch(&format!("-d afterok:{}", train.id), &format!("ls run{run}; sleep 0.{run}"));
    }
    dwindles(&cluster, "squeue -h", 16);
    (0..8).for_each(|run| holds(&cluster, &format!("run{run}"), "2"));
    alice.run(NO_NOTES_LEFT).ok();
}

#[test]
fn a_later_jobs_own_keep_replaces_the_prune_that_waited_for_it() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    let later = alice.sbatch("--hold --prune-checkpoints=all/run:3", "ls all/run");
    alice.sbatch("--prune-checkpoints=all:1", &saving("hf all/run 1 2 3 4")).wait_for("has ended");
    alice.run(&format!("scontrol release {}", later.id)).ok();
    later.wait().completed();
    holds(&cluster, "all/run", "2 3 4");
    alice.run(NO_NOTES_LEFT).ok();
}

#[test]
fn a_job_that_never_ran_or_is_another_users_is_noticed_by_the_next_job_or_the_timer() {
    let cluster = controller().setup(RULE).start();
    let alice = cluster.alice();
    alice.run(&saving("hf all/own 1 2; hf all/shared 1 2")).ok();
    let pending = alice.sbatch("--hold", "ls all/own");
    let bobs = cluster.user("bob").sbatch("--comment=/pfs/alice/all/shared", "sleep 999");
    let train = alice.sbatch("--prune-checkpoints=all:1", "true");
    train.wait_for("once that job has ended");
    settle(&cluster);
    pending.cancel();
    alice.sbatch("", "true").wait().completed();
    holds(&cluster, "all/own", "2");
    holds(&cluster, "all/shared", "1 2");

    // Other jobs' ends do not ask again so soon.
    bobs.cancel().wait();
    alice.sbatch("", "true").wait().completed();
    holds(&cluster, "all/shared", "1 2");
    cluster.root().run("sstage prune --policy").ok().says("moved 1 save");
    holds(&cluster, "all/shared", "2");
    train.wait_for(&format!("job {} has ended", bobs.id));
    alice.run(NO_NOTES_LEFT).ok();
}
