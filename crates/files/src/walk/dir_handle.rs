//! Directories held by descriptor, within the process's descriptor limit.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FcntlArg, OFlag, fcntl, openat, renameat};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, mkdirat};

use super::lock;

/// How the descriptor limit is shared out.
pub(super) struct Budget {
    pub threads: usize,
    /// Directories kept open while no thread is using them.
    pub directories: usize,
}

pub(super) static BUDGET: LazyLock<Budget> = LazyLock::new(|| {
    const WANTED: u64 = 4096;
    const LEFT_TO_THE_CALLER: u64 = 20;
    let (mut limit, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((0, 0));
    if limit < WANTED && setrlimit(Resource::RLIMIT_NOFILE, hard.min(WANTED), hard).is_ok() {
        limit = hard.min(WANTED);
    }
    // Growing the descriptor table stalls every thread for milliseconds, so do it before any runs.
    let highest = FcntlArg::F_DUPFD_CLOEXEC(limit.min(WANTED) as i32 - 1);
    let _ = fcntl(std::io::stderr(), highest).and_then(nix::unistd::close);
    let shares = (limit.min(WANTED).saturating_sub(LEFT_TO_THE_CALLER) / 12).max(1) as usize;
    Budget { threads: shares.min(256), directories: shares * 4 }
});

/// The directories that may be open, oldest first.
static OPEN: Mutex<VecDeque<Weak<DirHandle>>> = Mutex::new(VecDeque::new());

/// How a directory is entered from its parent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Through links too. The name may be a whole path.
    Following,
    /// Never through a link.
    Direct,
    /// Never through a link, nor into a mount, which gives `EXDEV`.
    SameMount,
}

impl Way {
    fn open(self, parent: BorrowedFd, name: &OsStr) -> nix::Result<OwnedFd> {
        let mut flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        flags.set(OFlag::O_NOFOLLOW, self != Self::Following);
        let dir = openat(parent, name, flags, Mode::empty())?;
        if self == Self::SameMount {
            require_same_mount(parent, dir.as_fd())?;
        }
        Ok(dir)
    }
}

/// Has the kernel compare two directories' mounts, which `st_dev` cannot do for a bind mount and
/// `statx` only from Linux 5.8. Renaming "." always fails: with `EXDEV` across mounts, else `EBUSY`.
fn require_same_mount(one: BorrowedFd, other: BorrowedFd) -> nix::Result<()> {
    match renameat(one, ".", other, ".") {
        Err(Errno::EBUSY) => Ok(()),
        refusal => Err(refusal.err().unwrap_or(Errno::EXDEV)),
    }
}

/// An open directory, or the working directory.
pub struct Opened(Option<OwnedFd>);

impl AsFd for Opened {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().map_or(AT_FDCWD, AsFd::as_fd)
    }
}

/// A directory whose descriptor is closed when too many are open, and opened again on demand.
/// That always goes downwards from an open ancestor, so no rename can lead it out of the tree.
pub struct DirHandle {
    parent: Option<Arc<DirHandle>>,
    name: Box<OsStr>,
    way: Way,
    opened: Mutex<Option<Arc<Opened>>>,
}

impl DirHandle {
    /// The top of a tree, which stays open. `label` is its path in messages.
    pub fn top(dir: BorrowedFd, label: &Path) -> std::io::Result<Arc<Self>> {
        Ok(Self::pinned(Opened(Some(dir.try_clone_to_owned()?)), label))
    }

    pub fn working_directory() -> Arc<Self> {
        Self::pinned(Opened(None), Path::new(""))
    }

    fn pinned(opened: Opened, label: &Path) -> Arc<Self> {
        let opened = Mutex::new(Some(Arc::new(opened)));
        Arc::new(Self { parent: None, name: label.as_os_str().into(), way: Way::Direct, opened })
    }

    /// Opens the directory `name` in this one.
    pub fn child(self: &Arc<Self>, name: &OsStr, way: Way) -> nix::Result<Arc<Self>> {
        let dir = self.with(|parent| way.open(parent, name))?;
        let parent = Some(self.clone());
        let child = Arc::new(Self { parent, name: name.into(), way, opened: Mutex::new(None) });
        child.keep(Arc::new(Opened(Some(dir))));
        Ok(child)
    }

    /// Runs `call` on the descriptor, and retries after a transient error.
    pub fn with<T>(
        self: &Arc<Self>,
        mut call: impl FnMut(BorrowedFd) -> nix::Result<T>,
    ) -> nix::Result<T> {
        retry(|| {
            let result = self.open().and_then(|dir| call(dir.as_fd()));
            if matches!(result, Err(Errno::ESTALE)) {
                self.close();
            }
            result
        })
    }

    pub fn open(self: &Arc<Self>) -> nix::Result<Arc<Opened>> {
        let mut closed = Vec::new();
        let mut place = self;
        let mut dir = loop {
            if let Some(dir) = lock(&place.opened).clone() {
                break dir;
            }
            closed.push(place);
            place = place.parent.as_ref().expect("the top is never closed");
        };
        for (distance, place) in closed.into_iter().enumerate().rev() {
            dir = Arc::new(Opened(Some(place.way.open(dir.as_fd(), &place.name)?)));
            // With these few kept, climbing out of a tree n levels deep takes n log n opens.
            if distance == 0 || distance.is_power_of_two() {
                place.keep(dir.clone());
            }
        }
        Ok(dir)
    }

    fn keep(self: &Arc<Self>, dir: Arc<Opened>) {
        *lock(&self.opened) = Some(dir);
        let mut open = lock(&OPEN);
        open.push_back(Arc::downgrade(self));
        if open.len() > BUDGET.directories {
            open.retain(|place| place.strong_count() > 0);
            let excess = open.len().saturating_sub(BUDGET.directories * 3 / 4);
            open.drain(..excess).filter_map(|place| place.upgrade()).for_each(|old| old.close());
        }
    }

    pub fn close(&self) {
        if self.parent.is_some() {
            lock(&self.opened).take();
        }
    }

    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// The path of `name` in this directory (or with an empty name, its own), for messages only.
    pub fn label(&self, name: impl AsRef<OsStr>) -> PathBuf {
        const KEPT_AT_EACH_END: usize = 20;
        let places = std::iter::successors(Some(self), |place| place.parent.as_deref());
        let mut names: Vec<&OsStr> = places.map(Self::name).collect();
        if names.len() > 2 * KEPT_AT_EACH_END {
            let middle = KEPT_AT_EACH_END..names.len() - KEPT_AT_EACH_END;
            names.splice(middle, [OsStr::from_bytes(b"...")]);
        }
        names.into_iter().rev().chain([name.as_ref()]).filter(|name| !name.is_empty()).collect()
    }
}

impl Drop for DirHandle {
    /// Frees a chain of any length without recursion.
    fn drop(&mut self) {
        let mut above = self.parent.take();
        while let Some(mut place) = above.and_then(Arc::into_inner) {
            above = place.parent.take();
        }
    }
}

/// Runs `call`, and up to four more times within a second while it fails in a way that may pass.
pub fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    for pause in [1, 20, 150, 600] {
        match call() {
            Err(Errno::EINTR | Errno::EIO | Errno::ESTALE | Errno::EAGAIN) => {
                std::thread::sleep(Duration::from_millis(pause));
            }
            result => return result,
        }
    }
    call()
}

/// What [`open_beneath`] does about a directory that is not there.
#[derive(Clone, Copy)]
pub enum Missing {
    Fail,
    /// Makes it with this mode, less the umask.
    Create(u32),
}

/// Opens the directory `path` below `top`, one name at a time. A link on the way gives `ENOTDIR`,
/// and a path that is absolute or holds `..` gives `EXDEV`, as with the `RESOLVE_BENEATH` of
/// `openat2`, which older kernels lack. An empty path opens `top` anew.
pub fn open_beneath(top: BorrowedFd, path: &Path, missing: Missing) -> nix::Result<OwnedFd> {
    let mut reached: Option<OwnedFd> = None;
    for component in path.components() {
        let name = match component {
            Component::Normal(name) => name,
            Component::CurDir => continue,
            _ => return Err(Errno::EXDEV),
        };
        let dir = reached.as_ref().map_or(top, AsFd::as_fd);
        reached = Some(match (Way::Direct.open(dir, name), missing) {
            (Err(Errno::ENOENT), Missing::Create(mode)) => {
                match mkdirat(dir, name, Mode::from_bits_truncate(mode)) {
                    Ok(()) | Err(Errno::EEXIST) => Way::Direct.open(dir, name)?,
                    Err(errno) => return Err(errno),
                }
            }
            (opened, _) => opened?,
        });
    }
    reached.map_or_else(|| Way::Direct.open(top, ".".as_ref()), Ok)
}
