//! A dataset volume that the node mounts writable is read-only for tasks.

use crate::cluster::Cluster;
use crate::slow::Slow;

const CONFIG: &str = r#"
[[volume]]
path = "/sets"
kind = "dataset"
writers = ["curators"]

[[volume]]
path = "/sets/inbox"
kind = "pfs"
"#;

fn cluster() -> Cluster {
    let cluster = Cluster::builder()
        .config(CONFIG)
        .setup("mkdir -m 777 /common/sets{,/sub,/inbox}; ln -s common/sets /sets")
        .start();
    cluster.root().run("mount -t tmpfs -o nosuid,mode=777 sub /sets/sub").ok();
    cluster
}

#[test]
fn only_its_writers_may_write_to_a_dataset_and_its_submounts() {
    let cluster = cluster();
    let write = "srun --storage-checks=off -D /sets bash -c 'for f in here /sets/{.,sub,inbox}/$USER; do touch $f && echo $f; done; grep sets/sub /proc/mounts >&2'";
    cluster
        .alice()
        .run(write)
        .says("Read-only file system")
        .says("ro,nosuid")
        .stdout_is("/sets/inbox/alice");
    cluster.user("carol").run(write).ok().never_says("Read-only");
    let remount = "unshare -rm sh -c 'mount -o remount,bind,rw /sets; touch /sets/x'";
    cluster
        .alice()
        .sbatch("--storage-checks=off", remount)
        .wait()
        .failed()
        .says("Read-only file system");
    cluster.alice().on("n1").run("touch /sets/outside-a-job").ok();
    cluster.assert_clean();
}

#[test]
fn cached_data_reaches_tasks_whose_datasets_are_read_only() {
    let cluster = cluster();
    cluster.root().run("echo hello >/sets/file").ok();
    let script = "srun --stage-to-scratch=/sets/file:late:cache true; cat $SSTAGE_DIR/{file,late}";
    cluster
        .alice()
        .sbatch("--stage-to-scratch=/sets/file::cache", script)
        .wait()
        .completed()
        .says("hello\nhello");
    cluster.assert_clean();
}

#[test]
fn a_hung_dataset_holds_up_no_job_and_leaves_the_others_read_only() {
    let cluster = cluster();
    let slow = Slow::mount(&cluster, "true", "");
    cluster.configure(&format!("{CONFIG}\n[[volume]]\npath = \"/slow\"\nkind = \"dataset\""));
    slow.fault("hang=all");
    cluster
        .alice()
        .run("srun -w n1 --storage-checks=off touch /sets/x")
        .exits(1)
        .says("Read-only file system");
    cluster.logs("n1", "/slow does not answer");
}

#[test]
fn where_the_node_may_not_mount_jobs_still_run_and_the_cache_steps_aside() {
    let cluster = cluster();
    cluster.stop_slurmd("n1");
    cluster
        .node("n1")
        .run("setpriv --bounding-set -sys_admin slurmd -N n1 </dev/null &>/dev/null")
        .ok();
    cluster.root().eventually("grep -q ':1B59 0*:0000 0A' /proc/net/tcp");
    let job = cluster.alice().sbatch(
        "-w n1 --storage-checks=off --stage-to-scratch=/etc/hosts::cache",
        "touch /sets/x; cmp {/etc,$SSTAGE_DIR}/hosts",
    );
    job.wait()
        .completed()
        .says("made a private copy of /etc/hosts: this node cannot show the cache read-only");
    cluster.logs("n1", "datasets stay writable: cannot make a mount namespace");
    cluster.assert_clean();
}
