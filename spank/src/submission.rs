//! The checks made at submission. We gather what only the client knows; a child process looks at storage.

use std::env;
use std::ffi::{CString, c_int};
use std::fs;
use std::io::{IsTerminal, stderr, stdout};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::private::{client_option, client_option_is_given};
use slurm_spank::SpankHandle;
use slurm_spank::spank_sys::SLURM_VERSION_NUMBER;
use sstage_site::config::checks::ceiling;
use sstage_site::config::{Config, Level};
use sstage_site::request::Request;
use sstage_site::submission::{
    CheckFinding, Client, ClientOptions, PYXIS_OPTIONS, SLURM_OPTIONS, Submission, Word,
};
use sstage_sys::path_of;

use crate::checker::Checker;
use crate::slurm::{self, set_client_variable};
use crate::{carry, mounts_option};

/// The checks that still read the script, while sbatch talks to the controller.
static UNFINISHED: Mutex<Option<Checker>> = Mutex::new(None);

/// The findings have been printed.
pub struct Refused;

/// Runs once for each component of a heterogeneous job.
pub fn check(request: &Request, config: &Config) -> Result<(), Refused> {
    static COMPONENTS: AtomicUsize = AtomicUsize::new(0);

    finish();
    mounts_option::carry_offered_mounts();
    let level = carried_level(request);
    let client = env::current_exe().ok().and_then(|program| Client::named(program.to_str()?));
    let Some(client) = client.filter(|_| ceiling(config, level) != Level::Off) else {
        return Ok(());
    };
    let arguments: Vec<Word> = env::args_os().skip(1).map(Word::lossy).collect();
    let inherited =
        env::var_os(carry::REQUEST).and_then(|text| Request::receive(text.as_bytes()).ok());
    let started = Checker::start(&Submission {
        command_at: command_at(&arguments),
        component: COMPONENTS.fetch_add(1, Relaxed),
        options: options(),
        request: Request { checks: level, ..request.clone() },
        job_request: inherited.unwrap_or_default(),
        slurm_release: Some((SLURM_VERSION_NUMBER >> 16, SLURM_VERSION_NUMBER >> 8 & 0xff)),
        ..Submission::here(client, arguments)
    });
    let Ok(mut checker) = started.map_err(|problem| print(vec![CheckFinding::gave_up(problem)]))
    else {
        return Ok(());
    };
    let findings = checker.verdict();
    let is_refused = findings.iter().any(CheckFinding::refuses);
    print(findings);
    match UNFINISHED.lock() {
        Ok(mut slot) if !is_refused && may_warn_at_exit(client) => *slot = Some(checker),
        _ => print(checker.finish()),
    }
    if is_refused { Err(Refused) } else { Ok(()) }
}

pub fn finish_at_exit(_: &SpankHandle) -> sstage_base::message::Result<()> {
    finish();
    Ok(())
}

fn finish() {
    if let Some(checker) = UNFINISHED.lock().ok().and_then(|mut slot| slot.take()) {
        print(checker.finish());
    }
}

/// Warnings cannot wait for an exit that is hours away. Nor can they follow the job's id when both
/// streams are one, since `2>&1 | tail -1` must still give that id.
fn may_warn_at_exit(client: Client) -> bool {
    let file = |stream| fs::metadata(stream).map(|about| (about.dev(), about.ino())).ok();
    let is_merged =
        || !stdout().is_terminal() && file(path_of(stdout())) == file(path_of(stderr()));
    client == Client::Sbatch && !client_option_is_given(c"wait") && !is_merged()
}

/// Prints each finding once, since the components of a heterogeneous job share most of them.
fn print(findings: Vec<CheckFinding>) {
    static PRINTED: Mutex<Vec<CheckFinding>> = Mutex::new(Vec::new());

    let Ok(mut printed) = PRINTED.lock() else { return };
    for finding in findings {
        if !printed.contains(&finding) {
            slurm::say(&finding.message());
            printed.push(finding);
        }
    }
}

/// A job's `--storage-checks` holds for its steps too.
fn carried_level(request: &Request) -> Option<Level> {
    if let Some(level) = request.checks {
        set_client_variable(carry::CHECKS, Some(format!("{level:?}").as_ref()));
    }
    env::var(carry::CHECKS).ok()?.try_into().ok()
}

fn options() -> ClientOptions {
    let of_slurm = |name: &str| {
        let c_name = CString::new(name).ok()?;
        // These two have a default that matters; the others' is text such as `unset`.
        client_option(&c_name)
            .filter(|_| matches!(name, "chdir" | "job-name") || client_option_is_given(&c_name))
    };
    let of_pyxis = |name: &str| {
        let given = env::var_os(format!("_SLURM_SPANK_OPTION_pyxis_{}", name.replace('-', "_")));
        given.or_else(|| mounts_option::offered_mounts().filter(|_| name == "container-mounts"))
    };
    let given = SLURM_OPTIONS
        .map(|name| (name, of_slurm(name)))
        .into_iter()
        .chain(PYXIS_OPTIONS.map(|name| (name, of_pyxis(name))));
    ClientOptions(
        given.filter_map(|(name, value)| Some((name.into(), Word::lossy(value?)))).collect(),
    )
}

/// Where the client's `getopt` stopped. After a lone `:` it counts from elsewhere.
fn command_at(arguments: &[Word]) -> Option<usize> {
    unsafe extern "C" {
        static optind: c_int;
    }
    // SAFETY: the C library's own variable, which only this thread changes.
    let index = usize::try_from(unsafe { optind }).ok()?;
    index.checked_sub(1).filter(|_| !arguments.iter().any(|word| word == ":"))
}
