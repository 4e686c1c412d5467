use super::*;

/// An archive of archives in parts, a split zip, and a compressed file behind a link.
const PACKED: &str = "mkdir n1 n2; head -c 3M /dev/urandom >n1/a; seq 9 >n2/b
    tar -C n1 -cf n1.tar a; zip -qj n2.zip n2/b
    tar -cz n1.tar n2.zip | split -b 1000000 - all.tgz.part; zip -qj -s 1m z.zip n1/a
    seq 5 | xz >blob; ln -s blob five.csv.xz; ln -s blob other.csv.xz";
const LIST: &str = "sh -c 'cd $SSTAGE_DIR; echo $SLURMD_NODENAME $(find * -type f | sort)' | sort";

#[test]
fn parts_inner_archives_and_lone_files_are_read_once_for_all_nodes() {
    let cluster = site(2).start();
    fill(&cluster, PACKED);
    let sources = "'/slow/all.tgz.part*::extract+nested,/slow/z.z*::extract+subdirs,/slow/five.csv.xz::extract'";
    let task = "sh -c 'cd $SSTAGE_DIR; d=/pfs/alice/data
        cmp n1/a $d/n1/a && cmp n2/b $d/n2/b && cmp z/a $d/n1/a && seq 5 | cmp - five.csv && echo whole'";
    served(&cluster);
    srun(&cluster, &format!("--stage-to-scratch={sources}"), task).ok().stdout_is("whole\nwhole");
    assert!(served(&cluster).bytes < 7 << 20);

    fill(&cluster, "rm all.tgz.partab");
    srun(&cluster, &format!("--stage-to-scratch={sources}"), "true")
        .fails()
        .says("/slow/all.tgz.partab is missing");
    cluster.assert_clean();
}

#[test]
fn the_cache_keeps_each_layout_and_name_apart() {
    let cluster = site(2).start();
    fill(&cluster, PACKED);
    for _ in 0..2 {
        for (source, files) in [
            ("all.tgz.part*:in:extract", "in/n1.tar in/n2.zip"),
            ("all.tgz.part*:in:extract+subdirs", "in/all/n1.tar in/all/n2.zip"),
            ("all.tgz.part*:in:extract+nested", "in/n1/a in/n2/b"),
            ("five.csv.xz:in:extract", "in/five.csv"),
            ("other.csv.xz:in:extract", "in/other.csv"),
        ] {
            srun(&cluster, &format!("--stage-to-scratch='/slow/{source}+cache'"), LIST)
                .ok()
                .stdout_is(&format!("n1 {files}\nn2 {files}"));
        }
    }
    assert!(served(&cluster).bytes < 12 << 20);
    cluster.assert_clean();
}

#[test]
fn the_parts_of_an_archive_are_in_one_share() {
    let cluster = site(2).start();
    fill(&cluster, &format!("{PACKED}; mkdir parts; mv all.tgz.* z.z* parts"));
    for config in ["exchange.enabled = true", "exchange.enabled = false"] {
        cluster.configure(config);
        srun(&cluster, "--stage-to-scratch='/slow/parts/*::extract+split+subdirs+nested'", LIST)
            .ok()
            .stdout_is("n1 all/n1/a all/n2/b\nn2 z/a");
    }
    cluster.assert_clean();
}
