use crate::Workspace;

const TREE: &str = r#"
    long=$(printf 'n%.0s' {1..200})
    mkdir -p src/{empty,locked,$long/$long}
    seq 1000 > src/$long/$long/file
    seq 400000 > src/medium
    head -c 9M /dev/urandom > src/large
    touch src/nothing src/locked/inside src/$'caf\xe9' src/$long$'\nline'
    echo run > src/tool
    chmod 775 src/tool; chmod 400 src/medium; chmod 555 src/locked
    ln src/tool src/same
    ln -s $long/$long/file src/link
    find src -exec touch -h -d @1600000000.25 {} +
"#;

#[test]
fn a_tar_unpacks_to_the_tree_it_was_made_from_whatever_its_name() {
    let here = Workspace::after(TREE);
    for (pack, time) in [
        ("tar -C src -c . --format=gnu --label=backup", "%Ts"),
        ("tar -C src -c . --format=pax --pax-option=comment=global", "%T@"),
        ("tar -C src -c . | gzip -1", "%Ts"),
        ("tar -C src -c . | split -b 3000001 --filter='gzip -1'; head -c 999 /dev/zero", "%Ts"),
        ("tar -C src -c . | split -b 3000001 --filter='zstd --long=28'", "%Ts"),
    ] {
        here.run(&format!("rm -rf out; ({pack}) > data.bin; sstage copy --extract data.bin out"));
        here.assert_same("src", "out", &format!("%m %n {time}"));
    }
}

#[test]
fn each_compression_is_undone_in_one_piece_in_blocks_and_in_streams_that_were_joined() {
    let here =
        Workspace::after("mkdir src; seq 200000 > src/text; head -c 700K /dev/urandom > src/noise");
    let in_streams = |tool| format!("split -b 300001 --filter='{tool}'");
    for pack in [
        "xz -0",
        "xz -0 -T2 --block-size=200000 --check=sha256",
        "lzma -0",
        "bzip2 -1",
        "lz4",
        "lz4 -B4 -BD",
        "lz4 -l",
        "pzstd -1 -p2",
        &in_streams("xz -0; head -c 4 /dev/zero"),
        &in_streams("bzip2 -1"),
        &in_streams("lz4"),
        &in_streams("zstd -1"),
    ] {
        here.run(&format!(
            "rm -rf out; tar -C src -c . | {pack} > in; sstage copy --extract in out"
        ));
        here.assert_same("src", "out", "%m %Ts");
    }
}

#[test]
fn a_compressed_file_that_is_no_tar_becomes_that_file() {
    let here = Workspace::after(
        "mkdir src packed; seq 99999 > src/a.csv; head -c 3M /dev/zero > src/disk.img
         touch src/empty; echo hi > src/b; seq 9 > src/c; seq 8 > src/plain; chmod 600 src/b
         cp -p src/* packed; cd packed
         gzip a.csv; zstd -q --rm disk.img; xz empty; bzip2 b; lz4 -qm --rm c; gzip plain
         mv plain.gz plain",
    );
    here.run(
        "sstage copy --extract 'packed/*' out; sstage copy --extract --subdirs 'packed/*' sub",
    );
    here.assert_same("src", "out", "%m %Ts");
    here.assert_same("src", "sub", "%m %Ts");
}

#[test]
fn the_owner_can_enter_and_read_whatever_modes_the_archive_has() {
    let here = Workspace::after("mkdir -p d/e; echo hi > d/e/f");
    for (mode, expected) in [("644", "755 755 644"), ("0", "500 500 400"), ("310", "710 710 710")] {
        let script = format!(
            "rm -rf out; tar --mode={mode} -cf x.tar d; sstage copy --extract x.tar out >&2
             echo -n $(stat -c %a out/d out/d/e out/d/e/f)"
        );
        assert_eq!(here.run(&script), expected);
    }
}

#[test]
fn a_zip_unpacks_to_the_tree_it_was_made_from() {
    let here = Workspace::after(TREE);
    for pack in [
        "zip -qry -1 ../a.zip .",
        "zip -qry -0 ../a.zip .",
        "zip -qry -1 -fz ../a.zip .",
        // Unless it is patched, Info-ZIP 3.0 cannot give a link a data descriptor.
        "zip -qy ../a.zip link; zip -qry -1 -fd ../a.zip . -x link",
    ] {
        here.run(&format!("rm -rf out a.zip; cd src; {pack}"));
        here.run("sstage copy --extract a.zip out");
        here.assert_same("src", "out", "%m %Ts");
    }
}

#[test]
fn a_zip_from_windows_gets_directories_and_usable_modes_in_any_order() {
    let here = Workspace::after(
        r#"python3 -c '
import zipfile
with zipfile.ZipFile("a.zip", "w") as archive:
    for name in ["d\\one", "d\\e\\", "two"]:
        member = zipfile.ZipInfo(name)
        member.create_system = 0
        archive.writestr(member, name[-3:] * ("e\\" not in name))
    archive.filelist.reverse()'"#,
    );
    let listing = here.run(
        r"sstage copy --extract a.zip out >&2; cd out
          find * -printf '%p %m\n' | sort; cat d/one two",
    );
    assert_eq!(listing, "d 755\nd/e 755\nd/one 644\ntwo 644\nonetwo");
}

#[test]
fn sparse_members_keep_their_holes_in_every_format() {
    let here = Workspace::after(
        "mkdir src; truncate -s 40M src/holes; echo after > src/plain
         for at in {1..30}; do echo $at | dd of=src/holes bs=1M seek=$at conv=notrunc; done",
    );
    for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"] {
        here.run(&format!(
            "rm -rf out; tar -C src -cSf a.tar --format={format} holes plain
             sstage copy --extract a.tar out; test $(stat -c %b out/holes) -lt 2000"
        ));
        here.assert_same("src", "out", "%s");
    }
}

#[test]
fn the_last_of_repeated_members_wins_and_earlier_hard_links_keep_their_content() {
    let here = Workspace::after(
        "echo first > a; ln a b; tar -cf x.tar a b a; rm a
         for n in {1..20}; do echo $n > a; tar -rf x.tar ./a; done",
    );
    assert_eq!(here.run("sstage copy --extract x.tar out >&2; cat out/{a,b}"), "20\nfirst\n");
}

#[test]
fn archives_joined_by_cat_lose_nothing() {
    let here = Workspace::after("touch a b; (tar -cz a; tar -cz b) > x.tgz");
    assert_eq!(here.run("sstage copy --extract x.tgz out >&2; ls out"), "a\nb\n");
}

#[test]
fn excluded_members_and_all_below_them_are_left_out() {
    let here = Workspace::after(
        "mkdir -p d/.git/objects; touch d/.git/objects/x d/a.log d/kept
         tar -cf x.tar d; zip -qrD x.zip d",
    );
    for archive in ["x.tar", "x.zip"] {
        let script = format!(
            "rm -rf out; sstage copy --extract --exclude .git --exclude '*.log' {archive} out >&2
             find out"
        );
        assert_eq!(here.run(&script), "out\nout/d\nout/d/kept\n");
    }
}

#[test]
fn a_hard_link_to_an_excluded_member_is_an_error() {
    Workspace::after("echo data > a; ln a b; tar -cf x.tar a b")
        .fails("sstage copy --extract --exclude a x.tar out", &["x.tar", "hard link b", "hint:"]);
}

#[test]
fn special_members_are_reported_and_special_bits_dropped() {
    let here =
        Workspace::after("mkfifo pipe; touch tool; chmod 6755 tool; tar -cf x.tar pipe tool");
    assert!(here.run("sstage copy --extract x.tar out 2>&1").contains("pipe"));
    assert_eq!(here.run("stat -c '%n %a' out/*"), "out/tool 755\n");
}

#[test]
fn the_destination_keeps_its_own_mode() {
    let here = Workspace::after("mkdir -m 777 src; touch src/a; mkdir -m 700 out");
    let script = "tar -C src -cf x.tar .; sstage copy --extract x.tar out >&2; stat -c %a out";
    assert_eq!(here.run(script), "700\n");
}

#[test]
fn unpacking_again_replaces_files_and_links_without_writing_through_them() {
    let here = Workspace::after(
        "mkdir src out; echo new > src/a; ln src/a src/b; ln -s a src/c; tar -C src -cf x.tar .
         echo old > other; ln other out/a; ln -s ../other out/b; touch out/c",
    );
    here.run("sstage copy --extract x.tar out; sstage copy --extract x.tar out; grep old other");
    here.assert_same("src", "out", "%n");
}

#[test]
fn read_only_directories_are_filled_without_privileges_and_can_be_filled_again() {
    let here = Workspace::after(
        "mkdir -p src/a/b; touch src/a/b/c; chmod -R a-w src; tar -C src -cf x.tar a",
    );
    for _ in 0..2 {
        here.run(
            r#"setpriv --bounding-set=-all "$SSTAGE" --config "$CONFIG" copy --extract x.tar out"#,
        );
        here.assert_same("src", "out", "%m %Ts");
    }
}
