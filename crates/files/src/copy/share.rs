//! Divides a source among nodes, evenly by bytes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::xxh3_64;

use super::archive::whole_name;
use super::{BLOCK, FileStat, Source, size};
use crate::walk::{FileKind, lock};

/// What one node gets: some matches of a glob, or some files and links of a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    is_of_matches: bool,
    is_of_archives: bool,
    /// The hashes of their names, sorted. Names with one hash stay together, so none is lost.
    names: Arc<[u64]>,
}

impl Share {
    pub(super) fn is_of_files(&self) -> bool {
        !self.is_of_matches
    }

    pub(super) fn has_match(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        let whole = self.is_of_archives.then(|| whole_name(name)).flatten();
        !self.is_of_matches || self.has(whole.as_deref().unwrap_or(name))
    }

    pub(super) fn has_file(&self, path: impl FnOnce() -> std::path::PathBuf) -> bool {
        self.is_of_matches || self.has(path().as_os_str())
    }

    fn has(&self, name: &OsStr) -> bool {
        self.names.binary_search(&xxh3_64(name.as_bytes())).is_ok()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.names.iter().flat_map(|name| name.to_le_bytes()).collect()
    }

    pub fn from_bytes(source: &Source, bytes: &[u8]) -> Self {
        let names = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Self { is_of_matches: source.is_of_matches(), is_of_archives: source.extract, names }
    }
}

/// It is the same on nodes whose shares fit together.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Division {
    /// How many matches or files there were to give out.
    pub parts: usize,
    pub digest: u64,
}

/// Is told of every entry of a source, in any order.
pub struct Divider<'a> {
    source: &'a Source,
    /// The hash of a name, and bytes that go with it.
    weights: Mutex<Vec<(u64, u64)>>,
}

impl<'a> Divider<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, weights: Mutex::default() }
    }

    /// `path` is as a survey gives it.
    pub fn add(&self, path: &Path, stat: &FileStat) {
        let kind = FileKind::of_mode(stat.st_mode);
        // The parts of one archive must stay together.
        let whole = path.file_name().filter(|_| self.source.extract).and_then(whole_name);
        let name = match self.source {
            Source { extract: true, .. } => whole.as_deref().or(path.file_name()),
            source if source.is_of_matches() => path.iter().next(),
            _ => Some(path.as_os_str()).filter(|_| kind != FileKind::Directory),
        };
        // Each entry weighs a block more, so that empty files are spread too.
        let weight = BLOCK + if kind == FileKind::File { size(stat) } else { 0 };
        lock(&self.weights).extend(name.map(|name| (xxh3_64(name.as_bytes()), weight)));
    }

    /// The largest goes to the node that has least, and so on.
    pub fn share(self, rank: usize, nodes: usize) -> (Share, Division) {
        let mut weights = std::mem::take(&mut *lock(&self.weights));
        weights.sort_unstable();
        weights.dedup_by(|later, first| {
            let is_repeat = later.0 == first.0;
            first.1 = first.1.saturating_add(if is_repeat { later.1 } else { 0 });
            is_repeat
        });
        weights.sort_unstable_by_key(|&(name, weight)| (Reverse(weight), name));
        let (mut loads, mut names, mut division) =
            (Loads::new(nodes), Vec::new(), Division { parts: weights.len(), digest: 0 });
        for (name, weight) in weights {
            let node = loads.add(weight);
            division.digest = division.digest.wrapping_add(name.wrapping_mul(2 * node as u64 + 1));
            names.extend((node == rank).then_some(name));
        }
        names.sort_unstable();
        let (is_of_matches, is_of_archives) = (self.source.is_of_matches(), self.source.extract);
        (Share { is_of_matches, is_of_archives, names: names.into() }, division)
    }
}

/// How much each node has been given.
pub(super) struct Loads(BinaryHeap<Reverse<(u64, usize)>>);

impl Loads {
    pub fn new(nodes: usize) -> Self {
        Self((0..nodes).map(|node| Reverse((0, node))).collect())
    }

    /// Gives `weight` to the node that has least, and returns that node.
    pub fn add(&mut self, weight: u64) -> usize {
        self.0.peek_mut().map_or(0, |mut least| {
            let Reverse((load, node)) = &mut *least;
            *load = load.saturating_add(weight);
            *node
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shares<'a>(
        files: impl Iterator<Item = &'a (String, u64)> + Clone,
        nodes: usize,
    ) -> Vec<(Share, Division)> {
        let source = Source::plain("/set");
        let share = |rank| {
            let divider = Divider::new(&source);
            for (name, bytes) in files.clone() {
                let mut stat = sstage_sys::blank_stat();
                (stat.st_mode, stat.st_size) = (libc::S_IFREG, *bytes as i64);
                divider.add(name.as_ref(), &stat);
            }
            divider.share(rank, nodes)
        };
        (0..nodes).map(share).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

        #[test]
        fn shares_are_disjoint_whole_even_and_blind_to_order(sizes in prop::collection::vec(0..1u64 << 30, 0..60), nodes in 1..9usize) {
            let files: Vec<_> = sizes.iter().enumerate().map(|(index, &size)| (format!("d/{index}"), size)).collect();
            let all = shares(files.iter(), nodes);
            prop_assert_eq!(&all, &shares(files.iter().rev(), nodes));
            let mut loads = vec![0; nodes];
            for (name, size) in &files {
                let holders: Vec<_> = (0..nodes).filter(|&rank| all[rank].0.has_file(|| name.into())).collect();
                prop_assert_eq!(holders.len(), 1);
                loads[holders[0]] += size + BLOCK;
            }
            let spread = loads.iter().max().unwrap() - loads.iter().min().unwrap();
            prop_assert!(spread <= sizes.iter().max().map_or(0, |size| size + BLOCK));
        }
    }
}
