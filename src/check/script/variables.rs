//! What is known of a shell's variables at one point of a script.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::check::text::{UNKNOWN, among};

/// A longer value counts as unknown, so that a script cannot double one until memory runs out.
pub const MAX_VALUE_BYTES: usize = 64 << 10;

/// The name under which `$1`, `$2` and so on are kept.
pub const ARGUMENTS: &str = "@";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variable {
    /// One word, or an array's. `None` once it is unset.
    pub words: Option<Rc<[String]>>,
    pub exported: bool,
    /// Where the script set it.
    pub line: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// Shared between the copies that branches make.
    inherited: Rc<BTreeMap<String, Variable>>,
    own: BTreeMap<String, Variable>,
    /// Whether a name that is not here is unset, rather than unknown.
    complete: bool,
}

impl Variable {
    fn of(value: &str) -> Self {
        Self { words: Some([value.into()].into()), ..Self::default() }
    }
}

impl Variables {
    pub fn inherit<'a>(
        environment: impl Iterator<Item = (&'a str, &'a str)>,
        complete: bool,
    ) -> Self {
        let exported = |(name, value): (&str, &str)| {
            (name.into(), Variable { exported: true, ..Variable::of(value) })
        };
        Self {
            inherited: Rc::new(environment.map(exported).collect()),
            own: BTreeMap::new(),
            complete,
        }
    }

    pub fn variable(&self, name: &str) -> Variable {
        let set_by_slurm = name.starts_with("SLURM");
        match self.own.get(name).or(self.inherited.get(name)) {
            Some(variable) => variable.clone(),
            None if self.complete && !set_by_slurm => Variable::default(),
            None => Variable::of(UNKNOWN),
        }
    }

    /// `$name`. A name that seems unset may come from a profile or a prolog, so it is unknown.
    pub fn value(&self, name: &str) -> String {
        self.variable(name).words.and_then(|words| words.first().cloned()).unwrap_or(UNKNOWN.into())
    }

    /// The value that a program started here finds, if it is known to find one.
    pub fn exported(&self, name: &str) -> Option<String> {
        let variable = self.variable(name);
        variable.words.filter(|_| variable.exported)?.first().cloned()
    }

    pub fn set(&mut self, name: &str, mut words: Vec<String>, line: Option<usize>) {
        if words.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_VALUE_BYTES {
            words = vec![UNKNOWN.into()];
        }
        self.put(name, Variable { words: Some(words.into()), line, ..self.variable(name) });
    }

    pub fn put(&mut self, name: &str, variable: Variable) {
        self.own.insert(name.into(), variable);
    }

    pub fn export(&mut self, name: &str) {
        self.put(name, Variable { exported: true, ..self.variable(name) });
    }

    pub fn forget(&mut self, name: &str) {
        self.set(name, vec![UNKNOWN.into()], None);
    }

    /// After code that we have not read, which leaves only the job's own variables alone.
    pub fn forget_all(&mut self) {
        self.keep(|name, _| among(name, "HOME USER PWD SSTAGE_DIR") || name.starts_with("SLURM"));
    }

    /// What a shell started from here begins with.
    pub fn for_child(&self) -> Self {
        let mut child = self.clone();
        child.keep(|_, variable| variable.exported);
        child
    }

    fn keep(&mut self, wanted: impl Fn(&str, &Variable) -> bool) {
        let mut all = (*self.inherited).clone();
        all.append(&mut self.own);
        all.retain(|name, variable| wanted(name, variable));
        *self = Self { inherited: Rc::new(all), own: BTreeMap::new(), complete: false };
    }

    /// Keeps what holds whichever of two branches ran.
    pub fn merge(&mut self, other: &Self) {
        if !Rc::ptr_eq(&self.inherited, &other.inherited) {
            self.keep(|name, variable| variable.words == other.variable(name).words);
        }
        let names: Vec<String> = self.own.keys().chain(other.own.keys()).cloned().collect();
        for name in names {
            let (ours, theirs) = (self.variable(&name), other.variable(&name));
            if ours.words != theirs.words {
                self.put(
                    &name,
                    Variable {
                        exported: ours.exported || theirs.exported,
                        ..Variable::of(UNKNOWN)
                    },
                );
            }
        }
    }
}
