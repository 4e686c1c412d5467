//! What is known of a shell's variables at one point of a script.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use crate::text::among;
use sstage_site::submission::Word;

/// A longer value counts as unknown, so that a script cannot double one until memory runs out.
pub const MAX_VALUE_BYTES: usize = 64 << 10;

/// The name under which `$1`, `$2` and so on are kept.
pub const ARGUMENTS: &str = "@";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variable {
    /// One word, or an array's. `None` once it is unset.
    pub words: Option<Rc<[Word]>>,
    pub exported: bool,
    /// Where the script set it.
    pub line: Option<usize>,
}

/// Each branch of a script copies this, so a copy shares the environment and every name and value.
#[derive(Clone, Debug, Default)]
pub struct ShellVariables {
    environment: Rc<HashMap<String, Variable>>,
    own: BTreeMap<Rc<str>, Variable>,
    /// Whether a name that is not here is unset, rather than unknown.
    complete: bool,
    /// Code that we have not read may have changed the environment.
    is_environment_stale: bool,
    /// A module or a tool's setup has run. It leaves the job's settings alone, but may add names.
    pub has_loaded_tools: bool,
}

impl Variable {
    fn of(value: &str) -> Self {
        Self { words: Some([value.into()].into()), ..Self::default() }
    }

    fn first(&self) -> Option<&Word> {
        self.words.as_ref()?.first()
    }
}

impl ShellVariables {
    pub fn inherit<'a>(
        environment: impl Iterator<Item = (&'a str, &'a str)>,
        complete: bool,
    ) -> Self {
        let exported = |(name, value): (&str, &str)| {
            (name.into(), Variable { exported: true, ..Variable::of(value) })
        };
        Self {
            environment: Rc::new(environment.map(exported).collect()),
            complete,
            ..Self::default()
        }
    }

    fn find(&self, name: &str) -> Option<&Variable> {
        self.own.get(name).or_else(|| {
            self.environment.get(name).filter(|_| !self.is_environment_stale || is_jobs_own(name))
        })
    }

    pub fn variable(&self, name: &str) -> Variable {
        match self.find(name) {
            Some(variable) => variable.clone(),
            None if self.complete && !name.starts_with("SLURM") => Variable::default(),
            None => Variable::of(Word::UNKNOWN),
        }
    }

    /// `$name`. A name that seems unset may come from a profile or a prolog, so it is unknown.
    pub fn value(&self, name: &str) -> &Word {
        self.find(name).and_then(Variable::first).unwrap_or(Word::UNKNOWN)
    }

    pub fn is_exported(&self, name: &str) -> bool {
        self.find(name).is_some_and(|variable| variable.exported)
    }

    /// The value that a program started here finds, if it is known to find one.
    pub fn exported(&self, name: &str) -> Option<&Word> {
        self.find(name).filter(|variable| variable.exported)?.first()
    }

    /// As [`ShellVariables::exported`], if the script set it.
    pub fn exported_by_script(&self, name: &str) -> Option<&Word> {
        self.own.get(name).filter(|variable| variable.exported && variable.line.is_some())?.first()
    }

    pub fn set(&mut self, name: &str, mut words: Vec<Word>, line: Option<usize>) {
        if words.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_VALUE_BYTES {
            words = vec![Word::unknown()];
        }
        let exported = self.is_exported(name);
        self.put(name, Variable { words: Some(words.into()), exported, line });
    }

    pub fn put(&mut self, name: &str, variable: Variable) {
        self.own.insert(name.into(), variable);
    }

    pub fn export(&mut self, name: &str) {
        self.put(name, Variable { exported: true, ..self.variable(name) });
    }

    pub fn forget(&mut self, name: &str) {
        self.set(name, vec![Word::unknown()], None);
    }

    /// After code that we have not read.
    pub fn forget_all(&mut self) {
        self.own.retain(|name, _| is_jobs_own(name));
        (self.complete, self.is_environment_stale) = (false, true);
    }

    /// What a shell started from here begins with.
    pub fn for_child(&self) -> Self {
        let mut child = Self { complete: false, ..self.clone() };
        let unknown = Variable::of(Word::UNKNOWN);
        for variable in child.own.values_mut().filter(|variable| !variable.exported) {
            *variable = unknown.clone();
        }
        child
    }

    /// Keeps what holds whichever of two branches ran.
    pub fn merge(&mut self, other: &Self) {
        for name in self.names_that_may_differ(other) {
            let (ours, theirs) = (self.variable(&name), other.variable(&name));
            let exported = ours.exported || theirs.exported;
            if ours.words != theirs.words {
                self.own.insert(name, Variable { exported, ..Variable::of(Word::UNKNOWN) });
            }
        }
        self.complete &= other.complete;
        self.has_loaded_tools |= other.has_loaded_tools;
        self.is_environment_stale |= other.is_environment_stale;
    }

    /// Both lists are sorted, so one pass over them finds these.
    fn names_that_may_differ(&self, other: &Self) -> Vec<Rc<str>> {
        let mut names = Vec::new();
        let mut theirs = other.own.iter().peekable();
        for (name, variable) in &self.own {
            while let Some((only_theirs, _)) = theirs.next_if(|(their, _)| *their < name) {
                names.push(only_theirs.clone());
            }
            let twin = theirs.next_if(|(their, _)| *their == name);
            if twin.is_none_or(|(_, twin)| twin.words != variable.words) {
                names.push(name.clone());
            }
        }
        names.extend(theirs.map(|(name, _)| name.clone()));
        names
    }
}

/// Whether even code that we have not read leaves this variable alone.
fn is_jobs_own(name: &str) -> bool {
    name.starts_with("SLURM") || among(name, "HOME USER PWD SSTAGE_DIR")
}
