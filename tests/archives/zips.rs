//! Zips as other programs than Info-ZIP make them, and as it does in its rarer modes.

use crate::Workspace;

const TREE: &str = "mkdir -p src/d; head -c 50K /dev/urandom > noise; cat noise noise > src/d/twice
    seq 99999 > src/text; head -c 200K /dev/urandom > src/noise; touch src/empty";

#[test]
fn each_method_is_unpacked() {
    let here = Workspace::after(TREE);
    for method in ["Deflate64", "BZip2", "LZMA", "LZMA:eos=off", "XZ"] {
        here.run(&format!(
            "rm -rf out a.zip; cd src; 7z a -bso0 -mm={method} ../a.zip .; cd ..
             7z l -slt a.zip | grep -i 'Method = {}'; sstage copy --extract a.zip out",
            method.trim_end_matches(":eos=off")
        ));
        here.assert_same("src", "out", "%m");
    }
}

#[test]
fn what_came_from_a_pipe_is_a_file() {
    let here = Workspace::after("echo hi | zip -q p.zip -");
    assert_eq!(here.run("sstage copy --extract p.zip out >&2; cat out/-"), "hi\n");
}

#[test]
fn a_stub_before_it_is_passed_over() {
    let here = Workspace::after(TREE);
    for (options, adjust) in [("", ":"), ("", "zip -qA a.exe"), ("-fz", ":")] {
        here.run(&format!(
            "rm -rf out a.zip; (cd src; zip -qr {options} ../a.zip .)
             cat /bin/true a.zip > a.exe; {adjust}; sstage copy --extract a.exe out"
        ));
        here.assert_same("src", "out", "%m");
    }
}

#[test]
fn a_split_zip_is_unpacked_from_all_its_parts() {
    let here = Workspace::after(TREE);
    // So many that the directory itself is split.
    here.run("touch src/{1..1500}");
    for options in ["", "-fz", "-s 9m"] {
        here.run(&format!(
            "rm -rf out z.z*; (cd src; zip -qr -s 64k {options} ../z.zip .)
             sstage copy --extract 'z.z*' out"
        ));
        here.assert_same("src", "out", "%m");
    }
}

#[test]
fn a_split_zip_without_all_its_parts_says_what_it_lacks() {
    let here = Workspace::after("head -c 200K /dev/urandom > f; zip -q -s 64k z.zip f");
    let unpack = |source: &str| format!("sstage copy --extract '{source}' out");
    here.fails(&unpack("z.zip"), &["last of the 4 parts", "'z.z*'", "zip -s 0 z.zip --out"]);
    here.fails(&unpack("z.z01"), &["a part of z.zip", "'z.z*'"]);
    here.fails(&format!("cat z.z* > all.zip; {}", unpack("all.zip")), &["not joined by zip"]);
    for part in ["z.z01", "z.z02", "z.z03", "z.zip"] {
        here.fails(
            &format!("mv {part} away; {}", unpack("z.z*")),
            &[&format!("{part} is missing")],
        );
        here.run(&format!("mv away {part}"));
    }
}

/// It keeps the low 32 bits of every number, as macOS does. The huge members are holes.
const WITHOUT_ZIP64: &str = r#"python3 -c '
import struct, zlib
low = lambda number: number % 2**32
with open("mac.zip", "wb") as out:
    directory = b""
    for name, hole in [("a", 0), ("huge1", 3 << 30), ("huge2", 3 << 30), ("b", 0), ("huge3", 9 << 30), ("c", 0)]:
        name, start = name.encode(), out.tell()
        sizes = struct.pack("<III", zlib.crc32(name), low(hole + len(name)), low(hole + len(name)))
        out.write(struct.pack("<4s5H12xHH", b"PK\3\4", 20, 8, 0, 0, 33, len(name), 0) + name)
        out.seek(hole, 1)
        out.write(name + b"PK\7\x08" + sizes)
        directory += struct.pack("<4s6H", b"PK\1\2", 0x315, 20, 8, 0, 0, 33) + sizes
        directory += struct.pack("<H8xII", len(name), 0o100644 << 16, low(start)) + name
    out.write(directory + struct.pack("<4s4xHHII2x", b"PK\5\6", 6, 6, len(directory), low(out.tell())))'"#;

#[test]
fn members_are_found_past_4_gib_without_zip64() {
    let script = "sstage copy --extract --exclude 'huge*' mac.zip out >&2; cat out/*";
    assert_eq!(Workspace::after(WITHOUT_ZIP64).run(script), "abc");
}
