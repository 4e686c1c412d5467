use crate::Workspace;

const ARCHIVES: &str = "seq 20000 > a; seq 9 > b
    tar -cf x.tar b a; gzip -k x.tar; zstd -q x.tar; zip -q x.zip a b; zip -q0 stored.zip a b";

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
    for archive in ["x.tar", "x.tar.gz", "x.tar.zst", "x.zip", "stored.zip"] {
        here.run(&format!("rm -rf out; printf XXXX | dd of={archive} bs=1 seek=1030 conv=notrunc"));
        here.fails(&format!("sstage copy --extract {archive} out"), &[archive, "damaged", "hint:"]);
    }
}

#[test]
fn what_cannot_be_unpacked_is_refused_with_the_fix() {
    let here = Workspace::after(ARCHIVES);
    for (make, words) in [
        ("xz < x.tar > in", "xz -dc"),
        ("cp a in", "leave out `extract`"),
        ("gzip < a > in", "not a tar archive"),
        ("touch in", "is empty"),
        ("zip -qP secret in.zip a; mv in.zip in", "encrypted"),
        ("zip -qZ bzip2 in.zip a; mv in.zip in", "BZIP2"),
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
fn a_full_disk_is_not_blamed_on_the_archive() {
    let here = Workspace::after("head -c 4M /dev/zero > a; tar -czf x.tgz a; mkdir small");
    here.fails(
        r#"unshare -m sh -c 'mount -t tmpfs -o size=1m none small &&
           "$SSTAGE" --config "$CONFIG" copy --extract x.tgz small/out'"#,
        &["x.tgz", "No space left"],
    );
}
