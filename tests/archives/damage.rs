use crate::Workspace;

const ARCHIVES: &str = "seq 20000 > a; seq 9 > b
    tar -cf x.tar b a; gzip -k x.tar; zstd -q x.tar; zip -q x.zip a b; zip -q0 stored.zip a b
    xz -0k x.tar; bzip2 -k x.tar; lz4 -qm x.tar; gzip -k a";

#[test]
fn a_cut_archive_is_an_error_that_names_it() {
    let here = Workspace::after(ARCHIVES);
    for (archive, kept) in [
        ("x.tar", "1024"), // between two members
        ("x.tar", "1100"),
        ("x.tar", "5000"),
        ("x.tar.gz", "5000"),
        ("x.tar.gz", "-1"),
        ("x.tar.zst", "5000"),
        ("x.tar.zst", "-1"),
        ("x.tar.xz", "2000"),
        ("x.tar.xz", "-1"),
        ("x.tar.bz2", "5000"),
        ("x.tar.bz2", "-1"),
        ("x.tar.lz4", "5000"),
        ("x.tar.lz4", "-8"), // after its last block
        ("a.gz", "5000"),
        ("x.zip", "5000"),
        ("x.zip", "-1"),
    ] {
        let script =
            format!("rm -rf out; head -c {kept} {archive} > part; sstage copy --extract part out");
        here.fails(&script, &["part", "cut short", "hint:"]);
    }
}

#[test]
fn a_cut_zip_is_not_mistaken_for_the_zip_stored_in_it() {
    let here = Workspace::after(ARCHIVES);
    here.run("zip -q0 outer.zip x.zip a; head -c -100000 outer.zip > part");
    here.fails("sstage copy --extract part out", &["cut short"]);
}

#[test]
fn a_corrupt_archive_is_an_error_that_names_it() {
    let here = Workspace::after(ARCHIVES);
    for archive in
        "x.tar x.tar.gz x.tar.zst x.tar.xz x.tar.bz2 x.tar.lz4 x.zip stored.zip".split(' ')
    {
        here.run(&format!("rm -rf out; printf XXXX | dd of={archive} bs=1 seek=1030 conv=notrunc"));
        here.fails(&format!("sstage copy --extract {archive} out"), &[archive, "damaged", "hint:"]);
    }
}

#[test]
fn what_cannot_be_unpacked_is_refused_with_the_fix() {
    let here = Workspace::after(ARCHIVES);
    for (make, words) in [
        ("7z a -bso0 in.7z a; mv in.7z in", "7z format"),
        ("cp a in", "leave out `extract`"),
        ("echo '<!DOCTYPE html>' > in", "web page"),
        ("touch in", "is empty"),
        ("zip -qP secret in.zip a; mv in.zip in", "encrypted"),
        ("7z a -bso0 -mm=PPMd in.zip a; mv in.zip in", "PPMD"),
        ("mkdir in", "not a file"),
        ("mkfifo in", "not a file"),
    ] {
        here.fails(
            &format!("rm -rf in out; {make}; sstage copy --extract in out"),
            &[words, "hint:"],
        );
    }
}

#[test]
fn what_is_named_like_a_tar_is_not_taken_for_a_lone_file() {
    let here = Workspace::after(ARCHIVES);
    here.fails(
        "gzip < x.tar.gz > twice.tgz; sstage copy --extract twice.tgz out",
        &["not a tar", "hint:"],
    );
}

#[test]
fn a_tar_without_its_end_marker_is_refused_with_a_command_that_mends_it() {
    let here = Workspace::after(ARCHIVES);
    for compress in ["cat", "xz"] {
        here.run(&format!("rm -rf out; head -c 1024 x.tar | {compress} > FILE"));
        here.fails("sstage copy --extract FILE out", &["no end marker", "checksum"]);
        here.run(
            r#"sstage copy --extract FILE out 2> said || eval "$(grep -o 'head -c.*' said)"
               sstage copy --extract FILE out; cmp b out/b"#,
        );
    }
}

#[test]
fn a_lack_of_memory_is_not_blamed_on_the_archive() {
    let here = Workspace::after(ARCHIVES);
    here.run("zstd --long=31 < x.tar > long; sstage copy --extract long out");
    // With one arena for each thread, malloc alone would reach the limit.
    let limited = "ulimit -v 1000000; MALLOC_ARENA_MAX=1 sstage copy --extract";
    here.fails(&format!("{limited} long out"), &["too little memory", "2.0 GiB", "--long"]);
    here.run("lzma -0 < x.tar > wide; printf '\x40' | dd of=wide bs=1 seek=4 conv=notrunc");
    here.fails(&format!("{limited} wide out"), &["too little memory"]);
}

#[test]
fn a_full_disk_is_not_blamed_on_the_archive() {
    let here = Workspace::after("head -c 4M /dev/zero > a; tar -czf x.tgz a; mkdir small");
    here.fails(
        r#"unshare -m sh -c 'mount -t tmpfs -o size=1m none small &&
           "$SSTAGE" --config "$CONFIG" copy --extract x.tgz small/out'"#,
        &["x.tgz", "No space left"],
    );
}
