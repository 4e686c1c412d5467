//! Opens a source as the user, for root to mount. All that is judged of it is judged of the open file.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, access, geteuid};
use serde::{Deserialize, Serialize};

use super::input::Input;
use super::reader::Reader;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_files::copy;
use sstage_site::config::{self, Config};
use sstage_site::image::{HEAD_BYTES, ImageFormat};
use sstage_site::volume::MountTable;
use sstage_sys::channel::Channel;
use sstage_sys::{Descriptor, path_of};
use sstage_worker::{Work, WorkerContext};

/// The job waits meanwhile.
const LOOK_FOR_LINKS: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub struct About {
    /// `Some` if it is to be mounted as an image.
    pub format: Option<ImageFormat>,
    /// The kernel may mount it.
    pub is_trusted: bool,
    pub is_noexec: bool,
    /// Why a bind of it would not show what its copy will.
    pub differs: Option<Problem>,
}

/// The descriptor can be read from only if it is that of a trusted image.
pub fn open(reader: &mut Reader, input: &Input) -> Result<(Descriptor, About)> {
    let (near, socket) = Channel::pair_to_send()?;
    let work = Open { input: input.clone(), socket, config: reader.transfer.node.config.clone() };
    let about = reader.transfer.run(&reader.user, work)?;
    Ok((near.receive_file()?, about))
}

#[derive(Serialize, Deserialize)]
pub struct Open {
    input: Input,
    socket: Descriptor,
    #[serde(with = "config::as_text")]
    config: Config,
}

impl Work for Open {
    type Output = About;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, _: &WorkerContext) -> Result<About> {
        let (Input { item, location, .. }, mounts) = (&self.input, MountTable::read()?);
        let open = |path: &Path, flags| {
            File::options().read(true).custom_flags(flags).open(path).on("read", &*item.source)
        };
        let file = open(&location.real, libc::O_NONBLOCK | libc::O_NOCTTY)?;
        let (found, path) = (
            file.metadata().on("read", &*item.source)?,
            path_of(&file).read_link().on("read", &*item.source)?,
        );
        let mount = mounts.of_open(&file);
        let format = item.mount.then(|| format_of(&file, &item.source)).transpose()?;
        let volume = self.config.volume_of(&path, &mounts).filter(|volume| volume.trusted_images);
        // Users can mount FUSE inside a volume, so the file must be on the volume's own mount.
        let of_volume =
            volume.and_then(|volume| mounts.holding(&volume.path().canonicalize().ok()?));
        let is_trusted = item.mount
            && path == location.real
            && mount.is_some()
            && mount == of_volume
            && !may_write(&file, &found);
        let differs = if !found.is_file() && !found.is_dir() {
            Some(Problem::new("it is neither a file nor a directory"))
        } else if let Some(inside) =
            mounts.iter().find(|inside| inside.point.starts_with(&path) && inside.point != path)
        {
            Some(Problem::new(format!("{} is mounted inside it", shown(&inside.point))))
        } else {
            let link = found
                .is_dir()
                .then(|| copy::first_that_leaves(&path_of(&file), LOOK_FOR_LINKS))
                .flatten();
            link.map(|link| Problem::new(format!("its link {} leads out of it", shown(&link))))
        };
        // Closing a file that was opened for reading can hang with its volume.
        let handle = if is_trusted { file } else { open(&path_of(&file), libc::O_PATH)? };
        Channel::of(&self.socket)?.send_file(handle)?;
        Ok(About {
            format,
            is_trusted,
            is_noexec: mount.is_none_or(|mount| mount.has_flag("noexec")),
            differs,
        })
    }
}

fn format_of(file: &File, name: &std::ffi::OsStr) -> Result<ImageFormat> {
    let mut head = [0; HEAD_BYTES];
    let length = if file.metadata().is_ok_and(|found| found.is_file()) {
        file.read_at(&mut head, 0).on("read", name)?
    } else {
        0
    };
    super::locate::format_of(&head[..length], name)
}

/// The mode counts too, as the volume may be read-only here and writable on the login node. Its
/// bits for the group bound what any POSIX ACL grants.
fn may_write(file: &File, found: &std::fs::Metadata) -> bool {
    found.uid() == geteuid().as_raw()
        || found.mode() & 0o022 != 0
        || access(&path_of(file), AccessFlags::W_OK).is_ok()
}
