//! Reads a config file's text, and refuses one that root must not obey.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sstage_base::message::{Context, Problem, Result, quoted, shown};

pub const DEFAULT_PATH: &str = "/etc/slurm/sstage.toml";
const MAX_BYTES: u64 = 1 << 20;

/// A file that was not `named` by the caller may be missing.
pub fn read_file(path: &Path, named: bool) -> Result<String> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !named => return Ok(String::new()),
        opened => opened.on("read", path)?,
    };
    if nix::unistd::geteuid().is_root() {
        refuse_if_others_can_write(&file, path)?;
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes).on("read", path)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Problem::new(format!("{} is larger than 1 MiB", shown(path)))
            .hint("check that it is sstage's config"));
    }
    String::from_utf8(bytes).map_err(|_| {
        Problem::new(format!("{} is not UTF-8 text", shown(path))).hint("save it as UTF-8")
    })
}

fn refuse_if_others_can_write(file: &File, path: &Path) -> Result<()> {
    let about = file.metadata().on("read", path)?;
    if about.uid() == 0 && about.mode() & 0o022 == 0 {
        return Ok(());
    }
    let (name, path) = (shown(path), quoted(path));
    Err(Problem::new(format!(
        "{name} can be written by others than root, so root will not obey it"
    ))
    .hint(format!("an admin must run: chown root {path} && chmod 644 {path}")))
}
