//! For a job that builds an image or writes to one. Apptainer then refuses a bind whose mount point
//! the image lacks, so the job's variables do not bind scratch.

use std::path::Path;

use super::Environment;
use super::calls::{PROGRAMS, writing_arguments};

const CONTAINER_TMPDIR: [&str; 2] = ["APPTAINERENV_TMPDIR", "SINGULARITYENV_TMPDIR"];
const TMP: &str = "/tmp";
/// The names of the variables that we set, so that a later step or a nested job can unset them.
const SET: &str = "SSTAGE_WRITABLE_VARIABLES";

/// Gives the job's containers a TMPDIR that they have, and scratch to those that only read.
pub fn prepare(environment: &mut impl Environment, scratch: &Path, programs: &[&str]) {
    let is_unset = |name: &str| environment.get(name).is_none();
    let moves_tmp = CONTAINER_TMPDIR.into_iter().all(is_unset)
        && environment.get("TMPDIR").is_some_and(|dir| Path::new(&dir).starts_with(scratch));
    let mut variables = Vec::new();
    if moves_tmp {
        variables.extend(CONTAINER_TMPDIR.map(|name| (name.to_owned(), TMP.to_owned())));
    }
    let functions = programs.iter().map(|name| (function_name(name), function(name, moves_tmp)));
    variables.extend(functions.filter(|(name, _)| is_unset(name)));
    for (name, value) in &variables {
        environment.set(name, value.as_ref());
    }
    let names: Vec<_> = variables.into_iter().map(|(name, _)| name).collect();
    if !names.is_empty() {
        environment.set(SET, names.join(",").as_ref());
    }
}

/// Unsets what [`prepare`] set for an enclosing job or step, unless the user has changed it since.
pub fn undo(environment: &mut impl Environment) {
    let Some(names) = environment.get(SET) else { return };
    environment.unset(SET);
    for name in names.to_string_lossy().split(',') {
        let is_our_tmp = CONTAINER_TMPDIR.contains(&name)
            && environment.get(name).is_some_and(|value| value == TMP);
        if is_our_tmp || PROGRAMS.iter().any(|program| name == function_name(program)) {
            environment.unset(name);
        }
    }
}

/// The variable from which bash takes an exported function.
fn function_name(program: &str) -> String {
    format!("BASH_FUNC_{program}%%")
}

/// Variables hold for every call in a script, so only a function can tell a build from the run
/// that follows it. Unlike a wrapper in PATH, it outlasts `module load`.
fn function(program: &str, moves_tmp: bool) -> String {
    let restore_tmp = CONTAINER_TMPDIR
        .iter()
        .filter(|_| moves_tmp)
        .map(|name| format!(r#"[ "${{{name}-}}" != {TMP} ] || unset {name}; "#));
    format!(
        r#"() {{ (
    IFS=' '; sstage_writes='{writes}'
    if [[ ${{SSTAGE_DIR-}} && ! " ${{*// /_}} " =~ $sstage_writes ]]; then
        sstage_mounts=${{APPTAINER_MOUNT:-${{SINGULARITY_MOUNT-}}}}
        sstage_mounts+=${{sstage_mounts:+$'\n'}}type=bind,src=$SSTAGE_DIR,dst=$SSTAGE_DIR
        {restore_tmp}export {{APPTAINER,SINGULARITY}}_MOUNT="$sstage_mounts"
    fi
    unset -f {program}; exec {program} "$@"
) }}"#,
        writes = writing_arguments(),
        restore_tmp = restore_tmp.collect::<String>(),
    )
}
