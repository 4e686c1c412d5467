//! Ways in which frameworks' own rotation has lost a save, and the other things that always stay.

use crate::site::{Site, says};

/// huggingface/transformers#26961, #27138
#[test]
fn wrong_times_do_not_cost_the_save_just_made() {
    let site = Site::with("hf r 10 20 30 40; touch -d 2001-01-01 r/checkpoint-40/*");
    says(&site.prunes("r --keep 1", "r/checkpoint-{10,20}"), "the order by time disagrees");
}

/// huggingface/transformers#37260
#[test]
fn a_fresh_runs_first_save_survives_in_a_reused_directory() {
    Site::with("hf r 100 200 300 5").prunes("r --keep 2", "r/checkpoint-100");
}

/// huggingface/transformers#11748
#[test]
fn the_best_save_does_not_take_the_newests_place() {
    let best =
        r#"say r/checkpoint-3/trainer_state.json '{"best_model_checkpoint": "r/checkpoint-1"}'"#;
    Site::with(&format!("hf r 1 2 3; {best}")).prunes("r --keep 1", "r/checkpoint-2");
}

/// huggingface/transformers#35782
#[test]
fn a_save_cut_off_by_a_kill_does_not_count() {
    let site = Site::with("hf r 1 2; put r/checkpoint-3/model.safetensors");
    site.prunes("r --keep 1", "r/checkpoint-1");
    site.sh("hf r 4 5; truncate -s 10 r/checkpoint-5/trainer_state.json");
    says(&site.prunes("r --keep 1", ""), "cut short");
}

/// NVIDIA-NeMo/Megatron-Bridge#4678, #5184
#[test]
fn an_unfinished_async_save_does_not_take_the_only_slot() {
    let site = Site::with(
        "put r/iter_000000{1,2,3}/{a.distcp,.metadata}; say r/latest_checkpointed_iteration.txt 2",
    );
    site.prunes("r --keep 1", "r/iter_0000001");
}

/// verl-project/verl#4873
#[test]
fn the_old_save_stays_until_the_new_one_exists() {
    let site = Site::with(
        "put r/global_step_1/{actor/model_world_size_1_rank_0.pt,data.pt}; mkdir r/global_step_2",
    );
    site.prunes("r --keep 1", "");
}

/// bghira/SimpleTuner#2989
#[test]
fn a_stale_high_step_holds_no_slot_and_zero_is_refused() {
    let site = Site::with("hf r 900 10 20 30");
    says(&site.exits(2, "sstage prune r --keep 0"), "at least 1");
    site.prunes("r --keep 2", "r/checkpoint-10");
}

/// EveryVoiceTTS/EveryVoice#183
#[test]
fn a_restart_from_zero_does_not_cost_the_most_trained_save() {
    Site::with("put r/epoch{80,90,1,2}.pt").prunes("r --keep 1", "r/epoch{80,1}.pt");
}

#[test]
fn saves_that_a_full_disk_cut_short_do_not_count() {
    let site = Site::with("put r/epoch{1,2,3,4}.pt; truncate -s 500 r/epoch{3,4}.pt");
    says(&site.prunes("r --keep 1", "r/epoch1.pt"), "smaller than earlier");
}

#[test]
fn a_save_that_stage_out_still_writes_does_not_count() {
    let site = Site::with("hf r 1 2 3; put r/checkpoint-3/.sstage-8f2c r/.sstage-77aa");
    site.prunes("r --keep 1", "r/checkpoint-1");
}

#[test]
fn a_dangling_pointer_stops_its_own_directory_only() {
    let site = Site::with(
        r#"for run in a b c d; do hf $run 1 2; done; ln -s checkpoint-7 a/best; say b/latest gone
        say c/checkpoint-2/trainer_state.json '{"best_model_checkpoint": "c/checkpoint-7"}'"#,
    );
    let output = site.prunes(". --keep 1", "d/checkpoint-1");
    assert_eq!(output.matches("which is not there").count(), 3, "{output}");
}

#[test]
fn links_count_from_beside_above_and_inside_other_saves() {
    let site = Site::with(
        "hf p/checkpoints 1 2 3 4 5; ln -s checkpoints/checkpoint-1 p/best
        ln -s /in/box/checkpoints/checkpoint-2 p/good
        ln -s ../checkpoint-3/optimizer.pt p/checkpoints/checkpoint-5/shared",
    );
    site.prunes("p/checkpoints --keep 1", "p/checkpoints/checkpoint-4");
}

#[test]
fn a_link_with_a_saves_name_is_neither_followed_nor_removed() {
    let site = Site::with("hf other 1 2; hf r 5 6; ln -s ../other r/checkpoint-1");
    site.prunes("r --keep 1", "r/checkpoint-5");
}

#[test]
fn pins_keep_a_save_a_listed_file_or_a_whole_tree() {
    let site = Site::with(
        r"hf a 1 2 3; touch a/checkpoint-1/.sstage.keep
        put b/w/epoch{1,2,3}.pt; printf 'w/epoch1.pt\r\n' >b/.sstage.keep
        hf c/run 1 2; echo for the paper >c/.sstage.keep",
    );
    site.prunes("c/run --keep 1", "");
    site.prunes(". --keep 1", "a/checkpoint-2 b/w/epoch2.pt");
}

#[test]
fn a_save_that_holds_a_mount_stays() {
    let site = Site::with("hf r 1 2 3; put data/x; mkdir r/checkpoint-1/data");
    let prune = r#"mount --bind data r/checkpoint-1/data; "$SSTAGE" --config ../sstage.toml prune r --keep 1"#;
    says(&site.sh(&format!("unshare -m sh -ec '{prune}'")), "holds a mount");
    assert_eq!(site.sh("ls r"), "checkpoint-1\ncheckpoint-3\n");
}

#[test]
fn a_dry_run_explains_every_name_and_changes_nothing() {
    let site = Site::with(r"hf r 1 2; put r/$'no\ntes'");
    let output = site.prunes("r --keep 1 --dry-run", "");
    says(&output, "  remove    2.9 KiB  checkpoint-1  older than the newest\n");
    says(&output, "  keep      2.9 KiB  checkpoint-2  among the newest\n");
    says(&output, r"  keep            -  no\ntes       not a save that sstage knows");
    let json = site.sh("sstage prune r --keep 1 --dry-run --json");
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let save = &json["runs"][0]["saves"][0];
    assert_eq!((&save["reason"], &save["bytes"]), (&"superseded".into(), &3000.into()));
    assert_eq!(site.sh("ls -A . ../state"), ".:\nr\n\n../state:\n");
}

#[test]
fn a_bad_pointer_beside_a_run_stops_that_project() {
    let site = Site::with("hf exp/checkpoints 1 2; hf other/r 1 2; touch exp/best.txt");
    says(&site.prunes(". --keep 1", "other/r/checkpoint-1"), "exp/best.txt is empty");
    for (damage, why) in [("seq 2 >", "more than one line"), ("truncate -s 2M", "cannot read")] {
        site.sh(&format!("{damage} exp/best.txt"));
        says(&site.prunes("exp/checkpoints --keep 1", ""), why);
    }
}

#[test]
fn numbered_results_with_metadata_but_no_weights_are_no_saves() {
    Site::with("put evals/step-{1..5}/{run_metadata.json,predictions.jsonl}")
        .prunes("evals --keep 1", "");
}

#[test]
fn a_best_step_recorded_above_the_saves_stays() {
    let site = Site::with("hf exp/checkpoints 100 500 700 900; say exp/best.txt 500");
    site.prunes("exp --keep 1", "exp/checkpoints/checkpoint-{100,700}");
}

#[test]
fn a_run_that_was_just_written_stays_for_min_age() {
    let site = Site::with("hf old 1 2; hf new 1 2; touch new/log");
    site.prunes(". --keep 1 --min-age 1h", "old/checkpoint-1");
}

#[test]
fn a_lock_that_is_never_let_go_ends_the_prune_at_its_timeout() {
    let site = Site::with("hf r 1 2");
    site.configure("timeout = '1s'");
    says(&site.exits(1, "exec 9<r; flock 9; sstage prune r --keep 1 9<&-"), "deleted 0 saves");
    site.configure("");
    site.prunes("r --keep 1", "r/checkpoint-1");
}

#[test]
fn a_save_that_is_pointed_to_after_the_survey_stays() {
    let site = Site::with("hf exp/checkpoints 1 2 3");
    // Live jobs are asked for between the survey and the removal.
    site.sh(
        r#"sed -i '1a ln -sfn checkpoints/checkpoint-1 "${0%/*}/../vol/exp/best"' ../bin/squeue"#,
    );
    site.prunes("exp --keep 1", "exp/checkpoints/checkpoint-2");
}

#[test]
fn a_run_or_a_save_that_its_owner_removes_after_the_survey_is_no_error() {
    let site = Site::with("hf all/a 1 2; hf all/b 1 2 3");
    site.sh(r#"sed -i '1a rm -rf "${0%/*}"/../vol/all/{a,b/checkpoint-1}' ../bin/squeue"#);
    let output = site.sh("sstage prune all --keep 1");
    says(&output, "moved 1 save");
    assert!(!output.contains("checkpoint-1") && !output.contains("sstage:"), "{output}");
}

#[test]
fn a_trainer_that_rotates_its_saves_causes_no_error_and_no_warning() {
    let site = Site::with("hf r 1; put r/checkpoint-1/global_step1/{0..20}_model_states.pt");
    let complaints = site.sh("cp -r r/checkpoint-1 seed
        for ((step = 2; ; step++)); do
            test ! -e stop || break
            cp -r seed next; mv next r/checkpoint-$step; rm -rf r/checkpoint-$((step - 4)) || :
        done 2>/dev/null &
        for _ in {1..60}; do
            sstage prune r --keep 2 --ignore-jobs >/dev/null || echo failed
        done
        touch stop; wait");
    assert_eq!(complaints, "");
}
