//! The trash, and `sstage restore`.

use crate::site::{Site, says};

const SNAPSHOT: &str = r"find r -mindepth 2 -printf '%p %s %T@\n' | sort";

#[test]
fn a_pruned_save_is_listed_and_comes_back_as_it_was() {
    let site = Site::with(r"hf r/$'caf\xe9' 1 2; put r/b/ep0-ba{1,2}-rank{0,1}.pt");
    let before = site.sh(SNAPSHOT);
    site.sh("sstage prune r --keep 1");
    assert_eq!(site.sh("find r/.sstage.trash-0 -name '*checkpoint*' -o -name '*rank*'"), "");
    says(&site.sh("sstage restore r"), r"2.9 KiB  caf\xe9/checkpoint-1  older than the newest");
    says(&site.sh("sstage restore r/b --json"), r#""bytes":2000"#);
    site.sh("sstage restore r/b ep0-ba1; sstage restore r checkpoint-1/");
    assert_eq!(site.sh(SNAPSHOT), before);
    says(&site.sh("sstage restore r"), "nothing");
}

#[test]
fn restoring_neither_guesses_nor_overwrites() {
    let site =
        Site::with("hf r/a 1 2; hf r/b 1 2; sstage prune r --keep 1; put r/a/checkpoint-1/new");
    says(&site.exits(1, "sstage restore r checkpoint-1"), "a/checkpoint-1 or b/checkpoint-1");
    says(&site.exits(1, "sstage restore r checkpoint-9"), "not in the trash");
    says(&site.exits(1, "sstage restore r --all"), "a/checkpoint-1 exists");
    assert_eq!(
        site.sh("ls r/a/checkpoint-1 r/b | xargs"),
        "r/a/checkpoint-1: new r/b: checkpoint-1 checkpoint-2\n"
    );
}

#[test]
fn expired_trash_is_emptied_by_the_next_prune_or_the_timer() {
    for next in ["r", "--policy"] {
        let site = Site::with("hf r 1 2; sstage prune r --keep 1");
        site.sh(&format!("sstage prune {next}; test -d .sstage.trash-0"));
        site.sh(r#"sed -i 's/"trashed":[0-9]*/"trashed":5/' .sstage.trash-0/*/record.json"#);
        site.sh(&format!("sstage prune {next}"));
        assert_eq!(site.sh("ls -A"), "r\n");
    }
}

#[test]
fn no_grace_deletes_at_once_even_on_a_full_volume() {
    let site = Site::with("hf r 1 2; mkdir ../small");
    site.configure("grace = '0'");
    for fill in ["cat /dev/zero >filler/all", "touch filler/$(seq -s \" filler/\" 40)"] {
        let script = format!(
            r#"mount -t tmpfs -o size=64k,nr_inodes=40 x ../small; cp -a r ../small; cd ../small; mkdir filler
            {fill} || "$SSTAGE" --config ../sstage.toml prune r --keep 1; ls -A . r | xargs"#
        );
        says(&site.sh(&format!("unshare -m sh -ec '{script}'")), ".: filler r r: checkpoint-2\n");
    }
}

#[test]
fn a_flat_bucket_is_pruned_only_without_grace_and_says_so() {
    let site = Site::with(r#"hf r 1 2 3; chown -R 2001 .; cp "$SSTAGE" ../bin"#);
    let bucket = "[[volume]]\npath = '$SITE/vol'\nkind = 'object'";
    // Renames in the trash fail, as those of directories do in a flat bucket.
    let prune = "strace -o /dev/null -P $PWD/.sstage.trash-2001 -e inject=/^renameat:error=EMFILE \
        setpriv --reuid 2001 ../bin/sstage --config ../sstage.toml prune r --keep 2";
    let all = "ls -A . r | xargs";
    site.configure(bucket);
    let refusal = site.exits(1, prune);
    says(&refusal, "this bucket cannot hold a trash");
    says(&refusal, "grace set to \"0\"");
    assert_eq!(site.sh(all), ".: r r: checkpoint-1 checkpoint-2 checkpoint-3\n");

    site.configure(&format!("grace = '0'\n{bucket}"));
    site.sh(prune);
    assert_eq!(site.sh(all), ".: r r: checkpoint-2 checkpoint-3\n");

    // A bucket that can rename has a trash like any other volume.
    site.configure(bucket);
    site.prunes("r --keep 1", "r/checkpoint-2");
    site.sh("test -e .sstage.trash-2001/*/0/trainer_state.json");
}

#[test]
fn what_a_kill_left_half_done_is_undone_or_finished() {
    let site = Site::with("put r/ep0-ba{1,2,3}-rank{0,1}.pt; sstage prune r --keep 1");
    site.sh("cd .sstage.trash-0; one=$(dirname $(grep -l ba1 */record.json))
        two=$(dirname $(grep -l ba2 */record.json))
        mv $one/1 ../r/ep0-ba1-rank1.pt; rm $two/1; mv $two $two.deleting; mkdir 1-0123456789abcdef");
    says(&site.sh("sstage prune r; sstage restore r"), "nothing from");
    assert_eq!(site.sh("ls r"), site.sh(r"printf '%s\n' ep0-ba{1,3}-rank{0,1}.pt"));
    assert_eq!(site.sh("ls .sstage.trash-0"), "1-0123456789abcdef\n");
}

#[test]
fn killed_at_any_moment_it_loses_no_save() {
    let site = Site::with("put r/ep0-ba{1..40}-rank{0,1,2}.pt");
    let before = site.sh(SNAPSHOT);
    site.sh(r#"for left in 110 90 70; do
            setsid "$SSTAGE" --config ../sstage.toml prune r >/dev/null &
            while kill -0 $! && [ $(ls r | wc -l) -gt $left ]; do :; done
            kill -KILL -- -$! || true; wait
        done; sstage prune r --keep 40; sstage restore r --all"#);
    assert_eq!(site.sh(SNAPSHOT), before);
}

#[test]
fn many_prunes_at_once_remove_each_save_once() {
    let site = Site::with("for run in {1..8}; do put r/$run/epoch{1..5}.pt; done");
    site.sh("for dir in r r r/* r/* r; do sstage prune $dir & pids+=($!); done
        for pid in ${pids[@]}; do wait $pid; done");
    assert_eq!(site.sh("ls r/*/* | wc -l; sstage restore r | wc -l"), "24\n16\n");
}

#[test]
fn with_no_place_for_a_trash_nothing_goes() {
    let site = Site::with("hf home 1 2; chown -R 2001 home; mkdir ../own");
    let script = r#"mount -t tmpfs -o mode=755 x ../own; cp -a home ../own; cd ../own
        "$SSTAGE" --config ../sstage.toml prune home --keep 1 || ls home"#;
    let output = site.sh(&format!("unshare -m sh -ec '{script}'"));
    says(&output, "no place for a trash");
    says(&output, "checkpoint-1\ncheckpoint-2\n");
}

#[test]
fn a_trash_that_someone_else_made_is_not_used() {
    let site =
        Site::with("hf p/r 1 2; mkdir -m 777 p/.sstage.trash-0; chown 2002 p/.sstage.trash-0");
    site.prunes("p/r --keep 1", "p/r/checkpoint-1");
    assert_eq!(site.sh("ls p/.sstage.trash-0; ls .sstage.trash-0 | wc -l"), "1\n");
}

#[test]
fn a_directory_that_was_given_the_trashs_name_loses_nothing() {
    let site = Site::with(
        "put r/.sstage.trash-0/{one/text,two/record.json,old.deleting/0}
        cd r/.sstage.trash-0; : >two/record.json; touch -d 2020-01-01 *",
    );
    let before = site.sh(SNAPSHOT);
    site.sh("sstage prune r");
    assert_eq!(site.sh(SNAPSHOT), before);
}

#[test]
fn an_abandoned_item_goes_only_if_it_is_bare() {
    let site = Site::with(
        "mkdir -p .sstage.trash-0/{1,2}-0123456789abcdef; cd .sstage.trash-0
        touch {1,2}-0123456789abcdef/record.json 2-0123456789abcdef/text; touch -d 2020-01-01 *",
    );
    site.sh("sstage prune .");
    assert_eq!(
        site.sh("cd .sstage.trash-0; echo * */*"),
        "2-0123456789abcdef 2-0123456789abcdef/text\n"
    );
}

#[test]
fn a_save_that_cannot_be_deleted_is_an_error_and_a_later_prune_finishes_it() {
    let site = Site::with("hf r 1 2 3");
    site.configure("grace = '0'");
    // A mount point cannot be unlinked, but the directory that holds it can be moved.
    let busy = "r/checkpoint-1/optimizer.pt";
    let prune = r#""$SSTAGE" --config "$SITE/sstage.toml" prune r --keep 1"#;
    let said = site.exits(1, &format!("unshare -m sh -ec 'mount --bind {busy} {busy}; {prune}'"));
    says(&said, "optimizer.pt");
    assert_eq!(site.sh("ls r"), "checkpoint-3\n");
    site.sh("sstage prune r --keep 1");
    assert_eq!(site.sh("find . -name optimizer.pt"), "./r/checkpoint-3/optimizer.pt\n");
}

#[test]
fn the_timer_finds_a_trash_whatever_another_user_put_in_the_place_of_the_notes() {
    for make in ["mkdir $notes", "mkdir -m 777 $notes", "touch $notes", "ln -s ../vol/hers $notes"]
    {
        let site = Site::with(&format!(
            "hf hers/r 1 2; chown -R 2001 hers
            notes=../state/sstage-prune-2001; {make}; chown -h 2002 $notes"
        ));
        site.prunes("hers/r --keep 1", "hers/r/checkpoint-1");
        site.sh(r#"sed -i 's/"trashed":[0-9]*/"trashed":5/' hers/.sstage.trash-*/*/record.json"#);
        site.sh("sstage prune --policy");
        assert_eq!(site.sh("ls -A hers"), "r\n", "{make}");
    }
}

#[test]
fn the_timer_reads_all_of_an_owners_notes() {
    let site = Site::with(
        r#"hf a/r 1 2; hf b/r 1 2; sstage prune a/r --keep 1; mv ../state/sstage-prune-0 ../released
        touch ../state/sstage-prune-0; sstage prune b/r --keep 1
        rm ../state/sstage-prune-0; mv ../released ../state/sstage-prune-0
        sed -i 's/"trashed":[0-9]*/"trashed":5/' */.sstage.trash-0/*/record.json"#,
    );
    site.sh("sstage prune --policy");
    assert_eq!(site.sh("ls -A a b | xargs"), "a: r b: r\n");
}

#[test]
fn an_empty_config_does_not_shorten_the_grace_but_a_stated_one_does() {
    let site = Site::with(
        r#"hf r 1 2; sstage prune r --keep 1
        sed -i "s/\"trashed\":[0-9]*/\"trashed\":$(date -d -2days +%s)/" .sstage.trash-0/*/record.json"#,
    );
    site.configure("grace = '30d'");
    site.sh("sstage prune --policy; : >../sstage.toml; sstage prune r");
    says(&site.sh("sstage restore r"), "checkpoint-1");
    site.configure("grace = '1d'");
    site.sh("sstage prune r");
    assert_eq!(site.sh("ls -A"), "r\n");
}
