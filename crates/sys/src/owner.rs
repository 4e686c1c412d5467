//! Whom a job belongs to, and becoming that user for good.

use std::ffi::CString;

use nix::unistd::{self, Gid, Uid, User};
use serde::{Deserialize, Serialize};

use sstage_base::message::{Context, Problem, Result};

/// A user, with the groups that Slurm or the system's own directory gives them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// See [`Owner::for_programs`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    runs_programs: bool,
}

/// The id that stands for no group.
const NO_GROUP: u32 = 65534;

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
        let doing = format!("look up the groups of uid {uid}");
        let mut groups = Vec::new();
        if let Some(user) = User::from_uid(uid.into()).doing(&doing)? {
            let name = CString::new(user.name).doing(&doing)?;
            let listed = unistd::getgrouplist(&name, gid.into()).doing(&doing)?;
            groups = listed.into_iter().chain([user.gid]).map(Gid::as_raw).collect();
        }
        Ok(Self::with_groups(uid, gid, groups))
    }

    pub fn with_groups(uid: u32, gid: u32, mut groups: Vec<u32>) -> Self {
        groups.push(gid);
        groups.sort_unstable();
        groups.dedup();
        Self { uid, gid, groups, runs_programs: false }
    }

    /// Without further groups, for work on the user's own files.
    pub fn alone(uid: u32, gid: u32) -> Self {
        Self { uid, gid, groups: Vec::new(), runs_programs: false }
    }

    /// For a process that goes on to run another program outside the job's cgroup. Its real and
    /// effective gids differ, so the user cannot trace that program either.
    pub fn for_programs(&self) -> Self {
        Self { runs_programs: true, ..self.clone() }
    }

    pub fn named(name: &str) -> Result<Self> {
        let user = User::from_name(name).on("look up the account", name)?;
        let user = user.ok_or_else(|| Problem::new(format!("there is no account named {name}")))?;
        Self::look_up(user.uid.as_raw(), user.gid.as_raw())
    }

    /// Drops groups, gid and uid in every thread, and confirms that there is no way back.
    pub fn assume(&self) -> Result<Unprivileged> {
        let (uid, gid) = (Uid::from(self.uid), Gid::from(self.gid));
        let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from).collect();
        let doing = format!("become uid {uid}");
        unistd::setgroups(&groups).doing(&doing)?;
        let real_gid = if self.runs_programs { NO_GROUP.into() } else { gid };
        unistd::setresgid(real_gid, gid, gid).doing(&doing)?;
        unistd::setresuid(uid, uid, uid).doing(&doing)?;
        // The user's other processes must not borrow our descriptors through ptrace or /proc.
        nix::sys::prctl::set_dumpable(false).doing(&doing)?;
        let (uids, gids) = (unistd::getresuid().doing(&doing)?, unistd::getresgid().doing(&doing)?);
        let switched = [uids.real, uids.effective, uids.saved] == [uid; 3]
            && [gids.real, gids.effective, gids.saved] == [real_gid, gid, gid];
        if !switched || (!uid.is_root() && unistd::setuid(Uid::from_raw(0)).is_ok()) {
            return Err(Problem::new(format!("cannot {doing}: root's rights remained")));
        }
        Ok(Unprivileged(()))
    }
}
