//! The flags with which training programs are told where to write.

use super::path_use::{PathOrigin, PathUse, Purpose};
use crate::text::among;
use sstage_site::submission::Word;

/// Flags that name what a program writes. `-` counts as `_`, and `a.b.NAME` as `NAME`.
const WRITE_FLAGS: &str = "dataloader_save default_local_dir default_root_dir destdir dirpath \
    dump_folder log_dir log_file logging_dir non_persistent_global_ckpt_dir output output_dir \
    output_prefix results_dir results_file results_path save save_dir save_folder \
    tensorboard_dir tensorboard_logdir wandb_save_dir";
/// The same for settings without dashes, such as Hydra's.
const WRITE_KEYS: &str = "default_local_dir default_root_dir dirpath dump_folder exp_dir \
    explicit_log_dir hydra.run.dir hydra.sweep.dir output_dir rollout_data_dir save_dir \
    save_folder validation_data_dir";
/// Written by some programs and read by others.
const LIKELY_WRITES: &str = "--work_dir project";
/// Where Megatron and NeMo keep the index of their samples.
const INDEX_FLAGS: &str = "data_cache_path index_mapping_dir path_to_cache";
/// Flags that only Megatron has, which tell its `--data-path` from other programs'.
const OF_MEGATRON: &str =
    "--tensor-model-parallel-size --pipeline-model-parallel-size --train-samples --train-iters";

pub fn of_flags(arguments: &[Word]) -> Vec<PathUse> {
    let mut uses: Vec<(String, PathUse)> = Vec::new();
    for (index, word) in arguments.iter().enumerate() {
        let (key, value, separator) = match (word.split_once('='), arguments.get(index + 1)) {
            (Some((key, value)), _) => (key, value, '='),
            (None, Some(next)) if word.starts_with("--") => (&**word, &**next, ' '),
            _ => continue,
        };
        let (dashes, name) =
            key.strip_prefix("--").map_or(("", key.trim_start_matches('+')), |name| ("--", name));
        let name = name.replace('-', "_");
        // Of a repeated flag, programs take the last.
        uses.retain(|(earlier, _)| *earlier != name);
        let Some((purpose, is_certain)) = meaning(dashes, &name) else { continue };
        let Some(path) = as_path(value) else { continue };
        // A program may start a relative path wherever it likes.
        let is_absolute = path.starts_with('/');
        if is_absolute || !among(&format!("{dashes}{name}"), LIKELY_WRITES) {
            let origin = PathOrigin::Flag(key.into(), separator);
            uses.push((
                name,
                PathUse { purpose, origin, path, is_sure: is_certain && is_absolute },
            ));
        }
    }
    let mut uses: Vec<_> = uses.into_iter().map(|(_, used)| used).collect();
    if !uses.iter().any(|used| used.purpose == Purpose::Index) {
        uses.extend(data_of_megatron(arguments));
    }
    uses
}

/// The first prefix of its `--data-path`, which may start with a weight.
fn data_of_megatron(arguments: &[Word]) -> Option<PathUse> {
    let is_flag = |word: &Word, flags| {
        word.starts_with("--") && word.split('=').next().is_some_and(|name| among(name, flags))
    };
    let at = arguments.iter().position(|word| is_flag(word, "--data-path --train-data-path"))?;
    arguments.iter().find(|word| is_flag(word, OF_MEGATRON))?;
    let mut values = arguments[at..].iter().take(3).flat_map(|word| word.split('='));
    let origin = PathOrigin::Flag(values.next()?.into(), ' ');
    let path =
        values.take_while(|word| !word.starts_with('-')).find(|word| word.starts_with('/'))?;
    Some(PathUse::likely(Purpose::IndexedData, origin, path.into()))
}

/// What programs do with this flag's value, and whether all of them do.
fn meaning(dashes: &str, name: &str) -> Option<(Purpose, bool)> {
    let (group, last) = name.rsplit_once('.').unwrap_or(("", name));
    let writes = if dashes.is_empty() { WRITE_KEYS } else { WRITE_FLAGS };
    if among(name, writes) || among(last, writes) {
        // A data module's `dirpath` or `save_dir` is where its data lies.
        let is_of_data =
            group.contains("data") || group.split('.').any(|part| part.ends_with("_ds"));
        let is_of_saves =
            ["checkpoint", "ckpt", "callback"].iter().any(|word| group.contains(word));
        Some((Purpose::Result, !is_of_data && (last != "dirpath" || is_of_saves)))
    } else if LIKELY_WRITES.split(' ').any(|flag| flag.strip_prefix(dashes) == Some(name)) {
        Some((Purpose::Result, false))
    } else {
        among(last, INDEX_FLAGS).then_some((Purpose::Index, false))
    }
}

/// A flag's value, if it can be a path. Hydra's `${a.b}` and the like are the program's to fill in.
fn as_path(value: &str) -> Option<Word> {
    let value = value.trim_matches(['"', '\'']);
    let is_setting = among(&value.to_lowercase(), "true false yes no none null json yaml text")
        || value.parse::<f64>().is_ok();
    if is_setting || value.starts_with(['-', '~']) || value.contains("://") {
        return None;
    }
    Some(value.split_once(['$', '{']).map_or(value.into(), |(known, _)| Word::starting_with(known)))
}
