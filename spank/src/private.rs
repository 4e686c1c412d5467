//! What Slurm's clients know and SPANK does not tell: the job's own options.
//!
//! The symbols are private to Slurm, so they are looked up when needed and may be absent.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

#[allow(dead_code, non_camel_case_types, clippy::all, clippy::undocumented_unsafe_blocks)]
mod declared {
    include!(concat!(env!("OUT_DIR"), "/slurm.rs"));
}

/// The value of a long option of the running sbatch, salloc or srun, such as `output`, after the
/// command line, directives and variables are merged. Call it from `init_post_opt` on.
pub fn client_option(name: &CStr) -> Option<OsString> {
    // SAFETY: the names are C strings. Where Slurm exports these symbols they have the types
    // declared in include/slurm_private.h; a missing function becomes `None`.
    let (options, get, free) = unsafe {
        let symbol = |name: &CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (
            symbol(c"opt").cast::<declared::slurm_opt_t>(),
            std::mem::transmute::<*mut libc::c_void, declared::slurm_option_get_f>(symbol(
                c"slurm_option_get",
            ))?,
            std::mem::transmute::<*mut libc::c_void, declared::slurm_xfree_f>(symbol(
                c"slurm_xfree",
            ))?,
        )
    };
    if options.is_null() {
        return None;
    }
    // SAFETY: `get` returns null or a C string that is ours to release with `free`.
    let value = unsafe {
        let mut text = get(options, name.as_ptr());
        let value = (!text.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).to_owned());
        free((&raw mut text).cast());
        value
    };
    // That is Slurm's answer for an option of another client.
    value.filter(|value| value != "invalid-context")
}

/// Whether the user gave that option, as [`client_option`] also answers with defaults.
pub fn client_option_is_given(name: &CStr) -> bool {
    // SAFETY: as in `client_option`.
    unsafe {
        let options = libc::dlsym(libc::RTLD_DEFAULT, c"opt".as_ptr());
        let is_set = libc::dlsym(libc::RTLD_DEFAULT, c"slurm_option_isset".as_ptr());
        let is_set =
            std::mem::transmute::<*mut libc::c_void, declared::slurm_option_isset_f>(is_set);
        !options.is_null() && is_set.is_some_and(|is_set| is_set(options.cast(), name.as_ptr()))
    }
}

/// Whether every node's prolog runs when the job is allocated (`PrologFlags=Alloc`), if it can be told.
pub fn prologs_run_at_allocation() -> Option<bool> {
    // SAFETY: Slurm loads only a plugin built for its own release, whose slurm.h gives the layout.
    // Clients have filled it in before any hook runs.
    let conf = unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"slurm_conf".as_ptr())
            .cast::<declared::slurm_conf_t>()
            .as_ref()
    };
    conf.map(|conf| u32::from(conf.prolog_flags) & declared::PROLOG_FLAG_ALLOC != 0)
}
