//! The checks made at submission. We gather what only the client knows; a child process looks at storage.

use std::env;
use std::ffi::{CString, OsString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use slurm_spank::spank_sys::SLURM_VERSION_NUMBER;
use sstage::check::{self, Client, Finding, Options, PYXIS_OPTIONS, SLURM_OPTIONS, Submission};
use sstage::config::{Config, Level};
use sstage::request::Request;
use sstage::stored::Format;
use sstage::sys::command;
use sstage::sys::slurm::{client_option, client_option_is_given};

use crate::slurm::{self, set_client_variable};
use crate::{carry, container};

/// The child keeps its own deadline, unless the kernel will not let it end.
const PATIENCE: Duration = check::DEADLINE.saturating_add(Duration::from_secs(3));

/// The findings have been printed.
pub struct Refused;

/// Runs once for each component of a heterogeneous job.
pub fn check(request: &Request, config: &Config) -> Result<(), Refused> {
    static COMPONENTS: AtomicUsize = AtomicUsize::new(0);
    static PRINTED: Mutex<Vec<Finding>> = Mutex::new(Vec::new());

    container::carry_offered_mounts();
    let level = carried_level(request);
    let client = env::current_exe().ok().and_then(|program| Client::named(program.to_str()?));
    let Some(client) = client.filter(|_| check::ceiling(config, level) != Level::Off) else {
        return Ok(());
    };
    let arguments: Vec<String> = env::args_os().skip(1).map(text).collect();
    let inherited =
        env::var_os(carry::REQUEST).and_then(|text| Request::receive(text.as_bytes()).ok());
    let findings = ask_child(&Submission {
        command_at: command_at(&arguments),
        component: COMPONENTS.fetch_add(1, Relaxed),
        options: options(),
        request: Request { checks: level, ..request.clone() },
        job_request: inherited.unwrap_or_default(),
        slurm_release: Some((SLURM_VERSION_NUMBER >> 16, SLURM_VERSION_NUMBER >> 8 & 0xff)),
        ..Submission::here(client, arguments)
    });
    if let Ok(mut printed) = PRINTED.lock() {
        findings
            .iter()
            .filter(|finding| !printed.contains(finding))
            .for_each(|finding| slurm::say(&finding.message()));
        printed.extend(findings.iter().cloned());
    }
    if findings.iter().any(Finding::refuses) { Err(Refused) } else { Ok(()) }
}

/// A job's `--storage-checks` holds for its steps too.
fn carried_level(request: &Request) -> Option<Level> {
    if let Some(level) = request.checks {
        set_client_variable(carry::CHECKS, Some(format!("{level:?}").as_ref()));
    }
    env::var(carry::CHECKS).ok()?.try_into().ok()
}

fn ask_child(submission: &Submission) -> Vec<Finding> {
    let mut child = command::clean(slurm::installed().command());
    // A heap of its own for the checking thread would grow by one system call a page.
    child.env("MALLOC_ARENA_MAX", "1");
    match command::run(child.arg("check-submission"), submission.encode().as_bytes(), PATIENCE) {
        Ok(output) => {
            let mut findings = Finding::read_lines(&output.stdout);
            findings.extend(
                (!output.status.success())
                    .then(|| Finding::gave_up(format_args!("they ended with {}", output.status))),
            );
            findings
        }
        Err(problem) => vec![Finding::gave_up(problem)],
    }
}

fn options() -> Options {
    let of_slurm = |name: &str| {
        let c_name = CString::new(name).ok()?;
        // These two have a default that matters; the others' is text such as `unset`.
        client_option(&c_name)
            .filter(|_| matches!(name, "chdir" | "job-name") || client_option_is_given(&c_name))
    };
    let of_pyxis = |name: &str| {
        let given = env::var_os(format!("_SLURM_SPANK_OPTION_pyxis_{}", name.replace('-', "_")));
        given.or_else(|| container::offered_mounts().filter(|_| name == "container-mounts"))
    };
    let given = SLURM_OPTIONS
        .map(|name| (name, of_slurm(name)))
        .into_iter()
        .chain(PYXIS_OPTIONS.map(|name| (name, of_pyxis(name))));
    Options(given.filter_map(|(name, value)| Some((name.into(), text(value?)))).collect())
}

/// Where the client's `getopt` stopped. After a lone `:` it counts from elsewhere.
fn command_at(arguments: &[String]) -> Option<usize> {
    unsafe extern "C" {
        static optind: c_int;
    }
    // SAFETY: the C library's own variable, which only this thread changes.
    let index = usize::try_from(unsafe { optind }).ok()?;
    index.checked_sub(1).filter(|_| !arguments.iter().any(|word| word == ":"))
}

fn text(value: OsString) -> String {
    value.to_string_lossy().into_owned()
}
