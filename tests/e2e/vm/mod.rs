//! Stories on a site with systemd, cgroups and NFS, in the emulated machine (tools/vm.sh).
//!
//! A machine is slow to start, so each test tells several stories.

mod cgroups;
mod jobs;
mod nfs;
mod settings;
mod xfs;

use crate::cluster::{Builder, Cluster, Job};

fn machine() -> Builder {
    Cluster::builder().in_vm()
}

/// Stages `set` from alice's home with the cache and without, and brings a result home.
#[track_caller]
fn runs_the_main_job(cluster: &Cluster) {
    let alice = cluster.alice();
    alice
        .run("chmod 700 .; rm -rf results; test -e set || { mkdir set; seq 9999 >set/numbers; }")
        .ok();
    let job = alice.sbatch(
        "--stage-to-scratch=set,set:cached:cache --stage-out=out:results",
        "cd $SSTAGE_DIR; mkdir out; srun cat set/numbers cached/numbers >out/twice",
    );
    job.wait().completed().says("staged 2 files");
    alice.run("cat set/numbers set/numbers | cmp - results/twice").ok();
}

/// Lists the cgroup of each of sstage's detached processes and of their workers, after its user.
const DETACHED: &str = r"
    for pid in $(pgrep -f '^/usr/libexec/sstage/.* --child'); do
        echo $(ps -o user= $pid) $(cut -d: -f3 /proc/$pid/cgroup)
    done";

/// Makes a copy of a few megabytes last long enough for a fault to meet it.
const SLOW_PFS: &str = "[[volume]]\npath = \"/pfs\"\nkind = \"sfs\"\nmax_bandwidth = \"1M\"\n";

#[track_caller]
fn wait_for_stage_out(cluster: &Cluster, job: &Job) {
    let status = format!("/var/lib/sstage/n1/jobs/{}/out/status.json", job.id);
    cluster.root().eventually(&format!(r#"grep -q '"bytes":[1-9]' {status}"#));
}
