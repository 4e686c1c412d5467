//! Keeps answers about paths, since a script names the same ones many times.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

pub struct PathCache<T>(RefCell<HashMap<OsString, T>>);

impl<T> Default for PathCache<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T: Clone> PathCache<T> {
    pub fn or_else(&self, path: &Path, ask: impl FnOnce() -> T) -> T {
        let known = self.0.borrow().get(path.as_os_str()).cloned();
        known.unwrap_or_else(|| {
            let answer = ask();
            self.0.borrow_mut().insert(path.into(), answer.clone());
            answer
        })
    }
}
