//! Finds the program that a command really runs, and the paths among its arguments.

use super::file_tools::of_file_tool;
use super::flags::of_flags;
use super::path_use::{PathOrigin, PathUse, Purpose};
use crate::shell::is_shell;
use crate::text::{among, last_name};
use sstage_site::submission::Word;

/// Programs whose arguments are text, or questions that may be answered with no.
const TEXT_ONLY: &str = ": [ alias df echo egrep eval exit grep logger mail pgrep pkill printf \
    set test trap unset";
/// Programs after which a path may mean something else.
const OTHER_VIEWS: &str = "apptainer bwrap ch-run chroot docker enroot podman podman-hpc proot \
    salloc sarus sbatch shifter singularity srun ssh udocker unshare";
const WRAPPERS: &str = "command env exec nice nohup stdbuf time timeout";

/// The command that `time`, `env` and their like go on to run.
pub fn unwrapped(mut words: &[Word]) -> &[Word] {
    while let [wrapper, rest @ ..] = words
        && among(last_name(wrapper), WRAPPERS)
    {
        let is_own = |word: &&Word| {
            word.starts_with(|c: char| c == '-' || c.is_ascii_digit()) || word.contains('=')
        };
        words = &rest[rest.iter().take_while(is_own).count()..];
    }
    words
}

/// The text and the arguments of `bash -c TEXT NAME ARGUMENT...`.
pub fn shell_text(words: &[Word]) -> Option<(&str, &[Word])> {
    let (shell, rest) = words.split_first()?;
    let flags = rest.iter().take_while(|word| word.starts_with('-') || *word == "pipefail").count();
    let has_text = rest[..flags].iter().any(|flag| !flag.starts_with("--") && flag.contains('c'));
    let text = rest.get(flags).filter(|_| has_text && is_shell(shell))?;
    Some((text, rest.get(flags + 2..).unwrap_or_default()))
}

/// The paths of a command whose wrappers are gone.
pub fn of_command(words: &[Word]) -> Vec<PathUse> {
    let [program, arguments @ ..] = words else { return Vec::new() };
    let name = last_name(program);
    if !Word::from(name).is_known() || among(name, TEXT_ONLY) {
        return Vec::new();
    }
    let of_tool = of_file_tool(name, arguments);
    let changes_view = |word: &Word| of_tool.is_none() && among(last_name(word), OTHER_VIEWS);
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
        .filter(|path| !uses.iter().any(|found| found.path == **path))
        .map(|path| PathUse::likely(Purpose::Read, PathOrigin::Argument, path.into()))
        .collect();
    [uses, reads].concat()
}
