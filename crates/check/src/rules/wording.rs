//! Parts of messages that several rules share.

use std::path::Path;

use super::scope::Scope;
use super::staged::read_only_copy;
use crate::resolve::HostPath;
use crate::text::last_name;
use crate::uses::{PathOrigin, PathUse};
use sstage_base::message::shown;

/// Completes "writes to ...".
pub fn why_read_only(scope: &Scope, host: &HostPath) -> Option<String> {
    let storage = &host.storage;
    if storage.is_closed_dataset() {
        Some(format!("the read-only dataset volume {}", shown(&storage.root)))
    } else if storage.is_read_only {
        Some(format!("the read-only mount {}", shown(&storage.mount_point)))
    } else if let Some((entry, flag)) = read_only_copy(scope, &host.path) {
        Some(format!(
            "the copy of {}, which `{flag}` makes read-only",
            shown(entry.source.as_path())
        ))
    } else {
        let entry = host.read_only_bind.as_ref()?;
        Some(format!("the container's read-only mount {}", shown(&entry.written)))
    }
}

/// The flag as the user gave it, and the real path if that is another.
pub fn described(scope: &Scope, used: &PathUse, host: &HostPath) -> String {
    let real = Some(&host.path).filter(|real| *real != Path::new(&used.path));
    let real = real.map(|real| format!(" (really {})", shown(real))).unwrap_or_default();
    if used.origin == PathOrigin::Output && !scope.launch.options.has("output") {
        return format!("with no --output, the log {}{real}", used.path);
    }
    format!("{used}{real}")
}

pub fn write_elsewhere(scope: &Scope, used: &PathUse, is_in_container: bool) -> String {
    let dir = scope.site.writable_dir();
    // A guessed path must never be offered for deleting.
    if used.origin.removes_files() {
        return format!(
            "nothing there can be moved or deleted; keep the job's own files on a writable volume, such as {}",
            shown(&dir)
        );
    }
    let path = dir.join(last_name(&used.path));
    let mount = is_in_container.then(|| format!(", with {} among the mounts", shown(&dir)));
    format!(
        "use a shared, writable volume, such as {}{}",
        used.origin.with_path(&path),
        mount.unwrap_or_default()
    )
}
