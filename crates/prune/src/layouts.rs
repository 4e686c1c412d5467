//! The checkpoint layouts that sstage knows. A new one is an entry here and a test in
//! `tests/prune/layouts.rs`. The first entry that matches a name takes it.

use std::path::Path;

use super::contents::{Evidence, SaveFiles, holds};

/// One shape of name, and how to judge the saves that have it.
#[derive(Debug)]
pub struct Layout {
    /// Matches a whole name. Its groups: `n`, the number that orders the saves; `major`, a number
    /// that counts before `n`; `series` and `ending`, text that tells series of one layout apart;
    /// and `save`, the part that the files of one save share, where that is not the whole name.
    pub pattern: &'static str,
    pub form: Form,
    /// A directory is a save only with this file in it.
    pub needs: Option<&'static str>,
    pub whole: fn(SaveFiles) -> Evidence,
    pub resumes: fn(SaveFiles) -> bool,
    /// Holds something that is not training state, and so is never removed.
    pub exported: fn(SaveFiles) -> bool,
    pub quirk: Option<Quirk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    File,
    Directory,
    Either,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quirk {
    /// The framework keeps the top few by a metric, so the oldest may be the best.
    Ranked,
    /// Without a tracker file, training starts afresh.
    NeedsTracker,
    /// Saves that are kept on purpose are dropped from the pointer's list.
    OnlyListed,
    /// Step 0 is the seed, and the final save may hold weights alone without showing it.
    SeedAndFinal,
    /// No framework vouches for the name. Inside a save, the number may be a rank.
    Everyday,
}

const FILE: Layout = Layout {
    pattern: "",
    form: Form::File,
    needs: None,
    whole: |save| Evidence::unmarked_if(save.0.iter().all(|file| file.bytes > 0)),
    resumes: |_| true,
    exported: |_| false,
    quirk: None,
};
const DIRECTORY: Layout = Layout { form: Form::Directory, whole: |save| save.sharded(), ..FILE };
const RANKED: Layout =
    Layout { form: Form::Either, whole: file_or_tree, quirk: Some(Quirk::Ranked), ..FILE };
const NEMO: Layout = Layout {
    form: Form::Directory,
    whole: |save| save.sharded().or(Evidence::unmarked_if(save.has_under("weights"))),
    ..RANKED
};

/// Saves that match a pattern of the user's.
pub static CUSTOM: Layout = Layout { form: Form::Either, whole: file_or_tree, ..FILE };

pub static LAYOUTS: &[Layout] = &[
    // Hugging Face Trainer; scripts built on Accelerate use the name too.
    Layout {
        pattern: r"checkpoint-(?<n>\d+)",
        whole: |save| {
            let finished = save.has("trainer_state.json") && save.has_weights_under("");
            let trainer = save.has("training_args.bin");
            let by_others =
                if trainer { Evidence::Unfinished } else { accelerate(save).or(dcp(save)) };
            Evidence::marked_if(finished && save.all_shards("-of-")).or(by_others)
        },
        resumes: |save| save.has_optimizer(),
        ..DIRECTORY
    },
    // Accelerate, Orbax with a prefix, and torch.distributed.checkpoint.
    Layout {
        pattern: r"(?<series>checkpoint_|step_|epoch_|ckpt[-_])(?<n>\d+)",
        whole: |save| orbax(save).or(accelerate(save)).or(dcp(save)),
        resumes: |save| save.has_optimizer() || !save.any("random_states_", ".pkl"),
        ..DIRECTORY
    },
    // Orbax. A bare number could as well be a job id, a seed or a class label.
    Layout { pattern: r"(?<n>\d+)", needs: Some(ORBAX_METADATA), whole: orbax, ..DIRECTORY },
    // Lightning and NeMo, ordered by step where the name has one.
    Layout {
        pattern: r"(?<save>(?<series>.*--)?(?:\w+=[-\d.]+-)*(?:global_)?step=(?<n>\d+)(?:\.0)?(?:-\w+=-?[\d.]*\d)*(?:-v\d+)?)(?:-EMA)?\.ckpt",
        ..RANKED
    },
    Layout {
        pattern: r"(?<save>(?<series>.*--)?(?:\w+=[-\d.]+-)*epoch=(?<n>\d+)(?:-\w+=-?[\d.]*\d)*(?:-v\d+)?)(?:-EMA)?\.ckpt",
        ..RANKED
    },
    // NeMo's directories.
    Layout {
        pattern: r"(?<save>(?<series>.*--)(?:\w+=[-\d.]+-)*step=(?<n>\d+)(?:-\w+=-?[\d.]*\d)*)(?:-EMA)?",
        ..NEMO
    },
    Layout {
        pattern: r"(?<save>(?<series>.*--)(?:\w+=[-\d.]+-)*(?:epoch|consumed_samples)=(?<n>\d+)(?:\.0)?(?:-\w+=-?[\d.]*\d)*)(?:-EMA)?",
        ..NEMO
    },
    // Lightning, on a requeue.
    Layout { pattern: r"hpc_ckpt_(?<n>\d+)\.ckpt", quirk: None, ..RANKED },
    // Megatron-LM.
    Layout {
        pattern: r"iter_(?<n>\d{7,})",
        whole: |save| save.sharded().or(Evidence::unmarked_if(save.any("model_optim_rng", ".pt"))),
        quirk: Some(Quirk::NeedsTracker),
        ..DIRECTORY
    },
    // DeepSpeed.
    Layout {
        pattern: r"global_step(?<n>\d+)",
        whole: |save| Evidence::unmarked_if(save.any("", "_model_states.pt")),
        resumes: |save| save.any("", "_optim_states.pt"),
        ..DIRECTORY
    },
    // torchtitan.
    Layout {
        pattern: r"step-(?<n>\d+)",
        resumes: |save| save.any("", ".distcp"),
        quirk: Some(Quirk::SeedAndFinal),
        ..DIRECTORY
    },
    // TensorFlow.
    Layout {
        pattern: r"(?<save>(?<series>.+)-(?<n>\d+))\.(?:index|meta|data-\d{5}-of-\d{5})",
        whole: |save| {
            let data = save.0.iter().any(|file| holds(file.name(), ".data-"));
            Evidence::marked_if(save.any("", ".index") && data && save.all_shards("-of-"))
        },
        quirk: Some(Quirk::OnlyListed),
        ..FILE
    },
    // fairseq, by epoch and by update.
    Layout {
        pattern: r"(?<save>checkpoint(?<n>\d+))(?:-(?:rank-|model_part-|shard)\d+)*\.pt",
        ..FILE
    },
    Layout {
        pattern: r"(?<save>checkpoint_\d+_(?<n>\d+))(?:-(?:rank-|model_part-|shard)\d+)*\.pt",
        ..FILE
    },
    // timm.
    Layout { pattern: r"checkpoint-(?<n>\d+)\.pth\.tar", form: Form::File, ..RANKED },
    Layout { pattern: r"recovery-(?<major>\d+)-(?<n>\d+)\.pth\.tar", ..FILE },
    // Composer, whole and sharded.
    Layout { pattern: r"(?<save>ep\d+-ba(?<n>\d+))-rank\d+\.pt", ..FILE },
    Layout { pattern: r"ep\d+-ba(?<n>\d+)", ..DIRECTORY },
    // verl. Its own rotation leaves shells that hold `data.pt` alone.
    Layout {
        pattern: r"global_step_(?<n>\d+)",
        whole: |save| {
            let weights = save.has_weights_under("actor") && save.all_shards("model_world_size_");
            Evidence::unmarked_if(weights && save.has("data.pt"))
        },
        resumes: |save| save.has_optimizer() || save.any("", ".distcp"),
        exported: |save| save.has_weights_under("actor/huggingface"),
        ..DIRECTORY
    },
    // Ultralytics.
    Layout { pattern: r"epoch(?<n>\d+)\.pt", ..FILE },
    // mmengine.
    Layout { pattern: r"(?<series>epoch|iter)_(?<n>\d+)\.pth", ..FILE },
];

/// What people call the files that their own training loops save. `model_5.pt` is not among them,
/// as it may be a shard or a fold, nor is `step_5.npz`, which may be a result.
pub static EVERYDAY: &[Layout] = &[
    Layout {
        pattern: r"(?<series>(?:model[-_])?(?:checkpoint|ckpt|chkpt)(?:[-_](?:step|epoch|iter))?[-_]?)(?<n>\d+)(?<ending>\.(?:pth?(?:\.tar)?|ckpt|safetensors|keras|(?:weights\.)?h5|bin|pkl|tar|msgpack))",
        quirk: Some(Quirk::Everyday),
        ..FILE
    },
    Layout {
        pattern: r"(?<series>(?:model[-_])?(?:(?:global_)?step|epoch|iter|iteration)[-_]?)(?<n>\d+)(?<ending>\.(?:pth?(?:\.tar)?|ckpt|safetensors|keras|weights\.h5))",
        quirk: Some(Quirk::Everyday),
        ..FILE
    },
];

/// Whether any file is one that a framework with saves as directories writes, whole or not.
pub fn shows_a_framework(save: SaveFiles) -> bool {
    const PARTS: [&str; 14] = [
        ".distcp",
        ".metadata",
        "_METADATA",
        "ocdbt",
        "commit_success.txt",
        "trainer_state.json",
        "training_args.bin",
        "checkpoint-is-incomplete.txt",
        "-of-0",
        "random_states_",
        "mp_rank_",
        "_optim_states.pt",
        "_model_states.pt",
        "_world_size_",
    ];
    let is_theirs = |path: &[u8]| PARTS.iter().any(|part| holds(path, part));
    // verl's own rotation leaves `data.pt` alone, and Megatron writes `common.pt` first.
    save.0.iter().any(|file| is_theirs(file.path.as_os_str().as_encoded_bytes()))
        || matches!(save.0, [only] if only.name() == b"data.pt" || only.name() == b"common.pt")
}

/// The directory that a user gives the framework, which then adds names of its own.
pub fn project_of(saves: &Path) -> &Path {
    const ADDED: [&str; 5] =
        ["checkpoints", "checkpoint", "weights", "non_persistent", "lightning_logs"];
    let added = |path: &Path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"version_") || ADDED.iter().any(|added| added.as_bytes() == name)
    };
    saves.ancestors().find(|path| !added(path)).unwrap_or(saves)
}

const ORBAX_METADATA: &str = "_CHECKPOINT_METADATA";

fn orbax(save: SaveFiles) -> Evidence {
    Evidence::marked_if(save.has(ORBAX_METADATA))
}

fn accelerate(save: SaveFiles) -> Evidence {
    Evidence::unmarked_if(save.any("random_states_", ".pkl"))
}

fn dcp(save: SaveFiles) -> Evidence {
    if save.any("", ".distcp") { save.sharded() } else { Evidence::Unfinished }
}

fn file_or_tree(save: SaveFiles) -> Evidence {
    save.sharded().or(Evidence::Unmarked)
}
