use crate::Workspace;

#[test]
fn a_globs_matches_land_inside_the_destination() {
    let here =
        Workspace::after("mkdir -p 'run[1]'/train-d; cd run*; touch train-{a,b.log,d/x} val");
    let listing =
        here.run("sstage copy --exclude '*.log' 'run[1]/train-*' out >&2; find out | sort");
    assert_eq!(listing, "out\nout/train-a\nout/train-d\nout/train-d/x\n");
}

#[test]
fn a_source_that_exists_is_not_a_pattern() {
    let here = Workspace::after("mkdir 'run[1]' run1; touch 'run[1]/a' run1/b");
    assert_eq!(here.run("sstage copy 'run[1]' out >&2; ls out"), "a\n");
}

#[test]
fn a_glob_works_under_a_directory_that_cannot_be_listed() {
    let here = Workspace::after("mkdir -p gcs/bucket; touch gcs/bucket/a; chmod 111 gcs");
    let script =
        r#"setpriv --bounding-set=-all "$SSTAGE" --config "$CONFIG" copy 'gcs/bucket/*' out >&2"#;
    assert_eq!(here.run(&format!("{script}; ls out")), "a\n");
}

#[test]
fn a_glob_without_matches_or_with_colliding_ones_copies_nothing() {
    let here = Workspace::after("mkdir a b; touch a/data b/data");
    here.fails("sstage copy '*.tar' out", &["*.tar", "nothing matches"]);
    here.fails("sstage copy '*/data' out", &["a/data", "b/data", "hint:"]);
    assert!(!here.path("out").exists());
}

#[test]
fn many_archives_unpack_into_one_tree_with_few_descriptors() {
    let here = Workspace::after(
        "mkdir -p src/shared
         for n in {1..40}; do
             mkdir shard$n src/shared/$n; touch src/shared/$n/{1..20}; seq $n > src/shared/f$n
             tar -C src -caf shard$n/data.tar.gz shared/$n shared/f$n
         done",
    );
    here.run("ulimit -n 64; sstage copy --extract 'shard*/data.tar.gz' out");
    here.assert_same("src", "out", "%m");
}

#[test]
fn a_name_in_two_archives_is_an_error_that_names_both() {
    let here = Workspace::after("touch README a b; tar -cf 1.tar a README; zip -q 2.zip README b");
    here.fails("sstage copy --extract '[12].*' out", &["1.tar", "2.zip", "README", "hint:"]);
    here.run("sstage copy --extract --exclude README '[12].*' again");
}
