//! Settings of Slurm's that change where hooks run, and what they can see.

use super::{DETACHED, machine, runs_the_main_job};
use crate::slow::{Slow, wait_for_copies};

#[test]
fn under_run_in_job_the_helpers_work_from_prolog_and_epilog() {
    let cluster = machine()
        .slurm_conf("PrologFlags=Contain,RunInJob")
        .slurm_conf("Prolog=/usr/libexec/sstage/prolog\nEpilog=/usr/libexec/sstage/epilog")
        .start();
    cluster.root().run("sstage doctor").ok();
    runs_the_main_job(&cluster);
    // slowfs reads her home as root, whom the server takes for nobody.
    cluster.alice().run("chmod 755 .").ok();
    let _slow = Slow::gated(&cluster);
    let job = cluster.alice().sbatch("--stage-to-scratch=/slow/set", "echo started");
    wait_for_copies(&cluster, "n1", "copying", 1);
    cluster.root().run(DETACHED).says("alice /sstage.slice/").never_says("slurm");
    job.cancel().wait().is("CANCELLED").never_says("started");
    cluster.assert_clean();
}

#[test]
fn under_job_container_tasks_see_their_data_and_a_private_tmp() {
    let cluster = machine()
        .slurm_conf("JobContainerType=job_container/tmpfs")
        .setup(
            "printf 'AutoBasePath=true\nBasePath=/var/containers\n' >/etc/slurm/job_container.conf",
        )
        .start();
    cluster.root().run("sstage doctor; touch /tmp/of-the-node").ok();
    runs_the_main_job(&cluster);
    let step = "srun --stage-to-scratch=set:late:cache sh -c 'diff -r set $SSTAGE_DIR/late'";
    let job = cluster.alice().sbatch("", &format!("test ! -e /tmp/of-the-node; {step}; {step}"));
    job.wait().completed();

    let alice = cluster.alice();
    alice.run("sstage pack set set.sqsh").ok();
    let script = "diff -r set $SSTAGE_DIR/image; until test $(stat -f -c %T $SSTAGE_DIR/set) = xfs; do diff -r set $SSTAGE_DIR/set; done
        srun sh -c 'diff -r set $SSTAGE_DIR/image; stat -f -c %T $SSTAGE_DIR/set'";
    let job = alice.sbatch("--stage-to-scratch=set::background,set.sqsh:image:mount", script);
    job.wait().completed().says("xfs").never_says("warning");
    cluster.assert_clean();
}

/// Only the controller has Slurm's files. The node and the commands get them through slurmd.
const CONFIGLESS: &str = r#"
    mkdir /etc/controller
    mv /etc/slurm/{slurm,cgroup}.conf /etc/controller
    rm -r /etc/slurm/plugstack.conf*
    cp /usr/share/sstage/plugstack.conf /etc/controller
    sed -i /PlugStackConfig/d /etc/controller/slurm.conf
    echo SLURM_CONF=/etc/controller/slurm.conf >/etc/default/slurmctld
    echo 'SLURMD_OPTIONS=--conf-server 127.0.0.1' >/etc/default/slurmd
    sed -i /ConditionPathExists/d /usr/lib/systemd/system/slurm{,ctl}d.service
    systemctl daemon-reload
    systemctl start slurmctld
"#;

#[test]
fn a_configless_node_stages_and_obeys_slurms_epilog_timeout() {
    let cluster = machine()
        .slurm_conf("SlurmctldParameters=enable_configless\nPrologEpilogTimeout=60")
        .setup(CONFIGLESS)
        .start();
    let (alice, root) = (cluster.alice(), cluster.root());
    root.run("sstage doctor").fails().says("is registered").says("PrologEpilogTimeout=60");
    runs_the_main_job(&cluster);

    cluster.configure(super::SLOW_PFS);
    let job = alice.sbatch("--stage-out=out:late", "head -c 90M /dev/urandom >$SSTAGE_DIR/out");
    job.wait().completed().says("took longer than stage_out_timeout");
    cluster.assert_no_drain();
}
