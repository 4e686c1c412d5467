//! `sstage doctor` finds each fault, and following its hint cures it.

use crate::cluster::{Cluster, Shell};

const LINK: &str = "/etc/slurm/plugstack.conf.d/00-sstage.conf";

/// After `harm`, the doctor names the fault; after `cure`, it finds none.
#[track_caller]
fn finds(host: &Shell, harm: &str, fault: &str, cure: &str) {
    host.run(harm).ok();
    let report = host.run("sstage doctor").exits(1);
    let mut lines = report.stdout.lines();
    let named = lines.any(|line| line.starts_with("fault") && line.contains(fault));
    assert!(named && lines.next().unwrap().contains("hint: "), "expected {fault:?}\n{report}");
    host.run(cure).ok();
    host.run("sstage doctor").ok();
}

#[test]
fn a_plain_install_has_no_fault_on_any_kind_of_machine() {
    let cluster = Cluster::start();
    let report = cluster.node("n1").run("sstage doctor").ok().says("n1 is a worker.");
    report.says("/scratch is a local disk").says("0 faults.").never_says("warning");
    cluster.root().run("sstage doctor").ok().says("is the controller").never_says("scratch");
    let on_a_login_node = "unshare --uts --pid --fork --mount-proc sh -c 'hostname login1
        echo 127.0.0.1 login1 >>/etc/hosts; runuser -u alice -- sstage doctor --json'";
    cluster.root().run(on_a_login_node).ok().says(r#""roles":["login"]"#);
}

#[test]
fn faults_of_the_plugin_are_found() {
    let cluster = Cluster::start();
    let n1 = cluster.node("n1");
    let relink = format!("ln -s /usr/share/sstage/plugstack.conf {LINK}");
    finds(&n1, &format!("rm {LINK}"), "do not list sstage", &relink);
    n1.run("sstage doctor").says("systemctl restart slurmd");
    cluster.restart_slurmd("n1");
    n1.run("sstage doctor").never_says("systemctl restart slurmd");

    n1.run("echo optional /usr/lib/spank_pyxis.so >/etc/slurm/plugstack.conf.d/pyxis.conf").ok();
    let late = "/etc/slurm/plugstack.conf.d/sstage.conf";
    finds(&n1, &format!("mv {LINK} {late}"), "loads first", &format!("mv {late} {LINK}"));
    finds(&n1, &format!("cp {LINK} {late}"), "listed twice", &format!("rm {late}"));

    let helper = "/usr/libexec/sstage/epilog";
    finds(&n1, &format!("chmod -x {helper}"), "not executable", &format!("chmod +x {helper}"));
    finds(&n1, &format!("chown bob {helper}"), "others than root", &format!("chown 0 {helper}"));

    // The same plugin, under a Slurm that says it has been upgraded.
    let upgrade = r#"mkdir /opt/new; echo 'slurm_bin = "/opt/new"' >/etc/slurm/sstage.toml
        echo '#!/bin/sh
            [ $1 != --version ] || exec echo slurm 99.05.1
            exec /usr/bin/scontrol "$@"' | install /dev/stdin /opt/new/scontrol"#;
    finds(&n1, upgrade, "so 99.05 will not load it", "rm /etc/slurm/sstage.toml");

    let hook = "/etc/enroot/hooks.d/50-sstage";
    let link =
        format!("mkdir -p /etc/enroot/hooks.d; ln -s /usr/share/sstage/enroot-hook.sh {hook}");
    finds(&n1, &link, "enroot skips", &format!("mv {hook} {hook}.sh"));
    n1.run("sstage doctor").says("shows scratch to containers");
}

#[test]
fn faults_of_config_and_storage_are_found() {
    let cluster = Cluster::start();
    let n1 = cluster.node("n1");
    let config = |toml: &str| format!("echo '{toml}' >/etc/slurm/sstage.toml");
    let volume = |keys: &str| config(&format!("volume = [{{ {keys} }}]"));
    let plain = config("");

    finds(&n1, &config("[scratch]\nrot = 1"), "line 2", &plain);
    let chmod = |mode| format!("chmod {mode} /etc/slurm/sstage.toml");
    finds(&n1, &chmod(666), "written by others", &chmod(644));
    finds(&n1, &chmod(600), "users cannot read", &chmod(644));

    finds(&n1, &config(r#"scratch.root = "/nvme""#), "/nvme is missing", "mkdir /nvme");
    cluster.mount_slowfs("/common", "/remote", "");
    finds(&n1, &config(r#"scratch.root = "/remote""#), "network file system", &plain);
    finds(&n1, "chmod 777 /scratch", "others than root", "chmod 1777 /scratch");
    finds(&n1, &config(r#"scratch.reserve = "1T""#), "within the reserve", &plain);

    let lustre = format!("mkdir /lustre; {}", volume(r#"path = "/lustre", kind = "pfs""#));
    finds(&n1, &lustre, "empty mount point", "mount -t tmpfs tmpfs /lustre");
    let dataset =
        |group| volume(&format!(r#"path = "/common", kind = "dataset", writers = ["{group}"]"#));
    finds(&n1, &dataset("curator"), "no such group", &dataset("curators"));
    n1.run("sstage doctor; touch /common/still-writable").ok().says("can be made read-only");
    let without_the_right = "setpriv --bounding-set -sys_admin sstage doctor";
    n1.run(without_the_right).exits(1).says("let slurmd make mount namespaces");
}

#[test]
fn faults_of_slurm_conf_and_sudo_are_found() {
    let cluster = Cluster::builder()
        .slurm_conf("PrologEpilogTimeout=600")
        .slurm_conf("EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld")
        .start();
    let shorter = r#"echo 'scratch.stage_out_timeout = "5m"' >/etc/slurm/sstage.toml"#;
    finds(&cluster.node("n1"), "true", "Timeout=600 would cut short", shorter);
    let rule = "install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage";
    finds(&cluster.root(), "true", "sudo does not let slurm", rule);
}

#[test]
fn run_in_job_needs_the_helpers_as_scripts() {
    // Older releases refuse the flag, so here scontrol alone claims it.
    let cluster = Cluster::builder()
        .config(r#"slurm_bin = "/opt/new""#)
        .slurm_conf("Prolog=/etc/slurm/prolog.d/*\nEpilog=/etc/slurm/epilog.sh")
        .setup("mkdir /opt/new /etc/slurm/prolog.d; echo '#!/bin/sh' >/etc/slurm/epilog.sh")
        .setup(
            r#"chmod +x /etc/slurm/epilog.sh; echo '#!/bin/sh
            /usr/bin/scontrol "$@" | sed "/^PrologFlags/s/=.*/= Alloc,Contain,RunInJob/"
            ' | install /dev/stdin /opt/new/scontrol"#,
        )
        .start();
    let add = "ln -s /usr/libexec/sstage/prolog /etc/slurm/prolog.d/50-sstage
        echo /usr/libexec/sstage/epilog >>/etc/slurm/epilog.sh";
    finds(&cluster.node("n1"), "true", "under RunInJob", add);
}

#[test]
fn a_scratch_root_that_job_container_takes_or_hides_is_found() {
    let conf = |lines: &str| format!("echo '{lines}' >/etc/slurm/job_container.conf");
    let good = conf("AutoBasePath=true\nBasePath=/run/containers");
    let cluster = Cluster::builder()
        .slurm_conf("PrologFlags=Contain\nJobContainerType=job_container/tmpfs")
        .setup(&good)
        .start();
    let (n1, n2) = (cluster.node("n1"), cluster.node("n2"));
    let (taken, hidden) = ("is job_container's BasePath", "which job_container hides");
    finds(&n1, &conf("BasePath=/scratch/"), taken, &conf("BasePath=/scratch/containers"));
    finds(&n1, &conf("BasePath=/run/containers Dirs=/tmp,/scratch"), hidden, &good);

    n1.run(&conf("BasePath=/run/containers\nNodeName=n[2-9] BasePath=/scratch")).ok();
    n1.run("sstage doctor").ok();
    finds(&n2, "true", taken, &conf("BasePath=/scratch\nNodeName=n[2-9] BasePath=none"));
    let link = format!("ln -s /scratch /run/n1; {}", conf("BasePath=/run/%n"));
    finds(&n1, &link, taken, &good);

    let in_shm = r#"mkdir /dev/shm/jobs
        echo 'scratch.root = "/dev/shm/jobs"' >/etc/slurm/sstage.toml"#;
    finds(&n1, in_shm, hidden, &conf("BasePath=/run/containers Dirs=/tmp"));
}

#[test]
fn jobs_run_with_the_base_path_that_doctor_suggests() {
    let conf = "AutoBasePath=true\nBasePath=/scratch/containers";
    let cluster = Cluster::builder()
        .slurm_conf("PrologFlags=Contain\nJobContainerType=job_container/tmpfs")
        .setup(&format!("echo '{conf}' >/etc/slurm/job_container.conf"))
        .start();
    for _ in 0..2 {
        let job = cluster.alice().sbatch("-w n1 --stage-to-scratch=/etc/hosts", "ls $SSTAGE_DIR");
        job.wait().completed().says("hosts");
        cluster.node("n1").run("sstage clean; test -d /scratch/containers; sstage doctor").ok();
    }
    cluster.assert_no_drain();
}

#[test]
fn the_cluster_is_asked_and_nodes_that_differ_are_named() {
    let cluster = Cluster::builder().nodes(7).config("scratch.reserve = '5%'").start();
    let root = cluster.root();
    root.run("sstage doctor --cluster")
        .ok()
        .says("n[1-7] (7 workers):")
        .says("the same sstage and settings");

    let replace = |node, path: &str, make: &str| {
        cluster
            .node(node)
            .run(&format!(
                "{make} >/run/other; chmod 755 /run/other; mount --bind /run/other {path}"
            ))
            .ok();
    };
    replace("n1", "/etc/slurm/sstage.toml", r#"printf '# The same.\n[scratch]\nreserve="5%%"\n'"#);
    replace("n2", "/etc/slurm/sstage.toml", "echo scratch.max_files = 9");
    replace("n3", "/etc/slurm/plugstack.conf", "echo");
    replace("n4", "/usr/bin/sstage", r#"printf '#!/bin/sh\necho {\\"findings\\":[]}\n'"#);
    cluster.node("n5").run("kill -STOP $(cat /run/slurmd.pid)").ok();
    cluster
        .alice()
        .sbatch("-w n6 --exclusive", "until test -e go; do sleep 0.1; done")
        .wait_until_running();
    let report = root.run("sstage doctor --cluster --timeout 8s").exits(1).stdout;
    for (nodes, words) in [
        ("n[1,7]", "the same sstage"),
        ("n2", "are not this machine's"),
        ("n3", "do not list sstage"),
        ("n4", "its sstage is older"),
        ("n5", "fault    worker"),
        ("n6", "--wait"),
    ] {
        let group = report.split("\n\n").find(|group| group.starts_with(&format!("{nodes} (")));
        assert!(group.is_some_and(|group| group.contains(words)), "{nodes}: {words}\n{report}");
    }
    let waiting = root.spawn("sstage doctor --cluster --wait --nodes n6 --json");
    waiting.wait_for("is queued for n6");
    cluster.alice().run("touch go").ok();
    waiting.wait().ok().says(r#""workers":[{"nodes":"n6","count":1"#);
}

#[test]
fn a_job_limit_without_quotas_is_a_fault_and_fails_no_job() {
    let cluster = Cluster::builder().config("scratch.job_limit = '1M'").start();
    cluster
        .node("n1")
        .run("sstage doctor")
        .exits(1)
        .says("job_limit cannot hold, as /scratch has no project quotas")
        .says("prjquota");
    cluster.alice().run("head -c 2M /dev/urandom >file; srun --stage-to-scratch=file true").ok();
}
