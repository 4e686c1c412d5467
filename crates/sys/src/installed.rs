//! Where sstage's programs are, under whatever prefix they were installed.

use std::path::{Path, PathBuf};

pub struct Installed {
    prefix: PathBuf,
}

impl Installed {
    /// From the real path of `PREFIX/lib/sstage/spank_sstage.so`, or of a helper.
    pub fn around(file: &Path) -> Self {
        Self { prefix: file.ancestors().nth(3).unwrap_or("/usr".as_ref()).to_owned() }
    }

    pub fn command(&self) -> PathBuf {
        self.prefix.join("bin/sstage")
    }

    /// A file for the admin to link or copy.
    pub fn shared(&self, name: &str) -> PathBuf {
        self.prefix.join("share/sstage").join(name)
    }

    pub fn helper(&self, name: &str) -> PathBuf {
        self.prefix.join("libexec/sstage").join(name)
    }
}
