//! `--subdirs` and `--nested`.

use crate::Workspace;

/// `classes` has an archive of each directory of `src`.
const CLASSES: &str = "mkdir -p src/n{1..5}/sub classes
    for n in {1..5}; do seq $n > src/n$n/1.jpg; seq 9 > src/n$n/sub/2.jpg; done
    head -c 9M /dev/urandom | tee src/n1/large > src/n3/large; ln src/n1/1.jpg src/n1/same
    tar -C src/n1 -cf classes/n1.tar .; tar -C src/n2 -czf classes/n2.tar.gz 1.jpg sub
    (cd src/n3; zip -qr1 ../../classes/n3.zip .); tar -C src/n4 -cJf classes/n4.txz .
    (cd src/n5; zip -qr ../../classes/n5.ZIP .)";

#[test]
fn subdirs_gives_each_archive_a_directory() {
    let here = Workspace::after(CLASSES);
    for _ in 0..2 {
        here.run("sstage copy --extract --subdirs 'classes/*' out");
        here.assert_same("src", "out", "%m %n");
    }
}

#[test]
fn nested_gives_each_inner_archive_a_directory_whatever_holds_it() {
    let here = Workspace::after(CLASSES);
    for pack in ["tar -c *", "tar -c * | zstd -1", "zip -q0 - *", "zip -q1 -n .none - *"] {
        here.run(&format!("rm -rf out; (cd classes; {pack}) > all"));
        for _ in 0..2 {
            here.run("sstage copy --extract --nested all out");
            here.assert_same("src", "out", "%m %n");
        }
    }
    here.run("tar -cf set.tar classes; sstage copy --extract --nested --subdirs set.tar both");
    here.assert_same("src", "both/set/classes", "%m %n");
    here.run("sstage plan --extract --nested set.tar | grep '13 files'");
}

#[test]
fn nested_goes_down_one_level_and_only_into_what_is_named_and_made_like_an_archive() {
    let here = Workspace::after(
        "touch f; tar -cf deep.tar f; tar -cf inner.tar deep.tar; zip -q - f > a.npz
         gzip -k f; echo resources > ._inner.tar; cp deep.tar ...tar
         tar -cf all.tar inner.tar a.npz f.gz ._inner.tar ...tar",
    );
    let listing = here
        .run("sstage copy --extract --nested all.tar out >&2; find out -type f | LC_ALL=C sort");
    assert_eq!(listing, "out/...tar\nout/._inner.tar\nout/a.npz\nout/f.gz\nout/inner/deep.tar\n");
}

#[test]
fn excludes_count_from_the_top_of_the_copy() {
    let here = Workspace::after(
        "touch a b; for n in 1 2 3; do tar -cf $n.tar a b; done; tar -cf all.tar [123].tar",
    );
    let script = "sstage copy --extract --nested --subdirs --exclude all/1/a --exclude 2.tar --exclude 3 all.tar out >&2";
    assert_eq!(here.run(&format!("{script}; find out -type f")), "out/all/1/b\n");
}

#[test]
fn an_inner_archive_is_confined_and_named_in_errors() {
    let here = Workspace::after(
        "mkdir d beside; touch f; tar -C d -cPf up.tar ../f; tar -cf a.tar f; ln -s ../beside a
         head -c 512 a.tar > cut.tar
         tar -cf 1.tar up.tar; tar -cf 2.tar a a.tar; tar -cf 3.tar cut.tar",
    );
    let unpack = |n| format!("sstage copy --extract --nested {n}.tar out{n}");
    here.fails(&unpack(1), &["1.tar: its member up.tar", "`..`"]);
    here.fails(&unpack(2), &["2.tar"]);
    here.fails(&unpack(3), &["3.tar: its member cut.tar", "cut short"]);
    assert_eq!(here.run("ls beside"), "");
}

#[test]
fn pack_takes_both_flags_and_no_command_takes_them_without_archives() {
    let here = Workspace::after("mkdir d; touch f; tar -cf n1.tar f; tar -cf all.tar n1.tar");
    here.run("sstage pack --nested --subdirs all.tar a.sqsh; unsquashfs -l a.sqsh | grep all/n1/f");
    here.fails("sstage copy --subdirs all.tar out", &["--subdirs", "add --extract"]);
    here.fails("sstage plan --nested all.tar", &["--nested", "add --extract"]);
    here.fails("sstage pack --nested d b.sqsh", &["--nested", "add --extract"]);
}
