//! Finds the calls of Apptainer and Singularity in a batch script or a step's command.
//!
//! This runs as root in slurmstepd, on text that the user wrote. So it only splits words, in
//! linear time, and does not use the shell parser that the checks run at submission.

use std::cell::LazyCell;

use regex::bytes::Regex;

use super::words;

pub const PROGRAMS: [&str; 2] = ["apptainer", "singularity"];

/// The options of `exec` and its like whose value may be the next word.
const TAKE_A_VALUE: &str = "-[a-zA-Z]*[BHoSWs]|--(add-caps|app|apply-cgroups|bind|blkio-weight\
    |blkio-weight-device|cdi-dirs|cpu-shares|cpus|cpuset-cpus|cpuset-mems|cwd|device|dns|drop-caps\
    |env|env-file|fusemount|home|hostname|memory|memory-reservation|memory-swap|mount|netns-path\
    |network|network-args|no-env|no-mount|overlay|pem-path|pids-limit|pwd|scratch|security|shell\
    |tmpdir|workdir)";
const OWN_OPTIONS: &str = "^( (-c|--config) [^ ]+| -[^ ]+)*";
/// With any of these in a word, Apptainer may leave out the `bind path` lines of its config.
const SKIP_SITE_BINDS: [&str; 5] = ["--contain", "--compat", "bind-paths", "_CONTAIN", "_COMPAT"];
/// How often quotes are opened, as for `bash -c "..."`.
const DEEPEST_QUOTE: u32 = 3;

/// What a job visibly asks of Apptainer.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Calls {
    /// It builds from a recipe or writes to an image, where a bind needs a mount point that exists.
    pub writes: bool,
    pub skips_site_binds: bool,
    /// Those of [`PROGRAMS`] that it calls by name, without first asking whether they exist.
    pub programs: Vec<&'static str>,
}

/// Matches the arguments of a build or of a writable container, with a space around each.
/// It must mean the same to bash as to the regex crate.
pub fn writing_arguments() -> String {
    format!("{OWN_OPTIONS} build |{}", with_option("--writable|-[cCefinpu]*w[a-zA-Z]*"))
}

/// Matches an option that stands before the image, and so is not one of the container's command.
fn with_option(option: &str) -> String {
    let verb = "exec|run|shell|test|instance start|instance run";
    format!("{OWN_OPTIONS} ({verb})( ({TAKE_A_VALUE}) [^ ]+| -[^ ]+)* ({option}) ")
}

impl Calls {
    /// `script` is empty for a step that is not a batch script.
    pub fn find(command: &[String], script: &str) -> Self {
        let mut commands = vec![command.to_vec()];
        if names_a_program(script) {
            commands.extend(words::commands(script));
        }
        let commands = with_quoted(commands, DEEPEST_QUOTE);
        let compile =
            |pattern: String| Regex::new(&format!("(?-u){pattern}")).expect("it is fixed");
        let writing = LazyCell::new(|| compile(writing_arguments()));
        let contained = LazyCell::new(|| compile(with_option("-[efinpuw]*[cC][a-zA-Z]*")));

        let mut calls = Self::default();
        for words in &commands {
            // A directive such as `--container-image` is not Apptainer's `--contain`.
            calls.skips_site_binds |= (words.iter().filter(|word| !word.contains("--container")))
                .any(|word| SKIP_SITE_BINDS.iter().any(|option| word.contains(option)));
            let Some(at) = words.iter().position(|word| is_program(word)) else { continue };
            let arguments = &words[at + 1..];
            let line: String = arguments.iter().map(|word| word.replace(' ', "_") + " ").collect();
            let line = format!(" {line}").into_bytes();
            calls.writes |= writing.is_match(&line) && !only_converts(arguments);
            calls.skips_site_binds |= contained.is_match(&line);
        }
        let has_pair = |is_wanted: &dyn Fn(&[String]) -> bool| {
            commands.iter().any(|words| words.windows(2).any(is_wanted))
        };
        calls.programs.extend(PROGRAMS.into_iter().filter(|name| {
            has_pair(&|pair| pair[0] == *name)
                && !has_pair(&|pair| {
                    ["-v", "type", "hash"].contains(&&*pair[0]) && pair[1] == *name
                })
        }));
        calls
    }
}

/// The commands that run in this step, and those that they hand to another shell in quotes.
fn with_quoted(mut commands: Vec<Vec<String>>, depth_left: u32) -> Vec<Vec<String>> {
    // What follows these is only printed, or runs in a step that is looked at by itself.
    let ends_search =
        |word: &String| ["echo", "printf", "srun", "sbatch"].contains(&last_name(word));
    for words in &mut commands {
        words.truncate(words.iter().position(ends_search).unwrap_or(words.len()));
    }
    if depth_left > 0 {
        let is_text = |word: &&String| word.contains(char::is_whitespace) && names_a_program(word);
        let quoted = commands.iter().flatten().filter(is_text);
        let inner = quoted.flat_map(|text| words::commands(text)).collect();
        commands.extend(with_quoted(inner, depth_left - 1));
    }
    commands
}

fn names_a_program(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    PROGRAMS.iter().any(|name| text.contains(name))
}

/// By name, by path, or through a variable such as `$APPTAINER_BIN`.
fn is_program(word: &str) -> bool {
    let name = last_name(word);
    PROGRAMS.contains(&name) || (name.starts_with('$') && names_a_program(name))
}

/// A build from a registry or from another image starts no container, so no bind can fail it.
fn only_converts(arguments: &[String]) -> bool {
    let is_image = |source: &String| {
        ["://", "-archive:", "-daemon:"].iter().any(|scheme| source.contains(scheme))
            || [".sif", ".simg", "/"].iter().any(|ending| source.ends_with(ending))
    };
    arguments.iter().find(|word| !word.starts_with('-')).is_some_and(|verb| verb == "build")
        && arguments.last().is_some_and(is_image)
}

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_or_a_writable_container_is_seen_however_it_is_written() {
        for script in [
            "apptainer build --fakeroot a.sif a.def >log 2>&1",
            "module load apptainer && /usr/bin/singularity -d build a.sif Singularity",
            "apptainer exec --nv \\\n  -B /a:/b --env 'A=b c' \\\n  --writable box true",
            "if time \"${APPTAINER_BIN}\" shell -fw box; then :; fi",
            "# It's a comment.\necho '#'; bash -c \"cd x; sh -c 'apptainer run -w box'\"",
            "out=$(apptainer instance start --writable box name)",
            "apptainer exec -B $(pwd):/mnt -w box true",
            "size=$((1 << 20))\napptainer build a.sif a.def",
            "cat <<END\nIt's a text.\nEND\napptainer build a.sif a.def",
        ] {
            assert!(Calls::find(&[], script).writes, "{script}");
        }
    }

    #[test]
    fn what_works_with_a_bind_is_not_taken_for_writing() {
        for script in [
            "apptainer exec --writable-tmpfs a.sif true",
            "apptainer exec --nv a.sif make build -w",
            "apptainer run --nv a.sif -w 4 --writable",
            "apptainer exec -W work a.sif true\nmake -w",
            "true # apptainer build a.sif a.def",
            "echo apptainer build a.sif a.def; echo 'apptainer exec -w box'",
            "apptainer build a.sif docker://debian 2>log",
            "apptainer build --sandbox box a.sif",
            "srun -w n1 apptainer build a.sif a.def",
        ] {
            assert!(!Calls::find(&[], script).writes, "{script}");
        }
    }

    #[test]
    fn options_that_skip_the_sites_binds_are_seen() {
        let skips = |script| Calls::find(&[], script).skips_site_binds;
        assert!(skips("apptainer exec -eC a.sif true"));
        assert!(skips("FLAGS='--nv --containall'\napptainer exec $FLAGS a.sif true"));
        assert!(!skips("apptainer exec --cleanenv a.sif sh -c true"));
    }

    #[test]
    fn a_program_that_the_script_looks_for_may_not_exist() {
        let script =
            "if command -v apptainer; then apptainer build a b; else singularity build a b; fi";
        assert_eq!(Calls::find(&[], script).programs, ["singularity"]);
    }
}
