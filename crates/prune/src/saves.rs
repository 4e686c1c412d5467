//! What the layouts tell those who copy saves: which names are saves, whether one is whole, and
//! which are worth bringing to a job that resumes.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

pub use super::contents::SaveFile;
use super::contents::{self, Evidence, SaveFiles};
use super::layouts::{CUSTOM, Layout};
use super::plan::{KeepRules, plan};
use super::pointer::{self, PointerRole};
use super::run::{RunDir, Save};
use super::verdict::{Fate, Reason};
use super::{name, survey};
use sstage_base::message::Result;
use sstage_base::stored::Bytes;
use sstage_files::walk::RequestLimiter;
use sstage_site::config::SavePattern;

const MAX_INDEX_BYTES: u64 = 256 << 20;

/// What a name says about the save that it belongs to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Numbered {
    /// The part that all files of the save share.
    pub stem: Bytes,
    /// It is equal for the saves of one series, in one directory.
    pub series: String,
    pub number: (u64, u64),
}

/// `holds` says whether a directory has a file of that name.
pub fn numbered(
    name: &OsStr,
    is_directory: bool,
    patterns: &[SavePattern],
    holds: impl Fn(&str) -> bool,
) -> Option<Numbered> {
    let name = name::parse(name.as_bytes(), is_directory, patterns)?;
    name.layout.needs.is_none_or(holds).then(|| Numbered {
        stem: OsStr::from_bytes(name.save).into(),
        series: format!("{:?}", name.series),
        number: name.number,
    })
}

/// Whether some layout knows the name, as a file's or a directory's. A bare number does not count.
pub fn may_be_save(name: &OsStr, patterns: &[SavePattern]) -> bool {
    [true, false].iter().any(|&is_dir| numbered(name, is_dir, patterns, |_| false).is_some())
}

/// Whether it is a file of torch's distributed checkpoints, whose directory may have any name.
pub fn is_shard(name: &OsStr) -> bool {
    name.as_bytes().ends_with(b".distcp")
}

/// Whether DeepSpeed or Accelerate writes such a file for each rank, in a directory of any name.
pub fn is_of_rank(name: &OsStr) -> bool {
    let name = name.as_bytes();
    [b"_model_states.pt", b"_optim_states.pt"].iter().any(|end| name.ends_with(*end))
        || (name.starts_with(b"random_states_") && name.ends_with(b".pkl"))
}

/// Whether a framework writes such a file last, to say that a save is whole.
pub fn is_marker(name: &OsStr) -> bool {
    const ENDS: [&str; 7] = [
        pointer::TRAINER_STATE,
        ".metadata",
        "metadata.json",
        ".index",
        ".index.json",
        "_CHECKPOINT_METADATA",
        "commit_success.txt",
    ];
    ENDS.iter().any(|end| name.as_bytes().ends_with(end.as_bytes()))
}

/// Whether a program uses such a name while it writes, and then renames or removes it.
pub fn is_temporary(name: &OsStr) -> bool {
    const ENDS: [&str; 5] =
        [".part", ".partial", ".incomplete", "-unfinished", "-is-incomplete.txt"];
    let name = name.as_bytes();
    contents::is_temporary(name)
        || ENDS.iter().any(|end| name.ends_with(end.as_bytes()))
        || ([b"tmp-", b"tmp_", b"tmp."].iter().any(|start| name.starts_with(*start))
            && (name.iter().any(u8::is_ascii_digit) || holds_weights(OsStr::from_bytes(name))))
}

/// The name of the empty file beside a save that says that it is not finished. It is NeMo's way.
pub fn flag_of(save: &OsStr) -> OsString {
    [save, "-unfinished".as_ref()].into_iter().collect()
}

/// Whether its ending is that of a file which is of no use unless it is whole.
pub fn holds_weights(name: &OsStr) -> bool {
    const ENDINGS: &str = "bin ckpt distcp gguf h5 hdf5 keras msgpack nemo npy npz onnx pickle pkl pt pth safetensors tar";
    Path::new(name).extension().is_some_and(|found| ENDINGS.split(' ').any(|known| found == known))
}

/// Whether a file of weights was written to its end, where its format shows that. Those are zip
/// files, which `torch.save` and numpy write, and safetensors. Nothing is unpickled.
pub fn reaches_its_end(file: &File) -> Option<bool> {
    /// A zip's last record, with the longest comment.
    const END_OF_ZIP: u64 = 22 + 0xffff;
    static OFFSETS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d+)"#).expect("a fixed pattern")
    });
    let size = file.metadata().ok()?.len();
    let read = |offset: u64, length: u64| {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let head = read(0, 10)?;
    if head.starts_with(b"PK\x03\x04") {
        let tail = read(size.saturating_sub(END_OF_ZIP), size.min(END_OF_ZIP))?;
        return Some(tail.windows(4).any(|four| four == b"PK\x05\x06"));
    }
    let header = u64::from_le_bytes(*head.first_chunk()?);
    if !head.ends_with(b"{\"") || header > MAX_INDEX_BYTES {
        return None;
    }
    let Some(text) = read(8, header) else { return Some(false) };
    let ends = OFFSETS.captures_iter(&text);
    let ends = ends.filter_map(|found| str::from_utf8(&found[1]).ok()?.parse::<u64>().ok());
    Some(size - 8 - header >= ends.max().unwrap_or(0))
}

/// What the files of one save say of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wholeness {
    /// The file that its framework writes last is there.
    Marked,
    /// Its framework writes no such file.
    Unmarked,
    /// It has a framework's name but not its files: it has just begun, or is home-made.
    Unknown,
    Unfinished,
}

/// `member` is the name of the save's directory, or of one of its files. `open` opens one of `files`.
pub fn wholeness(
    member: &OsStr,
    is_directory: bool,
    patterns: &[SavePattern],
    files: &[SaveFile],
    open: impl Fn(&Path) -> Option<File>,
) -> Wholeness {
    let parsed = name::parse(member.as_bytes(), is_directory, patterns);
    judge(parsed.map_or(&CUSTOM, |name| name.layout), is_directory, SaveFiles(files), open)
}

fn judge(
    layout: &Layout,
    is_directory: bool,
    save: SaveFiles,
    open: impl Fn(&Path) -> Option<File>,
) -> Wholeness {
    let is_flag = |file: &SaveFile| {
        let name = OsStr::from_bytes(file.name());
        file.bytes == 0 && !holds_weights(name) && !is_temporary(name)
    };
    // Pipelines leave an empty file such as `step_1/DONE`.
    if is_directory && save.0.iter().all(is_flag) {
        return Wholeness::Unknown;
    } else if save.being_written() || !save.all_shards("-of-") || lacks_a_shard(save, open) {
        return Wholeness::Unfinished;
    }
    match (layout.whole)(save) {
        Evidence::Marked => Wholeness::Marked,
        Evidence::Unmarked => Wholeness::Unmarked,
        Evidence::Unfinished if save.0.iter().any(|file| is_tensorflows(file.name())) => {
            Wholeness::Unfinished
        }
        Evidence::Unfinished => Wholeness::Unknown,
    }
}

/// Other programs use TensorFlow's endings `.index` and `.meta` too, but not this one.
fn is_tensorflows(name: &[u8]) -> bool {
    contents::holds(name, ".data-")
}

/// The index of a distributed checkpoint is a pickle, in which the shards' names stand as text.
fn lacks_a_shard(save: SaveFiles, open: impl Fn(&Path) -> Option<File>) -> bool {
    static SHARD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)__\d+_\d+\.distcp").expect("a fixed pattern"));
    let paths: std::collections::HashSet<&Path> = save.0.iter().map(|file| &*file.path).collect();
    save.0.iter().filter(|file| file.name() == b".metadata").any(|index| {
        let mut text = Vec::new();
        let read = open(&index.path).map(|file| file.take(MAX_INDEX_BYTES).read_to_end(&mut text));
        let is_missing =
            |name: &[u8]| !paths.contains(&*index.path.with_file_name(OsStr::from_bytes(name)));
        read.is_some() && SHARD.find_iter(&text).any(|name| is_missing(name.as_bytes()))
    })
}

/// Whether a save with such files may be the Hugging Face Trainer's, which writes the model first.
pub fn may_be_trainers<'a>(member: &OsStr, mut files: impl Iterator<Item = &'a Path>) -> bool {
    let is_models = |file: &Path| {
        let name = file.as_os_str().as_bytes();
        ["config.json", "safetensors", "training_args", "pytorch_model", "global_step", "rng_state"]
            .iter()
            .any(|part| contents::holds(name, part))
    };
    member.as_bytes().starts_with(b"checkpoint-") && files.any(is_models)
}

/// Whether a save is so much smaller than another of its series that something may be missing.
pub fn is_much_smaller(bytes: u64, other: u64) -> bool {
    let missing = other.saturating_sub(bytes);
    missing > other / 100 && (missing > 64 << 10 || bytes < other / 2)
}

/// Whether [`resumed`] may read a file of that name.
pub fn is_read(name: &OsStr) -> bool {
    let records = [pointer::TRAINER_STATE, pointer::ORBAX_METRICS];
    is_pointer(name) || records.iter().any(|record| Path::new(record).ends_with(name))
}

pub fn is_pointer(name: &OsStr) -> bool {
    pointer::reader(name).is_some()
}

/// The paths that a pointer file names, each with whether the saves beyond it are unfinished.
/// `None` if it is empty or no pointer.
pub fn named_by(name: &OsStr, text: &[u8]) -> Option<Vec<(PathBuf, bool)>> {
    let targets = pointer::reader(name)?(text).ok()?.into_iter();
    let targets = targets.filter(|(role, _)| *role != PointerRole::Listed);
    Some(targets.map(|(role, path)| (path, role == PointerRole::Tracker)).collect())
}

/// How a directory of saves is resumed. Paths are below that directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resumed {
    /// The newest save of each series.
    pub newest: Vec<Bytes>,
    /// How many saves are left out because pruning with KEEP 1 would remove them.
    pub older: u64,
    pub unfinished: Vec<Bytes>,
    /// The files and directories of all that is left out.
    pub left_out: Vec<Bytes>,
}

pub fn resumed(top: &Path, patterns: &[SavePattern], limiter: &RequestLimiter) -> Result<Resumed> {
    let rules = KeepRules { patterns: patterns.into(), ..KeepRules::keeping(NonZeroU32::MIN) };
    let (dir, top) = survey::open_top(top)?;
    let mut survey = survey::read(dir.as_fd(), &top, &rules, limiter)?;
    survey::pins_above(&top, &mut survey.references);
    survey::pointers_above(&top, &mut survey.references);
    let mut resumed = Resumed::default();
    for run in &survey.runs {
        let below = |name: &OsStr| {
            Bytes::from(&run.path.strip_prefix(&top).unwrap_or(&run.path).join(name))
        };
        let plan = plan(run, &survey.references, &rules, SystemTime::now());
        let mut verdicts = plan.saves.iter();
        for series in run.saves.chunk_by(|a, b| a.series == b.series) {
            let mut newest = None;
            for (index, (save, verdict)) in series.iter().zip(&mut verdicts).enumerate() {
                let is_named = || {
                    survey.references.pointer_to(run, save).is_some()
                        || run.pointers.iter().any(|pointer| save.is_named_by(&pointer.text))
                };
                let is_cut_short = || is_cut_short(run, series, index, is_named());
                let is_unfinished = match verdict.reason {
                    Reason::Unfinished => {
                        is_surely_unfinished(run, series, index) || is_cut_short()
                    }
                    Reason::AboveTracker => plan.stopped.is_none(),
                    Reason::Short => is_cut_short(),
                    _ => false,
                };
                if is_unfinished {
                    resumed.unfinished.push(below(&save.name));
                } else if verdict.fate == Fate::Remove {
                    resumed.older += 1;
                } else {
                    newest = Some(below(&save.name));
                    continue;
                }
                resumed.left_out.extend(save.members.iter().map(|member| below(member)));
            }
            resumed.newest.extend(newest);
        }
        let temporary = run.others.iter().filter(|name| contents::is_temporary(name.as_bytes()));
        resumed.left_out.extend(temporary.map(|name| below(name)));
    }
    Ok(resumed)
}

/// Pruning takes a home-made save for unfinished too, and a job must get that.
fn is_surely_unfinished(run: &RunDir, series: &[Save], index: usize) -> bool {
    let save = &series[index];
    let (dir, marker) = (run.path.join(&save.name), flag_of(&save.name));
    let holds = |test: &dyn Fn(&OsStr) -> bool| {
        dir.read_dir().into_iter().flatten().flatten().any(|entry| test(&entry.file_name()))
    };
    (save.bytes == 0 && (!dir.is_dir() || holds(&holds_weights) || !holds(&|_| true)))
        || save.members.iter().any(|member| is_tensorflows(member.as_bytes()))
        || run.others.contains(&marker)
        || series.iter().any(|other| other.evidence != Evidence::Unfinished)
        || holds(&|name| is_shard(name) || is_temporary(name))
        // The Trainer begins no second save before it has finished the first.
        || (series.len() == 1 && holds(&|name| name == "training_args.bin"))
}

/// Only the newest can have been cut short by a kill. A series may also shrink for good.
fn is_cut_short(run: &RunDir, series: &[Save], index: usize, is_named: bool) -> bool {
    let ([.., before, last], true) = (series, index + 1 == series.len()) else { return false };
    let by_format = File::open(run.path.join(&last.name)).ok().and_then(|f| reaches_its_end(&f));
    by_format.map_or(!is_named && is_much_smaller(last.bytes, before.bytes), |is_whole| !is_whole)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn ends(bytes: &[u8]) -> Option<bool> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        reaches_its_end(&file)
    }

    #[test]
    fn weights_that_were_cut_short_show_it() {
        let zip = [&b"PK\x03\x04"[..], &[7; 100], b"PK\x05\x06", &[0; 18]].concat();
        let header = br#"{"w":{"dtype":"U8","shape":[50],"data_offsets":[0,50]}}"#;
        let tensors = [&(header.len() as u64).to_le_bytes()[..], header, &[1; 50]].concat();
        for whole in [zip, tensors] {
            assert_eq!(ends(&whole), Some(true));
            assert_eq!(ends(&whole[..whole.len() - 30]), Some(false));
            assert_eq!(ends(&whole[..20]), Some(false));
        }
        assert_eq!(ends(b"just some numbers"), None);
    }
}
