//! Offers `--container-mounts` at a site that has no pyxis.

use std::env;
use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use sstage_base::message::Result;
use sstage_site::config::Config;
use sstage_site::container::{apptainer, mounts};

use crate::carry;
use crate::private::client_option;
use crate::slurm::{self, set_client_variable};

const MOUNTS_OPTION: [&CStr; 3] = [
    c"container-mounts",
    c"SRC[:DST[:ro]],...",
    c"Bind SRC at DST in every Apptainer or Singularity container that the job starts.",
];

/// As with pyxis, the last one counts.
static GIVEN: Mutex<Option<OsString>> = Mutex::new(None);

/// Call it in `init`. It is off by default, since beside pyxis it would take pyxis's value away.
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

/// The client's own list, or else that of the job in which it runs.
pub fn offered_mounts() -> Option<OsString> {
    given().or_else(|| env::var_os(carry::MOUNTS))
}

fn given() -> Option<OsString> {
    GIVEN.lock().ok()?.clone()
}

/// Passes the list on to the job. Like pyxis, it refuses a bad one even with the checks off.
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
