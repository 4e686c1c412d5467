//! Ranges of numbers, and `**`.

use crate::lab::{Lab, assert_mentions};

const LIST: &str = r"cd copy; find . -mindepth 1 -printf '%P:%y\n' | sort | xargs; rm -r ../copy";

#[test]
fn a_range_takes_its_numbers_and_no_others() {
    let lab = Lab::after(
        "mkdir 'run[1]' 'n{1..2}'; touch 'n{1..2}/f' 'run[1]'/s-{007..011}.tar 'run[1]/s-9.tar'",
    );
    for pattern in ["s-{008..010}.tar", "s-{010..008}*", "s-0{08..10}.{tar,zip}"] {
        lab.user(&format!("sstage copy 'run[1]/{pattern}' copy"));
        assert_eq!(lab.root(LIST), "s-008.tar:f s-009.tar:f s-010.tar:f\n");
    }
    lab.user("sstage copy 'n{1..2}' copy");
    assert_eq!(lab.root(LIST), "f:f\n");

    lab.user_fails("sstage copy 'run[1]/s-{007..012}.tar' copy", &["s-012.tar is missing"]);
    lab.user_fails(
        "sstage copy 'run[1]/s-{7..11}*' copy",
        &["s-10* is missing, and so are 3 more"],
    );
    lab.user_fails("sstage copy 'run[1]/{0..99999999999}' copy", &["more than 1000000 names"]);
    lab.user("! test -e copy");
}

#[test]
fn two_stars_match_at_any_depth_and_keep_the_paths() {
    let lab = Lab::after(
        "mkdir -p data/{a/b,c/part.pq,none,.hidden}; cd data; echo t >none/target
         touch top.pq a/b/x.pq a/b/x.txt a/x.pq c/part.pq/0 .hidden/x.pq; ln -s ../none/target a/link.pq
         ln -s a alias; ln -s ../../none/target c/part.pq/1",
    );
    let all = "a/b/x.pq:f a/b:d a/link.pq:f a/x.pq:f a:d c/part.pq/0:f c/part.pq/1:f c/part.pq:d c:d top.pq:f\n";
    for command in ["sstage copy 'data/**/*.pq' copy", "cd data; sstage copy '**/*.pq' ../copy"] {
        lab.user(&format!("({command}); ({command})"));
        assert_eq!(lab.root(LIST), all);
    }
    lab.user("sstage copy 'data/al*/**/x.pq' --exclude b copy");
    assert_eq!(lab.root(LIST), "alias/x.pq:f alias:d\n");
    assert_mentions(&lab.user("sstage plan 'data/**/x.pq'"), &["2 files"]);
    lab.user_fails("sstage copy 'data/**/*.csv' copy", &["nothing matches"]);
    lab.user_fails("sstage copy 'data/**/../*.pq' copy", &["both ** and .."]);

    lab.user("mkdir -p tars/x/y; tar cf tars/x/y/1.tar -C data top.pq; sstage copy --extract 'tars/**/*.tar' copy");
    assert_eq!(lab.root(LIST), "top.pq:f\n");
}
