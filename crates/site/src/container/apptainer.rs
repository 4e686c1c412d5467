//! Hands binds to Apptainer and Singularity through their variables.
//!
//! Apptainer ignores `SINGULARITY_BIND` once `APPTAINER_BIND` is set, and a script that exports
//! either would drop what we put there. So we extend the bind variables that the job already has,
//! and otherwise use the mount variables, which add to any binds.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::mounts::MountEntry;
use super::{Calls, Environment, site_binds, writable};
use crate::config::ContainerConfig;
use sstage_base::message::{Problem, Result, shown};

const BIND: [&str; 2] = ["APPTAINER_BIND", "SINGULARITY_BIND"];
const MOUNT: [&str; 2] = ["APPTAINER_MOUNT", "SINGULARITY_MOUNT"];
/// What we added, so that a later step or a nested job can take it out again.
const ADDED: &str = "SSTAGE_BINDS";

/// An entry of `--container-mounts` as a bind. A relative source starts at `dir`.
pub fn bind(entry: &MountEntry, dir: &Path) -> Result<OsString> {
    let source =
        entry.path().map(|source| dir.join(source).components().collect::<std::path::PathBuf>());
    let Some(source) =
        source.filter(|path| !path.as_os_str().as_bytes().iter().any(|byte| b",:".contains(byte)))
    else {
        return Err(Problem::new(format!("Apptainer cannot bind `{}`", shown(&entry.written)))
            .hint("give SRC:DST, where the full path of SRC has no comma or colon"));
    };
    let mut fields = vec![source.as_os_str(), entry.target.as_os_str()];
    fields.extend(entry.is_read_only().then_some(OsStr::new("ro")));
    Ok(fields.join(OsStr::new(":")))
}

/// Sets a step's variables to bind `scratch`, unless the site binds it or a bind would break a call.
pub fn prepare(
    environment: &mut impl Environment,
    scratch: Option<&Path>,
    binds: &OsStr,
    calls: &Calls,
    settings: &ContainerConfig,
) {
    let is_on = |option: &&str| {
        let values =
            ["APPTAINER", "SINGULARITY"].map(|p| environment.get(&format!("{p}_{option}")));
        values.iter().flatten().any(|value| !["", "0", "false"].iter().any(|off| value == off))
    };
    let writes = calls.writes || is_on(&"WRITABLE");
    let skips_site_binds =
        calls.skips_site_binds || ["CONTAIN", "CONTAINALL", "COMPAT", "NO_MOUNT"].iter().any(is_on);
    let is_needed = |scratch: &&Path| {
        skips_site_binds || !scratch.parent().is_some_and(|root| site_binds::cover(settings, root))
    };
    // Where the variable makes every container writable, no call can be given scratch.
    let programs = if is_on(&"WRITABLE") { &[] } else { &calls.programs[..] };
    set_binds(environment, scratch.filter(|_| !writes).filter(is_needed), binds);
    if let Some(scratch) = scratch.filter(|_| writes) {
        writable::prepare(environment, scratch, programs);
    }
}

/// Takes out what an enclosing job or step added, and adds `scratch` and the list `binds`.
pub fn set_binds(environment: &mut impl Environment, scratch: Option<&Path>, binds: &OsStr) {
    remove_added(environment);
    writable::undo(environment);
    let mut added = entries(binds);
    let is_set = |name: &&str| environment.get(name).is_some_and(|value| !value.is_empty());
    let in_use: Vec<&str> = BIND.into_iter().filter(is_set).collect();
    let can_mount = added.is_empty() && in_use.is_empty() && !MOUNT.iter().any(is_set);
    added.splice(..0, scratch.map(OsString::from));
    match scratch {
        _ if added.is_empty() => return,
        Some(scratch) if can_mount => {
            MOUNT.iter().for_each(|name| environment.set(name, &mount(scratch.as_os_str())));
        }
        _ => {
            let theirs: Vec<_> = in_use
                .iter()
                .flat_map(|name| environment.get(name))
                .flat_map(|list| entries(&list))
                .collect();
            added.retain(|entry| !theirs.contains(entry));
            for name in if in_use.is_empty() { &BIND } else { &in_use[..] } {
                let mut list = entries(&environment.get(name).unwrap_or_default());
                list.extend(added.iter().cloned());
                environment.set(name, &list.join(OsStr::new(",")));
            }
        }
    }
    environment.set(ADDED, &added.join(OsStr::new(",")));
}

fn remove_added(environment: &mut impl Environment) {
    let Some(added) = environment.get(ADDED) else { return };
    environment.unset(ADDED);
    for name in MOUNT {
        if environment.get(name) == Some(mount(&added)) {
            environment.unset(name);
        }
    }
    let added = entries(&added);
    for name in BIND {
        let mut list = entries(&environment.get(name).unwrap_or_default());
        list.retain(|entry| !added.contains(entry));
        if list.is_empty() {
            environment.unset(name);
        } else {
            environment.set(name, &list.join(OsStr::new(",")));
        }
    }
}

fn mount(path: &OsStr) -> OsString {
    [OsStr::new("type=bind,src="), path, OsStr::new(",dst="), path].into_iter().collect()
}

fn entries(list: &OsStr) -> Vec<OsString> {
    let entries = list.as_bytes().split(|&byte| byte == b',').filter(|entry| !entry.is_empty());
    entries.map(|entry| OsString::from_vec(entry.into())).collect()
}
