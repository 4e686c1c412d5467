//! Gets the job's scratch into its containers.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use slurm_spank::{SpankHandle, spank_log_user};
use sstage_base::message::{Problem, Result};
use sstage_site::container::{self, Calls, Environment, apptainer, mounts, pyxis_variable};
use sstage_site::request::Request;

use crate::carry;
use crate::slurm::{self, is_batch, variable};

const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// In a step's slurmstepd, once the job's own variables are set.
pub fn set_environment(spank: &SpankHandle, scratch: Option<&Path>) {
    let binds = variable(spank, carry::MOUNTS).unwrap_or_default();
    let command = spank.job_argv_os().unwrap_or_default();
    let script = command.first().filter(|_| is_batch(spank)).and_then(|path| spooled_script(path));
    let command: Vec<_> = command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let calls = Calls::find(&command, &String::from_utf8_lossy(&script.unwrap_or_default()));
    let settings = sstage_state::usable_config().containers;
    apptainer::prepare(&mut Step(spank), scratch, &binds, &calls, &settings);
}

/// The copy that this slurmstepd has just written in slurmd's spool. A step's own program is never
/// read, since it may lie on a volume that hangs.
fn spooled_script(path: &OsStr) -> Option<Vec<u8>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let mut script = Vec::new();
    file.take(MAX_SCRIPT_BYTES).read_to_end(&mut script).ok().map(|_| script)
}

/// In `user_init`, the first hook that may ask for pyxis's options.
pub fn hide_scratch_if_unseen(spank: &SpankHandle) -> Result<()> {
    let option = |name: &CStr| {
        slurm::option_of_any_plugin(name)
            .or_else(|| variable(spank, &pyxis_variable(&name.to_string_lossy())))
    };
    let has_container = [c"container-image", c"container-name"]
        .into_iter()
        .filter_map(option)
        .any(|value| !value.is_empty());
    let Some(scratch) = variable(spank, "SSTAGE_DIR").filter(|_| has_container) else {
        return Ok(());
    };
    let list = option(c"container-mounts").unwrap_or_default();
    if container::pyxis_shows(
        scratch.as_ref(),
        list.as_bytes(),
        &sstage_state::usable_config().containers,
    ) {
        return Ok(());
    }
    container::hide_scratch(&mut Step(spank), scratch.as_ref());
    let request =
        variable(spank, carry::REQUEST).and_then(|text| Request::receive(text.as_bytes()).ok());
    let mounts_a_part = mounts::parse(list.as_bytes())
        .iter()
        .flatten()
        .any(|entry| entry.path().is_some_and(|path| path.starts_with(&scratch)));
    if request.is_some_and(|request| request.needs_scratch())
        && !mounts_a_part
        && spank.job_nodeid().is_ok_and(|node| node == 0)
    {
        let problem = Problem::new("the container does not have the job's scratch, so SSTAGE_DIR is not set in it")
            .hint("ask an admin to install sstage's enroot hook, or give srun --container-mounts=$SSTAGE_DIR");
        problem.as_warning().lines().for_each(|line| spank_log_user!("{line}"));
    }
    Ok(())
}

struct Step<'a, 'b>(&'a SpankHandle<'b>);

impl Environment for Step<'_, '_> {
    fn get(&self, name: &str) -> Option<OsString> {
        variable(self.0, name)
    }

    fn set(&mut self, name: &str, value: &OsStr) {
        if let Err(error) = self.0.setenv(name, value, true) {
            log::warn!("cannot set {name}: {error}");
        }
    }

    fn unset(&mut self, name: &str) {
        if let Err(error) = self.0.unsetenv(name) {
            log::warn!("cannot unset {name}: {error}");
        }
    }
}
