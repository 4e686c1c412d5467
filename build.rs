fn main() {
    println!("cargo::rerun-if-changed=include/slurm_private.h");
    #[cfg(feature = "slurm")]
    {
        let out =
            std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
        bindgen::builder()
            .header("include/slurm_private.h")
            .generate()
            .expect("bindgen needs libclang: install libclang-dev or clang-devel")
            .write_to_file(out.join("slurm.rs"))
            .expect("cargo's OUT_DIR is writable");
    }
}
