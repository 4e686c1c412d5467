//! Reads the small files in which frameworks name their latest and best saves.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::bytes::Regex;

/// The record inside a Hugging Face save that names the best one so far.
pub const TRAINER_STATE: &str = "trainer_state.json";
/// The metrics inside an Orbax save.
pub const ORBAX_METRICS: &str = "metrics/metrics";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerRole {
    /// Moves once a save is whole, so saves with higher numbers are not.
    Tracker,
    /// Names a save that must exist.
    Target,
    /// Names a save that may exist.
    Mention,
    /// One of TensorFlow's list of saves that may be rotated.
    Listed,
}

/// The targets in a pointer file, or what is wrong with it, in words that follow its name.
pub type Targets = Result<Vec<(PointerRole, PathBuf)>, &'static str>;

/// How to read the file of this name, if it is a pointer.
pub fn reader(name: &OsStr) -> Option<fn(&[u8]) -> Targets> {
    match name.to_str()? {
        "latest" | "latest_checkpointed_iteration.txt" | "last_checkpoint" => {
            Some(|text| one_line(PointerRole::Tracker, text))
        }
        "latest_universal" | "latest.txt" | "best" | "best.txt" | "best_checkpoint" => {
            Some(|text| one_line(PointerRole::Target, text))
        }
        "checkpoint" => Some(tensorflow),
        _ => None,
    }
}

/// The lines that hold something, however an editor saved them.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty())
}

fn one_line(role: PointerRole, text: &[u8]) -> Targets {
    match lines(text).collect::<Vec<_>>()[..] {
        [] => Err("is empty"),
        [line] => Ok(vec![(role, OsStr::from_bytes(line).into())]),
        _ => Err("holds more than one line"),
    }
}

fn tensorflow(text: &[u8]) -> Targets {
    let target = |line| {
        let (key, value) = str::from_utf8(line).ok()?.split_once(':')?;
        let role = match key {
            "model_checkpoint_path" => PointerRole::Target,
            "all_model_checkpoint_paths" => PointerRole::Listed,
            _ => return None,
        };
        Some((role, value.trim().strip_prefix('"')?.strip_suffix('"')?.into()))
    };
    let targets: Vec<_> = lines(text).filter_map(target).collect();
    let names_one = targets.iter().any(|(role, _)| *role == PointerRole::Target);
    if names_one { Ok(targets) } else { Err("is empty or names no save") }
}

/// Searched rather than parsed: Python writes a diverged loss as `NaN`, which is not JSON.
pub fn trainer_state(text: &[u8]) -> Targets {
    static BEST: LazyLock<Regex> = LazyLock::new(|| {
        let path = r#"model_checkpoint"\s*:\s*("(?:[^"\\]|\\.)*")"#;
        Regex::new(&format!(r#"(?-u)"best_(?:{path}|global_step"\s*:\s*(\d+))"#))
            .expect("a fixed pattern")
    });
    // The Trainer indents, so a file cut after an inner brace has blanks before its last one.
    let text = text.trim_ascii();
    let last_line = text.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    if !text.ends_with(b"}") || last_line.starts_with(b"  ") {
        return Err("is empty or cut short");
    }
    let targets = BEST.captures_iter(text).map(|best| match best.get(1) {
        Some(path) => serde_json::from_slice(path.as_bytes())
            .map(|path| (PointerRole::Target, path))
            .map_err(|_| "names its best save in a way that cannot be read"),
        None => Ok((PointerRole::Mention, OsStr::from_bytes(&best[2]).into())),
    });
    targets.collect()
}

/// Orbax's metrics for one step: a number, or a flat object of them.
pub fn metrics(text: &[u8]) -> Option<Vec<(String, f64)>> {
    match serde_json::from_slice(text).ok()? {
        serde_json::Value::Object(all) => {
            all.into_iter().map(|(key, value)| Some((key, value.as_f64()?))).collect()
        }
        value => Some(vec![("its metric".into(), value.as_f64()?)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tracker_reads_the_same_however_it_was_saved() {
        let read = reader("latest".as_ref()).unwrap();
        assert_eq!(read(b"\xef\xbb\xbfglobal_step5 \r\n\r\n"), read(b"global_step5"));
        assert_eq!(read(b" \n"), Err("is empty"));
    }

    #[test]
    fn a_diverged_run_still_names_its_best_save() {
        let state = br#"{"best_model_checkpoint": "caf\u00e9/checkpoint-5", "loss": NaN}"#;
        assert_eq!(
            trainer_state(state),
            Ok(vec![(PointerRole::Target, "café/checkpoint-5".into())])
        );
        assert_eq!(trainer_state(br#"{"best_model_checkpoint": null}"#), Ok(vec![]));
        assert!(trainer_state(b"{\n  \"log_history\": [\n    {\n    }").is_err());
    }
}
