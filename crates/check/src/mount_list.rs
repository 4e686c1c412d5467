//! The value of `--container-mounts`, with each source resolved on the host.

use std::path::{Path, PathBuf};

use super::site::Site;
use super::text::absolute;
use sstage_base::message::Problem;
use sstage_site::container::mounts::MountEntry;
use sstage_site::submission::Word;

/// An entry of `--container-mounts`.
#[derive(Clone, Debug)]
pub struct Bind {
    pub entry: MountEntry,
    /// The real path of its source, if it has one whose start is known.
    pub source: Option<PathBuf>,
}

/// The value of `--container-mounts`.
#[derive(Clone, Debug, Default)]
pub struct MountList {
    pub binds: Vec<Bind>,
    pub faults: Vec<Problem>,
    /// An unknown part may stand for any number of other entries.
    pub is_open: bool,
}

impl MountList {
    pub fn read(list: &Word, dir: &Word, site: &Site) -> Self {
        let mut mounts = Self::default();
        for text in list.split(',').map(Word::from) {
            // A field whose start is unknown is taken to be an absolute path.
            let fields = text.split(':').map(|field| {
                if Word::from(field).starts_unknown() { format!("/{field}") } else { field.into() }
            });
            match MountEntry::parse(fields.collect::<Vec<_>>().join(":").as_bytes()) {
                Ok(entry) if entry.flags.iter().all(|flag| Word::lossy(flag).is_known()) => {
                    let source = entry.path().map(|path| absolute(dir, &Word::lossy(path)));
                    let source = source.filter(|path| {
                        path.starts_with('/')
                            && !text.starts_unknown()
                            && !path.contains(['$', '`', '"'])
                    });
                    mounts.binds.push(Bind {
                        source: source.map(|path| site.links.real_path(path.as_ref())),
                        entry: MountEntry { written: text.as_str().into(), ..entry },
                    });
                }
                Err(fault) if text.is_known() => mounts.faults.push(fault),
                _ => mounts.is_open = true,
            }
        }
        mounts
    }
}

impl Bind {
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let (source, rest) = (self.source.as_ref()?, path.strip_prefix(&self.entry.target).ok()?);
        Some(if rest.as_os_str().is_empty() { source.clone() } else { source.join(rest) })
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.entry.target)
    }
}
