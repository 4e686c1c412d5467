//! Which words of a command are paths, and what it does with them.

use super::shell::is_shell;
use super::text::{UNKNOWN, among, is_known, last_name};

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
const CACHE_FLAGS: &str = "data_cache_path";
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

/// Programs whose arguments are text, or questions that may be answered with no.
const TEXT_ONLY: &str = ": [ alias df echo egrep eval exit grep logger mail pgrep pkill printf \
    set test trap unset";
/// Programs after which a path may mean something else.
const OTHER_VIEWS: &str = "apptainer bwrap ch-run chroot docker enroot podman podman-hpc proot \
    salloc sarus sbatch shifter singularity srun ssh udocker unshare";
const WRAPPERS: &str = "command env exec nice nohup stdbuf time timeout";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Slurm's `--output` or `--error`.
    Log,
    /// Something that the user expects to find afterwards.
    Result,
    /// Any other write.
    Write,
    MakeDir,
    Cache,
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Use {
    pub role: Role,
    /// What stands before the path, such as `--output=`.
    pub flag: String,
    pub path: String,
    /// Whether it means this to every program that we know of.
    pub is_sure: bool,
}

impl Use {
    pub fn sure(role: Role, flag: &str, path: &str) -> Self {
        Self { role, flag: flag.into(), path: path.into(), is_sure: true }
    }

    pub fn likely(role: Role, flag: &str, path: &str) -> Self {
        Self { is_sure: false, ..Self::sure(role, flag, path) }
    }

    /// Whether it takes away what is there.
    pub fn is_removal(&self) -> bool {
        matches!(&*self.flag, "rm " | "rmdir " | "mv " | "--prune-checkpoints=")
    }

    pub fn redirect(path: &str) -> Self {
        let is_log = [".log", ".out", ".err"].iter().any(|end| path.ends_with(end));
        Self::likely(if is_log { Role::Result } else { Role::Write }, "> ", path)
    }
}

/// The command that `time`, `env` and their like go on to run.
pub fn unwrapped(mut words: &[String]) -> &[String] {
    while let [wrapper, rest @ ..] = words
        && among(last_name(wrapper), WRAPPERS)
    {
        let is_own = |word: &&String| {
            word.starts_with(|c: char| c == '-' || c.is_ascii_digit()) || word.contains('=')
        };
        words = &rest[rest.iter().take_while(is_own).count()..];
    }
    words
}

/// The text and the arguments of `bash -c TEXT NAME ARGUMENT...`.
pub fn shell_text(words: &[String]) -> Option<(&str, &[String])> {
    let (shell, rest) = words.split_first()?;
    let flags = rest.iter().take_while(|word| word.starts_with('-') || *word == "pipefail").count();
    let has_text = rest[..flags].iter().any(|flag| !flag.starts_with("--") && flag.contains('c'));
    let text = rest.get(flags).filter(|_| has_text && is_shell(shell))?;
    Some((text, rest.get(flags + 2..).unwrap_or_default()))
}

/// The paths of a command whose wrappers are gone.
pub fn of_command(words: &[String]) -> Vec<Use> {
    let [program, arguments @ ..] = words else { return Vec::new() };
    let name = last_name(program);
    if !is_known(name) || among(name, TEXT_ONLY) {
        return Vec::new();
    }
    let of_tool = of_file_tool(name, arguments);
    let changes_view = |word: &String| of_tool.is_none() && among(last_name(word), OTHER_VIEWS);
    let change = words.iter().position(changes_view);
    let words = change.map_or(words, |at| &words[..=at]);
    let mut uses = of_tool.unwrap_or_else(|| of_flags(&words[1..]));
    uses.retain(|found| !found.path.is_empty());
    // A launcher may hand its earlier flags to the container too.
    uses.iter_mut().for_each(|found| found.is_sure &= change.is_none());
    let values =
        words.iter().filter(|word| !word.contains(char::is_whitespace) && !word.contains("://"));
    let paths = values
        .flat_map(|word| word.split(['=', ',', ':', '[', ']']))
        .filter(|part| part.starts_with('/'));
    let reads: Vec<_> = paths
        .filter(|path| !uses.iter().any(|found| found.path == *path))
        .map(|path| Use::likely(Role::Read, "", path))
        .collect();
    [uses, reads].concat()
}

fn of_flags(arguments: &[String]) -> Vec<Use> {
    let mut uses: Vec<(String, Use)> = Vec::new();
    for (index, word) in arguments.iter().enumerate() {
        let (key, value, joint) = match (word.split_once('='), arguments.get(index + 1)) {
            (Some((key, value)), _) => (key, value, '='),
            (None, Some(next)) if word.starts_with("--") => (&**word, &**next, ' '),
            _ => continue,
        };
        let (dashes, name) =
            key.strip_prefix("--").map_or(("", key.trim_start_matches('+')), |name| ("--", name));
        let name = name.replace('-', "_");
        // Of a repeated flag, programs take the last.
        uses.retain(|(earlier, _)| *earlier != name);
        let Some((role, is_certain)) = meaning(dashes, &name) else { continue };
        let Some(path) = as_path(value) else { continue };
        // A program may start a relative path wherever it likes.
        let is_absolute = path.starts_with('/');
        if is_absolute || !among(&format!("{dashes}{name}"), LIKELY_WRITES) {
            let flag = format!("{key}{joint}");
            uses.push((name, Use { role, flag, path, is_sure: is_certain && is_absolute }));
        }
    }
    uses.into_iter().map(|(_, used)| used).collect()
}

/// What programs do with this flag's value, and whether all of them do.
fn meaning(dashes: &str, name: &str) -> Option<(Role, bool)> {
    let (group, last) = name.rsplit_once('.').unwrap_or(("", name));
    let writes = if dashes.is_empty() { WRITE_KEYS } else { WRITE_FLAGS };
    if among(name, writes) || among(last, writes) {
        // A data module's `dirpath` or `save_dir` is where its data lies.
        let is_of_data =
            group.contains("data") || group.split('.').any(|part| part.ends_with("_ds"));
        let is_of_saves =
            ["checkpoint", "ckpt", "callback"].iter().any(|word| group.contains(word));
        Some((Role::Result, !is_of_data && (last != "dirpath" || is_of_saves)))
    } else if LIKELY_WRITES.split(' ').any(|flag| flag.strip_prefix(dashes) == Some(name)) {
        Some((Role::Result, false))
    } else {
        among(last, CACHE_FLAGS).then_some((Role::Cache, false))
    }
}

/// A flag's value, if it can be a path. Hydra's `${a.b}` and the like are the program's to fill in.
fn as_path(value: &str) -> Option<String> {
    let value = value.trim_matches(['"', '\'']);
    let is_setting = among(&value.to_lowercase(), "true false yes no none null json yaml text")
        || value.parse::<f64>().is_ok();
    if is_setting || value.starts_with(['-', '~']) || value.contains("://") {
        return None;
    }
    Some(
        value.split_once(['$', '{']).map_or(value.into(), |(known, _)| format!("{known}{UNKNOWN}")),
    )
}

/// What `cp` and its kin write. `None` for any other program.
fn of_file_tool(name: &str, arguments: &[String]) -> Option<Vec<Use>> {
    let with_value = match name {
        "cp" | "mv" | "ln" => "-t --target-directory -S --suffix",
        "rsync" => "-e -f --exclude --exclude-from --files-from --filter --include --link-dest",
        "mkdir" => "-m --mode",
        "touch" => "-d --date -r --reference -t",
        "rm" | "rmdir" | "tee" => "",
        "unzip" => "-d",
        "tar" => return Some(of_tar(arguments)),
        _ => return None,
    };
    let mut operands = Vec::new();
    let mut words = arguments.iter().map(String::as_str);
    while let Some(word) = words.next() {
        let (flag, value) =
            word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        // `-rt DIR` ends in `-t`.
        let is_short = flag.starts_with('-') && !flag.starts_with("--");
        let flag = if is_short { format!("-{}", flag.chars().last()?) } else { flag.into() };
        if among(&flag, with_value) {
            operands.extend(value.or_else(|| words.next()).map(|value| (flag, value)));
        } else if !word.starts_with('-') {
            operands.push((String::new(), word));
        }
    }
    let given =
        |flags| operands.iter().find(|(flag, _)| among(flag, flags)).map(|(_, value)| *value);
    let mut plain: Vec<&str> =
        operands.iter().filter(|(flag, _)| flag.is_empty()).map(|(_, word)| *word).collect();
    let last = plain.last().copied().filter(|last| plain.len() > 1 && !last.contains(':'));
    let (role, flag, written) = match name {
        "cp" | "ln" | "rsync" => (
            Role::Write,
            format!("{name} to "),
            Vec::from_iter(given("-t --target-directory").or(last)),
        ),
        "unzip" => (Role::Write, "unzip -d ".into(), Vec::from_iter(given("-d"))),
        "mkdir" => (Role::MakeDir, "mkdir ".into(), plain),
        _ => {
            plain.extend(given("-t --target-directory").filter(|_| name == "mv"));
            (Role::Write, format!("{name} "), plain)
        }
    };
    Some(written.into_iter().map(|path| Use::likely(role, &flag, path)).collect())
}

fn of_tar(arguments: &[String]) -> Vec<Use> {
    let letters = |index: usize| {
        let word = arguments[index].as_str();
        let is_letters =
            !word.starts_with("--") && (index == 0 || word.starts_with('-')) && !word.contains('/');
        if is_letters { word } else { "" }
    };
    let find = |letter: char, long: &str| {
        (0..arguments.len()).find(|&index| {
            letters(index).contains(letter) || arguments[index].split('=').next() == Some(long)
        })
    };
    let value = |letter, long| {
        let index = find(letter, long)?;
        let next = arguments
            .get(index + 1)
            .filter(|_| arguments[index] == long || letters(index).ends_with(letter));
        arguments[index].split_once('=').map(|(_, value)| value).or(next.map(String::as_str))
    };
    let (flag, written) = match (find('x', "--extract"), find('c', "--create")) {
        (Some(_), None) => ("tar -C ", value('C', "--directory")),
        (None, Some(_)) => ("tar -f ", value('f', "--file").filter(|file| *file != "-")),
        _ => ("", None),
    };
    Vec::from_iter(written.map(|path| Use::likely(Role::Write, flag, path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(line: &str) -> String {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        let uses =
            of_command(unwrapped(&words)).into_iter().filter(|found| found.role != Role::Read);
        uses.map(|found| found.path).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_tool_writes_w_and_only_reads_r() {
        for line in [
            "python t.py --model_name_or_path /r --output-dir=/w --resume_from_checkpoint /r --save_steps 5",
            "pretrain --load /r --data-path 0.5 /r --save /w --save-interval 100",
            "fit --trainer.default_root_dir /w --ckpt_path /r",
            "t.py --config-path /r ++exp_manager.exp_dir='/w' exp_manager.resume_from_checkpoint=/r",
            "t.py hydra.run.dir=/w data.dir=/r",
            "t.py --checkpoint /r --checkpoint_dir /r --ckpt-dir /r --model_dir /r --cache_dir /r -o /r --output /w",
            "t.py --save --data /r --output s3://b/r --save true --project /r project=/w",
            "env A=1 timeout 5m cp -r /r /r /w",
            "cp -rt /w /r /r",
            "rsync -a /r/ /w --exclude /r",
            "ln -s /r /w",
            "tar xf /r -C /w",
            "tar -C /r -czf /w .",
            "tar --extract --file=/r --directory=/w",
            "unzip -q /r -d /w",
            "touch -r /r /w",
            "tee -a /w",
            "t.py --output_dir /r --save /r --output-dir=/w --save none",
            "t.py --output_dir /w --launcher srun",
            "cp /r /r/docker /r /w",
        ] {
            assert_eq!(written(line), "/w", "{line}");
        }
        assert_eq!(written("mv /a /b"), "/a /b");
        assert_eq!(written("t.py hydra.run.dir=/w/${a.b}/c"), format!("/w/{UNKNOWN}"));
    }

    #[test]
    fn text_and_other_containers_write_nothing() {
        for line in [
            "echo --save /r",
            "grep -o x /r",
            "ln -s /r",
            "rsync /r host:/r",
            "mpirun apptainer exec -B /a:/r i.sif t --save /r",
        ] {
            assert_eq!(written(line), "", "{line}");
        }
    }
}
