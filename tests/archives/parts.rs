//! Archives that `split` has cut into parts.

use crate::Workspace;

const TREE: &str = "mkdir -p src/d; head -c 400K /dev/urandom > src/d/noise; seq 9 > src/d/text";

#[test]
fn parts_are_joined_in_order() {
    let here = Workspace::after(TREE);
    for pack in [
        "tar -cz d | split -b 50000 - ../in/t.tgz.part",
        // So many that split widens its count.
        "tar -cJ d | split -b 3001 -d - ../in/t.tar.xz.",
        "tar -c d | split -b 600 - ../in/x",
        "zip -qr - d | split -b 30000 - ../in/t.zip_",
        "7z a -bso0 -v64k ../in/t.zip d",
        "tar -cz d | split -b 20000 --numeric-suffixes=1 --filter='cat > ../in/t.part${FILE#0}' - ''",
    ] {
        here.run(&format!("rm -rf in out; mkdir in; cd src; {pack}"));
        here.run("ulimit -n 32; sstage copy --extract 'in/*' out");
        here.assert_same("src", "out", "%m");
    }
}

#[test]
fn several_split_archives_a_split_file_and_whole_ones_share_a_glob() {
    let here = Workspace::after(
        "mkdir in; for n in a b c d; do head -c 9K /dev/urandom > $n; done
         tar -cz a | split -b 4K - in/a.tgz.part; tar -c b | split -b 4K -d - in/b_part_
         gzip < c | split -b 4K - in/c.gz.; zip -q in/d.zip d",
    );
    let listing =
        here.run("sstage copy --extract --subdirs 'in/*' out >&2; cd out; find * -type f | sort");
    assert_eq!(listing, "a/a\nb/b\nc\nd/d\n");
    here.run("cmp c out/c; sstage plan --extract 'in/*' | grep '4 files'");
}

#[test]
fn whole_archives_that_are_only_numbered_stay_apart() {
    let here = Workspace::after("mkdir in; touch 0 1 3");
    for pack in ["tar -c $n", "tar -cz $n", "zip -q - $n"] {
        let script = format!(
            "rm -rf out; for n in 0 1 3; do {pack} > in/shard$n; done
             sstage copy --extract --subdirs 'in/*' out >&2; cd out; echo */*"
        );
        assert_eq!(here.run(&script), "shard0/0 shard1/1 shard3/3\n");
    }
}

#[test]
fn a_missing_part_is_named() {
    let here = Workspace::after(TREE);
    // Each part of the plain tar begins with a member, as a whole one does.
    here.run(
        "tar -cz src | split -b 100K - t.tgz.part
         for n in {1..8}; do echo $n > $n; done; tar -b1 -c {1..8} | split -b 3K - p.tar.",
    );
    here.run("sstage copy --extract 'p.tar.*' whole; test $(ls whole | wc -l) = 8");
    for (stem, count) in [
        ("t.tgz.part", "aa"),
        ("t.tgz.part", "ab"),
        ("t.tgz.part", "ae"),
        ("p.tar.", "aa"),
        ("p.tar.", "ab"),
        ("p.tar.", "ac"),
    ] {
        let script = format!("mv {stem}{count} away; sstage copy --extract '{stem}*' out");
        here.fails(&script, &[&format!("{stem}{count} is missing"), "hint:"]);
        here.run(&format!("mv away {stem}{count}"));
    }
    for part in ["t.tgz.partaa", "t.tgz.partab"] {
        here.fails(&format!("sstage copy --extract {part} out"), &["a part of t.tgz", "'t.tgz*'"]);
    }
}
