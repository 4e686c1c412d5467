//! `sstage copy`, `plan`, `pack` and `check` with URLs.

use super::{SET, WEB, put_odd, with_odd_store};
use crate::cluster::Cluster;

#[test]
fn a_tree_goes_to_a_bucket_and_comes_back_as_files_or_as_an_image() {
    let cluster = Cluster::builder().with_s3().start();
    let run = |script: &str| cluster.alice().run(script);
    run(SET).ok();
    run("sstage copy set s3://private/set").ok().says("copied 5 files");
    run("sstage copy s3://private/set back; diff -r set back").ok();
    // A second run replaces what has changed, and deletes nothing.
    run("echo new >set/a/1.txt; echo own >back/own; sstage copy set/ s3://private/set/").ok();
    run("sstage copy s3://private/set/ back; rm back/own; diff -r set back").ok();

    run("sstage copy set/a/1.txt s3://private/one/; sstage copy s3://private/one/1.txt .").ok();
    run("sstage copy set/a/run.log s3://private/one; sstage copy s3://private/one/run.log in/")
        .ok();
    run("cat 1.txt in/run.log").ok().stdout_is("new\nlog");
    run("sstage copy 'set/a/*.log' s3://private/logs; sstage copy 's3://private/l*/*' logs; ls logs")
        .ok()
        .stdout_is("run.log");
    run("sstage copy --exclude c --exclude '*.log' s3://private/set some; find some/? | sort")
        .ok()
        .stdout_is("some/a\nsome/a/1.txt\nsome/b");
    run("sstage plan s3://private/set").ok().says("s3://private/set: 5 files, 19.1 MiB");

    run("sstage pack s3://private/set s3://private/set.sqsh").ok();
    run("srun --stage-to-scratch=s3://private/set.sqsh::mount sh -c 'diff -r set $SSTAGE_DIR/set'")
        .ok();
    run("tar czf a.tgz -C set a; sstage copy a.tgz s3://public").ok();
    cluster
        .user("bob")
        .run("sstage copy --extract http://127.0.0.1:8333/public/a.tgz out; ls -A . out; cat out/a/1.txt")
        .ok()
        .says("new")
        .never_says(".sstage");
}

#[test]
fn parts_and_lone_files_are_unpacked_from_urls() {
    let cluster = Cluster::builder().with_s3().start();
    let run = |script: &str| cluster.alice().run(script);
    run("mkdir up; seq 99999 >f; tar cf n1.tar f; tar cz n1.tar | split -b 50K - up/all.tgz.part
        gzip <f >'up/a b.csv.gz'; sstage copy up s3://public/up")
    .ok();
    run("sstage copy --extract --nested --subdirs 's3://public/up/*' out
        cmp f out/all/n1/f && cmp f 'out/a b.csv'")
    .ok();
    run("sstage copy --extract http://127.0.0.1:8333/public/up/a%20b.csv.gz web; ls -A web")
        .ok()
        .stdout_is("a b.csv");
    run("srun -N2 '--stage-to-scratch=s3://public/up/*::extract+nested' \
        sh -c 'cmp f $SSTAGE_DIR/n1/f && cmp f $SSTAGE_DIR/a*'")
    .ok();
    cluster.assert_clean();
}

#[test]
fn each_slip_gets_its_cause_and_its_fix_and_leaves_nothing() {
    let config = r#"volume = [{ path = "s3://public", kind = "dataset" }]"#;
    let cluster = Cluster::builder().with_s3().config(config).start();
    let alice = cluster.alice();
    alice.run("mkdir data; echo 1 >data/file; sstage copy data s3://private/data").ok();
    for (command, cause) in [
        ("sstage copy s3://private/dat out", "no such object or prefix"),
        ("sstage copy s3://private/data/file/ out", "no final slash"),
        ("sstage copy http://127.0.0.1:8333/public/absent out", "no such file"),
        ("sstage copy 's3://private/data/*.tar' out", "nothing matches"),
        ("sstage copy s3://privat/data out", "bucket"),
        ("sstage copy s3://private//data out", "doubled slash"),
        ("sstage copy s4://private/data out", "unknown scheme"),
        ("sstage copy s3:/private/data out", "s3://"),
        ("sstage copy data s3:/private/out", "s3://"),
        ("sstage copy --extract s3://private/data out", "it is a prefix"),
        ("sstage copy s3://private/data s3://private/out", "to a directory first"),
        ("sstage copy absent s3://private/out", "absent"),
        ("sstage copy data s3://public/out", "a read-only dataset"),
        ("sstage copy data http://127.0.0.1:8333/out", "can only be read"),
        ("AWS_PROFILE=reader sstage copy data s3://private/out", "403"),
        (
            "HOME=/nowhere AWS_ENDPOINT_URL=http://127.0.0.1:8333 sstage plan s3://private/data",
            "403",
        ),
        ("sstage check -- --stage-out=out:s3://public/out true", "[url-on-dataset]"),
    ] {
        alice.run(command).exits(1).says(cause).says("\nhint: ");
        alice.run(&format!("test ! -e out # after {command}")).ok();
    }

    // The nodes may see what this machine does not.
    let check = |source| alice.run(&format!("sstage check -- --stage-to-scratch={source} true"));
    check("s3://private/dat").ok().says("[unreachable-url]");
    check("s3://private/data").ok().never_says("no such");
    check("s3://private/dat::optional").ok().never_says("no such");
}

#[test]
fn a_key_that_is_no_path_is_refused_and_a_folder_marker_is_a_directory() {
    let cluster = with_odd_store(Cluster::builder());
    let alice = cluster.alice();
    put_odd(
        &cluster,
        &[
            ("up/../../escaped", "x"),
            ("doubled/a//b", "x"),
            ("both/a", "file"),
            ("both/a.txt", "between"),
            ("both/a/b", "below"),
            ("marked/", ""),
            ("marked/empty/", ""),
            ("marked/full", ""),
            ("marked/full/a", "x"),
            ("marked2", "beside"),
        ],
    );
    for (prefix, cause) in
        [("up", "`..`"), ("doubled", "doubled slash"), ("both", "an object and also a prefix")]
    {
        alice.run(&format!("sstage copy s3://odd/{prefix} {prefix}")).exits(1).says(cause);
    }
    alice.run("find /pfs -name escaped 2>/dev/null | (! grep .)").ok();
    alice.run("sstage copy s3://odd/both/a a; cat a").ok().stdout_is("file").says("with a slash");
    alice.run("sstage copy s3://odd/both/a/ dir; cat dir/b").ok().stdout_is("below");
    alice
        .run("sstage copy s3://odd/marked marked; find marked -printf '%y %p\\n' | sort")
        .ok()
        .stdout_is("d marked\nd marked/empty\nd marked/full\nf marked/full/a");
}

#[test]
fn an_object_arrives_whole_though_it_changes_or_its_server_knows_no_ranges() {
    let cluster = with_odd_store(Cluster::builder());
    let alice = cluster.alice();
    for url in ["s3://odd/big", &format!("{WEB}/big")] {
        alice.run("for at in keys next; do head -c 20000000 /dev/urandom >odd/$at/big; done").ok();
        alice.run(&format!("sstage copy {url} copy; test ! -e odd/next/big")).ok();
        alice.run("cmp copy odd/keys/big").ok();
    }
    alice.run(&format!("rm copy; touch odd/no-ranges; sstage copy {WEB}/big copy")).ok();
    alice.run("cmp copy odd/keys/big").ok();
}
