//! When staging cannot be done, the job fails with cause and fix, and the node stays in service.

use crate::cluster::Cluster;
use crate::slow::{Slow, wait_for_copies};

const SCRIPT: &str = "echo the script ran";

#[track_caller]
fn fails_with(cluster: &Cluster, options: &str, cause: &str) -> crate::cluster::Ended {
    let job = cluster.alice().sbatch(options, SCRIPT).wait().failed();
    job.says("sstage: error: node n").says(cause).says("\nhint: ").never_says("script ran")
}

#[test]
fn a_dest_that_escapes_or_collides_is_refused_at_submission() {
    let cluster = Cluster::start();
    for client in ["sbatch --wrap true", "salloc", "srun"] {
        for (value, cause) in [("/etc:../x", "holds `..`"), ("/etc:x,/usr:x", "collide")] {
            let command = if client.starts_with("sbatch") { "" } else { "true" };
            cluster
                .alice()
                .run(&format!("{client} --stage-to-scratch={value} {command}"))
                .exits(1)
                .says(cause)
                .says("hint: ");
        }
    }
    cluster.root().run("squeue -h -t all").stdout_is("");
    fails_with(
        &cluster,
        "-J ../../etc --output=log --stage-to-scratch=/etc/hosts:%x",
        "holds `..`",
    );
}

#[test]
fn a_source_that_vanishes_in_the_queue_fails_the_job() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir data").ok();
    let job = cluster.alice().sbatch("--hold --stage-to-scratch=data", SCRIPT);
    cluster.alice().run("rmdir data; scontrol release 1").ok();
    job.wait().failed().says("cannot read /pfs/alice/data: No such file").never_says("script ran");
    cluster.assert_clean();
}

#[test]
fn a_file_that_the_user_may_not_read_fails_the_job_and_a_later_step_may_retry() {
    let cluster = Cluster::start();
    cluster
        .root()
        .run("mkdir /common/set; touch /common/set/{a,secret}; chmod 600 /common/set/secret")
        .ok();
    fails_with(&cluster, "--stage-to-scratch=/common/set", "/common/set/secret: Permission denied");
    let script = "srun --stage-to-scratch=/common/set true || echo failed with [$(ls $SSTAGE_DIR)]
        until test -r /common/set/secret; do sleep 0.1; done
        srun --stage-to-scratch=/common/set ls $SSTAGE_DIR/set";
    let job = cluster.alice().sbatch("", script);
    job.wait_for("failed with []");
    cluster.root().run("chmod 644 /common/set/secret").ok();
    job.wait().completed().says("a\nsecret");
    cluster.assert_clean();
}

#[test]
fn too_little_room_on_one_node_fails_the_whole_job() {
    let cluster = Cluster::builder().scratch("n2", "16M", 256).start();
    cluster
        .alice()
        .run(
            "head -c 20M /dev/urandom >big; mkdir many; touch many/{1..400}; tar czf many.tgz many",
        )
        .ok();
    fails_with(
        &cluster,
        "-N2 --stage-to-scratch=big",
        "node n2: too little space in /scratch: needed 20.0 MiB, free 1",
    );
    fails_with(
        &cluster,
        "-N2 --stage-to-scratch=many",
        "node n2: too few inodes in /scratch: needed 401, free 2",
    );
    fails_with(&cluster, "-w n2 --stage-to-scratch=many.tgz::extract", "too few inodes");
    cluster.alice().run("mkdir zeros; for n in {1..10}; do head -c 1M /dev/zero >zeros/$n; done; tar czf fits.tgz zeros").ok();
    cluster.alice().sbatch("-w n2 --stage-to-scratch=fits.tgz::extract", "true").wait().completed();
    let srun = cluster.alice().run(&format!("srun -N2 --stage-to-scratch=big {SCRIPT}"));
    srun.exits(1).says("node n2: too little space").never_says("script ran");
    cluster.assert_clean();
}

#[test]
fn a_job_past_max_files_is_told_how_to_pack_them() {
    let cluster = Cluster::builder().config("[scratch]\nmax_files = 100").start();
    cluster.alice().run("mkdir many; touch many/{1..200}; tar czf many.tgz many").ok();
    for source in ["many", "many.tgz::extract"] {
        fails_with(&cluster, &format!("--stage-to-scratch={source}"), "more than 100 files")
            .says("sstage pack");
    }
    cluster.assert_clean();
}

#[test]
fn a_scratch_root_that_is_missing_or_shared_is_left_alone() {
    let cluster = Cluster::start();
    let _slow = Slow::mount(&cluster, "true", "");
    let on_volume = "/common\"\n[[volume]]\nkind = \"pfs\"\npath = \"/common";
    for (root, cause) in [
        ("/nowhere", "is missing"),
        ("/slow", "network file system"),
        (on_volume, "network file system"),
    ] {
        cluster.configure(&format!("[scratch]\nroot = \"{root}\""));
        fails_with(&cluster, "--stage-to-scratch=/etc/hosts", cause);
        cluster.alice().run("srun bash -c 'echo [$SSTAGE_DIR]'").ok().stdout_is("[]");
    }
    cluster.assert_clean();
    cluster.root().run("ls -A /common; test ! -e /nowhere").ok().stdout_is("");
}

#[test]
fn a_name_already_in_scratch_is_moved_aside_and_never_deleted() {
    let cluster = Cluster::start();
    cluster.node("n1").run("chmod 1777 /scratch").ok();
    cluster
        .user("bob")
        .on("n1")
        .run("ln -s /pfs/bob /scratch/1; mkdir /scratch/{2,.sstage}; touch /scratch/2/bobs")
        .ok();
    for _ in 0..2 {
        cluster
            .alice()
            .run("srun -w n1 bash -c 'stat -c %U:%F $SSTAGE_DIR; ls $SSTAGE_DIR'")
            .ok()
            .stdout_is("alice:directory");
    }
    cluster.wait_idle();
    cluster
        .node("n1")
        .run("ls /scratch/2.found-*; stat -c %U /scratch/.sstage /pfs/bob")
        .ok()
        .stdout_is("bobs\nroot\nbob");
}

#[test]
fn a_cancelled_job_never_runs_its_script() {
    let cluster = Cluster::start();
    let _slow = Slow::gated(&cluster);
    for nodes in ["-w n1", "-N2"] {
        let job = cluster.alice().sbatch(&format!("{nodes} --stage-to-scratch=/slow/set"), SCRIPT);
        job.wait_for("sstage: staging");
        job.cancel().wait().is("CANCELLED").never_says("script ran");
        cluster.assert_clean();
    }
}

#[test]
fn ctrl_c_ends_an_srun_that_waits() {
    let cluster = Cluster::start();
    let _slow = Slow::gated(&cluster);
    for nodes in ["-X -w n1", "-N2"] {
        let srun = cluster
            .alice()
            .spawn(&format!("exec srun {nodes} --stage-to-scratch=/slow/set {SCRIPT}"));
        srun.wait_for("sstage: staging").signal("INT");
        srun.wait().fails().never_says("script ran");
        cluster.assert_clean();
    }
}

#[test]
fn the_time_limit_ends_a_job_that_waits() {
    let cluster = Cluster::start();
    let _slow = Slow::gated(&cluster);
    let job = cluster.alice().sbatch("--stage-to-scratch=/slow/set", SCRIPT);
    job.wait_for("sstage: staging");
    job.time_out().wait().is("TIMEOUT").never_says("script ran");
    cluster.assert_clean();
}

#[test]
fn a_copy_outlives_a_reconfigure_a_slurmd_restart_and_its_own_death() {
    let cluster = Cluster::start();
    let slow = Slow::gated(&cluster);
    let job = cluster.alice().sbatch("-w n1 --stage-to-scratch=/slow/set", "cat $SSTAGE_DIR/set/*");
    job.wait_for("sstage: staging");
    cluster.reconfigure("n1");
    cluster.node("n1").run("kill -KILL $(pgrep -u alice -x prolog)").ok();
    cluster.root().eventually("grep 'starts again' /var/log/slurm/n1.syslog");
    wait_for_copies(&cluster, "n1", "copying", 1);
    cluster.restart_slurmd("n1");
    slow.release();
    job.wait().completed().says("first\nlast");
    cluster.assert_clean();
}

#[test]
fn a_source_that_hangs_fails_the_job_after_stall_timeout() {
    let cluster = Cluster::builder().config("[scratch]\nstall_timeout = \"3s\"").start();
    let _slow = Slow::gated(&cluster);
    fails_with(
        &cluster,
        "--stage-to-scratch=/slow/set",
        "no progress for 3s while reading /slow/set",
    );
    cluster.assert_clean();
}

#[test]
fn a_broken_config_fails_only_jobs_that_bring_a_request() {
    let cluster = Cluster::start();
    cluster.alice().run("srun -w n1 true").ok();
    let queued = ["n1", "n2"].map(|node| {
        cluster.alice().sbatch(&format!("--hold -w {node} --stage-to-scratch=/etc/hosts"), SCRIPT)
    });
    cluster.configure("[scratch]\nrot = 1");
    for job in queued {
        cluster.alice().run(&format!("scontrol release {}", job.id)).ok();
        job.wait().failed().says("sstage.toml, line 2").says("`rot`").never_says("script ran");
    }
    cluster.alice().try_sbatch("--stage-to-scratch=/etc/hosts", SCRIPT).exits(1).says("line 2");
    // n1 goes by the last config that was good, and n2 has seen none.
    cluster
        .alice()
        .run("srun -w n1 bash -c 'touch $SSTAGE_DIR/x'; srun -w n2 true")
        .ok()
        .never_says("sstage");
    cluster.assert_clean();
}

#[test]
fn root_does_not_obey_a_config_that_others_can_write() {
    let cluster = Cluster::builder().config("").setup("chmod 666 /etc/slurm/sstage.toml").start();
    fails_with(&cluster, "--stage-to-scratch=/etc/hosts", "can be written by others");
}

#[test]
fn the_off_switch_still_cleans_up_after_running_jobs() {
    let cluster = Cluster::start();
    let job = cluster.alice().sbatch("--stage-to-scratch=/etc/hosts", "echo up; sleep 999");
    job.wait_for("up");
    cluster.configure("enabled = false");
    let ran =
        cluster.alice().run("srun --stage-to-scratch=/etc/hosts bash -c 'echo [$SSTAGE_DIR]'");
    ran.ok().says("switched off").stdout_is("[]");
    job.cancel();
    cluster.assert_clean();
}

#[test]
fn a_forged_request_gets_nothing_that_the_user_could_not_have() {
    let cluster = Cluster::start();
    for (entry, cause) in [
        (r#"{"source":"/etc/shadow","dest":"x"}"#, "Permission denied"),
        (r#"{"source":"/etc/hosts","dest":"../../etc/x"}"#, "holds `..`"),
        (r#"{"source":"/etc/%00%FF%0A","dest":"x"}"#, "not an absolute path"),
        ("[", "damaged"),
    ] {
        // A plugstack file of their own lets a user skip every check in the client.
        let forged = format!(r#"{{"version":1,"stage":[{entry}]}}"#);
        let submit = format!(
            "sed 's|^PlugStackConfig=.*|PlugStackConfig=/dev/null|' /etc/slurm/slurm.conf >own.conf
            export SLURM_SSTAGE_REQUEST='{forged}' SLURM_SPANK_SSTAGE_REQUEST='{forged}'
            SLURM_CONF=$PWD/own.conf srun {SCRIPT}"
        );
        cluster.alice().run(&submit).exits(1).says(cause).never_says("script ran");
    }
    cluster.assert_clean();
}

#[test]
fn on_a_ram_disk_staging_stays_within_the_jobs_memory() {
    let cluster = Cluster::builder()
        .slurm_conf("SelectTypeParameters=CR_CPU_Memory")
        .tmpfs_scratch("n1", "256M", 1000)
        .start();
    cluster.alice().run("head -c 30M /dev/urandom >big").ok();
    fails_with(&cluster, "-w n1 --mem=20M --stage-to-scratch=big", "scratch is RAM here")
        .says("needs 30.0 MiB, and the job has 20.0 MiB");
    cluster.alice().run("head -c 30M /dev/zero >zeros; tar czf zeros.tgz zeros").ok();
    fails_with(
        &cluster,
        "-w n1 --mem=20M --stage-to-scratch=zeros.tgz::extract",
        "scratch is RAM here",
    );
    cluster
        .alice()
        .sbatch("-w n1 --mem=100M --stage-to-scratch=big", "cmp big $SSTAGE_DIR/big")
        .wait()
        .completed();
    cluster.assert_clean();
}

#[test]
fn a_required_plugin_refuses_and_fails_jobs_as_an_optional_one_does() {
    let cluster = Cluster::builder()
        .setup("sed -i s/^optional/required/ /usr/share/sstage/plugstack.conf")
        .start();
    cluster.alice().try_sbatch("--stage-to-scratch=/etc:../x", SCRIPT).exits(1).says("holds `..`");
    fails_with(&cluster, "--storage-checks=off --stage-to-scratch=/missing", "No such file");
    cluster.assert_clean();
}

/// Hides `file` from n2 alone behind one that holds `text`.
fn replace_on_n2(cluster: &Cluster, file: &str, text: &str) {
    let script = format!("echo '{text}' >/run/own; mount --bind /run/own /etc/slurm/{file}");
    cluster.node("n2").run(&script).ok();
    cluster.restart_slurmd("n2");
}

#[test]
fn a_node_without_the_plugin_fails_the_job_and_is_named() {
    let cluster = Cluster::start();
    replace_on_n2(&cluster, "plugstack.conf", "");
    let alice = cluster.alice();
    let (options, cause) = ("-N2 --stage-to-scratch=/etc/hosts", "not loaded on n2");
    alice.run(&format!("srun {options} {SCRIPT}")).exits(1).says(cause).never_says("script ran");
    let job = alice.sbatch(options, SCRIPT).wait().failed();
    job.says(cause).says("sstage doctor").never_says("script ran");
    alice.run(&format!("srun -N2 {SCRIPT}")).ok().never_says("sstage");
    cluster.assert_clean();
}

#[test]
fn a_node_where_sstage_is_switched_off_only_warns() {
    let cluster = Cluster::builder().config("enabled = true").start();
    replace_on_n2(&cluster, "sstage.toml", "enabled = false");
    let ran = cluster.alice().run(&format!("srun -N2 --stage-to-scratch=/etc/hosts {SCRIPT}"));
    ran.ok().says("warning: sstage is switched off on n2").says("script ran");
}

#[test]
fn a_step_in_a_hidden_partition_stages() {
    let cluster = Cluster::builder()
        .slurm_conf("PartitionName=main Nodes=ALL Default=YES Hidden=YES")
        .start();
    let alice = cluster.alice();
    // Without the job's count of nodes, sstage must ask Slurm, as for a step on a part of them.
    let script = "unset SLURM_JOB_NUM_NODES
        srun -N2 --stage-to-scratch=/etc/hosts sh -c 'ls $SSTAGE_DIR'";
    alice.sbatch("-N2", script).wait().completed().says("hosts\nhosts");

    // An array's last task has the array's own id, which also selects the other tasks' steps.
    let script = format!(
        r#"if [ $SLURM_ARRAY_TASK_ID = 1 ]; then exec srun -N1 sh -c 'touch began; sleep 999'; fi
        until test -e began; do sleep 0.1; done; {script}; scancel $SLURM_JOB_ID"#
    );
    alice.sbatch("-N2 --array=1-2 -o task-%a.log", &script);
    alice.eventually("test $(grep -cx hosts task-2.log) = 2");
}

#[test]
fn plan_leaves_the_reserve_of_inodes_as_staging_does() {
    let cluster = Cluster::builder()
        .tmpfs_scratch("n1", "64M", 1000)
        .config("scratch.reserve = '50%'")
        .start();
    let alice = cluster.alice();
    alice.run("mkdir few many; touch few/{1..300} many/{1..700}").ok();
    for (source, fits) in [("many", false), ("few", true)] {
        let plan = alice.on("n1").run(&format!("sstage plan --json {source}"));
        plan.ok().says(&format!(r#""fits":{fits}"#));
        let job = alice.sbatch(&format!("-w n1 --stage-to-scratch={source}"), "true").wait();
        job.is(if fits { "COMPLETED" } else { "FAILED" });
    }
}

#[test]
fn a_job_that_failed_in_staging_is_not_told_that_it_left_no_results() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.on("n1").run("echo data >/tmp/on-n1").ok();
    for nodes in ["-w n2", "-N2"] {
        let job = alice
            .sbatch(&format!("{nodes} --stage-to-scratch=/tmp/on-n1 --stage-out=out:run"), "true");
        job.wait().failed().says("cannot read /tmp/on-n1").never_says("left no");
    }
    cluster.assert_clean();
}
