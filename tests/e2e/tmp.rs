//! The sweep of /tmp and /dev/shm takes what a user's jobs made, once the last of them has ended.

use crate::cluster::Cluster;

const LIST: &str = "find /tmp /dev/shm -mindepth 1 | sort | xargs";

/// Waits for the sweep that follows the last epilog on n1.
#[track_caller]
fn assert_left(cluster: &Cluster, names: &str) {
    cluster.assert_clean();
    cluster.node("n1").run(LIST).ok().stdout_is(names);
}

#[test]
fn what_the_job_made_goes_and_the_rest_is_spared() {
    let cluster = Cluster::start();
    cluster.alice().on("n1").run("touch /tmp/older /tmp/older-too").ok();
    let script = r#"cd /tmp; mkdir -p tree/deep sealed mixed; touch file tree/deep/x sealed/x /dev/shm/psm krb5cc_1 mixed/new
        chmod 555 sealed; chmod 777 mixed; mv older-too mixed; ln -s /pfs/alice link
        perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => "socket", Listen => 1)'; echo made; sleep 999"#;
    let job = cluster.alice().sbatch("-w n1", script);
    job.wait_for("made");
    cluster.user("bob").on("n1").run("touch /tmp/bobs /tmp/mixed/bobs").ok();
    job.cancel();
    assert_left(
        &cluster,
        "/tmp/bobs /tmp/krb5cc_1 /tmp/mixed /tmp/mixed/bobs /tmp/mixed/older-too /tmp/older /tmp/socket",
    );
    cluster.alice().run("test -e slurm-1.out").ok();
}

#[test]
fn nothing_goes_until_the_users_last_job_on_the_node_ends() {
    let cluster = Cluster::start();
    let submit = |user: &str| {
        let job =
            cluster.user(user).sbatch("-w n1", "touch /tmp/of-$SLURM_JOB_ID; echo made; sleep 999");
        job.wait_for("made");
        job
    };
    let (first, second, bobs) = (submit("alice"), submit("alice"), submit("bob"));
    first.cancel().wait();
    cluster.node("n1").run(LIST).stdout_is("/tmp/of-1 /tmp/of-2 /tmp/of-3");
    second.cancel().wait();
    cluster.node("n1").eventually(&format!("test \"$({LIST})\" = /tmp/of-3"));
    bobs.cancel();
    assert_left(&cluster, "");
}

#[test]
fn a_user_with_a_process_on_the_node_root_and_system_accounts_are_spared() {
    let cluster = Cluster::builder().config("[tmp]\nmin_uid = 2002").start();
    let login = cluster.user("bob").on("n1").spawn("echo in; sleep 999");
    login.wait_for("in");
    for user in ["alice", "bob", "carol", "root"] {
        cluster.user(user).run(&format!("srun -w n1 -D / touch /tmp/{user}")).ok();
    }
    assert_left(&cluster, "/tmp/alice /tmp/bob /tmp/root");
}

#[test]
fn entries_with_no_birth_time_are_spared() {
    let cluster = Cluster::builder().config("[tmp]\nsweep = [\"/tmp/ram\"]").start();
    cluster.node("n1").run("mkdir /tmp/ram; mount -t ramfs -o mode=1777 ram /tmp/ram").ok();
    cluster.alice().run("srun -w n1 touch /tmp/ram/file").ok();
    assert_left(&cluster, "/tmp/ram /tmp/ram/file");
}

#[test]
fn it_lives_beside_slurms_private_tmp() {
    let cluster = Cluster::builder()
        .slurm_conf("PrologFlags=Contain\nJobContainerType=job_container/tmpfs")
        .setup(
            "printf 'AutoBasePath=true\nBasePath=/run/containers\n' >/etc/slurm/job_container.conf",
        )
        .start();
    cluster.alice().run("mkdir data; echo hello >data/file").ok();
    let script = "touch /tmp/private; cat $SSTAGE_DIR/{own,shared}/file; srun --stage-to-scratch=data:late:cache cat $SSTAGE_DIR/late/file
        cat $SSTAGE_DIR/late/file; echo result >$SSTAGE_DIR/out";
    let job = cluster.alice().sbatch(
        "-w n1 --stage-to-scratch=data:own,data:shared:cache --stage-out=out:saved",
        script,
    );
    assert_eq!(job.wait().completed().output.matches("hello").count(), 4);
    assert_left(&cluster, "");
    cluster.alice().run("cat saved").stdout_is("result");
}
