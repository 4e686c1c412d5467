//! Which words of a command are paths, and what it does with them.

mod command;
mod file_tools;
mod flags;
mod path_use;

pub use command::{of_command, shell_text, unwrapped};
pub use path_use::{PathOrigin, PathUse, Purpose, WRITES};

pub const CACHE_VARIABLES: [&str; 12] = [
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "NCCL_DEBUG_FILE",
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "TRANSFORMERS_CACHE",
    "TRITON_CACHE_DIR",
    "WANDB_DIR",
    "XDG_CACHE_HOME",
];

#[cfg(test)]
mod tests;
