//! The pointers, links and pins of a whole tree, which may name saves in any of its runs.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use super::layouts::project_of;
use super::pointer::PointerRole;
use super::run::{Pointer, RunDir, Save};

/// The values of each map are the pointer or pin files that make the reference.
#[derive(Debug, Default)]
pub struct References {
    targets: BTreeMap<PathBuf, Vec<PathBuf>>,
    names: HashMap<PathBuf, HashMap<OsString, PathBuf>>,
    pins: BTreeMap<PathBuf, PathBuf>,
    /// Directories with a pointer that could not be read, and what is wrong with it.
    faults: HashMap<PathBuf, String>,
}

impl References {
    pub fn add(&mut self, pointer: &Pointer) {
        if pointer.role == PointerRole::Listed {
            return;
        }
        match &pointer.resolved {
            Some(target) => {
                self.targets.entry(target.clone()).or_default().push(pointer.file.clone());
                // The unresolved path counts too, as it may pass through a link inside a save.
                let way = pointer.scope.join(&pointer.text);
                self.targets.entry(way).or_default().push(pointer.file.clone());
            }
            None => {
                let names = self.names.entry(pointer.scope.clone()).or_default();
                names.extend(pointer.text.iter().map(|part| (part.into(), pointer.file.clone())));
            }
        }
    }

    pub fn fault(&mut self, directory: &Path, why: String) {
        self.faults.insert(directory.into(), why);
    }

    pub fn fault_beside(&self, run: &RunDir) -> Option<String> {
        surroundings(&run.path).find_map(|directory| self.faults.get(directory)).cloned()
    }

    /// Keeps `path`, all that is beneath it, and any save that holds it.
    pub fn pin(&mut self, path: PathBuf, pin_file: &Path) {
        self.pins.insert(path, pin_file.into());
    }

    pub fn pin_on(&self, path: &Path) -> Option<&Path> {
        let above = path.ancestors().find_map(|ancestor| self.pins.get(ancestor));
        above.or_else(|| beneath(&self.pins, path).next()).map(PathBuf::as_path)
    }

    /// A pointer that leads to `path` or into it, from outside it.
    pub fn pointer_into(&self, path: &Path) -> Option<&Path> {
        let files = beneath(&self.targets, path).flatten();
        files.map(PathBuf::as_path).find(|file| !file.starts_with(path))
    }

    pub fn pointer_to(&self, run: &RunDir, save: &Save) -> Option<&Path> {
        let by_name = |name: &OsStr| {
            run.path
                .ancestors()
                .find_map(|scope| self.names.get(scope)?.get(name).map(PathBuf::as_path))
        };
        // `exp/best.txt` may hold only the step of a save in `exp/checkpoints`.
        let by_number = || {
            let number = OsString::from(save.number.1.to_string());
            let within =
                surroundings(&run.path).find_map(|scope| self.names.get(scope)?.get(&number));
            within.map(PathBuf::as_path)
        };
        save.names()
            .find_map(|name| self.pointer_into(&run.path.join(name)).or_else(|| by_name(name)))
            .or_else(by_number)
    }

    /// A pointer outside `run` that names it or a save in it.
    pub fn pointer_from_outside(&self, run: &RunDir) -> Option<&Path> {
        let names = run.saves.iter().flat_map(Save::names);
        let scopes = || run.path.ancestors().skip(1).filter_map(|scope| self.names.get(scope));
        let mut by_name = names.flat_map(|name| scopes().filter_map(move |names| names.get(name)));
        self.pointer_into(&run.path).or_else(|| by_name.next().map(PathBuf::as_path))
    }
}

/// The directories whose pointers stand beside `path`: its parent, and so on up to its project.
pub fn surroundings(path: &Path) -> impl Iterator<Item = &Path> {
    let levels = path.iter().count() - project_of(path).iter().count();
    path.ancestors().skip(1).take(levels.max(1))
}

/// The values at `path` and beneath it.
pub fn beneath<'a, T>(map: &'a BTreeMap<PathBuf, T>, path: &Path) -> impl Iterator<Item = &'a T> {
    let later = map.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
    later.take_while(move |(key, _)| key.starts_with(path)).map(|(_, value)| value)
}
