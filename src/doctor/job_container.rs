//! Slurm's private directories for jobs, which can take the scratch root or hide it.

use std::path::{Path, PathBuf};

use super::job_container_conf::{self, Settings};
use super::slurm::Slurm;
use super::{Finding, Site};
use sstage_base::message::{Result, shown};
use sstage_site::volume::MountTable;

const CHECK: &str = "job-container";

pub fn check(site: &Site, slurm: &Slurm) -> Option<Finding> {
    let plugin = slurm.value("NamespaceType").or(slurm.value("JobContainerType"))?;
    if plugin.ends_with("linux") {
        let root = shown(&site.config.scratch.root);
        return Some(Finding::warning(
            CHECK,
            format!("{plugin} is in use, and sstage does not read its namespace.yaml"),
            format!("see that {root} is not its base_path, nor in one of its private directories"),
        ));
    }
    plugin.ends_with("tmpfs").then(|| {
        check_tmpfs(site, slurm).unwrap_or_else(|problem| Finding::of_problem(CHECK, problem))
    })
}

fn check_tmpfs(site: &Site, slurm: &Slurm) -> Result<Finding> {
    let (root, file) = (&site.config.scratch.root, slurm.conf_file("job_container.conf"));
    let (lines, mounts) = (job_container_conf::read(&file)?, MountTable::read()?);
    let mut faults = Vec::new();
    for node in &slurm.nodes {
        let is_listed = |list: &str| Ok(sstage_slurm::host_list::expand(list)?.contains(node));
        let settings = Settings::of_node(&lines, node, &slurm.host, is_listed)?;
        faults.extend(settings.and_then(|settings| fault(root, &settings, &file, &mounts)));
    }
    let ok = || Finding::ok(CHECK, format!("{} leaves {} alone", shown(&file), shown(root)));
    Ok(faults.into_iter().next().unwrap_or_else(ok))
}

fn fault(root: &Path, settings: &Settings, file: &Path, mounts: &MountTable) -> Option<Finding> {
    let real = |path: &Path| mounts.resolve_local_links(path);
    let (real_root, base) = (real(root), real(&settings.base_path));
    let (name, base_name, file) = (shown(root), shown(&settings.base_path), shown(file));
    let is_above_root = |dir: &&PathBuf| root.starts_with(dir) || real_root.starts_with(real(dir));
    if let Some(dir) = settings.dirs.iter().find(is_above_root) {
        let dir = shown(dir);
        return Some(Finding::fault(
            CHECK,
            format!("the scratch root {name} is in {dir}, which job_container hides from jobs"),
            format!(
                "set scratch.root to a directory outside it, or give Dirs= without {dir} in {file}"
            ),
        ));
    }
    // Both name a job's directory by its id, and delete those of jobs that have ended.
    let is_job_id = |dir: &PathBuf| {
        dir.file_name().is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
    };
    let is_mount = |dir: &PathBuf| mounts.visible().any(|mount| mount.point == *dir);
    let (in_base, in_root) = (first_below(&base, &real_root), first_below(&real_root, &base));
    let cause = if real_root == base {
        "is job_container's BasePath, where Slurm cannot make a job's directory once sstage has"
            .into()
    } else if in_base.as_ref().is_some_and(is_job_id) {
        format!("is in a numbered directory of the BasePath {base_name}, which slurmd deletes")
    } else if settings.shared && in_base.as_ref().is_some_and(is_mount) {
        format!("is on a mount in the BasePath {base_name}, which Shared=true unmounts for jobs")
    } else if in_root.is_some_and(|dir| is_job_id(&dir) || dir.ends_with(".sstage")) {
        format!("holds the BasePath {base_name} under a name that sstage uses")
    } else {
        return None;
    };
    Some(Finding::fault(
        CHECK,
        format!("the scratch root {name} {cause}"),
        format!(
            "set BasePath={name}/containers and AutoBasePath=true in {file}, and restart slurmd"
        ),
    ))
}

/// The entry of `top` through which `path` is reached.
fn first_below(top: &Path, path: &Path) -> Option<PathBuf> {
    Some(top.join(path.strip_prefix(top).ok()?.iter().next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_may_lie_inside_the_other_unless_it_would_be_deleted_or_unmounted() {
        let mounts = MountTable::parse(
            b"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 8:2 / /local/nvme rw - xfs /dev/b rw\n",
        );
        let is_fault = |root: &str, base: &str, shared| {
            let settings = Settings { base_path: base.into(), dirs: Vec::new(), shared };
            fault(root.as_ref(), &settings, "conf".as_ref(), &mounts).is_some()
        };
        assert!(!is_fault("/local/jobs", "/local", true));
        assert!(!is_fault("/local/nvme/jobs", "/local", false));
        assert!(!is_fault("/local", "/local/containers", true));
        assert!(is_fault("/local/nvme/jobs", "/local", true));
        assert!(is_fault("/local/0/jobs", "/local", false));
        assert!(is_fault("/local", "/local/1", false));
        assert!(is_fault("/local", "/local/.sstage/trash", false));
    }
}
