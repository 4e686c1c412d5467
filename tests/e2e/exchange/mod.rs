//! A job's nodes read its sources once, and pass them among themselves.

mod archives;
mod background;
mod cache;
mod faults;
mod reads;
mod split;
mod trees;
mod warm;

use crate::cluster::{Builder, Cluster, Job, Ran};

/// 300 small files in directories, a big file, links, and an empty file and directory.
const SET: &str = "mkdir -p set/{a,b/c,empty}; cd set; : >none; head -c 9000000 /dev/urandom >big
    for n in $(seq 100); do for d in a b b/c; do head -c $((n * 100)) /dev/urandom >$d/$n; done; done
    ln -s a/1 link; ln a/2 hard; chmod 555 b/c; cd ..";
const SET_BYTES: u64 = 9_000_000 + 3 * 505_000;
/// Each task prints `whole` if its copy of `set` is.
const CHECK: &str =
    "sh -c 'diff -r --no-dereference /pfs/alice/data/set $SSTAGE_DIR/set && echo whole'";

/// Each node has its own network, and its own mount at /slow of alice's `data`. The faults of
/// that mount are in /pfs/faults-NODE.
fn site(nodes: usize) -> Builder {
    Cluster::builder()
        .nodes(nodes)
        .own_networks()
        .setting("SCRATCH", "ext4:128M:4096")
        .setup("install -d -o alice /pfs/alice/data /slow")
        .node_setup("slowfs -o source=/pfs/alice/data,ttl=0,server=/pfs/server,control=/pfs/faults-$HOSTNAME /slow")
}

/// `script` runs as alice in the source.
fn fill(cluster: &Cluster, script: &str) {
    cluster.alice().run(&format!("cd data; {script}")).ok();
}

fn srun(cluster: &Cluster, options: &str, task: &str) -> Ran {
    let nodes = cluster.nodes().len();
    cluster.alice().run(&format!("srun --storage-checks=off -N{nodes} {options} {task}"))
}

fn sbatch<'c>(cluster: &'c Cluster, options: &str, script: &str) -> Job<'c> {
    let nodes = cluster.nodes().len();
    cluster.alice().sbatch(&format!("--storage-checks=off -N{nodes} {options}"), script)
}

/// What the source has served to all nodes since it was last asked.
struct Served {
    bytes: u64,
    listings: u64,
}

fn served(cluster: &Cluster) -> Served {
    let script = "touch /pfs/served; cat /slow/.slowfs-stats >/pfs/served.now
        awk 'FILENAME == ARGV[1] { before[$1] = $2; next } { now[$1] = $2 - before[$1] }
             END { print now[\"bytes_read\"], now[\"opendir\"] }' /pfs/served /pfs/served.now
        mv /pfs/served.now /pfs/served";
    let counts = cluster.node("n1").run(script).ok().stdout;
    let counts: Vec<u64> = counts.split_whitespace().map(|count| count.parse().unwrap()).collect();
    Served { bytes: counts[0], listings: counts[1] }
}

#[track_caller]
fn assert_count(output: &str, text: &str, count: usize) {
    assert_eq!(output.matches(text).count(), count, "{text} in:\n{output}");
}
