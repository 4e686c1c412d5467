//! The throwaway cluster is as real as the other tests take it to be.

use crate::cluster::Cluster;

#[test]
fn nodes_share_volumes_and_nothing_else() {
    let cluster = Cluster::builder().scratch("n2", "16M", 128).start();
    let (n1, n2) = (cluster.node("n1"), cluster.node("n2"));

    n1.run("touch {/tmp,/dev/shm,/scratch,/var/lib/sstage,/pfs}/mark; logger from-n1").ok();
    n2.run("ls {/tmp,/dev/shm,/scratch,/var/lib/sstage,/pfs}/mark").stdout_is("/pfs/mark");
    n2.run("stat -f -c '%T %c' /scratch; pgrep -c -x slurmd").stdout_is("ext2/ext3 128\n1");
    cluster.root().eventually("grep from-n1 /var/log/slurm/n1.syslog");
    assert!(!cluster.syslog("n2").contains("from-n1"));

    cluster.root().run("mkdir /pfs/a /pfs/b; mount -t tmpfs later /pfs/a").ok();
    n1.run("mount -t tmpfs own /pfs/b; findmnt -no PROPAGATION /").says("shared");
    n2.run("cat /proc/self/mounts").says("later /pfs/a").never_says("own /pfs/b");
}

#[test]
fn jobs_run_as_their_user_and_outlive_a_slurmd_restart() {
    let cluster = Cluster::builder()
        .setup("echo 'slurm ALL=(alice) NOPASSWD: /usr/bin/id' >/etc/sudoers.d/test")
        .start();
    let script = "#SBATCH --nodes=2
        id -Gn; until test -e go; do sleep 0.1; done; srun hostname; exit 3";
    let job = cluster.alice().sbatch("", script);
    job.wait_for("alice data");
    cluster.restart_slurmd("n1");
    cluster.alice().run("touch go").ok();
    assert_eq!(job.wait().failed().says("n1").says("n2").code, 3);

    cluster.user("slurm").run("sudo -n -u alice id -un").ok().stdout_is("alice");
    let sleeper = cluster.alice().on("n2").spawn("trap 'exit 7' INT; echo asleep; sleep 999");
    sleeper.wait_for("asleep").signal("INT");
    sleeper.wait().exits(7);
    cluster.assert_clean();
}

#[test]
fn a_killed_node_loses_its_processes_and_disks_and_its_job_runs_again() {
    let cluster = Cluster::builder()
        .scratch("n1", "16M", 128)
        .tmpfs_scratch("n2", "16M", 128)
        .own_networks()
        .node_setup("hostname >>/pfs/boots")
        .setup(
            r"printf '#!/bin/sh\necho $SLURMD_NODENAME >>/pfs/epilogs\n' | install /dev/stdin /epilog",
        )
        .slurm_conf("Epilog=/epilog")
        .start();
    let script = "srun hostname; echo run ${SLURM_RESTART_COUNT:-0} began
        test ${SLURM_RESTART_COUNT:-0} = 2 || sleep 999";
    let job = cluster.alice().sbatch("-N2 --requeue", script);
    let marks = "{/tmp,/scratch,/var/lib/sstage}/mark";

    for (run, (dead, alive)) in [("n2", "n1"), ("n1", "n2")].into_iter().enumerate() {
        job.wait_for(&format!("run {run} began"));
        cluster.root().run(": >/pfs/epilogs; : >/pfs/boots").ok();
        let sleeper = cluster.node(dead).spawn(&format!("touch {marks}; echo asleep; sleep 999"));
        sleeper.wait_for("asleep");

        cluster.kill_node(dead);
        sleeper.wait().exits(128 + 9);
        job.start_again();
        cluster.root().run("cat /pfs/epilogs").stdout_is(alive);

        cluster.boot_node(dead);
        cluster.root().run("cat /pfs/boots").stdout_is(dead);
        cluster.node(dead).run(&format!("ls {marks}")).fails().stdout_is("");
        cluster.node(dead).run("stat -f -c %c /scratch").stdout_is("128");
    }
    job.wait().completed().says("run 2 began").says("n1").says("n2");
    cluster.assert_clean();
}

#[test]
fn a_slow_volume_reaches_the_nodes() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir data; echo hello >data/file").ok();
    cluster.mount_slowfs("/pfs/alice/data", "/slow", "delay_us=1000");
    cluster.alice().run("srun -w n2 cat /slow/file").ok().stdout_is("hello");
}

#[test]
fn nodes_write_to_one_slow_server_and_see_each_others_changes() {
    let options = "source=/pfs/source,server=/pfs/server,control=/pfs/faults,writable,ttl=0";
    let cluster = Cluster::builder()
        .setup("install -d -o alice /pfs/source; mkdir /slow /bucket")
        .node_setup(&format!("slowfs -o {options} /slow; slowfs -o {options},bucket /bucket"))
        .start();
    let (n1, n2) = (cluster.alice().on("n1"), cluster.alice().on("n2"));

    n1.run("cd /slow; mkdir new; echo one >new/a; sync new/a; ln -s a new/b; ln new/a new/c").ok();
    n2.run("cd /slow; echo two >>new/b; chmod 600 new/c; touch -d @5 new/a; mv new save").ok();
    n1.run("cd /slow; ls; cat save/c; stat -c '%U %a %h %Y' save/a")
        .stdout_is("save\none\ntwo\nalice 600 2 5");
    n1.run("grep bytes_written /slow/.slowfs-stats").stdout_is("bytes_written 8");
    cluster.user("bob").on("n2").run("touch /slow/save/d").fails().says("Permission denied");
    n1.run("cd /slow/save; exec <a; echo three >d; mv d a; cat - a").stdout_is("one\ntwo\nthree");

    n2.run("mv /bucket/save /bucket/other").fails().says("Too many open files");
    cluster.root().write("/pfs/faults", "fail=write,error=ENOSPC,match=save/e");
    n2.run("mv /bucket/save/c /bucket/save/e; echo fine >/slow/f").ok();
    n1.run("echo four >/slow/save/e").fails().says("No space left");
    n2.run("rm -r /slow/save /slow/f").ok();
    n1.run("ls -A /slow").ok().stdout_is("");
}

#[test]
fn many_nodes_have_their_own_networks_and_share_one_saturating_server() {
    let nodes = std::env::var("SSTAGE_TEST_NODES").map_or(12, |count| count.parse().unwrap());
    let cluster = Cluster::builder()
        .nodes(nodes)
        .own_networks()
        .config("exchange.enabled = false")
        .setting("SCRATCH", "tmpfs:64M:1000")
        .setup("mkdir /pfs/source /slow; head -c 1000000 /dev/urandom >/pfs/source/blob")
        .node_setup(
            "slowfs -o source=/pfs/source,server=/pfs/server,total_mbps=50,total_rps=5000 /slow",
        )
        .start();
    let task = "cmp /pfs/source/blob $SSTAGE_DIR/blob && ip -br -4 address show eth0";
    let job = format!("srun -N{nodes} --stage-to-scratch=/slow/blob sh -c '{task}'");
    let addresses = cluster.alice().run(&job).ok().stdout;
    let addresses = addresses.lines().filter_map(|line| line.split_whitespace().last());
    assert_eq!(addresses.collect::<std::collections::HashSet<_>>().len(), nodes);
    let served = cluster.node("n1").run("sed -n 's/^bytes_read //p' /slow/.slowfs-stats");
    served.stdout_is(&(nodes * 1_000_000).to_string());
    cluster.restart_slurmd(&format!("n{nodes}"));
    cluster.assert_clean();
}
