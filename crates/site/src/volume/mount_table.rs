//! The kernel's list of mounts, which answers without touching any of them.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::links::{LinkLookup, follow_links};
use crate::config::Kind;
use sstage_base::message::{Context, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    /// The directory of its file system that it shows: `/` unless it is a bind mount.
    pub root: PathBuf,
    pub point: PathBuf,
    /// The mount's own flags, such as `rw,nosuid`.
    pub flags: String,
    pub read_only: bool,
    pub fs_type: String,
    /// What is mounted: a device, a server's export, or a name that a FUSE program chose.
    pub source: String,
    pub needs_kerberos: bool,
    /// It enforces them, and does not only count.
    pub has_project_quotas: bool,
}

impl Mount {
    /// What its file system's type says about it, if that is one we know.
    pub fn kind(&self) -> Option<Kind> {
        match self.name() {
            "lustre" | "beegfs" | "wekafs" | "gpfs" | "ceph" | "ceph-fuse" | "juicefs"
            | "panfs" | "daos" | "pvfs2" => Some(Kind::Pfs),
            "nfs" | "nfs4" | "cifs" | "smb3" | "glusterfs" | "sshfs" | "afs" | "virtiofs" => {
                Some(Kind::Sfs)
            }
            "gcsfuse" | "s3fs" | "mountpoint-s3" | "rclone" | "blobfuse2" => Some(Kind::Object),
            // Users can mount FUSE under any name, and root trusts what is local not to hang.
            _ if self.fs_type.starts_with("fuse") => None,
            "ext2" | "ext3" | "ext4" | "xfs" | "btrfs" | "zfs" | "f2fs" | "bcachefs"
            | "overlay" => Some(Kind::Local),
            _ => self.is_ram().then_some(Kind::Local),
        }
    }

    /// Its type, or for FUSE that of the program behind it. Some programs give only a source.
    pub fn name(&self) -> &str {
        match self.fs_type.as_str() {
            "fuse" => &self.source,
            other => other.strip_prefix("fuse.").unwrap_or(other),
        }
    }

    pub fn is_local(&self) -> bool {
        self.kind() == Some(Kind::Local)
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(',').any(|own| own == flag)
    }

    pub fn is_ram(&self) -> bool {
        matches!(self.fs_type.as_str(), "tmpfs" | "ramfs" | "rootfs")
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let separator = 6 + fields.get(6..)?.iter().position(|field| *field == b"-")?;
        let text = |index: usize| fields.get(index).map(|field| String::from_utf8_lossy(field));
        let says_read_only = |flags: &str| flags.split(',').any(|flag| flag == "ro");
        let (flags, options) = (text(5)?.into_owned(), text(separator + 3)?);
        Some(Self {
            id: text(0)?.parse().ok()?,
            parent: text(1)?.parse().ok()?,
            root: unescape(fields[3]),
            point: unescape(fields[4]),
            read_only: says_read_only(&flags) || says_read_only(&options),
            flags,
            fs_type: text(separator + 1)?.into_owned(),
            source: text(separator + 2)?.into_owned(),
            needs_kerberos: options.split(',').any(|option| option.starts_with("sec=krb5")),
            has_project_quotas: options.split(',').any(|option| option == "prjquota"),
        })
    }
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let [first, rest @ ..] = field {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            _ => (*first, rest),
        };
        bytes.push(byte);
        field = rest;
    }
    OsString::from_vec(bytes).into()
}

#[derive(Clone, Debug, Default)]
pub struct MountTable(Vec<Mount>);

impl MountTable {
    /// The mounts that this process sees.
    pub fn read() -> Result<Self> {
        const PATH: &str = "/proc/self/mountinfo";
        Ok(Self::parse(&std::fs::read(PATH).on("read", PATH)?))
    }

    pub fn parse(mountinfo: &[u8]) -> Self {
        Self(mountinfo.split(|&byte| byte == b'\n').filter_map(Mount::parse).collect())
    }

    /// Every mount, also those that a later one covers.
    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter()
    }

    /// The mount on which `file` was opened, whatever has become of its path since.
    pub fn of_open(&self, file: impl AsFd) -> Option<&Mount> {
        let about =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_fd().as_raw_fd()))
                .ok()?;
        let id: u64 =
            about.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim().parse().ok()?;
        self.iter().find(|mount| mount.id == id)
    }

    /// The mounts that no other covers.
    pub fn visible(&self) -> impl Iterator<Item = &Mount> {
        self.iter().filter(|mount| self.holding(&mount.point).is_some_and(|top| top.id == mount.id))
    }

    /// The mount that serves `path`, whose links the caller has resolved.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        let path: PathBuf = path.components().collect();
        // Comparing bytes is much faster than comparing components, and rules out most mounts.
        let is_above = |mount: &Mount| {
            path.as_os_str().as_bytes().starts_with(mount.point.as_os_str().as_bytes())
                && path.starts_with(&mount.point)
        };
        // As in the kernel's look-up, the first mount point on the way wins over any that it covers.
        let mut above: Vec<&Mount> = self.iter().filter(|mount| is_above(mount)).collect();
        above.sort_by_key(|mount| mount.point.as_os_str().len());
        let is_top = |mount: &Mount| {
            !above.iter().any(|other| other.id == mount.parent && other.id != mount.id)
        };
        let mut serving = above.remove(above.iter().position(|mount| is_top(mount))?);
        while let Some(index) = above.iter().position(|mount| mount.parent == serving.id) {
            serving = above.remove(index);
        }
        Some(serving)
    }

    /// Follows the links in `path` that lie on this machine's own disks, as `/home` often does.
    pub fn resolve_local_links(&self, path: &Path) -> PathBuf {
        if sstage_base::url::is_url(path) {
            return path.into();
        }
        follow_links(path, |name| match self.holding(name) {
            Some(mount) if mount.is_local() => name.read_link().ok().into(),
            // Any other file system could hang.
            _ => LinkLookup::Stop,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"\
1 0 8:1 / / rw - ext4 /dev/sda rw
2 1 0:2 / /pfs/hidden rw - tmpfs tmpfs rw
3 1 0:3 / /pfs rw shared:1 master:2 - lustre mds:/fs rw
4 3 0:4 /sets /pfs/my\\040data ro,nosuid - nfs4 host:/ rw
5 1 0:5 / /stack rw - tmpfs tmpfs rw
6 5 0:6 / /stack rw - fuse.gcsfuse bucket ro,user_id=0
cut short";

    #[test]
    fn a_path_is_served_by_the_mount_that_the_kernel_would_reach() {
        let table = MountTable::parse(TABLE);
        let serving =
            |path: &str| table.holding(path.as_ref()).map(|m| (m.id, m.read_only, m.kind()));
        assert_eq!(serving("/pfs2"), Some((1, false, Some(Kind::Local))));
        assert_eq!(serving("/pfs/hidden/x"), Some((3, false, Some(Kind::Pfs))));
        assert_eq!(serving("/pfs/my data/x"), Some((4, true, Some(Kind::Sfs))));
        assert_eq!(serving("/stack"), Some((6, true, Some(Kind::Object))));
        assert_eq!(table.visible().map(|mount| mount.id).collect::<Vec<_>>(), [1, 3, 4, 6]);
    }

    #[test]
    fn a_file_system_is_known_by_the_line_that_it_really_has() {
        for (line, kind) in [
            ("fuse mountpoint-s3 rw,user_id=0,group_id=0,default_permissions", Some(Kind::Object)),
            ("fuse blobfuse2 rw,user_id=0,group_id=0,allow_other", Some(Kind::Object)),
            ("virtiofs home rw", Some(Kind::Sfs)),
            ("fuse.juicefs JuiceFS:data rw,user_id=0,group_id=0,allow_other", Some(Kind::Pfs)),
            ("fuse.ceph-fuse ceph-fuse rw,user_id=0,group_id=0,allow_other", Some(Kind::Pfs)),
            ("fuse /dev/fuse rw,user_id=0,group_id=0", None),
            ("fuse ext4 rw,user_id=2001,group_id=2001", None),
        ] {
            let mount = Mount::parse(format!("9 1 0:9 / /mnt rw,nosuid - {line}").as_bytes());
            assert_eq!(mount.unwrap().kind(), kind, "{line}");
        }
    }

    #[test]
    fn local_links_are_followed_and_loops_end() {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/pfs/home", dir.path().join("home")).unwrap();
        std::os::unix::fs::symlink("./home", dir.path().join("users")).unwrap();
        std::os::unix::fs::symlink("loop", dir.path().join("loop")).unwrap();
        let resolve = |name| MountTable::parse(TABLE).resolve_local_links(&dir.path().join(name));
        assert_eq!(resolve("users/alice"), Path::new("/pfs/home/alice"));
        assert_eq!(resolve("users/link/../a"), Path::new("/pfs/home/link/../a"));
        assert_eq!(resolve("loop"), dir.path().join("loop"));
    }
}
