//! Directories with foreseeable names beside DEST, where other users may write too.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

/// Makes `dir` for this user alone, or accepts one that they made earlier.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    make_dir_with_mode(dir, 0o700)
}

pub fn make_dir_with_mode(dir: &Path, mode: u32) -> io::Result<()> {
    match fs::DirBuilder::new().mode(mode).create(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return made,
    }
    let about = dir.symlink_metadata()?;
    let is_own = |uid| uid == nix::unistd::geteuid().as_raw();
    if about.is_dir() && (is_own(about.uid()) || about.uid() == owner_of_new_file(dir)?) {
        return Ok(());
    }
    Err(io::Error::other(format!("{} is not your own directory", sstage_base::message::shown(dir))))
}

/// Some volumes show all files under one uid, which is not the user's.
fn owner_of_new_file(dir: &Path) -> io::Result<u32> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let probe = dir.join(format!(".sstage-{}-{now}", std::process::id()));
    let uid = File::create_new(&probe)?.metadata()?.uid();
    fs::remove_file(&probe).map(|()| uid)
}
