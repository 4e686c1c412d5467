//! Gets the job's scratch into its containers, and offers `--container-mounts` where pyxis does not.

use std::env;
use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;

use crate::private::client_option;
use slurm_spank::{SpankHandle, spank_log_user};
use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_site::container::{self, Calls, Environment, apptainer, mounts, pyxis_variable};
use sstage_site::request::Request;

use crate::carry;
use crate::slurm::{self, set_client_variable};
use crate::step::{is_batch, variable};

const MAX_SCRIPT_BYTES: u64 = 1 << 20;
const MOUNTS_OPTION: [&CStr; 3] = [
    c"container-mounts",
    c"SRC[:DST[:ro]],...",
    c"Bind SRC at DST in every Apptainer or Singularity container that the job starts.",
];

/// As with pyxis, the last one counts.
static GIVEN: Mutex<Option<OsString>> = Mutex::new(None);

/// In `init`. Beside pyxis we would take its option's value away, so the site must ask for this.
pub fn offer_mounts() -> Result<()> {
    if !Config::load(None).is_ok_and(|config| config.containers.offer_mounts) {
        return Ok(());
    }
    slurm::register_option(MOUNTS_OPTION, 0, Some(note_mounts))
}

unsafe extern "C" fn note_mounts(_: c_int, value: *const c_char, _is_remote: c_int) -> c_int {
    if let (Ok(mut given), false) = (GIVEN.lock(), value.is_null()) {
        // SAFETY: Slurm passes a C string that lives through the call.
        *given = Some(OsStr::from_bytes(unsafe { CStr::from_ptr(value) }.to_bytes()).into());
    }
    0
}

/// In a client: the value of our `--container-mounts`, or else that of the job that it runs in.
pub fn offered_mounts() -> Option<OsString> {
    given().or_else(|| env::var_os(carry::MOUNTS))
}

fn given() -> Option<OsString> {
    GIVEN.lock().ok()?.clone()
}

/// In a client. A list that cannot be bound is refused even with the checks off, as pyxis would.
pub fn carry_offered_mounts() {
    let Some(list) = given() else { return };
    let dir =
        env::current_dir().unwrap_or_default().join(client_option(c"chdir").unwrap_or_default());
    let binds: Result<Vec<_>> = mounts::parse(list.as_bytes())
        .into_iter()
        .map(|entry| apptainer::bind(&entry?, &dir))
        .collect();
    let binds = binds.unwrap_or_else(|problem| slurm::refuse(&problem.rule("bad-mount-list")));
    set_client_variable(carry::MOUNTS, Some(&binds.join(OsStr::new(","))));
}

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
