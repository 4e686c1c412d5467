//! The value of `--container-mounts`, read as pyxis reads it: no quoting and no escapes.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sstage_base::message::{Problem, Result, quoted, shown};

/// What `enroot-mount` knows. It hands any other flag to the kernel, which ignores it in a bind.
pub const FLAGS: &str = "ro rw async atime auto bind defaults dev diratime dirsync exec group \
    iversion lazytime loud mand noatime noauto nodev nodiratime noexec nofail nogroup noiversion \
    nolazytime nomand noowner norelatime nostrictatime nosuid nouser nousers owner private rbind \
    relatime remount rprivate rshared rslave runbindable shared silent slave strictatime suid sync \
    unbindable user users x-create=auto x-create=dir x-create=file x-detach x-move";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountSource {
    Path(PathBuf),
    Tmpfs,
    Umount,
}

/// One `SRC[:DST[:FLAGS]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountEntry {
    pub written: OsString,
    pub source: MountSource,
    /// Absolute and without dots: a relative DST starts at the container's root.
    pub target: PathBuf,
    pub flags: Vec<String>,
}

/// Every entry of a list, or what is wrong with it.
pub fn parse(list: &[u8]) -> Vec<Result<MountEntry>> {
    list.split(|&byte| byte == b',').map(MountEntry::parse).collect()
}

impl MountEntry {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let written = OsStr::from_bytes(text);
        let refuse = |fault: &str, fix: String| {
            Problem::new(format!("the mount `{}` {fault}", shown(written))).hint(fix)
        };
        let mut fields = text.splitn(3, |&byte| byte == b':').map(OsStr::from_bytes);
        let src = fields.next().unwrap_or_default();
        let dst = fields.next().unwrap_or(src);
        let flags = fields.next().unwrap_or_default().to_string_lossy();
        let (from, to) = (quoted(src), quoted(dst));
        let source = match src.as_bytes() {
            b"" if text.is_empty() => {
                return Err(Problem::new("the mount list has an empty entry")
                    .hint("remove the stray comma, or set the variable that belongs there"));
            }
            b"" => {
                return Err(refuse(
                    "has no source",
                    format!("write SRC:{to}; is a variable unset?"),
                ));
            }
            [b'/' | b'.', ..] => MountSource::Path(src.into()),
            b"tmpfs" => MountSource::Tmpfs,
            b"umount" => MountSource::Umount,
            _ if is_flag(src) => {
                let fix = format!("join flags with +, as in SRC:DST:ro+{from}");
                return Err(refuse("is a flag, cut off by its comma", fix));
            }
            [b'~' | b'$', ..] => {
                let fix = "write the path out in full: no shell has expanded it".into();
                return Err(refuse("has a source that does not start with / or .", fix));
            }
            _ => {
                let fix = format!("write ./{} or an absolute path", quoted(written));
                return Err(refuse("has a source that does not start with / or .", fix));
            }
        };
        let target = match dst.as_bytes() {
            [b'/' | b'.', ..] => inside_root(dst.as_ref()).ok_or_else(|| {
                refuse("has a target above the container's root", format!("write {from}:/DST"))
            })?,
            _ if is_flag(dst) => {
                let fix = format!("write {from}:{from}:{to}");
                return Err(refuse("has a flag where its target belongs", fix));
            }
            _ => {
                let fix = format!("write {from}:/DST, with the path in the container in full");
                return Err(refuse("has no target that starts with / or .", fix));
            }
        };
        let flags = flags.split('+').filter(|flag| !flag.is_empty()).map(String::from).collect();
        Ok(Self { written: written.into(), source, target, flags })
    }

    /// `ro` or `rw`, whichever came last.
    pub fn access(&self) -> Option<&str> {
        self.flags.iter().map(String::as_str).rfind(|flag| matches!(*flag, "ro" | "rw"))
    }

    pub fn is_read_only(&self) -> bool {
        self.access() == Some("ro")
    }

    pub fn path(&self) -> Option<&Path> {
        match &self.source {
            MountSource::Path(path) => Some(path),
            MountSource::Tmpfs | MountSource::Umount => None,
        }
    }
}

pub fn is_flag(word: impl AsRef<OsStr>) -> bool {
    FLAGS.split(' ').any(|flag| word.as_ref() == flag)
}

fn inside_root(path: &Path) -> Option<PathBuf> {
    let mut tidy = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => tidy.push(name),
            Component::ParentDir if !tidy.pop() => return None,
            _ => {}
        }
    }
    Some(tidy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(list: &str) -> Result<Vec<MountEntry>> {
        parse(list.as_bytes()).into_iter().collect()
    }

    #[test]
    fn the_last_of_ro_and_rw_wins_and_nothing_else_counts() {
        for list in ["/a:/m:ro+rprivate", "/a:/m:rw+ro"] {
            assert!(read(list).unwrap()[0].is_read_only(), "{list}");
        }
        for list in ["/a", "/a:/m:", "/a:/m:ro+rw", "/a:/m:readonly", "/a:/m:ro:x"] {
            assert!(!read(list).unwrap()[0].is_read_only(), "{list}");
        }
    }

    #[test]
    fn a_target_starts_at_the_containers_root() {
        let list = "/a,./b,../c:./m/,/with space:/m/../n,tmpfs:/t:size=1m,umount:/tmp,.";
        let targets: Vec<_> = read(list).unwrap().into_iter().map(|entry| entry.target).collect();
        assert_eq!(targets, ["/a", "/b", "/m", "/n", "/t", "/tmp", "/"].map(PathBuf::from));
    }

    #[test]
    fn what_pyxis_fails_on_is_refused_with_a_fix() {
        let lists =
            " /a:/m, ,/a /a: :/m /a::ro /a:ro /a:m a:/m ~/a:/m $HOME:/m tmpfs /a:~/b /a:../m";
        for list in lists.split(' ') {
            assert!(read(list).unwrap_err().hint.is_some(), "{list}");
        }
        assert_eq!(read("/a:ro").unwrap_err().hint.unwrap(), "write /a:/a:ro");
        assert!(read("/a:/m:ro,rprivate").unwrap_err().hint.unwrap().ends_with("ro+rprivate"));
    }
}
