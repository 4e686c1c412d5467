//! Jobs whose sources are URLs.

use super::{SET, WEB, put_odd, sent_by_odd, with_odd_store};
use crate::cluster::{Cluster, Ran};

/// Runs `script` as alice in the scratch of each node.
#[track_caller]
fn srun(cluster: &Cluster, options: &str, script: &str) -> Ran {
    cluster.alice().run(&format!("srun {options} bash -ec 'cd $SSTAGE_DIR; {script}'"))
}

/// Nothing that sstage keeps or logs on a node holds `secret`.
#[track_caller]
fn assert_is_not_kept(cluster: &Cluster, secret: &str) {
    for node in cluster.nodes() {
        let places = "/var/lib/sstage /scratch /var/log/slurm/*.syslog";
        cluster.node(&node).run(&format!("grep -rlsF -D skip {secret} {places} | (! grep .)")).ok();
    }
}

#[test]
fn keys_prefixes_globs_and_archives_are_staged_on_one_node_and_on_two() {
    let cluster = Cluster::builder().with_s3().start();
    let alice = cluster.alice();
    alice.run(SET).ok();
    alice.run("mkdir tars; tar cf tars/a.tar -C set a; (cd set; zip -qr ../tars/b.zip b)").ok();
    alice.run("sstage copy set s3://private/set; sstage copy tars s3://private/tars").ok();

    let sources = "s3://private/set,s3://private/set/a/1.txt:in/,s3://private/set/*/*.txt:texts,\
        s3://private/tars/*:members:extract,s3://private/absent::optional,\
        s3://private/set/a/:later:background";
    let compare = r#"diff -r -x "*.log" ~/set set; diff -r set/a later; diff -r set/b members/b
        cat in/1.txt texts/* members/a/1.txt; find . -name "*.log"; ls -A | xargs"#;
    for nodes in [1, 2] {
        let options = format!("-N{nodes} '--stage-to-scratch={sources}' '--stage-exclude=*.log'");
        let ran = srun(&cluster, &options, compare).ok();
        assert_eq!(ran.stdout.matches("one\n").count(), 3 * nodes, "{ran}");
        ran.says(".tmp in later members set texts\n")
            .says("there is no s3://private/absent, which is optional")
            .never_says("run.log");
    }

    let shares =
        srun(&cluster, "-N2 --stage-to-scratch=s3://private/set::split", "find set -type f");
    let whole = alice.run("find set -type f | LC_ALL=C sort").ok().stdout;
    let mut files: Vec<&str> = shares.stdout.lines().collect();
    files.sort();
    assert_eq!(files, whole.lines().collect::<Vec<_>>(), "{shares}");

    let option = "-N2 '--stage-to-scratch=s3://private/tars/*::split+extract'";
    let unpacked = srun(&cluster, option, "ls").ok();
    assert!(["a\nb\n", "b\na\n"].contains(&&*unpacked.stdout), "{unpacked}");

    let typo = alice.sbatch("--stage-to-scratch=s3://private/sets", "echo began");
    typo.wait().failed().says("no such object or prefix").never_says("began");
    // A mistyped bucket is no missing source.
    srun(&cluster, "--stage-to-scratch=s3://privat/set::optional", "true").fails().says("bucket");
    cluster.assert_clean();
}

#[test]
fn keys_in_variables_reach_the_nodes_and_are_kept_nowhere() {
    let cluster = Cluster::builder().with_s3().start();
    cluster.alice().run("echo hello >file; sstage copy file s3://private/").ok();
    let (bob, endpoint) = (cluster.user("bob"), "export AWS_ENDPOINT_URL=http://127.0.0.1:8333");
    let submit = "sbatch --parsable -N2 --stage-to-scratch=s3://private/file::cache \
        --wrap='srun cat $SSTAGE_DIR/file && echo staged && sleep 600'";
    let job = |variables: &str| {
        let submitted = bob.run(&format!("{endpoint} {variables}; {submit}")).ok();
        bob.job(submitted.stdout.trim().parse().unwrap())
    };
    let allowed = job("AWS_ACCESS_KEY_ID=reader AWS_SECRET_ACCESS_KEY=reader-secret");
    allowed.wait_for("hello\nhello\nstaged");
    assert_is_not_kept(&cluster, "reader-secret");
    allowed.cancel().wait().never_says("reader-secret");

    job("").wait().failed().says("403").never_says("hello");
    cluster.assert_clean();
}

#[test]
fn many_nodes_download_once_and_agree_on_an_object_that_changes() {
    let cluster = with_odd_store(Cluster::builder().nodes(3));
    let alice = cluster.alice();
    alice
        .run("cd odd/keys; for n in 1 2 3 4; do head -c 9000000 /dev/urandom >set%2F$n; done")
        .ok();
    let compare = "for n in 1 2 3 4; do cmp set/$n ~/odd/keys/set%2F$n; done";
    srun(&cluster, "-N3 --stage-to-scratch=s3://odd/set", compare).ok();
    assert_eq!(sent_by_odd(&cluster), 36_000_000);

    alice.run("head -c 9000000 /dev/urandom >odd/next/set%2F2").ok();
    srun(&cluster, "-N3 --stage-to-scratch=s3://odd/set", compare).ok();
    alice.run("touch odd/no-ranges").ok();
    srun(&cluster, &format!("-N3 --stage-to-scratch={WEB}/set/1"), "cmp 1 ~/odd/keys/set%2F1").ok();
    cluster.assert_clean();
}

#[test]
fn the_cache_follows_the_tags_and_serves_only_what_may_be_read_now() {
    let config = r#"volume = [{ path = "s3://odd/set", kind = "dataset", cache = true }]"#;
    let cluster = with_odd_store(Cluster::builder().config(config));
    let stage = || srun(&cluster, "-w n1 --stage-to-scratch=s3://odd/set", "cat set/*");
    put_odd(&cluster, &[("set/a", "first"), ("set/b", "-old")]);
    stage().ok().stdout_is("first-old");
    assert_eq!(sent_by_odd(&cluster), 9);
    stage().ok().stdout_is("first-old");
    assert_eq!(sent_by_odd(&cluster), 0);

    // Its size and its time stay the same.
    put_odd(&cluster, &[("set/b", "-new")]);
    stage().ok().stdout_is("first-new");
    assert_eq!(sent_by_odd(&cluster), 4);

    cluster.alice().run("touch odd/denied/set%2Fa").ok();
    stage().fails().says("s3://odd/set/a").says("403").stdout_is("");
    cluster.assert_clean();
}

#[test]
fn a_signed_query_is_sent_and_is_never_shown_or_kept() {
    let cluster = with_odd_store(Cluster::builder());
    let alice = cluster.alice();
    put_odd(&cluster, &[("file", "hello")]);
    let source = |signature| format!("'{WEB}/file?v=1&X-Amz-Signature={signature}'");
    let option = |signature| format!("-N2 --stage-to-scratch={}::cache", source(signature));
    alice.write("odd/signature", "v=1&X-Amz-Signature=hush1");
    let job = alice.sbatch(&option("hush1"), "srun cat $SSTAGE_DIR/file; sleep 600");
    job.wait_for("hellohello");
    assert_is_not_kept(&cluster, "hush");
    job.cancel().wait().never_says("hush");
    sent_by_odd(&cluster);

    // The cache knows it when it is signed again, and an old signature gets nothing.
    alice.write("odd/signature", "v=1&X-Amz-Signature=hush2");
    let stage = |signature| srun(&cluster, &option(signature), "cat file").never_says("hush");
    stage("hush2").ok().stdout_is("hellohello").says("Slurm records a signed URL");
    assert_eq!(sent_by_odd(&cluster), 0);
    stage("hush1").fails().says("403").stdout_is("");
    for command in ["copy URL out", "plan URL", "pack URL a.sqsh", "copy odd.log URL"] {
        let command = command.replace("URL", &source("hush1"));
        alice.run(&format!("sstage {command}")).fails().never_says("hush");
    }
    assert_is_not_kept(&cluster, "hush");
    cluster.assert_clean();
}

#[test]
fn a_volumes_limit_on_requests_holds_for_its_urls() {
    let config = r#"volume = [{ path = "s3://odd/set", kind = "object", max_requests = 2 }]"#;
    let cluster = with_odd_store(Cluster::builder().config(config));
    let alice = cluster.alice();
    alice.run("for n in $(seq 30); do echo $n >odd/keys/set%2F$n; done; touch odd/slow").ok();
    srun(&cluster, "--stage-to-scratch=s3://odd/set", "ls set | wc -l").ok().stdout_is("30");
    alice.run("sstage copy s3://odd/set copy").ok();
    let most: u32 = alice.run("sort -n odd/slow | tail -1").ok().stdout.trim().parse().unwrap();
    assert!(most <= 2, "{most} objects were read at once");
}

#[test]
fn all_nodes_get_one_commit_of_a_branch_that_moves() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.write("hub.py", include_str!("../../fixtures/moving_hub.py"));
    alice.run("setsid python3 hub.py 8400 &>hub.log &").ok();
    alice.eventually(": </dev/tcp/127.0.0.1/8400");
    for is_on in [true, false] {
        cluster.configure(&format!("exchange.enabled = {is_on}"));
        let job = "HF_ENDPOINT=http://127.0.0.1:8400 srun -N2 --stage-to-scratch=hf://org/model bash -c 'echo $(<$SSTAGE_DIR/model/commit)'";
        let ran = alice.run(job).ok();
        let commits: Vec<&str> = ran.stdout.lines().collect();
        assert!(commits[0].len() == 40 && commits[0] == commits[1], "{ran}");
    }
}

#[test]
fn ranges_and_two_stars_match_keys_and_a_relative_setting_counts() {
    let cluster = with_odd_store(Cluster::builder());
    put_odd(
        &cluster,
        &[("s/08.tar", "a"), ("s/09.tar", "b"), ("s/x/y/1.pq", "c"), ("s/1.pq", "d")],
    );
    cluster.alice().run("mv .aws/config cfg").ok();
    let stage = |sources: &str| {
        let list = "bash -c 'cd $SSTAGE_DIR; echo $(find * -type f | LC_ALL=C sort)'";
        cluster
            .alice()
            .run(&format!("AWS_CONFIG_FILE=cfg srun -N2 '--stage-to-scratch={sources}' {list}"))
    };
    let all = "pq/1.pq pq/x/y/1.pq tars/08.tar";
    stage("s3://odd/s/{08..08}.tar:tars,s3://odd/s/**/*.pq:pq")
        .ok()
        .stdout_is(&format!("{all}\n{all}"));
    stage("s3://odd/s/{08..10}.tar").fails().says("10.tar is missing");
}

#[test]
fn a_download_that_is_killed_starts_again() {
    let cluster = with_odd_store(Cluster::builder());
    let alice = cluster.alice();
    put_odd(&cluster, &[("set/a", "whole")]);
    alice.run("pkill -STOP -f '^python3 odd_store'").ok();
    let job = alice.sbatch(
        "-w n1 --storage-checks=off --stage-to-scratch=s3://odd/set",
        "cat $SSTAGE_DIR/set/a",
    );
    cluster
        .node("n1")
        .eventually("ss -Htp dport = 8400 | grep -q objects && pkill -KILL -x objects");
    alice.run("pkill -CONT -f '^python3 odd_store'").ok();
    job.wait().completed().says("whole");
    cluster.assert_clean();
}
