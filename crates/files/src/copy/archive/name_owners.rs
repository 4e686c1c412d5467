//! Remembers which archive wrote which name, to tell a member that an archive repeats (the later
//! one wins) from a name that two archives share (an error, as neither is the later).

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Mutex;

use crate::walk::lock;

/// Which archive, if any, has already written a name.
pub enum NameOwner {
    Nobody,
    SameArchive,
    Archive(usize),
}

#[derive(Default)]
pub struct NameOwners {
    hasher: RandomState,
    table: Mutex<Table>,
}

/// Costs eight bytes a name until a name is found taken, which is rare. Only then is it indexed.
#[derive(Default)]
struct Table {
    listed: HashMap<usize, Vec<u64>>,
    first: HashMap<u64, usize>,
    /// A later claimant of a name: another than the first, if there is one.
    later: HashMap<u64, usize>,
}

impl NameOwners {
    /// To be called before `path` is created.
    pub fn add(&self, archive: usize, path: &Path) {
        let name = self.hasher.hash_one(path.as_os_str());
        lock(&self.table).listed.entry(archive).or_default().push(name);
    }

    /// Who claimed `path` besides `archive`, which just has.
    pub fn owner(&self, archive: usize, path: &Path) -> NameOwner {
        let Table { listed, first, later } = &mut *lock(&self.table);
        for (claimant, names) in listed.drain() {
            for name in names {
                match first.get(&name) {
                    None => first.insert(name, claimant),
                    Some(first) if *first == claimant && later.contains_key(&name) => None,
                    Some(_) => later.insert(name, claimant),
                };
            }
        }
        let name = self.hasher.hash_one(path.as_os_str());
        match (first.get(&name), later.get(&name)) {
            (Some(&other), _) | (_, Some(&other)) if other != archive => NameOwner::Archive(other),
            (_, Some(_)) => NameOwner::SameArchive,
            (_, None) => NameOwner::Nobody,
        }
    }
}
