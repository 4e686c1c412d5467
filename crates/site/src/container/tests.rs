use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::config::Config;

type Variables = BTreeMap<String, OsString>;

impl Environment for Variables {
    fn get(&self, name: &str) -> Option<OsString> {
        self.get(name).cloned()
    }

    fn set(&mut self, name: &str, value: &OsStr) {
        self.insert(name.into(), value.into());
    }

    fn unset(&mut self, name: &str) {
        self.remove(name);
    }
}

fn variables(pairs: &[(&str, &str)]) -> Variables {
    pairs.iter().map(|(name, value)| (name.to_string(), value.into())).collect()
}

fn in_job(mut variables: Variables, scratch: &str, binds: &str) -> Variables {
    apptainer::set_binds(&mut variables, Some(scratch.as_ref()), binds.as_ref());
    variables
}

#[test]
fn scratch_joins_the_bind_variable_that_the_user_set_and_no_other() {
    let job = in_job(variables(&[("SINGULARITY_BIND", "/a:/b:ro")]), "/scratch/7", "");
    assert_eq!(job["SINGULARITY_BIND"], "/a:/b:ro,/scratch/7");
    assert!(!job.contains_key("APPTAINER_BIND") && !job.contains_key("APPTAINER_MOUNT"));
}

#[test]
fn a_users_mount_variable_is_left_alone() {
    let job =
        in_job(variables(&[("APPTAINER_MOUNT", "type=bind,src=/a,dst=/a")]), "/scratch/7", "");
    assert_eq!(job["APPTAINER_MOUNT"], "type=bind,src=/a,dst=/a");
    assert_eq!(job["APPTAINER_BIND"], "/scratch/7");
}

#[test]
fn a_nested_job_has_nothing_of_the_job_that_submitted_it() {
    for login in [variables(&[]), variables(&[("APPTAINER_BIND", "/a")])] {
        for binds in ["", "/a,/pfs/x:/x:ro"] {
            let outer = in_job(login.clone(), "/scratch/7", binds);
            assert_eq!(in_job(outer, "/scratch/8", ""), in_job(login.clone(), "/scratch/8", ""));
        }
    }
}

#[test]
fn hiding_scratch_keeps_a_tmpdir_that_lies_elsewhere() {
    let ours =
        [("SSTAGE_DIR", "/scratch/7"), ("SLURM_TMPDIR", "/scratch/7"), ("TMPDIR", "/scratch/77")];
    let mut job = in_job(variables(&ours), "/scratch/7", "");
    hide_scratch(&mut job, "/scratch/7".as_ref());
    assert_eq!(job, variables(&[("TMPDIR", "/scratch/77")]));
}

#[test]
fn pyxis_shows_scratch_through_the_hook_a_site_mount_or_the_users_own() {
    let dir = tempfile::tempdir().unwrap();
    let text = format!("[containers]\nenroot_config = [{:?}]", dir.path());
    let settings = Config::parse(&text, "test".as_ref()).unwrap().containers;
    let shows = |list: &str| pyxis_shows("/scratch/7".as_ref(), list.as_bytes(), &settings);
    assert!(shows("/a,/scratch") && shows("/scratch/7:/scratch/7"));
    assert!(!shows("") && !shows("/scratch/7:/data") && !shows("/scratch/7/data"));

    let (hook, table) = (dir.path().join("hooks.d/any.sh"), dir.path().join("mounts.d/a.fstab"));
    [&hook, &table].iter().for_each(|file| fs::create_dir(file.parent().unwrap()).unwrap());
    fs::write(&hook, include_str!("../../../../packaging/enroot-hook.sh")).unwrap();
    assert!(!shows(""), "enroot runs only executable hooks");
    fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(shows(""));

    fs::remove_file(hook).unwrap();
    fs::write(table, "# scratch\n/scratch/${SLURM_JOB_ID} /scratch/${SLURM_JOB_ID} none bind\n")
        .unwrap();
    assert!(shows(""));
}

#[test]
fn a_later_step_has_nothing_of_a_script_that_builds() {
    let settings = ContainerConfig { apptainer_config: Vec::new(), ..ContainerConfig::default() };
    let step = |mut variables: Variables, script: &str| {
        let (scratch, calls) = (Some("/scratch/7".as_ref()), Calls::find(&[], script));
        apptainer::prepare(&mut variables, scratch, "".as_ref(), &calls, &settings);
        variables
    };
    for own in [&[][..], &[("APPTAINERENV_TMPDIR", "/tmp"), ("APPTAINER_BIND", "/a")]] {
        let login = variables(&[own, &[("TMPDIR", "/scratch/7/.tmp")]].concat());
        let building = step(login.clone(), "apptainer build a.sif a.def");
        assert_eq!(building["APPTAINERENV_TMPDIR"], "/tmp");
        assert_eq!(building.get("APPTAINER_BIND"), login.get("APPTAINER_BIND"));
        assert_eq!(step(building, ""), step(login, ""));
    }
}
