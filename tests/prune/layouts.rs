//! One test for each framework, with the traps of its layout.

use crate::site::{Site, says};

#[test]
fn hugging_face_trainer() {
    let site = Site::with(
        r#"hf r 9 10 20 30 40
        put r/checkpoint-20/{latest,global_step20/mp_rank_00_model_states.pt}
        say r/checkpoint-20/latest global_step20
        hf r 30 40
        put r/checkpoint-{50,100}/{model.safetensors,trainer_state.json}
        say r/checkpoint-100/trainer_state.json '{"best_model_checkpoint": "/in/box/checkpoint-10"}'
        put r/checkpoint-110/model.safetensors r/checkpoint-5-merged/x r/model.safetensors"#,
    );
    site.prunes("r --keep 2", "r/checkpoint-{9,20,30}");
    site.sh(r#"hf r 120; put r/checkpoint-120/checkpoint-is-incomplete.txt"#);
    says(&site.prunes("r --keep 2", ""), "the newest that training can resume from");
}

#[test]
fn accelerate() {
    let site = Site::with(
        "put p/checkpoints/checkpoint_{0,1,2,10}/{model.safetensors,optimizer.bin,random_states_0.pkl}
        put p/checkpoints/checkpoint_11/model.safetensors
        put q/{step,epoch}_{1,2,3}/{optimizer.bin,random_states_0.pkl}",
    );
    site.prunes(". --keep 2", "p/checkpoints/checkpoint_{0,1} q/{step,epoch}_1");
    // Any other entry there, even a hidden one, would break its sort.
    assert_eq!(site.sh("ls -A p/checkpoints"), "checkpoint_10\ncheckpoint_11\ncheckpoint_2\n");
}

#[test]
fn lightning() {
    let site = Site::with(
        "put hpc_ckpt_{1,2}.ckpt; mkdir r; mv hpc* r; cd r
        put lightning_logs/version_0/checkpoints/epoch={0-step=5,1-step=10,1-step=10-v1,2-step=15}.ckpt
        cd lightning_logs/version_0/checkpoints; put last-v1.ckpt; ln -s epoch=0-step=5.ckpt last.ckpt",
    );
    says(&site.prunes("r --keep 1", "r/hpc_ckpt_1.ckpt"), "by a metric");
    let gone = "r/lightning_logs/version_0/checkpoints/epoch=1-step=10{,-v1}.ckpt";
    site.prunes("r --keep 1 --ranked", gone);
}

#[test]
fn megatron() {
    let site = Site::with(
        "put r/iter_000{1,2,3,4,5}000/{__0_0.distcp,.metadata,metadata.json} r/release/x
        put old/iter_000{1,2}000/mp_rank_00/model_optim_rng.pt",
    );
    says(&site.prunes(". --keep 1", ""), "latest_checkpointed_iteration.txt is missing");
    let tracker = "r/latest_checkpointed_iteration.txt";
    site.sh(&format!(": >{tracker}"));
    says(&site.prunes("r --keep 1", ""), "is empty");
    site.sh(&format!("say {tracker} release"));
    site.prunes("r --keep 1", "");
    site.sh(&format!("say {tracker} 4000; say old/latest_checkpointed_iteration.txt 2000"));
    site.prunes(". --keep 1 --every 2000", "r/iter_000{1,3}000 old/iter_0001000");
}

#[test]
fn nemo() {
    let site = Site::with(
        "put r/m--val_loss={0.50-epoch=1,0.10-epoch=2,0.90-epoch=3,0.40-epoch=4,0.30-epoch=5}{,-EMA}.ckpt
        put r/m--val_loss=0.20-epoch=6{.ckpt,-EMA.ckpt,-unfinished} r/m--val_loss=0.20-epoch=6-last.ckpt r/m.nemo
        put two/m--val_loss={2.0-step=1,1.0-step=2,3.0-step=3,1.5-step=4}-consumed_samples=8.0/weights/{a.distcp,.metadata}",
    );
    site.prunes(". --keep 1", "");
    let gone = "r/m--val_loss={0.50-epoch=1,0.40-epoch=4}{,-EMA}.ckpt \
        two/m--val_loss=2.0-step=1-consumed_samples=8.0";
    site.prunes(". --keep 1 --ranked", gone);
}

#[test]
fn deepspeed() {
    let site = Site::with(
        "put r/{global_step{1,2,3,4},my_tag}/mp_rank_00_{model,optim}_states.pt r/zero_to_fp32.py
        say r/latest global_step3; say r/latest_universal global_step1",
    );
    site.prunes("r --keep 1", "r/global_step2");
    site.sh("put off/global_step{1,2,3}/0_{model,optim}_states.pt; rm off/*3/0_optim_states.pt");
    site.prunes("off --keep 2", "");
}

#[test]
fn torch_distributed_checkpoint() {
    let site = Site::with(
        "put r/step_{1,2,3}/{__0_0.distcp,.metadata} r/step_4/{.metadata,__0_0.distcp}
        put r/step_5/{__0_0.distcp,.metadata.tmp} r/llama-{7,13}/{__0_0.distcp,.metadata}
        put own/step_{1,2,3}/{__0_0.distcp,__0.metadata}",
    );
    site.prunes(". --keep 2", "{r,own}/step_1");
}

#[test]
fn torchtitan() {
    let site = Site::with(
        "put r/checkpoint/{,ft-replicat-0/}step-{0,5,10,20}/{__0_0.distcp,.metadata}
        put r/checkpoint/step-30/__0_0.distcp r/checkpoint/my-step-3/.metadata",
    );
    site.prunes("r --keep 1", "r/checkpoint/step-5");
}

#[test]
fn orbax() {
    let site = Site::with(
        r#"put r/00{1,2,3,4,5}/{state/d,metrics/metrics,_CHECKPOINT_METADATA} r/6.orbax-checkpoint-tmp-1/d
        for m in 1:0.5 2:0.9 3:0.1 4:0.4 5:0.6; do say r/00${m%:*}/metrics/metrics "{\"acc\": ${m#*:}}"; done
        put c/step_{1,2}/{_CHECKPOINT_METADATA,commit_success.txt} c/step_3/{_CHECKPOINT_METADATA,d}
        put labels/{1,2,3}/cat.jpg; hf jobs/101 1 2; hf jobs/102 1"#,
    );
    site.prunes(". --keep 1", "r/00{1,4} c/step_1 jobs/101/checkpoint-1");
}

#[test]
fn tensorflow() {
    let site = Site::with(
        r#"put r/ckpt-{1,2,3,10,11}.{data-0000{0,1}-of-00002,index} r/ckpt-12.{data-00000-of-00002,index}
        echo 'model_checkpoint_path: "/in/box/ckpt-3"' >r/checkpoint
        printf 'all_model_checkpoint_paths: "ckpt-%s"\n' 1 3 11 12 >>r/checkpoint"#,
    );
    let output = site.prunes("r --keep 1", "r/ckpt-1.{index,data-0000{0,1}-of-00002}");
    says(&output, "kept on purpose");
}

#[test]
fn keras() {
    let site = Site::with(
        "put r/{best,model}.{01-0.9,02-0.8,10-0.7}.weights.h5 r/latest.weights.h5{,.bkp} r/training_metadata.json",
    );
    says(&site.prunes("r --keep 1", ""), "--pattern");
    site.prunes("r --keep 1 --pattern '*.{n}-*.h5'", "r/model.{01-0.9,02-0.8}.weights.h5");
}

#[test]
fn fairseq() {
    let site = Site::with(
        "put r/checkpoint{1,2,10}.pt r/checkpoint_{1_900,2_1000}-shard{0,1}.pt
        put r/checkpoint{_last,_best,.best_bleu_31.20}.pt r/checkpoint11.pt.tmp",
    );
    site.prunes("r --keep 1", "r/checkpoint{1,2}.pt r/checkpoint_1_900-shard{0,1}.pt");
}

#[test]
fn timm() {
    let site = Site::with(
        "put r/checkpoint-{1,2,3}.pth.tar r/recovery-{1-900,2-10}.pth.tar r/{tmp,last}.pth.tar
        ln r/checkpoint-1.pth.tar r/model_best.pth.tar",
    );
    site.prunes("r --keep 1", "r/recovery-1-900.pth.tar");
    says(&site.prunes("r --keep 1 --ranked", "r/checkpoint-2.pth.tar"), "hard link");
}

#[test]
fn composer() {
    let site = Site::with(
        "put r/ep{0-ba5,0-ba10,1-ba20}-rank{0,1}.pt r/ep1-ba30-rank0.pt; ln -s ep0-ba5-rank1.pt r/latest-rank1.pt
        put s/ep0-ba{5,10,20}/{__0_0.distcp,.metadata}; ln -s ep0-ba5 s/latest-rank0.pt",
    );
    site.prunes(". --keep 1", "r/ep0-ba10-rank{0,1}.pt s/ep0-ba10");
}

#[test]
fn verl() {
    let site = Site::with(
        "put r/global_step_{1,2,3}/{actor/{{model,optim}_world_size_2_rank_{0,1}.pt,huggingface/config.json},data.pt}
        put r/global_step_4/data.pt r/global_step_5/{data.pt,actor/model_world_size_2_rank_0.pt}
        say r/global_step_1/actor/huggingface/model.safetensors x; touch -d 2019-01-01 r/global_step_1/*/*/*
        say r/latest_checkpointed_iteration.txt 5",
    );
    says(&site.prunes("r --keep 1", "r/global_step_2"), "exported");
}

#[test]
fn ultralytics() {
    let site = Site::with("put runs/{train,train-2}/weights/{epoch{0,5},last,best}.pt");
    site.prunes("runs --keep 1", "runs/{train,train-2}/weights/epoch0.pt");
}

#[test]
fn mmengine() {
    let site = Site::with(
        "put r/epoch_{1,2,3}.pth r/best_acc_epoch_1.pth r/epoch_1-0a1b2c3d.pth
        say r/last_checkpoint /in/box/epoch_2.pth",
    );
    site.prunes("r --keep 1", "r/epoch_1.pth");
}

#[test]
fn the_stages_of_a_pipeline_are_not_saves() {
    let site = Site::with("put r/step_{1,2}/step_{5,6}/{__0_0.distcp,.metadata}");
    site.prunes("r --keep 1", "r/step_{1,2}/step_5");
}
