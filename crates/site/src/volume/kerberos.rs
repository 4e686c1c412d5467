//! NFS with Kerberos, which denies all access to a user who has no ticket on the node.

use std::path::Path;

use super::mount_table::MountTable;
use sstage_base::message::{Problem, shown};

/// Names the likely cause, if `problem` is a denial and one of `paths` lies on such a mount.
pub fn blame_kerberos<'a>(problem: Problem, paths: impl IntoIterator<Item = &'a Path>) -> Problem {
    let Some(mounts) = problem.is_denial().then(MountTable::read).and_then(Result::ok) else {
        return problem;
    };
    let mut holders =
        paths.into_iter().filter_map(|path| mounts.holding(&mounts.resolve_local_links(path)));
    let Some(mount) = holders.find(|mount| mount.needs_kerberos) else { return problem };
    let cause =
        format!("{} ({} needs a Kerberos ticket on this node)", problem.cause, shown(&mount.point));
    problem.reworded(cause).hint(
        "if you may use that path, your ticket is missing or has expired: run kinit, and ask the admins how tickets reach the nodes",
    )
}
