//! Whom a job belongs to, and becoming that user for good.

use std::ffi::CString;

use nix::unistd::{self, Gid, Uid, User};

use sstage_base::message::{Context, Problem, Result};

/// A user with the groups that the system's own directory gives them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

/// Proof that this process can no longer act as anyone but its [`Owner`].
#[derive(Clone, Copy)]
pub struct Unprivileged(());

impl Unprivileged {
    /// For a command that a user runs. `None` if this process is root's.
    pub fn already() -> Option<Self> {
        (!unistd::getuid().is_root() && !unistd::geteuid().is_root()).then_some(Self(()))
    }
}

impl Owner {
    /// `uid` and `gid` come from Slurm. A user unknown on this machine has no further groups.
    /// This may wait for a directory server.
    pub fn look_up(uid: u32, gid: u32) -> Result<Self> {
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        let doing = format!("look up the groups of uid {uid}");
        let mut groups = vec![gid];
        if let Some(user) = User::from_uid(uid).doing(&doing)? {
            groups =
                unistd::getgrouplist(&CString::new(user.name).doing(&doing)?, gid).doing(&doing)?;
            groups.push(user.gid);
        }
        groups.sort_by_key(|group| group.as_raw());
        groups.dedup();
        Ok(Self { uid, gid, groups })
    }

    /// Without further groups, for work on the user's own files.
    pub fn alone(uid: u32, gid: u32) -> Self {
        Self { uid: uid.into(), gid: gid.into(), groups: Vec::new() }
    }

    pub fn named(name: &str) -> Result<Self> {
        let user = User::from_name(name).on("look up the account", name)?;
        let user = user.ok_or_else(|| Problem::new(format!("there is no account named {name}")))?;
        Self::look_up(user.uid.as_raw(), user.gid.as_raw())
    }

    /// Drops groups, gid and uid in every thread, and confirms that there is no way back.
    pub fn assume(&self) -> Result<Unprivileged> {
        let Self { uid, gid, .. } = *self;
        let doing = format!("become uid {uid}");
        unistd::setgroups(&self.groups).doing(&doing)?;
        unistd::setresgid(gid, gid, gid).doing(&doing)?;
        unistd::setresuid(uid, uid, uid).doing(&doing)?;
        // The user's other processes must not borrow our descriptors through ptrace or /proc.
        nix::sys::prctl::set_dumpable(false).doing(&doing)?;
        let (uids, gids) = (unistd::getresuid().doing(&doing)?, unistd::getresgid().doing(&doing)?);
        let switched = [uids.real, uids.effective, uids.saved] == [uid; 3]
            && [gids.real, gids.effective, gids.saved] == [gid; 3];
        if !switched || (!uid.is_root() && unistd::setuid(Uid::from_raw(0)).is_ok()) {
            return Err(Problem::new(format!("cannot {doing}: root's rights remained")));
        }
        Ok(Unprivileged(()))
    }
}
