//! A real NFS server that stops, runs out of quota, or wants a Kerberos ticket.

use super::{SLOW_PFS, machine, runs_the_main_job, wait_for_stage_out};
use crate::cluster::{Cluster, Job};
use crate::slow::wait_for_copies;

const SAVE: &str = "mkdir $SSTAGE_DIR/out; cp blob $SSTAGE_DIR/out";

#[track_caller]
fn fetches(cluster: &Cluster, job: &Job, dest: &str) {
    job.wait_for(&format!("sstage fetch {}", job.id));
    cluster.alice().run(&format!("sstage fetch {}; cmp blob {dest}/blob", job.id)).ok();
}

fn outlasts_its_server(version: &str) {
    let cluster = machine().setting("NFS", version).config(SLOW_PFS).start();
    let (alice, root) = (cluster.alice(), cluster.root());
    let bounce = "systemctl stop nfs-server; sleep 5; systemctl start nfs-server";
    alice.run("chmod 700 .; head -c 20M /dev/urandom >blob").ok();

    let script = "mkdir $SSTAGE_DIR/out; cp $SSTAGE_DIR/blob $SSTAGE_DIR/out";
    let job = alice.sbatch("--stage-to-scratch=blob --stage-out=out:first", script);
    wait_for_copies(&cluster, "n1", "copying", 1);
    root.run(bounce).ok();
    wait_for_stage_out(&cluster, &job);
    root.run(bounce).ok();
    job.wait().completed().never_says("error");
    alice.run("cmp blob first/blob").ok();

    // This time it stays away for longer than sstage waits, and the job's log is away with it.
    cluster.configure(&format!("[scratch]\nstage_out_timeout = \"30s\"\n{SLOW_PFS}"));
    let job = alice.sbatch("--stage-out=out:second", SAVE);
    wait_for_stage_out(&cluster, &job);
    root.run("systemctl stop nfs-server").ok();
    cluster.logs("n1", "the user was not told at all");
    cluster.wait_idle();
    root.run("test ! -e /export/alice/second/blob; systemctl start nfs-server").ok();
    fetches(&cluster, &job, "second");
    root.run("sstage clean").ok();
    cluster.assert_clean();
}

#[test]
fn copies_outlast_a_server_of_version_3() {
    outlasts_its_server("vers=3");
}

#[test]
fn copies_outlast_a_server_of_version_4() {
    outlasts_its_server("vers=4.2");
}

#[test]
fn results_over_the_quota_are_kept_and_nodes_agree_on_names() {
    let nodes = "NodeName=n[1-2] NodeHostname=n[1-2] Port=[7001-7002] CPUs=4 RealMemory=600";
    let cluster = machine().setting("NFS", "vers=4.2").slurm_conf(nodes).start();
    let (alice, root) = (cluster.alice(), cluster.root());
    alice.run("head -c 4M /dev/urandom >blob").ok();
    root.run("setquota -u alice 0 6000 0 0 /export").ok();
    let job = alice.sbatch("--stage-out=out:results", SAVE);
    job.wait().completed();
    job.wait_for("uota exceeded");
    alice.run("find results -type f").stdout_is("");
    root.run("setquota -u alice 0 0 0 0 /export").ok();
    fetches(&cluster, &job, "results");

    root.run("sstage clean; vm-host start-n2").ok();
    let task = "cd $SSTAGE_DIR; mkdir out; for name in $(seq 30) $SLURMD_NODENAME; do echo $SLURMD_NODENAME >out/$name; done";
    let job = alice.sbatch("-N2 --stage-out=out:merged:merge", &format!("srun sh -c '{task}'"));
    let id = job.wait().completed().id;
    root.run("cd /export/alice; cat merged/* | sort | uniq -c | xargs").stdout_is("31 n1 1 n2");
    root.run(&format!("cat /export/alice/merged.conflicts/{id}/n2/* | uniq -c | xargs"))
        .stdout_is("30 n2");
    root.run("find /export/alice -name '.sstage*'").stdout_is("");
    cluster.assert_clean();
}

const KERBEROS: &str = r#"
    printf '[libdefaults]\ndefault_realm = LAB\ndns_lookup_kdc = false\ndns_canonicalize_hostname = false\nrdns = false\n[realms]\nLAB = {\nkdc = 127.0.0.1\n}\n' >/etc/krb5.conf
    echo '127.0.0.1 n1 localhost ctl' >/etc/hosts
    printf '[realms]\nLAB = {\nacl_file = /dev/null\n}\n' >/etc/krb5kdc/kdc.conf
    printf '[General]\nDomain = lab\nLocal-Realms = LAB\n' >/etc/idmapd.conf
    kdb5_util create -s -P master >/dev/null
    kadmin.local >/dev/null 2>&1 <<<'addprinc -randkey nfs/n1
        ktadd nfs/n1
        addprinc -pw secret alice'
    modprobe rpcsec_gss_krb5
    systemctl start krb5-kdc rpc-gssd rpc-svcgssd
    mkdir /secure
    mount -o vers=3,sec=krb5 n1:/export /secure
"#;

#[test]
fn without_a_kerberos_ticket_the_cause_is_named_and_with_one_all_works() {
    let cluster = machine().setup(KERBEROS).start();
    let (alice, root) = (cluster.alice(), cluster.root());
    root.run("sstage doctor").ok().says("/secure needs Kerberos");
    runs_the_main_job(&cluster);
    alice.run("echo weights >blob").ok();
    let cause = "/secure needs a Kerberos ticket on this node";
    let stage = "--stage-to-scratch=/secure/alice/blob --stage-out=blob:/secure/alice/back";
    alice.try_sbatch(stage, "true").fails().says(cause).says("[missing-stage-source]");
    let unchecked = format!("--storage-checks=off {stage}");
    alice.sbatch(&unchecked, "true").wait().failed().says(cause).says("kinit");
    let job = alice.sbatch("--storage-checks=off --stage-out=out:/secure/alice/kept", SAVE);
    job.wait().completed().says(cause);

    alice.run("echo secret | kinit; cmp blob /secure/alice/blob").ok();
    fetches(&cluster, &job, "/secure/alice/kept");
    alice.sbatch(stage, "true").wait().completed();
    alice.run("cmp blob /secure/alice/back").ok();
    root.run("sstage clean").ok();
    cluster.assert_clean();
}
