//! `sstage prune --policy`, as the timer runs it.

use crate::site::{Site, says};

const POLICY: &str = "[[prune.policy]]\nroot = '$SITE/vol'\nkeep = 1\n";

#[test]
fn each_owners_runs_are_pruned_as_that_owner() {
    let site = Site::with(
        "hf alice/r 1 2; hf alice/team/bob/r 1 2; hf alice/fresh 1 2; touch alice/fresh/log
        chown -R 2001 alice; chown -R 2002 alice/team/bob; chmod 777 alice alice/team; chmod 700 alice/r",
    );
    site.prunes("--policy", "");
    site.configure(POLICY);
    says(&site.prunes("--policy --dry-run", ""), "touched too recently");
    site.prunes("--policy", "alice/{r,team/bob/r}/checkpoint-1");
    let owners = site.sh("stat -c '%u %a' alice/{.,team/bob}/.sstage.trash-*");
    assert_eq!(owners, "2001 700\n2002 700\n");
    site.sh("sstage restore alice/r checkpoint-1");
}

#[test]
fn another_users_saves_neither_go_nor_count() {
    let site =
        Site::with("chmod 1777 .; hf r 1 2 3; chmod 1777 r; chown -R 2001 r/*; chown -R 2002 r/*3");
    site.configure(POLICY);
    site.prunes("--policy", "r/checkpoint-1");
}

#[test]
fn the_nearest_policy_governs() {
    let site = Site::with("hf a 1 2 3; hf dear/a 1 2 3");
    site.configure(&format!("{POLICY}[[prune.policy]]\nroot = '$SITE/vol/dear'\nkeep = 2"));
    site.prunes("--policy", "a/checkpoint-{1,2} dear/a/checkpoint-1");
}

#[test]
fn only_runs_that_nothing_holds_are_retired_and_they_can_come_back() {
    let site = Site::with(
        r#"for run in old pinned linked named logged mixed outer outer/inner; do hf $run 1; done
        put old/model.bin pinned/checkpoint-1/.sstage.keep mixed/bobs notes/step_1/todo
        chown 2002 mixed/bobs; ln -s linked favourite; find . -exec touch -h -d 2020-01-01 {} +
        touch -d tomorrow logged/log
        echo "7|PENDING|5|7|N/A|0|x|$PWD/named|x|x|x|x|" >../queue"#,
    );
    site.configure(POLICY);
    site.prunes("--policy", "");
    site.configure(&format!("{POLICY}retire_after = '1s'"));
    site.sh("sleep 1.1");
    site.prunes("--policy", "old outer/inner");
    site.configure(&format!("{POLICY}retire_after = '90d'"));
    site.sh("sstage restore old .; test -f old/model.bin");
    site.prunes("--policy", "");
}

#[test]
fn above_the_mark_the_oldest_saves_of_all_owners_go_first_and_only_enough() {
    let site = Site::with("");
    let script = r#"mount -t tmpfs -o size=10m,mode=755 x .; cd "$PWD"; mkdir -p {a,b}/r; day=1
        for save in b/r/epoch1 a/r/epoch1 b/r/epoch2 a/r/epoch2 {a,b}/r/epoch3; do
            head -c 1M /dev/zero >$save.pt; touch -d 2020-01-0$((day++)) $save.pt
        done; chown -R 2001 a; chown -R 2002 b
        for twice in 1 2; do "$SSTAGE" --config ../sstage.toml prune --policy >&2; done; ls */r | xargs"#;
    let left = |above: &str| {
        site.configure(&format!("{POLICY}above = '{above}'"));
        site.sh(&format!("unshare -m bash -ec '{script}'"))
    };
    says(&left("70%"), "a/r: epoch1.pt epoch2.pt epoch3.pt b/r: epoch1.pt epoch2.pt epoch3.pt\n");
    says(&left("45%"), "a/r: epoch2.pt epoch3.pt b/r: epoch2.pt epoch3.pt\n");
}

#[test]
fn switched_off_nothing_is_pruned() {
    let site = Site::with("hf r 1 2");
    site.configure(POLICY);
    site.sh("sed -i '1i enabled = false' ../sstage.toml");
    says(&site.prunes("--policy", ""), "switched off");
    site.exits(1, "sstage prune r --keep 1");
}

#[test]
fn a_run_that_has_just_arrived_with_old_times_is_not_retired() {
    let site = Site::with("hf ../r 1; touch -d 2020-01-01 ../r; cp -a ../r copied; mv ../r moved");
    site.configure(&format!("{POLICY}retire_after = '90d'"));
    site.prunes("--policy", "");
}

#[test]
fn another_user_cannot_hold_up_everyones_pruning_with_a_file() {
    let site = Site::with(
        "chmod 1777 .; hf alice 1 2; hf roots 1 2; mkdir -m 777 team; hf team/r 1 2
        touch .sstage.keep best.txt; echo / >team/.sstage.keep
        chown -R 2001 alice team/r; chown 2002 {.,team}/.sstage.keep best.txt",
    );
    site.configure(POLICY);
    site.prunes("--policy", "{alice,roots}/checkpoint-1");
}

#[test]
fn only_what_is_on_disk_counts_toward_the_mark() {
    let site = Site::with("");
    site.configure(&format!("{POLICY}above = '25%'"));
    let script = r#"mount -t tmpfs -o size=10m,mode=755 x .; cd "$PWD"; mkdir -p {a,b}/r
        sstage() { "$SSTAGE" --config ../sstage.toml prune "$@" >&2; }
        truncate -s 1T b/r/epoch{1,2,3}.pt; touch -d 2019-01-01 b/r/*; chown -R 2002 b
        sstage b --keep 2
        for n in 1 2 3; do head -c 1M /dev/zero >a/r/epoch$n.pt; touch -d 2020-01-0$n a/r/epoch$n.pt; done
        chown -R 2001 a; sstage --policy; ls a/r | xargs echo left:"#;
    says(&site.sh(&format!("unshare -m bash -ec '{script}'")), "left: epoch2.pt epoch3.pt\n");
}
