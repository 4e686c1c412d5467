use std::path::{Path, PathBuf};

use super::*;
use sstage_site::submission::Word;

/// Two files to source, and a link from `/link` to `/real`.
struct MadeUp;

impl Files for MadeUp {
    fn text(&self, path: &Path, most: usize) -> Option<Vec<u8>> {
        let text = match path.to_str()? {
            "/w/paths.sh" => "B=$A/b; start() { run $B; }; return; B=never",
            "/w/itself.sh" => ". itself.sh",
            _ => return None,
        };
        (text.len() <= most).then(|| text.into())
    }

    fn real_path(&self, path: &Path) -> PathBuf {
        path.strip_prefix("/link").map_or(path.into(), |rest| Path::new("/real").join(rest))
    }
}

/// Each `run` that is sure to be reached, with `|` between its words and `?` for the unknown.
fn runs(script: &str) -> Vec<String> {
    let environment = [("HOME", "/home/a"), ("PWD", "/w"), ("GIVEN", "g")];
    let mut variables = ShellVariables::inherit(environment.into_iter(), true);
    variables.set(ARGUMENTS, vec!["first".into()], None);
    let mut runs = Vec::new();
    let mut visit = |command: Command| match command.words {
        [name, rest @ ..] if name == "run" && !command.is_conditional => {
            runs.push(rest.join("|").replace(Word::UNKNOWN.as_str(), "?"))
        }
        _ => {}
    };
    follow(script.as_bytes(), &mut variables, &MadeUp, &mut visit).unwrap();
    runs
}

#[track_caller]
fn each_runs(cases: &[(&str, &[&str])]) {
    for (script, expected) in cases {
        assert_eq!(runs(script), *expected, "{script}");
    }
}

#[test]
fn plain_variables_are_followed() {
    each_runs(&[
        ("A=/a; B=/b; run --m=$A:$A,$B:/c $A/$B/d", &["--m=/a:/a,/b:/c|/a//b/d"]),
        (": \"${M:=/p:/p}\"; run $M ${GIVEN:?} ${1:-x} ${2:-y} $NEVER", &["/p:/p|g|first|y|?"]),
        (
            "readonly A=1; export B=$A; A2=x; A2+=y; run $B $A2 ${B:+--b=$B} ${NO:+x}",
            &["1|xy|--b=1"],
        ),
        (
            "A=(--m \"a b\"); A+=(c); E=(); run \"${A[@]}\" \"${E[@]}\" \"${A[*]}\"",
            &["--m|a b|c|--m a b c"],
        ),
        ("F='--m /a'; run $F \"$F\" '$F' \\$F \"\"", &["--m|/a|--m /a|$F|$F|"]),
        (
            "cd sub; run $(pwd):`pwd`\"/x\"'/y' ~/z --a=~/z",
            &["/w/sub:/w/sub/x/y|/home/a/z|--a=~/z"],
        ),
        ("run 20240101120000>stamp", &["20240101120000"]),
        ("E=; run a${NEW:-}; module load x; run a${E:-} a${NEW:-}", &["a", "a|a?"]),
        ("A=a\\\nb; run $A \\\n  \"c \\\nd\"", &["ab|c d"]),
        ("A=1 true; A=2 run $A; (B=1); B=2 | cat; run $B", &["?", "?"]),
    ]);
}

#[test]
fn what_only_running_could_tell_is_unknown() {
    each_runs(&[
        (
            "run /a/$(date +%s) ${HOME%/[a]} $((1+2)) /{a,b}/c $SLURM_PROCID ${SLURM_X:-0}",
            &["/a/?|?|?|/?|?|?"],
        ),
        ("A=1; source ./settings.sh; run $A ${B:-x} $HOME", &["?|?|/home/a"]),
        ("A=1; . venv/bin/activate; run $A", &["1"]),
        ("A=1; B=1; read A; ((B++)); shift $A; run $A $B $1", &["?|?|?"]),
        ("A=1; export $(cat .env); run $A", &["?"]),
        ("A=1; B=1; if [ -d /x ]; then A=2; fi; run $A $B", &["?|1"]),
        ("A=1; if [ -d /x ]; then . ./x.sh; fi; run $A", &["?"]),
        ("run --account=<your account> /a/<user>/b", &["--account=?|/a/?/b"]),
    ]);
}

#[test]
fn only_branches_that_are_sure_to_be_taken_count() {
    each_runs(&[
        ("if false; then run a; elif [ $GIVEN = g ]; then run b; else run c; fi", &["b"]),
        ("if [[ -z $GIVEN ]]; then run a; fi; if [[ $GIVEN == g ]]; then run b; fi", &["b"]),
        ("if grep -q a b; then run a; else run b; fi; [ -e x ] && run c; prepare || run d", &[]),
        ("cd /x || exit; prepare && run a; exit; run b", &["a"]),
        (
            "case $GIVEN in f) run a;; g|h) run b;; *) run c;; esac; case $X in *) run d;; esac",
            &["b"],
        ),
        ("never() { run a; }; f() { local A=$1; run $A; }; A=0; f 1; run $A $1", &["1", "0|first"]),
        ("for i in a b; do run $i & done; for i in *.x; do run $i; done | cat", &["a", "b", "?"]),
        (
            "while true; do run a; break; done; while read x; do run b; done; trap 'run c' EXIT",
            &["a"],
        ),
    ]);
}

#[test]
fn what_branches_agree_on_stays_known() {
    each_runs(&[
        ("M=/a:/a; [ -d /b ] && M=$M,/b; [ -d /c ] && M=/c,$M; run $M", &["?,/a:/a,?"]),
        ("O='-a 1'; if [ -d /b ]; then O=\"$O -b\"; else O=\"$O -c\"; fi; run $O", &["-a|1|?"]),
        ("L=(-a 1); case $X in x) L+=(-b);; y) L+=(-c);; esac; run ${L[@]}", &["-a|1|?"]),
        ("if [ -d /b ]; then A=1 B=1; elif [ -d /c ]; then A=1; else A=1; fi; run $A $B", &["1|?"]),
        ("B=1; if [ -d /b ]; then . x.sh; A=1; else A=1; fi; run $A $B", &["1|?"]),
        ("A=/pfs/a; [ -d /b ] && A=/pfs/a/b; run $A", &["?"]),
    ]);
}

#[test]
fn a_sourced_file_is_followed_if_it_is_as_the_job_will_find_it() {
    each_runs(&[
        ("A=/a; source paths.sh; start; run $A", &["/a/b", "/a"]),
        ("A=/a; make-paths >paths.sh; source paths.sh; run $A", &["?"]),
        ("A=/a; . itself.sh; run $A", &["?"]),
        ("A=/a; . /etc/os-release; eval \"$(conda shell.bash hook)\"; run $A", &["/a"]),
    ]);
}

#[test]
fn paths_are_worked_out_as_the_usual_tools_would() {
    each_runs(&[
        ("run $(dirname /a/b/) $(dirname a) $(dirname /a) `basename /a/b/`", &["/a|.|/|b"]),
        ("run $(realpath x) $(dirname \"$(readlink -f /link/a/b)\")", &["/w/x|/real/a"]),
        ("cd a/./b; cd ..; run $PWD $(dirname $PWD) $(cd ../..; pwd)", &["/w/a|/w|/"]),
        ("run $(cd -- sub &>/dev/null && pwd) $PWD $(echo $GIVEN)", &["/w/sub|/w|g"]),
        (
            "run $(dirname $0) $(echo a | tr a b) $(cat a) $(echo a; echo b) $(pwd >a)",
            &["?|?|?|?|?"],
        ),
    ]);
}

#[test]
fn conditions_on_known_text_come_out_as_in_bash() {
    for condition in [
        "[ $# -eq 1 ]",
        "shift; [ $# -gt 0 ]",
        "[ 10 -lt 9 ]",
        "[ \"$E\" -eq 0 ]",
        "[[ $E -eq 0 ]]",
        "[ ! -z $A ]",
        "[ ! -z $E ]",
        "[ \"$E\" ]",
        "[[ $A ]]",
        "[[ $A == */b* ]]",
        "[[ $A != *'b' ]]",
        "[[ $A == '/a' ]]",
        "[[ ! ( -n $E || $A = x ) ]]",
        "[[ -d /x && -n $E ]]",
        "[ -d /x ] && false",
        "[ -d /x ] || [ a != b ]",
    ] {
        let script = format!("A=/a/b; E=; if {condition}; then run yes; else run no; fi");
        let printing = format!("run() {{ printf $1; }}; {script}");
        let bash = std::process::Command::new("bash")
            .args(["-c", &printing, "-", "first"])
            .output()
            .unwrap();
        assert_eq!(runs(&script), [String::from_utf8(bash.stdout).unwrap()], "{condition}");
    }
    each_runs(&[
        ("A=1; shift; while [ $# -gt 0 ]; do A=$1; done; run $A", &["1"]),
        ("case /a/b.sqsh in *.sif) run a;; *.sqsh) run b;; esac", &["b"]),
        ("[[ a == '*' ]] || run a; [[ a == [ab] ]] && run b; [ $X -gt 0 ] || run c", &[]),
    ]);
}

#[test]
fn text_is_a_command_only_where_the_shell_makes_it_one() {
    each_runs(&[
        ("# run a\necho run b\ncat > x.sh <<EOF\nrun c\nEOF\n", &[]),
        ("read -r -d '' C <<EOF\nrun $GIVEN \\$HOME\nEOF\neval \"$C\"", &["g|/home/a"]),
        ("C=$(cat <<'EOF'\nrun a \\\n b\nEOF\n)\neval \"$C\"", &["a|b"]),
        ("run a \\ \n b", &["a| "]),
        ("#!/usr/bin/env python3\nrun", &[]),
        ("run a\nif then (", &[]),
    ]);
}

#[test]
fn a_script_that_explodes_ends_quickly() {
    assert_eq!(runs(&format!("A=x\n{}run $A", "A=$A$A$A$A\n".repeat(8))), ["?"]);
    assert_eq!(runs(&format!("run {}x{}", "$(".repeat(5000), ")".repeat(5000))), [""; 0]);
    assert_eq!(runs(&format!("{}run{}", "if :; then ".repeat(5000), "; fi".repeat(5000))), [""; 0]);
    let refusal = |script: &[u8]| {
        follow(script, &mut ShellVariables::default(), &MadeUp, &mut |_| {}).unwrap_err().cause
    };
    assert!(refusal(b"f() { f; f; f; f; f; }; f").contains("20000 commands"));
    assert!(refusal(&vec![b'#'; MAX_BYTES + 1]).contains("1.0 MiB"));
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        cases: 200,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn known_words_expand_as_bash_expands_them(
        pieces in proptest::collection::vec(proptest::sample::select(PIECES), 1..6),
    ) {
        let script = format!("A=/a; P=/p/q.r.s; S='x  y '; E=; L=(p 'q r'); run {}", pieces.concat());
        let printing = format!("run() {{ IFS='|'; printf %s \"$*\"; }}; {script}");
        let bash = std::process::Command::new("bash").env_clear().args(["-c", &printing]).output().unwrap();
        proptest::prop_assert_eq!(runs(&script), [String::from_utf8(bash.stdout).unwrap()], "{}", script);
    }
}

const PIECES: &[&str] = &[
    " ",
    "/é",
    ":",
    ",",
    "$A",
    "${S}",
    "\"x${E}y$A\"",
    "${A}_1",
    "\"$E\"",
    "\"a b\"",
    "\"$S\"",
    "$E",
    "\"\"",
    "'$A'",
    "\\$",
    "\\ ",
    "\"\\\"\\z\"",
    "\"${L[@]}\"",
    "${L[@]}",
    "\"${L[*]}\"",
    "${U:-$S}",
    "\"${U:-a b}\"",
    "${E-z}",
    "${A:+\"$S\"}",
    "${U:=u}",
    "${P%/*}",
    "${P%%.*}",
    "${P#*/}",
    "${P##*/}",
    "${P%x}",
    "\\\n",
];
