//! `--stage-to-scratch`, when all goes well.

use crate::cluster::Cluster;
use crate::slow::{Slow, wait_for_copies};

const HELPERS: &str = "Prolog=/usr/libexec/sstage/prolog\nEpilog=/usr/libexec/sstage/epilog";

fn cluster_with_data() -> Cluster {
    let cluster = Cluster::start();
    add_data(&cluster);
    cluster
}

fn add_data(cluster: &Cluster) {
    cluster.alice().run("mkdir -p a/sub b; echo in-a >a/sub/file; echo in-b >b/file").ok();
}

fn two_nodes_stage_and_free(cluster: &Cluster) {
    add_data(cluster);
    let script = "#SBATCH --nodes=2
        #SBATCH --stage-to-scratch=a
        srun bash -c 'echo $(hostname) $(cat $SSTAGE_DIR/a/sub/file)'
        srun true; srun bash -c 'echo step $SLURM_STEP_ID'";
    let job = cluster.alice().sbatch("", script).wait().completed().says("n1 in-a").says("n2 in-a");
    assert_eq!(job.output.matches("sstage: staged 1 file, 5 B in ").count(), 1, "{job}");
    // One barrier, then the script's three steps.
    job.says("step 3");
    cluster
        .alice()
        .run("srun -N2 --stage-to-scratch=b bash -c 'cat $SSTAGE_DIR/b/file'")
        .ok()
        .stdout_is("in-b\nin-b");
    cluster.assert_clean();
}

#[test]
fn a_job_on_two_nodes_reads_its_data_from_scratch() {
    let cluster = Cluster::start();
    two_nodes_stage_and_free(&cluster);
    cluster.logs("n2", "job=1 uid=2001 node=n2: staged 1 file");
    for client in ["sbatch", "salloc", "srun"] {
        cluster.alice().run(&format!("{client} --help")).ok().says("--stage-to-scratch=SRC");
    }
}

#[test]
fn it_works_with_prologs_at_allocation() {
    two_nodes_stage_and_free(&Cluster::builder().slurm_conf("PrologFlags=Alloc").start());
}

#[test]
fn it_works_with_an_extern_step() {
    two_nodes_stage_and_free(&Cluster::builder().slurm_conf("PrologFlags=Contain").start());
}

#[test]
fn it_works_with_the_helpers_listed_as_prolog_and_epilog_too() {
    let cluster = Cluster::builder().slurm_conf(HELPERS).start();
    two_nodes_stage_and_free(&cluster);
    cluster.logs("n1", "job=1 uid=2001 node=n1: staged");
    assert_eq!(cluster.syslog("n1").matches("job=1 uid=2001 node=n1: staged").count(), 1);
}

#[test]
fn the_helpers_alone_serve_where_slurm_skips_the_plugins_prolog() {
    // RunInJob came in 24.05. Before it, the helpers are at least run beside an extern step.
    let flags = "case $(sinfo -V) in *' 2'[23].*) flag=Contain ;; *) flag=RunInJob ;; esac
        echo PrologFlags=$flag >>/etc/slurm/slurm.conf";
    two_nodes_stage_and_free(&Cluster::builder().slurm_conf(HELPERS).setup(flags).start());
}

#[test]
fn a_job_that_asks_for_nothing_gets_a_private_scratch_and_tmpdir() {
    let cluster = Cluster::start();
    let show = r#"bash -c 'echo $SSTAGE_DIR $SLURM_TMPDIR $TMPDIR; stat -c "%U %a" $SSTAGE_DIR; touch $TMPDIR/x'"#;
    let ran = cluster.alice().run(&format!("srun {show}")).ok().never_says("sstage");
    ran.stdout_is("/scratch/1 /scratch/1 /scratch/1/.tmp\nalice 700");
    cluster
        .alice()
        .run(&format!("TMPDIR=/pfs/alice srun {show}"))
        .ok()
        .says("/scratch/2 /pfs/alice");
    cluster.assert_clean();
}

#[test]
fn sources_add_up_and_land_where_they_are_told() {
    let cluster = cluster_with_data();
    cluster
        .alice()
        .run("mkdir alice; touch alice/x a/skip.log 'c,d'; tar cf b.tar b; mkdir 'r[1]'; touch 'r[1]/y'; chmod -R a-w a")
        .ok();
    let script = r"#SBATCH --stage-to-scratch=a/,b:deep/%j-%x
        #SBATCH --stage-exclude=*.log
        cd $SSTAGE_DIR; find . -type f | sort | xargs; stat -c %a a";
    let options =
        r"-J fit --stage-to-scratch='a,./%u:%N,c\,d' --stage-to-scratch='*.tar::extract,r[1]:run'";
    let job = cluster.alice().sbatch(options, script).wait().completed();
    job.says("./a/sub/file ./b/file ./c,d ./deep/1-fit/file ./n1/x ./run/y\n555");
    cluster.assert_clean();
}

#[test]
fn a_later_step_may_ask_for_more_and_nothing_is_copied_twice() {
    let cluster = cluster_with_data();
    let script = "echo changed >$SSTAGE_DIR/a/sub/file
        srun --stage-to-scratch=a,b cat $SSTAGE_DIR/a/sub/file
        cat $SSTAGE_DIR/b/file
        srun --stage-to-scratch=b:a true || echo refused";
    let job = cluster.alice().sbatch("--stage-to-scratch=a", script).wait().completed();
    job.says("changed\n").says("in-b").says("collide").says("refused");
    cluster.assert_clean();
}

#[test]
fn salloc_stages_for_its_steps_behind_one_barrier() {
    let cluster = cluster_with_data();
    let step = r"srun bash -c 'echo step \$SLURM_STEP_ID \$(cat \$SSTAGE_DIR/a/sub/file)'";
    let ran = cluster
        .alice()
        .run(&format!(r#"salloc -N2 --stage-to-scratch=a bash -c "{step}; {step}""#));
    ran.ok().stdout_is("step 0 in-a\nstep 0 in-a\nstep 2 in-a\nstep 2 in-a");
    cluster.assert_clean();
}

#[test]
fn a_step_from_outside_the_job_waits_for_its_data_too() {
    let cluster = Cluster::start();
    let slow = Slow::gated(&cluster);
    let _allocation = cluster.alice().sbatch("-w n1 --stage-to-scratch=/slow/set", "sleep 999");
    wait_for_copies(&cluster, "n1", "copying", 1);
    let step = cluster.alice().spawn("srun --jobid=1 --overlap cat /scratch/1/set/gate");
    step.wait_for("sstage: staging");
    slow.release();
    step.wait().ok().stdout_is("last");

    // Nothing tells this srun how many nodes the job has, so it asks which are its own.
    let both = cluster.alice().sbatch("-N2 -J fit", "echo up; sleep 999");
    both.wait_for("up");
    let step = "srun --jobid=2 --overlap -N2 --stage-to-scratch=data/set/a cat /scratch/2/a";
    cluster.alice().run(step).ok().stdout_is("first\nfirst");
    cluster
        .alice()
        .run("srun -N2 -J solo --stage-to-scratch=data:%x bash -c 'ls $SSTAGE_DIR'")
        .ok()
        .stdout_is("solo\nsolo");
}

#[test]
fn each_array_task_stages_its_own_shard_on_all_its_nodes() {
    let cluster = Cluster::start();
    cluster.alice().run("echo zero >shard00; echo one >shard01").ok();
    let options = "-N2 --array=0-1 --output=out-%a --stage-to-scratch=shard%2a:of-%A";
    cluster.alice().sbatch(options, "srun cat $SSTAGE_DIR/of-$SLURM_ARRAY_JOB_ID");
    cluster.assert_clean();
    cluster.alice().run("grep -hv ^sstage out-0 out-1").stdout_is("zero\nzero\none\none");
}

#[test]
fn a_requeued_job_gets_a_fresh_copy() {
    let cluster = cluster_with_data();
    let script = "echo run ${SLURM_RESTART_COUNT:-0}: $(ls $SSTAGE_DIR) $(cat $SSTAGE_DIR/b/file)
        touch $SSTAGE_DIR/old; test -n \"$SLURM_RESTART_COUNT\" || sleep 999";
    let job = cluster.alice().sbatch("--open-mode=append --stage-to-scratch=b", script);
    job.wait_for("run 0: b in-b");
    cluster.alice().run("echo newer >b/file").ok();
    job.requeue().wait().completed().says("run 1: b newer");
    cluster.assert_clean();
}

#[test]
fn the_request_travels_with_an_empty_environment() {
    let cluster = cluster_with_data();
    let script = r"/usr/bin/srun /bin/cat $SSTAGE_DIR/b/file";
    cluster
        .alice()
        .sbatch("-N2 --export=NIL --stage-to-scratch=b", script)
        .wait()
        .completed()
        .says("in-b\nin-b");
    let srun = "srun --export=NONE --stage-to-scratch=b /bin/sh -c '/bin/cat $SSTAGE_DIR/b/file'";
    cluster.alice().run(srun).ok().stdout_is("in-b");
}

#[test]
fn a_nested_sbatch_inherits_nothing() {
    let cluster = cluster_with_data();
    let script = r#"sbatch --wrap 'echo "inner [$(ls $SSTAGE_DIR)] $TMPDIR"'"#;
    cluster.alice().sbatch("--stage-to-scratch=a", script).wait().completed();
    cluster.alice().job(2).wait().completed().says("inner [] /scratch/2/.tmp");
}

const SHOW: &str = "bash -c 'echo $(hostname): $(ls $SSTAGE_DIR).'";

#[test]
fn components_of_a_heterogeneous_job_add_to_the_first() {
    let cluster = Cluster::builder().slurm_conf("PrologFlags=Alloc").start();
    add_data(&cluster);
    let options = "-w n1 --stage-to-scratch=a : -w n2 --stage-to-scratch=b";
    cluster.alice().run(&format!("srun {options} {SHOW}")).ok().says("n1: a.").says("n2: a b.");
    let wait_for_b = "srun --het-group=1 bash -c 'cat $SSTAGE_DIR/b/file'";
    let job =
        cluster.alice().sbatch(options, &format!("{wait_for_b}; srun --het-group=0,1 {SHOW}"));
    job.wait().completed().says("in-b").says("n1: a.").says("n2: a b.");
    cluster.assert_clean();
}

#[test]
fn without_prologs_at_allocation_a_heterogeneous_batch_job_stages_by_its_first_component() {
    let cluster = cluster_with_data();
    let job = cluster
        .alice()
        .sbatch("-w n1 --stage-to-scratch=a : -w n2", &format!("srun --het-group=0,1 {SHOW}"));
    job.wait().completed().says("n1: a.").says("n2: a.");
    cluster
        .alice()
        .try_sbatch("-w n1 : -w n2 --stage-to-scratch=b", "true")
        .exits(1)
        .says("PrologFlags=Alloc");
    cluster.assert_clean();
}

#[test]
fn the_script_waits_for_the_slowest_node_and_shows_progress() {
    let cluster = Cluster::start();
    let slow = Slow::mount(&cluster, "mkdir n1 n2; echo 1 >n1/file; echo 2 >n2/gate", "");
    slow.fault(crate::slow::HOLD_GATE);
    let job = cluster.alice().sbatch("-N2 --stage-to-scratch=/slow/%N:set", "echo started");
    wait_for_copies(&cluster, "n1", "ready", 1);
    wait_for_copies(&cluster, "n2", "copying", 1);
    cluster
        .alice()
        .on("n2")
        .run("sstage status; ls /scratch/1")
        .ok()
        .says("/slow/n2: staging: 0 files")
        .never_says("set");
    cluster.user("bob").on("n2").run("sstage status").ok().never_says("/slow");

    let other = cluster.alice().spawn("srun -w n2 --stage-to-scratch=/slow/n2 true");
    other.wait_for("sstage: staging: 0 files, 0 B of 1 file, 2 B (0%)");
    assert!(!job.output().contains("started"));
    slow.release();
    job.wait().completed().says("started");
    other.wait().ok();
    cluster.assert_clean();
}

#[test]
fn the_prolog_starts_the_copy_with_the_users_groups() {
    let cluster = Cluster::builder().slurm_conf("PrologFlags=Alloc").start();
    cluster.root().run("install -d -g data -m 750 /common/team; install -g data -m 640 /etc/hosts /common/team/file").ok();
    let _allocation =
        cluster.alice().spawn("salloc -w n2 --stage-to-scratch=/common/team sleep 999");
    cluster.node("n2").eventually("stat -c %U /scratch/1/team/file").stdout_is("alice");
}

#[test]
fn a_terminal_gets_a_bar_that_is_erased_for_the_summary() {
    let cluster = Cluster::start();
    let slow = Slow::gated(&cluster);
    let srun = cluster
        .alice()
        .spawn("sleep 999 | script -qec 'srun --pty --stage-to-scratch=/slow/set true' /dev/null");
    srun.wait_for("[##########          ] staging: 1 file, 6 B of 2 files, 11 B");
    slow.release();
    srun.wait_for("\r\x1b[Ksstage: staged 2 files");
}

#[test]
fn an_optional_source_may_be_missing() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("mkdir data; echo here >data/file").ok();
    let entries = "none::optional,'data/*.tar:shards:extract+optional',data::optional,no.sqsh::mount+optional";
    let job = alice
        .sbatch(&format!("-N2 --stage-to-scratch={entries}"), "srun bash -c 'cat $SSTAGE_DIR/*/*'");
    job.wait()
        .completed()
        .says("there is no /pfs/alice/none, which is optional")
        .says("here\nhere");
    alice
        .run("chmod 0 data; srun --stage-to-scratch=data::optional true")
        .fails()
        .says("Permission denied");
    cluster.assert_clean();
}

#[test]
fn a_step_that_names_a_source_again_is_told_that_it_is_staged_already() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("echo old >file").ok();
    let stage = "srun --stage-to-scratch=file true";
    let told = "already staged for this job, and not read again: /pfs/alice/file";
    for nodes in [1, 2] {
        let steps = format!("{stage}; srun true; echo between >&2; {stage}");
        let said = alice.run(&format!("salloc -N{nodes} sh -ec '{steps}' 2>&1")).ok().stdout;
        let (first, second) = said.split_once("between").unwrap();
        assert!(!first.contains(told) && second.matches(told).count() == 1, "{said}");
    }
    alice
        .run(&format!("salloc --stage-to-scratch=file sh -c 'srun true; {stage}'"))
        .ok()
        .says(told);
}
