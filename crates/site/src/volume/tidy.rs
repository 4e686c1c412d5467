//! Comparing tidy paths: absolute, with no `.`, no `//` and no `/` at the end.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// As `Path::strip_prefix`, but many times faster, as it need not take either path apart.
pub fn below<'a>(path: &'a Path, root: &Path) -> Option<&'a Path> {
    let root = root.as_os_str().as_bytes();
    let rest = match path.as_os_str().as_bytes().strip_prefix(root)? {
        [b'/', rest @ ..] => rest,
        rest if rest.is_empty() || root == b"/" => rest,
        _ => return None,
    };
    Some(OsStr::from_bytes(rest).as_ref())
}

pub fn is_within(path: &Path, root: &Path) -> bool {
    below(path, root).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_standard_library() {
        let paths = ["/", "/a", "/ab", "/a/b", "/a/bc", "/a/b/c", "/b/a"].map(Path::new);
        for (path, root) in paths.iter().flat_map(|path| paths.map(|root| (path, root))) {
            assert_eq!(below(path, root), path.strip_prefix(root).ok(), "{path:?} {root:?}");
        }
    }
}
