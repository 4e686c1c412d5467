//! The command lines of sbatch, salloc and srun.

use std::ffi::OsString;

use super::text::among;
use sstage_base::message::Result;
use sstage_site::request::{JobOption, Place, Request};
use sstage_site::submission::{Client, ClientOptions, PYXIS_OPTIONS, SLURM_OPTIONS, Word};

/// Options that do not take the next word as their value. Every other is taken to.
const SWITCHES: &str = "async bcast bell compress consolidate-segments container-entrypoint \
    container-entrypoint-log container-mount-home container-readonly container-remap-root \
    container-writable contiguous disable-status exact exclusive external external-launcher \
    get-user-env help hold ignore-pbs immediate interactive kill-command kill-on-bad-exit label \
    multi-prog nice no-allocate no-bell no-container-entrypoint no-container-mount-home \
    no-container-remap-root no-kill no-requeue no-shell oom-kill-step overcommit overlap \
    oversubscribe parsable preserve-env propagate pty quiet quit-on-interrupt reboot requeue \
    resv-ports send-libs spread-job spread-segments stepmgr test-only unbuffered usage \
    use-min-nodes verbose version wait-for-children whole x11";
const LETTERS_WITH_VALUE: &str = "AaBbCcDdeFGiJLMmNnopqrSTtwx";
const LETTERS_WITH_ATTACHED_VALUE: &str = "IKk";

/// The variables that stand for one of [`SLURM_OPTIONS`]. A later one wins.
pub fn option_variables(client: Client) -> &'static [(&'static str, &'static str)] {
    match client {
        Client::Sbatch => &[
            ("SBATCH_CLUSTERS", "clusters"),
            ("SLURM_CLUSTERS", "clusters"),
            ("SBATCH_CONTAINER", "container"),
            ("SBATCH_ERROR", "error"),
            ("SBATCH_EXPORT", "export"),
            ("SBATCH_JOB_NAME", "job-name"),
            ("SBATCH_OUTPUT", "output"),
        ],
        Client::Salloc => &[
            ("SALLOC_CLUSTERS", "clusters"),
            ("SLURM_CLUSTERS", "clusters"),
            ("SALLOC_CONTAINER", "container"),
        ],
        Client::Srun => &[
            ("SLURM_CLUSTERS", "clusters"),
            ("SLURM_DEPENDENCY", "dependency"),
            ("SLURM_EXPORT_ENV", "export"),
            ("SRUN_EXPORT_ENV", "export"),
            ("SLURM_JOB_NAME", "job-name"),
            ("SLURM_PROLOG", "prolog"),
            ("SLURM_REMOTE_CWD", "chdir"),
            ("SLURM_WORKING_DIR", "chdir"),
            ("SLURM_SRUN_MULTI", "multi-prog"),
            ("SRUN_CONTAINER", "container"),
            ("SLURM_STDERRMODE", "error"),
            ("SRUN_ERROR", "error"),
            ("SLURM_STDOUTMODE", "output"),
            ("SRUN_OUTPUT", "output"),
        ],
    }
}

/// What sstage's own options ask for.
pub fn request(options: &ClientOptions, dir: &str, home: Option<&str>) -> Result<Request> {
    let ours = |(name, value): &(String, Word)| {
        let option = JobOption::ALL.into_iter().find(|option| option.name() == name)?;
        Some((option, OsString::from(value.as_str())))
    };
    let given: Vec<_> = options.0.iter().filter_map(ours).collect();
    Request::from_options(&given, &Place { work_dir: dir.into(), home: home.map(Into::into) })
}

/// A command line, or one part of a heterogeneous job's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Component {
    pub options: ClientOptions,
    pub command: Vec<Word>,
    /// Among its options stand words that only the running script knows.
    pub has_unknown_options: bool,
}

/// Reads the words after the client's name. There is always at least one component.
pub fn components(client: Client, words: &[Word]) -> Vec<Component> {
    let mut components = Vec::new();
    let mut rest = words;
    loop {
        let (mut options, mut after) = leading_options(client, rest);
        let mut has_unknown_options = false;
        while let Some((more, command)) = options_after_unknown(client, after) {
            options.0.extend(more.0);
            (after, has_unknown_options) = (command, true);
        }
        // Only srun has a command in each component; a script's arguments may hold a colon.
        let colon = after
            .iter()
            .position(|word| word == ":")
            .filter(|&at| at == 0 || client == Client::Srun);
        let command = after[..colon.unwrap_or(after.len())].into();
        components.push(Component { options, command, has_unknown_options });
        match colon {
            Some(at) => rest = &after[at + 1..],
            None => return components,
        }
    }
}

/// An unknown word may be the program. It is more options if one of pyxis's or ours comes after it.
fn options_after_unknown(client: Client, mut words: &[Word]) -> Option<(ClientOptions, &[Word])> {
    let is_telling = |name: &str| {
        name.starts_with("container-") || JobOption::ALL.iter().any(|option| option.name() == name)
    };
    let mut options = ClientOptions::default();
    while let [first, rest @ ..] = words
        && Word::from(first.trim_start_matches("--")).starts_unknown()
    {
        let (more, after) = leading_options(client, rest);
        let is_found = more.0.iter().any(|(name, _)| is_telling(name));
        options.0.extend(more.0);
        if is_found {
            return Some((options, after));
        }
        words = after;
    }
    None
}

/// The options up to the first plain word, and the words from there on.
pub fn leading_options(client: Client, mut words: &[Word]) -> (ClientOptions, &[Word]) {
    let mut options = ClientOptions::default();
    while let [word, rest @ ..] = words {
        let (name, value) = match word.strip_prefix("--") {
            Some("") => return (options, rest),
            Some(long) if Word::from(long).starts_unknown() => break,
            Some(long) => long_option(client, long),
            None if word.len() > 1 && word.starts_with('-') => short_options(client, &word[1..]),
            None => break,
        };
        words = rest;
        let value = value.or_else(|| words.split_off_first().map(Word::as_str));
        options.push(name, value.unwrap_or_default());
    }
    (options, words)
}

/// The name, and the value unless that is the next word.
fn long_option(client: Client, word: &str) -> (&str, Option<&str>) {
    let (typed, value) =
        word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
    if typed == "wait" {
        return (typed, value.or((client != Client::Srun).then_some("")));
    }
    let names =
        SLURM_OPTIONS.into_iter().chain(PYXIS_OPTIONS).chain(JobOption::ALL.map(JobOption::name));
    // Searching the list is much quicker than splitting it.
    let switches = if SWITCHES.contains(typed) { SWITCHES } else { "" };
    let mut fitting =
        names.chain(switches.split_ascii_whitespace()).filter(|name| name.starts_with(typed));
    let name = fitting.next().filter(|first| fitting.all(|other| other == *first)).unwrap_or(typed);
    (name, value.or(among(name, SWITCHES).then_some("")))
}

/// As [`long_option`], for the last option of a word such as `-lvofile`.
fn short_options(client: Client, word: &str) -> (&str, Option<&str>) {
    let takes_value =
        |letter| LETTERS_WITH_VALUE.contains(letter) || (letter, client) == ('W', Client::Srun);
    let found = word
        .char_indices()
        .find(|(_, letter)| takes_value(*letter) || LETTERS_WITH_ATTACHED_VALUE.contains(*letter));
    let Some((at, letter)) = found else {
        return (if word.contains('H') { "hold" } else { word }, Some(""));
    };
    let name = match letter {
        'b' => "begin",
        'D' => "chdir",
        'd' => "dependency",
        'e' => "error",
        'J' => "job-name",
        'M' => "clusters",
        'N' => "nodes",
        'o' => "output",
        _ => &word[at..=at],
    };
    let attached = &word[at + 1..];
    (name, (!attached.is_empty() || !takes_value(letter)).then_some(attached))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(client: Client, line: &str) -> Vec<Component> {
        components(client, &line.split(' ').map(Word::from).collect::<Vec<_>>())
    }

    #[test]
    fn every_spelling_of_an_option_gives_its_value() {
        for line in [
            "-o f a",
            "-of a",
            "-lo f a",
            "--output=f a",
            "--output f a",
            "--out=f -K -- a",
            "--pty -N 2 -of a",
        ] {
            let Component { options, command, .. } = &read(Client::Srun, line)[0];
            assert_eq!(
                (options.get("output"), &command[..]),
                (Some(&"f".into()), &["a".into()][..]),
                "{line}"
            );
        }
    }

    #[test]
    fn options_end_at_the_first_plain_word() {
        let step = &read(Client::Srun, "--exclusive prof -o /x app")[0];
        assert_eq!((step.options.get("output"), step.command.len()), (None, 4));
    }

    #[test]
    fn slurms_container_option_is_not_a_prefix_of_pyxiss() {
        let options = &read(Client::Srun, "--container /bundle --container-im x true")[0].options;
        assert_eq!(
            (options.get("container"), options.get("container-image")),
            (Some(&"/bundle".into()), Some(&"x".into()))
        );
    }

    #[test]
    fn a_colon_separates_components_but_not_a_scripts_arguments() {
        assert_eq!(read(Client::Srun, "-n1 a : -n2 b")[1].command, [Word::from("b")]);
        assert_eq!(
            read(Client::Sbatch, "-W : -n2 job.sh : x")[1].command,
            ["job.sh", ":", "x"].map(Word::from)
        );
    }
}
