//! Finds the words of a job's script or command line that may be paths. It runs nothing:
//! what it cannot work out becomes `*`, which matches any name.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

const LONGEST_PATH: usize = libc::PATH_MAX as usize;
/// Variables that refer to each other could otherwise fill the controller's memory.
pub const MAX_BYTES: usize = 32 << 20;

/// About what keeping a path costs, beyond its text.
const OVERHEAD: usize = 100;

/// Shell variables by name, and Slurm's fields as `%j` and the like.
pub type JobVariables = HashMap<Vec<u8>, Vec<u8>>;

fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?-u){pattern}")).expect("a fixed pattern")
}

/// Every path that `text` may mean. Each is absolute, or begins with `*` where its start is unknown.
/// `None` if they use up `budget`.
pub fn paths(
    text: &[u8],
    work_dir: &Path,
    mut variables: JobVariables,
    budget: &mut usize,
) -> Option<BTreeSet<PathBuf>> {
    static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
        regex(r#"^(?:(?:export|local|readonly|then|else|do)\s+)*(\w+)=((?:"[^"]*"|'[^']*'|\S)*)"#)
    });
    let mut words = BTreeSet::new();
    let mut bases = BTreeSet::from([work_dir.to_owned()]);
    let mut mounts = BTreeSet::new();
    let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let lines = lines.filter(|line| !line.starts_with(b"#") || line.starts_with(b"#SBATCH"));
    for statement in lines.flat_map(|line| line.split(|&byte| byte == b';')) {
        let statement = expand(statement.trim_ascii(), &variables, budget);
        *budget = budget.checked_sub(1)?;
        if let Some(found) = ASSIGNMENT.captures(&statement) {
            let value = unquoted(&found[2]);
            // Set twice, as in two branches of an `if`, it could be either.
            let known = value.len() <= LONGEST_PATH
                && variables.get(&found[1]).is_none_or(|earlier| *earlier == value);
            variables.insert(found[1].into(), if known { value } else { b"*".into() });
        }
        let tokens = tokens(&statement);
        for pair in tokens.windows(2).filter(|pair| pair[0] == b"cd" || pair[0] == b"pushd") {
            let entered: Vec<_> = bases.iter().map(|base| from(base, path(&pair[1]))).collect();
            bases.extend(entered.into_iter().take(64usize.saturating_sub(bases.len())));
        }
        for value in tokens.iter().flat_map(|token| values(token)) {
            words.insert(path(value).to_owned());
            for entry in value.split(|&byte| byte == b',') {
                let sides: Vec<&Path> = entry.split(|&byte| byte == b':').map(path).collect();
                words.extend(sides.iter().map(|&side| side.to_owned()));
                if sides.get(1).is_some_and(|inside| inside.is_absolute()) && mounts.len() < 64 {
                    mounts.insert((sides[0].to_owned(), sides[1].to_owned()));
                }
            }
        }
    }
    let on_host = mounts.iter().flat_map(|(host, inside)| {
        words.iter().filter_map(move |word| Some(host.join(word.strip_prefix(inside).ok()?)))
    });
    let says_something =
        |word: &PathBuf| word.as_os_str().as_bytes().iter().any(|byte| !b"*/".contains(byte));
    let mut paths = BTreeSet::new();
    for word in words.iter().cloned().chain(on_host).filter(says_something) {
        for path in bases.iter().map(|base| from(base, &word)) {
            *budget = budget.checked_sub(path.as_os_str().len() + OVERHEAD)?;
            paths.insert(path);
        }
    }
    Some(paths)
}

fn from(base: &Path, word: &Path) -> PathBuf {
    if word.starts_with("*") { word.into() } else { base.join(word) }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn expand(statement: &[u8], variables: &JobVariables, budget: &mut usize) -> Vec<u8> {
    static EXPANSION: LazyLock<Regex> = LazyLock::new(|| {
        let variable =
            r"\$(?<name>\w+)|\$\{(?<braced>\w+)(?::?[-=](?<default>[^}]*)|(?<edit>[^}]+))?\}";
        let command = r"\$\((?<command>[^)]*)\)+|`(?<quoted>[^`]*)`";
        regex(&format!(r"{variable}|{command}|%(?<width>\d?)(?<field>[juNxAa])|(?<home>\B~/)"))
    });
    let mut commands = Vec::new();
    let expanded = EXPANSION.replace_all(statement, |found: &Captures| {
        let group = |name| found.name(name).map(|text| text.as_bytes());
        let known = |name: &[u8]| variables.get(name).cloned();
        let value = if let Some(command) = group("command").or(group("quoted")) {
            commands.extend([b" ", command].concat());
            known(b"PWD").filter(|_| command == b"pwd")
        } else if let Some(field) = group("field") {
            let width = group("width").and_then(<[u8]>::first).map_or(0, |digit| digit - b'0');
            known(&[b"%", field].concat()).map(|value| {
                [b"0".repeat(usize::from(width).saturating_sub(value.len())), value].concat()
            })
        } else if group("home").is_some() {
            Some([&known(b"HOME").unwrap_or(b"*".into())[..], b"/"].concat())
        } else {
            let default = group("default").filter(|default| default.contains(&b'/'));
            (group("name").or(group("braced")).filter(|_| group("edit").is_none()))
                .and_then(known)
                .or_else(|| default.map(|default| expand(default, variables, budget)))
        };
        *budget = budget.saturating_sub(value.as_ref().map_or(0, Vec::len));
        value.filter(|_| *budget > 0).unwrap_or(b"*".into())
    });
    let mut expanded = expanded.into_owned();
    if !commands.is_empty() {
        // A command's own text has no closing bracket, so this goes no deeper than once more.
        commands.retain(|&byte| byte != b'`');
        expanded.extend(expand(&commands, variables, budget));
    }
    expanded
}

fn unquoted(text: &[u8]) -> Vec<u8> {
    text.iter().copied().filter(|byte| !b"\"'\\".contains(byte)).collect()
}

/// The shell's words, and then their parts, as quotes may hold a path or a whole command.
fn tokens(statement: &[u8]) -> Vec<Vec<u8>> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| regex(r#"(?:"[^"]*"|'[^']*'|\\.|[^\s|&<>()])+"#));
    let words = WORD.find_iter(statement).map(|word| unquoted(word.as_bytes()));
    let bare = unquoted(statement);
    let parts = bare.split(|byte| byte.is_ascii_whitespace() || b"|&<>()[]".contains(byte));
    let all = words.chain(parts.map(Vec::from));
    all.filter(|token| (1..=LONGEST_PATH).contains(&token.len())).collect()
}

/// A token, and what follows `--option=` and `--option=key=` in it.
fn values(token: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = |rest: &&[u8]| rest.iter().position(|&byte| byte == b'=');
    std::iter::successors(Some(token), move |rest| Some(&rest[next(rest)? + 1..])).take(3)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(script: &str, wanted: &str) -> bool {
        let variables = [("HOME", "/home/alice"), ("%a", "7"), ("SLURM_ARRAY_TASK_ID", "7")];
        let variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        paths(script.as_bytes(), "/work".as_ref(), variables, &mut { MAX_BYTES })
            .unwrap()
            .contains(Path::new(wanted))
    }

    #[test]
    fn paths_are_found_as_people_write_them() {
        for (script, wanted) in [
            ("train --output_dir=/pfs/run\r\n", "/pfs/run"),
            ("train --out \"/pfs/my run\"", "/pfs/my run"),
            ("bash -c 'train --out /pfs/run'", "/pfs/run"),
            ("train +trainer.dir=/pfs/lr=0.1", "/pfs/lr=0.1"),
            ("train --out out/a", "/work/out/a"),
            ("cd /pfs && train --out a", "/pfs/a"),
            ("export R=/pfs; N='a'\ntrain \"${R}\"/$N/$SLURM_ARRAY_TASK_ID", "/pfs/a/7"),
            ("OUT=${1:-~/run}\ntrain $OUT/x", "/home/alice/run/x"),
            ("#SBATCH --prune-checkpoints=/pfs/a:2,/pfs/b-%3a:1", "/pfs/b-007"),
            ("R=/pfs/run\nLAST=$(ls -d $R/x | tail -1)", "/pfs/run/x"),
            ("srun --container-mounts=/pfs/alice:/ckpt:ro train /ckpt/run", "/pfs/alice/run"),
        ] {
            assert!(finds(script, wanted), "{script}");
        }
    }

    #[test]
    fn what_cannot_be_known_becomes_a_wildcard() {
        assert!(finds("train /pfs/run-$(date +%s)", "/pfs/run-*"));
        assert!(finds("train $SCRATCH/run", "*/run"));
        assert!(finds("if x; then N=a; else N=b; fi\ntrain /pfs/$N", "/pfs/*"));
    }

    #[test]
    fn a_script_that_expands_without_end_is_given_up() {
        let script = format!("A={}\necho {}", "a".repeat(4000), "$A".repeat(20_000));
        assert_eq!(
            paths(script.as_bytes(), "/work".as_ref(), JobVariables::new(), &mut { MAX_BYTES }),
            None
        );
    }

    #[test]
    fn comments_and_lone_variables_name_nothing() {
        assert!(!finds("# train /pfs/old", "/pfs/old"));
        assert!(!finds("echo $ANYTHING", "*") && !finds("echo $ANYTHING", "/work/*"));
    }
}
