//! Writes that fail on a writable volume: for a directory's permissions, or for what is in the way.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags as May, getuid};

use super::made::may_be_made;
use super::scope::{Scope, only_warn_if_waiting};
use super::violation::Violation;
use super::wording::{described, why_read_only, write_elsewhere};
use crate::files::denies;
use crate::resolve::HostPath;
use crate::site::{Presence, StorageClass};
use crate::text::pasted;
use crate::uses::{PathOrigin, PathUse, Purpose, WRITES};
use sstage_base::message::{Problem, shown};
use sstage_site::request::{Pattern, names_a_directory};
use sstage_site::submission::Word;
use sstage_site::volume::blame_kerberos;

pub fn unwritable(scope: &Scope) -> Vec<Violation> {
    let judge = |(used, host): (&PathUse, &HostPath)| {
        let is_other_rules =
            host.storage.class == StorageClass::NodeLocal || why_read_only(scope, host).is_some();
        if is_other_rules || used.origin.removes_files() {
            return None;
        }
        let found = log_is_directory(scope, used, host).or_else(|| denied(scope, used, host))?;
        let is_certain = used.is_sure && host.is_sure && host.storage.is_shared();
        (!may_be_made(scope, &host.path)).then(|| found.refusing_if(is_certain))
    };
    scope.launch.host_paths(&WRITES).filter_map(judge).collect()
}

fn log_is_directory(scope: &Scope, used: &PathUse, host: &HostPath) -> Option<Violation> {
    let option = match used.origin {
        PathOrigin::Output => "output",
        PathOrigin::Error => "error",
        _ => return None,
    };
    let written = scope.launch.options.get(option)?;
    (names_a_directory(written.as_ref()) || host.path.is_dir()).then(|| {
        let cause = format!("--{option}={written} names a directory, and a log is a file");
        let file = Path::new(written).join("%j.out");
        Violation::new(cause, format!("write {}", used.origin.with_path(&file)))
    })
}

fn denied(scope: &Scope, used: &PathUse, host: &HostPath) -> Option<Violation> {
    let obstacle = place_to_write(scope, used, host)?;
    let about = obstacle.metadata().ok()?;
    let what = described(scope, used, host);
    let place = if host.storage.is_shared() { "" } else { " on this machine" };
    let (name, elsewhere) = (shown(obstacle), write_elsewhere(scope, used, host.is_in_container));
    if obstacle != host.path && !about.is_dir() {
        let cause = format!("{what} cannot be made, as {name} is a file{place}");
        // A job may well delete the file before its results are copied.
        let found = Violation::new(cause, "move that file away, or give another path".into());
        return Some(only_warn_if_waiting(scope, found.refusing_if(used.purpose == Purpose::Log)));
    }
    if !denies(obstacle, May::W_OK | May::X_OK, May::W_OK) {
        return None;
    }
    let is_own = about.uid() == getuid().as_raw();
    let hint = match is_own {
        true if about.is_dir() => format!("run: chmod u+wx {}", pasted(obstacle)),
        true => format!("run: chmod u+w {}", pasted(obstacle)),
        false => elsewhere,
    };
    // The group's bits are also an ACL's mask. Without them, no group that the job gains can help.
    let needed = if about.is_dir() { 0o3 } else { 0o2 };
    let classes: &[u32] = if is_own { &[6] } else { &[3, 0] };
    let is_closed = classes.iter().all(|shift| about.mode() >> shift & needed != needed);
    // A log is opened before the job can change a mode, and what is there may be open further down.
    let may_change = used.purpose != Purpose::Log && (is_own || obstacle == host.path);
    // Nodes may differ in whether they squash root.
    let is_certain =
        is_closed && !may_change && !getuid().is_root() && !may_be_there(host, obstacle);
    let problem =
        Problem::new(format!("{what} needs to write to {name}, which you may not{place}"));
    let found =
        Violation::from(blame_kerberos(problem.hint(hint).errno(Errno::EACCES), [obstacle]));
    Some(only_warn_if_waiting(scope, found.refusing_if(is_certain)))
}

/// The last part of the path that is there, if the nodes will see the same and must write to it.
fn place_to_write<'a>(scope: &Scope, used: &PathUse, host: &'a HostPath) -> Option<&'a Path> {
    let path = &*host.path;
    let place = match scope.site.presence(path) {
        Presence::Unknown => return None,
        Presence::There if used.purpose == Purpose::MakeDir => return None,
        // The mount point of a volume that is not mounted here says nothing of the volume.
        Presence::There if path.is_dir() => scope.site.has_content(path).then_some(path)?,
        // Stage-out renames a new file over the old one.
        Presence::There if matches!(used.origin, PathOrigin::StageOut(_)) => path.parent()?,
        _ => path.ancestors().find(|above| above.exists())?,
    };
    let mut missing = path.strip_prefix(place).ok()?.iter();
    let (first, is_last) = (missing.next(), missing.next().is_none());
    // A name such as `%N` or `$NAME` may turn out to be a directory that is there, and open.
    let may_be_open = first.is_some_and(|name| !Word::lossy(name).is_known())
        || may_be_there(host, place) && !(is_last && used.purpose == Purpose::Log);
    // On its own disk, this machine may simply lack what the nodes have.
    let is_comparable = host.storage.is_shared() || is_last && place.parent().is_some();
    (!may_be_open && is_comparable).then_some(place)
}

/// Whether the name after `place` has a pattern, and none for the job's id that would make it new.
fn may_be_there(host: &HostPath, place: &Path) -> bool {
    let name = host.path.strip_prefix(place).ok().and_then(|rest| rest.iter().next());
    name.map(Pattern::new)
        .is_some_and(|name| name.first_percent_except(b"").is_some() && !name.uses(b"jJA"))
}
