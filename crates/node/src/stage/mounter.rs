//! Root's mounts for images and for `background`. Each is made at a point that only root can reach,
//! and is bound into the job's directory once it is read-only and known to work.
//!
//! A child makes every call, since even finding a mount's root can hang with its volume.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde::{Deserialize, Serialize};

use crate::cache;
use crate::transfer::Transfer;
use sstage_base::message::{Context, Problem, Result};
use sstage_site::image::ImageFormat;
use sstage_site::request::ScratchPath;
use sstage_site::volume::{MountTable, bind, make_private, share_mount_of};
use sstage_state::Dir;
use sstage_sys::channel::{Channel, Received};
use sstage_sys::loop_device::LoopDevice;
use sstage_sys::spawn::{Child, Program};
use sstage_sys::{Descriptor, path_of};

const NONE: Option<&Path> = None;
const RESTRICTED: MsFlags = MsFlags::MS_RDONLY.union(MsFlags::MS_NOSUID).union(MsFlags::MS_NODEV);
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// A name in scratch's work directory. What is mounted there is unmounted when this is dropped.
pub struct Point {
    work: Dir,
    name: String,
    pub is_dir: bool,
}

#[derive(Serialize, Deserialize)]
pub enum What {
    Bind {
        source: Descriptor,
        is_noexec: bool,
    },
    Image {
        file: Descriptor,
        format: ImageFormat,
    },
    Fuse {
        device: Descriptor,
        uid: u32,
        gid: u32,
    },
    /// Binds the point itself there, over whatever this job was shown so far.
    At {
        job_dir: Dir,
        dest: ScratchPath,
    },
}

impl Point {
    /// `name` begins as those of the copy's other work do.
    pub fn mount(transfer: &mut Transfer, name: String, is_dir: bool, what: What) -> Result<Self> {
        let point = Self { work: transfer.scratch.work()?, name, is_dir };
        let made = if is_dir {
            fs::create_dir(point.path())
        } else {
            File::create_new(point.path()).map(drop)
        };
        made.doing("make a mount point")?;
        point.call(transfer, what).map(|()| point)
    }

    pub fn show_at(
        &self,
        transfer: &mut Transfer,
        job_dir: &Dir,
        dest: &ScratchPath,
    ) -> Result<()> {
        share_mount_of(&transfer.scratch.root.path)?;
        self.call(transfer, What::At { job_dir: job_dir.clone(), dest: dest.clone() })
    }

    /// Not for a bind of a source, which may hang.
    pub fn handle(&self) -> Result<Descriptor> {
        File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(self.path())
            .map(Into::into)
            .doing("open a mount")
    }

    fn path(&self) -> PathBuf {
        self.work.entry(&self.name)
    }

    fn call(&self, transfer: &mut Transfer, what: What) -> Result<()> {
        let mut child =
            Child::start(&Mount { work: self.work.clone(), name: self.name.clone(), what })?;
        let (began, limit) =
            (Instant::now(), TIMEOUT.min(transfer.node.config.scratch.stall_timeout.0));
        while began.elapsed() < limit {
            match child.channel.receive(POLL) {
                Received::Message(result) => return result,
                Received::Closed => {
                    return Err(Problem::new("the process that mounts it was killed"));
                }
                Received::Nothing => transfer.tick_if_due(None)?,
            }
        }
        Err(Problem::new("its volume does not answer").hint("see `sstage volumes`"))
    }
}

impl Drop for Point {
    fn drop(&mut self) {
        let _ = umount2(&self.path(), MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        let _ = fs::remove_dir(self.path()).or_else(|_| fs::remove_file(self.path()));
    }
}

#[derive(Serialize, Deserialize)]
pub struct Mount {
    work: Dir,
    name: String,
    what: What,
}

impl Program for Mount {
    fn main(self, supervisor: Channel) -> Result<()> {
        // It must not mount anything once its job has been cleaned up.
        if sstage_sys::process::end_with(std::os::unix::process::parent_id()) {
            supervisor.send(&self.make());
        }
        Ok(())
    }
}

impl Mount {
    fn make(&self) -> Result<()> {
        let point = &self.work.entry(&self.name);
        // A bind joins the peer group of its source. Left there, a mount on top of it would cover
        // the source itself, for everyone.
        let set_apart = || make_private(point);
        match &self.what {
            What::Bind { source, is_noexec } => {
                let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | RESTRICTED;
                flags.set(MsFlags::MS_NOEXEC, *is_noexec);
                let bound = bind(&path_of(source), point, false).and_then(|()| set_apart());
                bound
                    .and_then(|()| mount(NONE, point, NONE, flags, NONE))
                    .doing("make a bind mount")
            }
            What::Image { file, format } => {
                let device = LoopDevice::of(file)?;
                let mounted =
                    mount(Some(&device.path), point, Some(format.name()), RESTRICTED, NONE);
                mounted.and_then(|()| set_apart()).doing("have the kernel mount it")
            }
            // Without allow_other, no process of root's can be held up by the user's server.
            What::Fuse { device, uid, gid } => {
                let options = format!(
                    "fd={},rootmode=40000,user_id={uid},group_id={gid}",
                    device.as_raw_fd()
                );
                let mounted =
                    mount(Some("sstage"), point, Some("fuse.sstage"), RESTRICTED, Some(&*options));
                mounted.and_then(|()| set_apart()).doing("mount FUSE")
            }
            What::At { job_dir, dest } => {
                let place = cache::handle(job_dir, dest).on("find", &**dest)?;
                // The user can move a view of the cache here. One that an earlier release made is a peer of other jobs'.
                if MountTable::read()?.of_open(&place).is_none_or(cache::is_of_cache) {
                    return Err(Problem::new(format!("something else is mounted at {dest}")));
                }
                bind(point, &path_of(&place), false).on("mount", &**dest)
            }
        }
    }
}
