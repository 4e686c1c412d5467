//! The plugin's build script: it reads the layout of Slurm's private types from Slurm's headers.

fn main() {
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header("../include/slurm_private.h")
        .allowlist_item("slurm_conf_t|PROLOG_FLAG_ALLOC|slurm_opt_t|slurm_.*_f")
        .layout_tests(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .expect("the plugin needs libclang and Slurm's headers: see the README")
        .write_to_file(out.join("slurm.rs"))
        .expect("cargo's OUT_DIR is writable");
}
