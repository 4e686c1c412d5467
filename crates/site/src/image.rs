//! The formats of images, and the programs that make, mount and unpack each.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::request::{Pattern, escape};
use sstage_base::message::quoted;

/// How much of a file's start tells its format.
pub const HEAD_BYTES: usize = 1028;
/// Fewer files than this stage within seconds, however they are kept.
pub const MANY_FILES: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageFormat {
    Squashfs,
    Erofs,
}

impl ImageFormat {
    pub const ALL: [Self; 2] = [Self::Squashfs, Self::Erofs];

    pub fn of_head(head: &[u8]) -> Option<Self> {
        match (head.get(..4)?, head.get(1024..HEAD_BYTES)) {
            (b"hsqs", _) => Some(Self::Squashfs),
            (_, Some([0xe2, 0xe1, 0xf5, 0xe0])) => Some(Self::Erofs),
            _ => None,
        }
    }

    pub fn of_name(image: &Path) -> Option<Self> {
        match &*image.extension()?.to_str()?.to_ascii_lowercase() {
            "sqsh" | "sqfs" | "squashfs" => Some(Self::Squashfs),
            "erofs" => Some(Self::Erofs),
            _ => None,
        }
    }

    /// As the kernel has it.
    pub fn name(self) -> &'static str {
        self.choose("squashfs", "erofs")
    }

    pub fn fuse_program(self) -> &'static str {
        self.choose("squashfuse_ll", "erofsfuse")
    }

    /// The Debian package of [`ImageFormat::fuse_program`].
    pub fn fuse_package(self) -> &'static str {
        self.choose("squashfuse", "erofsfuse")
    }

    /// The package of the programs that make and unpack it.
    pub fn tools_package(self) -> &'static str {
        self.choose("squashfs-tools 4.5 or later", "erofs-utils 1.7 or later")
    }

    /// A command that takes the image's path as a last word, and a tar on its input.
    ///
    /// Nothing is compressed and no small files share a block, so a random read costs only its own bytes.
    pub fn pack_command(self) -> &'static str {
        self.choose(
            "sqfstar -quiet -no-progress -noI -noId -noD -noF -no-fragments -no-duplicates -no-xattrs -no-sparse -root-mode 755 -mem 128M",
            "mkfs.erofs --quiet --tar=f",
        )
    }

    /// A command that takes the image's path as a last word, and makes `tree`.
    pub fn unpack_command(self, tree: &str) -> Vec<String> {
        match self {
            Self::Squashfs => {
                ["unsquashfs", "-no-progress", "-no-xattrs", "-dest", tree].map(Into::into).into()
            }
            Self::Erofs => vec!["fsck.erofs".into(), format!("--extract={tree}")],
        }
    }

    fn choose<T>(self, squashfs: T, erofs: T) -> T {
        if self == Self::Squashfs { squashfs } else { erofs }
    }
}

/// The two commands that turn the directory or glob `source` into an image, and stage that.
pub fn how_to_pack(source: &Path, is_glob: bool) -> String {
    let named = source.file_name().filter(|_| !is_glob);
    let mut image = PathBuf::from(named.unwrap_or("data".as_ref())).into_os_string();
    image.push(".sqsh");
    let (option, source, image) = (how_to_mount(image.as_ref()), quoted(source), quoted(&image));
    format!("pack it once with `sstage pack {source} {image}`, and stage it with `{option}`")
}

/// The option that stages and mounts `image`.
pub fn how_to_mount(image: &Path) -> String {
    format!("--stage-to-scratch={}::mount", quoted(&escape(Pattern::literal(image).as_path())))
}
