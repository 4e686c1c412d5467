//! No fault of the exchange fails a job, and each is told once.

use super::{CHECK, SET, SET_BYTES, assert_count, fill, sbatch, served, site, srun};
use crate::cluster::{Cluster, Job};

const STAGE: &str = "--stage-to-scratch=/slow/set";
const PORTS: &str = "exchange.ports = \"61100-61103\"";
const WORKER: &str = "$(pgrep -u alice -x exchange)";

/// The node's answers from the exchange's ports vanish, as behind a firewall that drops.
fn block(cluster: &Cluster, node: &str) {
    cluster.node(node).run("ip rule add sport 61100-61103 blackhole").ok();
}

#[track_caller]
fn assert_whole_and_told(cluster: &Cluster, output: &str, warning: &str) {
    assert_count(output, "whole\n", cluster.nodes().len());
    assert_count(output, "warning", 1);
    assert_count(output, warning, 1);
}

/// Returns while `node` hangs in reading its own pieces.
fn with_hanging_reads<'c>(cluster: &'c Cluster, node: &str) -> Job<'c> {
    cluster.root().write(&format!("/pfs/faults-{node}"), "hang=read");
    let job = sbatch(cluster, STAGE, &format!("srun {CHECK}"));
    cluster.node(node).eventually(
        "sstage status --json | grep -q copying && grep -q '^in_flight [1-9]' /slow/.slowfs-stats",
    );
    job
}

#[test]
fn blocked_ports_cost_only_more_reads() {
    let cluster = site(4).config(PORTS).start();
    fill(&cluster, SET);
    served(&cluster);
    block(&cluster, "n3");
    assert_whole_and_told(
        &cluster,
        &srun(&cluster, STAGE, CHECK).ok().output(),
        "warning: n3 did not answer",
    );
    assert!(served(&cluster).bytes < SET_BYTES * 14 / 10);

    // This one makes the listing.
    block(&cluster, "n1");
    assert_whole_and_told(
        &cluster,
        &srun(&cluster, STAGE, CHECK).ok().output(),
        "n1, n3 did not answer",
    );
    ["n2", "n4"].iter().for_each(|node| block(&cluster, node));
    assert_whole_and_told(
        &cluster,
        &srun(&cluster, STAGE, CHECK).ok().output(),
        "[exchange] ports",
    );

    // Nodes that are cut off cannot agree on a file that is always being written.
    let _writer =
        cluster.alice().spawn("mkdir data/run; while sleep 0.05; do date +%N >>data/run/log; done");
    srun(&cluster, "--stage-to-scratch=/slow/run", "true").ok();
    cluster.assert_clean();
}

#[test]
fn a_killed_or_stopped_worker_is_replaced() {
    let cluster = site(4).start();
    fill(&cluster, SET);
    for (signal, node) in [("KILL", "n1"), ("STOP", "n3")] {
        let job = with_hanging_reads(&cluster, node);
        cluster.node(node).run(&format!("kill -{signal} {WORKER}; rm /pfs/faults-{node}")).ok();
        assert_whole_and_told(
            &cluster,
            &job.wait().completed().output,
            &format!("warning: {node} read alone"),
        );
    }
    cluster.assert_clean();
}

#[test]
fn the_others_go_on_without_a_slow_node_and_only_the_job_is_heard() {
    let cluster = site(4).config(PORTS).start();
    fill(&cluster, SET);
    let job = with_hanging_reads(&cluster, "n2");
    cluster.node("n4").eventually("sstage status | grep \"the job's other nodes\"");

    // Meanwhile it listens, but not to one who lacks a key of this job's.
    cluster.alice().write("stranger.py", STRANGER);
    cluster.alice().run("python3 stranger.py").ok().stdout_is("refused\nrefused");
    cluster.node("n4").run("ps -o user= -C exchange").stdout_is("alice");

    cluster.root().run("rm /pfs/faults-n2").ok();
    assert_whole_and_told(&cluster, &job.wait().completed().output, "warning: n2 fell behind");

    let listening = "sh -c '! ss -Htln sport ge 61100 and sport le 61103 | grep .'";
    srun(&cluster, STAGE, listening).ok();
    let job = with_hanging_reads(&cluster, "n2");
    job.cancel().wait().is("CANCELLED");
    cluster.assert_clean();
}

const STRANGER: &str = r#"
import socket, ssl
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
for wrap in [lambda plain: plain, tls.wrap_socket]:
    plain = socket.create_connection(("n4", 61100))
    try:
        stream = wrap(plain)
        stream.sendall(b"GET /0/0/head HTTP/1.1\r\nHost: n4\r\n\r\n")
        answer = stream.recv(100)
    except OSError:
        answer = b""
    print("answered" if answer.startswith(b"HTTP") else "refused")
"#;

#[test]
fn a_node_that_cannot_listen_or_hold_the_archives_reads_alone() {
    let cluster =
        site(3).scratch("n2", "17M", 4096).config("exchange.interface = \"eth0\"").start();
    fill(&cluster, &format!("{SET}; tar cf all.tar set"));
    cluster.node("n1").run("sstage doctor").says("reach eth0 (10.0.1.2) on any TCP port");
    let ran = srun(&cluster, "--stage-to-scratch=/slow/all.tar::extract", CHECK).ok();
    assert_whole_and_told(&cluster, &ran.output(), "n2 read alone (too little space");

    cluster.configure("exchange.interface = \"ib0\"");
    cluster.node("n1").run("sstage doctor").fails().says("no interface ib0");
    assert_whole_and_told(
        &cluster,
        &srun(&cluster, STAGE, CHECK).ok().output(),
        "n1, n2, n3 read alone (this node has no interface ib0",
    );

    cluster.configure(PORTS);
    cluster
        .node("n3")
        .run("mount --bind /dev/null /usr/libexec/sstage/exchange; sstage doctor")
        .says("exchange is missing");
    assert_whole_and_told(&cluster, &srun(&cluster, STAGE, CHECK).ok().output(), "n3 read alone");
    cluster.assert_clean();
}

#[test]
fn a_source_that_hangs_for_all_still_ends_in_the_stall_timeout() {
    let cluster = site(3).config("scratch.stall_timeout = \"3s\"").start();
    fill(&cluster, SET);
    cluster.root().run("for n in 1 2 3; do echo hang=read >/pfs/faults-n$n; done").ok();
    assert_count(&srun(&cluster, STAGE, "true").fails().output(), "no progress for 3s", 1);
    cluster.assert_clean();
}

/// `SSTAGE_TEST_NODES=64` makes it larger.
#[test]
fn many_nodes_with_several_faults_at_once_get_every_byte() {
    let nodes = std::env::var("SSTAGE_TEST_NODES").map_or(8, |count| count.parse().unwrap());
    let cluster = site(nodes)
        .setting("SCRATCH", &format!("ext4:{}M:4096", 32 + 3 * nodes))
        .config(PORTS)
        .start();
    fill(
        &cluster,
        &format!("{SET}; head -c {nodes}M /dev/urandom >set/bigger; cp set/bigger set/gate"),
    );
    served(&cluster);
    block(&cluster, "n2");
    for node in ["n4", "n5"] {
        cluster.root().write(&format!("/pfs/faults-{node}"), "hang=read");
    }
    let job = with_hanging_reads(&cluster, "n6");
    for (signal, node) in [("KILL", "n4"), ("STOP", "n5")] {
        cluster.node(node).eventually("sstage status --json | grep -q copying");
        cluster.node(node).run(&format!("kill -{signal} {WORKER}; rm /pfs/faults-{node}")).ok();
    }
    cluster.node("n7").eventually("sstage status | grep \"the job's other nodes\"");
    cluster.root().run("rm /pfs/faults-n6").ok();
    let output = job.wait().completed().output;
    assert_whole_and_told(&cluster, &output, "n4, n5 read alone");
    // The two that read alone, the others together, and the pieces of four.
    assert!(served(&cluster).bytes < 4 * (SET_BYTES + ((2 * nodes as u64) << 20)), "{output}");
    cluster.assert_clean();
}

#[test]
fn archives_that_are_held_for_the_others_give_way_to_the_next_source() {
    let cluster = site(2).scratch("n2", "26M", 4096).start();
    fill(&cluster, "for n in 1 2; do head -c 9M /dev/urandom >$n; tar cf $n.tar $n; done");
    let task = "sh -c 'cmp data/1 $SSTAGE_DIR/1 && cmp data/2 $SSTAGE_DIR/2'";
    srun(&cluster, "--stage-to-scratch=/slow/1.tar::extract,/slow/2::cache", task).ok();
    cluster.logs("n2", "the archives that it holds may be in the way");
    cluster.assert_clean();
}

#[test]
fn a_wait_that_outlasts_the_steps_credential_still_starts_all_tasks_or_none() {
    let cluster =
        site(2).slurm_conf("AuthInfo=cred_expire=15").config("exchange.enabled = false").start();
    fill(&cluster, "mkdir set; echo hello >set/a; head -c 9M /dev/zero >set/b");
    let srun = format!(
        "srun --storage-checks=off -N2 -n4 {STAGE} sh -c 'echo ran $(cat $SSTAGE_DIR/set/a)'"
    );
    for (fault, ran) in [("", 4), ("fail=read", 0)] {
        cluster.root().write("/pfs/faults-n2", "hang=read");
        let step = cluster.alice().spawn(&srun);
        cluster.node("n2").eventually("sstage status --json | grep -q copying");
        std::thread::sleep(std::time::Duration::from_secs(17));
        assert_count(&step.output(), "ran hello", 0);
        cluster.root().write("/pfs/faults-n2", fault);
        let ended = step.wait();
        assert_count(&ended.stdout, "ran hello", ran);
        let _ = if ran == 0 { ended.fails().says("node n2: cannot read") } else { ended.ok() };
    }
    cluster.assert_clean();
}
