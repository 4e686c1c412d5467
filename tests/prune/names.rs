//! Names that no framework gave: everyday ones, those that need a pattern, and stage-out's.

use crate::site::{Site, says};

#[test]
fn everyday_names_are_known_and_each_ending_is_a_series() {
    let names = "{checkpoint_,checkpoint-,ckpt_,ckpt-,ckpt,step_,step-,epoch_,iter_,model_step_}";
    let endings = "{pt,pth,ckpt,safetensors}";
    let site = Site::with(&format!("put r/{names}{{5,010}}.{endings}"));
    site.prunes("r --keep 1", &format!("r/{names}5.{endings}"));
}

#[test]
fn what_may_be_a_shard_a_fold_or_a_result_stays() {
    let site = Site::with(
        "put r/{model_,fold_}{1,2,3}.pt r/step_{1,2,3}.{npz,pkl,json} r/ckpt_{1,2}_rank0.pt
        put ranks/step_5/ckpt_{0,1,2}.pt jobs/812/ckpt_{1,2}.pt by-day/2025-01-0{1,2}/model.pt",
    );
    says(&site.prunes(". --keep 1", "jobs/812/ckpt_1.pt"), "add --pattern 'model_{n}.pt'");
    site.prunes("ranks/step_5 --keep 1", "");
    says(&site.prunes("by-day --keep 1", ""), "holds no saves");
}

#[test]
fn the_pattern_that_is_printed_can_be_pasted() {
    let site = Site::with(
        "put r/model_{1,2,3}.pt r/net-{1-0.9,2-0.8}.h5 r/step_{1,2}/model.pt r/plot_{1,2}.png
        hf r 1",
    );
    let output = site.prunes("r --keep 1", "");
    says(&output, "names such as model_1.pt and net-1-0.9.h5 and step_1 are kept");
    let (_, options) = output.trim().rsplit_once("if they are, add ").unwrap();
    let gone = "r/model_{1,2}.pt r/net-1-0.9.h5 r/step_1";
    let output = site.prunes(&format!("r --keep 1 {options}"), gone);
    assert!(!output.contains("warning"), "{output}");
}

#[test]
fn a_pattern_has_home_made_directories_judged_by_size() {
    let site = Site::with(
        "put r/step_{1,2,3}/{model,optim}.pt r/step_4/model.pt bare/{1,2}/model.pt
        put m/iter_000000{1,2}/model.pt",
    );
    site.prunes(". --keep 1", "");
    let patterns = "--pattern 'step_{n}' --pattern '{n}' --pattern 'iter_{n}'";
    let output =
        site.prunes(&format!(". --keep 1 {patterns}"), "r/step_{1,2} bare/1 m/iter_0000001");
    says(&output, "smaller than earlier");
}

#[test]
fn a_pattern_does_not_switch_off_what_a_framework_protects() {
    let site = Site::with(
        "put dcp/step_1/{a.distcp,.metadata} dcp/step_{2,3}/{a,b}.distcp
        hf hf 1; put hf/checkpoint-{2,3}/{model.safetensors,optimizer.pt,scheduler.pt}
        put killed/checkpoint-{1,2}/{model.safetensors,training_args.bin}
        put orbax/1/{_CHECKPOINT_METADATA,d} orbax/{2,3}/{d,e} timm/checkpoint-{1,2}.pth.tar",
    );
    let patterns = ["step_{n}", "checkpoint-{n}", "{n}", "checkpoint-{n}.pth.tar"];
    let patterns = patterns.map(|pattern| format!("--pattern '{pattern}'")).join(" ");
    site.prunes(&format!(". --keep 1 {patterns}"), "");
}

#[test]
fn saves_that_stage_out_assembles_are_not_seen() {
    let site = Site::with(
        "hf r 1 2; hf r/.sstage-saves-7 3 4; hf .sstage-saves-r 1 2
        touch r/.sstage-saves-7/latest",
    );
    let output = site.prunes(". --keep 1", "r/checkpoint-1") + &site.prunes(". --dry-run", "");
    assert!(!output.contains("sstage-saves") && !output.contains("warning"), "{output}");
}

#[test]
fn nothing_goes_from_what_stage_out_put_aside() {
    let site = Site::with(
        "hf r.unfinished/7 1 2; hf r.conflicts/7/n1 1 2; hf r 1 2 3
        put r/checkpoint-1/logs.conflicts/x p/a_{1,2}.unfinished/model.pt",
    );
    site.prunes(". --keep 1 --pattern 'a_{n}.*'", "r/checkpoint-2");
    for dir in ["r.unfinished", "r.conflicts/7/n1"] {
        says(&site.prunes(&format!("{dir} --keep 1"), ""), "puts results aside");
    }
}
