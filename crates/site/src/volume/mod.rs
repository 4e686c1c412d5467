//! The site's storage: volumes named in the config, and the mounts that the kernel knows.

mod kerberos;
mod links;
mod mount_table;
mod read_only;
mod roots;

pub use crate::config::{Kind, Volume};
pub use kerberos::blame_kerberos;
pub use links::{LinkLookup, follow_links};
pub use mount_table::{Mount, MountTable};
pub use read_only::{
    bind, detach_all, is_writer, isolate_mounts, make_private, make_read_only, share_mount_of,
};
pub use roots::VolumeRoots;
