//! Where a path really leads, through links and a container's mounts.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::mount_list::Bind;
use super::site::{Site, Storage};
use super::text::may_overlap;
use sstage_site::request::Pattern;
use sstage_site::submission::Word;

use sstage_site::container::mounts::MountEntry;

#[derive(Debug)]
pub struct Container {
    pub binds: Vec<Bind>,
    /// Its `--container-mounts`, as written.
    pub list: Option<Word>,
    pub may_have_home: bool,
}

/// The files that a command sees.
#[derive(Clone, Debug)]
pub enum MountView {
    Host,
    Container(Rc<Container>),
    Unknown,
}

#[derive(Clone, Debug)]
pub enum ResolvedPath {
    Host(HostPath),
    /// In a container, under none of its mounts.
    Unmounted(PathBuf, Rc<Container>),
    Unknown,
}

/// A real path on the host.
#[derive(Clone, Debug)]
pub struct HostPath {
    pub path: PathBuf,
    pub storage: Storage,
    pub is_in_container: bool,
    /// The container's mount that leads here, if it has `:ro`.
    pub read_only_bind: Option<MountEntry>,
    pub is_sure: bool,
}

impl MountView {
    /// `path` starts with `/` unless its start is unknown.
    pub fn locate(&self, path: &Word, site: &Site) -> ResolvedPath {
        let may_climb = path.split_at_unknown().is_some_and(|(_, rest)| rest.contains("/.."));
        match self {
            _ if !path.starts_with('/') || may_climb => ResolvedPath::Unknown,
            Self::Host => on_host(site.links.real_path(path.as_ref()), site)
                .map_or(ResolvedPath::Unknown, ResolvedPath::Host),
            Self::Container(container) => {
                in_container(container, path.as_ref(), site).unwrap_or(ResolvedPath::Unknown)
            }
            Self::Unknown => ResolvedPath::Unknown,
        }
    }
}

fn in_container(container: &Rc<Container>, path: &Path, site: &Site) -> Option<ResolvedPath> {
    let binds = &container.binds;
    // Mounts are made in order, so a later one covers an earlier.
    let serving = |path: &Path| binds.iter().rfind(|bind| bind.holds(path));
    let path = site.links.follow(path, |path| serving(path)?.on_host(path).map(Into::into));
    let may_serve = |bind: &&Bind| bind.holds(&path) || may_overlap(&bind.entry.target, &path);
    let Some(bind) = binds.iter().rfind(may_serve) else {
        return Some(ResolvedPath::Unmounted(path, container.clone()));
    };
    if !Word::lossy(&bind.entry.target).is_known() {
        return None;
    }
    let mut host = on_host(bind.on_host(&path)?, site)?;
    host.is_in_container = true;
    // `ro` does not reach the mounts beneath its source.
    let is_covered = bind.source.as_ref()?.starts_with(&host.storage.mount_point);
    host.read_only_bind = (bind.entry.is_read_only() && is_covered).then(|| bind.entry.clone());
    let is_deeper = |other: &Bind| other.holds(&path) && !other.holds(&bind.entry.target);
    host.is_sure &= !binds.iter().any(is_deeper);
    Some(ResolvedPath::Host(host))
}

fn on_host(path: PathBuf, site: &Site) -> Option<HostPath> {
    let is_in = |dir: &str| path.starts_with(dir);
    if is_in("/dev") && !is_in("/dev/shm") || is_in("/proc") || is_in("/sys") {
        return None;
    }
    let text = Word::lossy(&path);
    let known_start = known_start(&text);
    if known_start.is_some_and(|start| site.has_boundary_after(start)) {
        return None;
    }
    Some(HostPath {
        storage: site.storage(&path),
        is_in_container: false,
        read_only_bind: None,
        is_sure: known_start.is_none(),
        path,
    })
}

/// The text before the first part that could turn out to be a link or a mount point.
/// A name with the job's id is new, and the last name is a file, so neither can.
fn known_start(path: &Word) -> Option<&str> {
    let field =
        Pattern::new(path).first_percent_except(b"jJA").filter(|at| path[*at..].contains('/'));
    let unknown = path.split_at_unknown().map(|(known, _)| known.len());
    field.into_iter().chain(unknown).min().map(|at| &path[..at])
}
