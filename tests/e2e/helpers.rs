//! The helpers, run as Slurm would run them, with what no healthy Slurm would give.

use crate::cluster::Cluster;

const JOB: &str = "SLURM_JOB_UID=2001 SLURM_JOB_GID=2001";

#[test]
fn a_helper_with_an_empty_job_id_touches_nothing() {
    let cluster = Cluster::start();
    let n1 = cluster.node("n1");
    n1.run("touch /scratch/file").ok();
    for helper in ["prolog", "epilog"] {
        n1.run(&format!("SLURM_JOB_ID= {JOB} /usr/libexec/sstage/{helper}")).ok();
    }
    n1.run("ls -A /scratch").stdout_is("file");
    cluster.root().eventually("grep 'SLURM_JOB_ID is not set' /var/log/slurm/n1.syslog");
}

#[test]
fn state_is_named_by_numbers_whatever_the_user_is_called() {
    let cluster = Cluster::start();
    let n1 = cluster.node("n1");
    n1.run(&format!(
        "SLURM_JOB_ID=7 SLURM_JOB_USER=../../../escaped {JOB} /usr/libexec/sstage/prolog"
    ))
    .ok();
    n1.run("ls /var/lib/sstage/n1/jobs; find /var/lib /scratch -name '*escaped*'")
        .ok()
        .stdout_is("7");
    cluster.alice().on("n1").run("find /var/lib/sstage /scratch/.sstage -writable").stdout_is("");
}

#[test]
fn a_worker_that_cannot_become_the_user_does_nothing() {
    let cluster = Cluster::start();
    let request =
        r#"SPANK_SSTAGE_REQUEST='{"version":1,"stage":[{"source":"/etc/shadow","dest":"x"}]}'"#;
    let n1 = cluster.node("n1");
    n1.run(&format!(
        "SLURM_JOB_ID=7 {JOB} {request} setpriv --bounding-set -setuid /usr/libexec/sstage/prolog"
    ))
    .ok();
    cluster.root().eventually("grep 'staging stopped' /var/log/slurm/n1.syslog");
    cluster.logs("n1", "cannot become uid 2001");
    n1.run("find /scratch -name x").ok().stdout_is("");
}

#[test]
fn a_helper_lets_go_of_what_slurmd_leaked_into_it() {
    let cluster = Cluster::start();
    let helper = "/usr/libexec/sstage/prolog task 300</etc/passwd";
    let on_a_socket = "python3 -c 'import socket, subprocess, sys
near, far = socket.socketpair()
subprocess.run(sys.argv[1], shell=True, executable=\"bash\", stdin=far)'";
    let _helper = cluster.node("n1").spawn(&format!("{on_a_socket} '{helper}'"));
    let open = "ls -l /proc/$(pgrep -x prolog)/fd";
    cluster
        .node("n1")
        .eventually(&format!("open=$({open}); grep socket <<<$open && ! grep passwd <<<$open"));
}
