//! The calls into Slurm's C interface: exported symbols, options, and this process's environment.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use slurm_spank::{Context, OptionCache, SpankError, SpankHandle, init_spank_handle, spank_sys};
use sstage_base::message::{Problem, Result};
use sstage_sys::installed::Installed;

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 7] = *b"sstage\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "plugin_version")]
static VERSION: c_uint = spank_sys::SLURM_VERSION_NUMBER;

/// The year and month of the only Slurm that loads this plugin.
pub const RELEASE: (u32, u32) = (VERSION >> 16, (VERSION >> 8) & 0xff);

/// The running hook's handle, which the safe one does not give back.
static RAW_HANDLE: AtomicPtr<spank_sys::spank_handle> = AtomicPtr::new(std::ptr::null_mut());

pub type Hook = fn(&SpankHandle) -> Result<()>;

/// Exports each hook, and says what it runs in which context.
macro_rules! hooks {
    ($($name:ident: $($context:pat => $hook:path),+;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            spank: slurm_spank::spank_sys::spank_t,
            argc: std::ffi::c_int,
            argv: *const *const std::ffi::c_char,
        ) -> std::ffi::c_int {
            $crate::slurm::enter(spank, argc, argv, |context| match context {
                $($context => Some($hook),)+
                _ => None,
            })
        }
    )+};
}
pub(crate) use hooks;

/// Always reports success: a failure drains the node in some hooks, and under `optional` is ignored
/// in others. Hooks that must stop a job call [`refuse`].
pub fn enter(
    spank: spank_sys::spank_t,
    argc: c_int,
    argv: *const *const c_char,
    choose: fn(Context) -> Option<Hook>,
) -> c_int {
    let _ = catch_unwind(AssertUnwindSafe(|| {
        RAW_HANDLE.store(spank, Relaxed);
        let mut options = OptionCache::default();
        let handle = init_spank_handle(spank, argc, argv, &mut options);
        let Ok(context) = handle.context() else { return };
        let is_client = matches!(context, Context::Allocator | Context::Local);
        if !is_client {
            sstage_sys::logging::init();
        }
        match choose(context).map(|hook| hook(&handle)) {
            Some(Err(problem)) if is_client => say(&problem.as_warning()),
            Some(Err(problem)) => log::error!("{problem}"),
            _ => {}
        }
    }));
    0
}

pub fn is_batch(spank: &SpankHandle) -> bool {
    const BATCH_STEP: u32 = 0xffff_fffb;
    spank.job_stepid().is_ok_and(|step| step == BATCH_STEP)
}

/// A variable of the step's environment, not of slurmstepd's.
pub fn variable(spank: &SpankHandle, name: &str) -> Option<OsString> {
    spank.getenv_os(name).ok().flatten()
}

/// Prints to the user's terminal or the task's output, with none of Slurm's prefixes.
pub fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Ends sbatch, salloc or srun.
pub fn refuse(problem: &Problem) -> ! {
    say(&problem.as_error());
    std::process::exit(1)
}

pub fn failed(error: SpankError) -> Problem {
    Problem::new(format!("Slurm did not answer the plugin: {error}"))
}

pub type OptionCallback = unsafe extern "C" fn(c_int, *const c_char, c_int) -> c_int;

/// Unlike slurm-spank's own options, one with a callback sees every repeat. Call it in `init`.
pub fn register_option(
    [name, form, usage]: [&'static CStr; 3],
    id: c_int,
    callback: Option<OptionCallback>,
) -> Result<()> {
    let mut option = spank_sys::spank_option {
        name: name.as_ptr(),
        arginfo: form.as_ptr(),
        usage: usage.as_ptr(),
        has_arg: 1,
        val: id,
        cb: callback,
    };
    // SAFETY: the handle is the running hook's, and Slurm copies the option.
    match unsafe { spank_sys::spank_option_register(RAW_HANDLE.load(Relaxed), &mut option) } {
        0 => Ok(()),
        _ => Err(Problem::new(format!("cannot offer --{}", name.to_string_lossy()))),
    }
}

/// The value that a step gave an option, whichever plugin offers it. Call it from `user_init` on.
pub fn option_of_any_plugin(name: &CStr) -> Option<OsString> {
    let (arginfo, usage) = (c"".as_ptr(), c"".as_ptr());
    let mut option = spank_sys::spank_option {
        name: name.as_ptr(),
        arginfo,
        usage,
        has_arg: 1,
        val: 0,
        cb: None,
    };
    let mut value = std::ptr::null_mut();
    // SAFETY: the handle is the running hook's. Slurm copies the option, and leaves in `value`
    // null or a C string of its own.
    unsafe {
        spank_sys::spank_option_getopt(RAW_HANDLE.load(Relaxed), &mut option, &mut value);
        (!value.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(value).to_bytes()).into())
    }
}

/// Sets or unsets a variable of sbatch, salloc or srun, from where it reaches the job.
pub fn set_client_variable(name: impl AsRef<OsStr>, value: Option<&OsStr>) {
    // SAFETY: clients change their variables from this thread at this point too. The only other
    // threads, those that srun and salloc start from 26.05 on, have no work yet.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// The programs that were installed with this plugin.
pub fn installed() -> Installed {
    // SAFETY: `dladdr` fills `found` for an address in this library, with a name that outlives it.
    let path = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(installed as *const c_void, &mut found);
        if found.dli_fname.is_null() { c"" } else { CStr::from_ptr(found.dli_fname) }
    };
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    // It may have been linked into Slurm's plugin directory.
    Installed::around(
        &path
            .read_link()
            .map_or_else(|_| path.into(), |target| path.with_file_name("").join(target)),
    )
}
