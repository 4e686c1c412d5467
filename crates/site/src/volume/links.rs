//! Follows symbolic links one name at a time, so that the caller decides what may be touched.

use std::path::{Component, Path, PathBuf};

/// The kernel's own limit for one look-up.
const MAX_LINKS: usize = 40;

/// What the caller knows about one name on the way.
pub enum LinkLookup {
    Target(PathBuf),
    NotALink,
    /// The rest of the path stays as it is written.
    Stop,
}

impl From<Option<PathBuf>> for LinkLookup {
    fn from(target: Option<PathBuf>) -> Self {
        target.map_or(Self::NotALink, Self::Target)
    }
}

/// Unlike `realpath`, it accepts a path that does not exist.
pub fn follow_links(path: &Path, mut look_up: impl FnMut(&Path) -> LinkLookup) -> PathBuf {
    let mut walked = PathBuf::with_capacity(path.as_os_str().len());
    walk(&mut walked, path, &mut { MAX_LINKS }, &mut look_up);
    walked
}

/// Returns whether it was told to stop.
fn walk(
    walked: &mut PathBuf,
    ahead: &Path,
    links_left: &mut usize,
    look_up: &mut impl FnMut(&Path) -> LinkLookup,
) -> bool {
    let mut ahead = ahead.components();
    let has_stopped = ahead.any(|component| {
        match component {
            Component::CurDir => {}
            Component::ParentDir => _ = walked.pop(),
            _ => walked.push(component),
        }
        if !matches!(component, Component::Normal(_)) || *links_left == 0 {
            return false;
        }
        match look_up(walked) {
            LinkLookup::Target(target) => {
                *links_left -= 1;
                walked.pop();
                walk(walked, &target, links_left, look_up)
            }
            LinkLookup::NotALink => false,
            LinkLookup::Stop => true,
        }
    });
    walked.extend(ahead);
    has_stopped
}
