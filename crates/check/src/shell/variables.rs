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

/// A branch of a script changes these in place and is then undone, so it costs only what it changes.
#[derive(Clone, Debug, Default)]
pub struct ShellVariables {
    environment: HashMap<String, Variable>,
    own: HashMap<Rc<str>, Entry>,
    /// Each change, with what it replaced. Its length serves as the time.
    history: Vec<(Rc<str>, Option<Entry>)>,
    doubts: Doubts,
}

#[derive(Clone, Debug)]
struct Entry {
    variable: Variable,
    time: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Doubts {
    /// Whether a name that is not here is unset, rather than unknown.
    complete: bool,
    /// When code last ran that we have not read.
    forgotten_at: Option<usize>,
    /// When this shell was started by another, of which it has only what was exported.
    started_at: usize,
    /// A module or a tool's setup has run. It leaves the job's settings alone, but may add names.
    has_loaded_tools: bool,
}

/// A point to go back to.
#[derive(Clone, Copy)]
pub struct Mark {
    time: usize,
    doubts: Doubts,
}

/// What a branch did to the variables.
#[derive(Default)]
pub struct Changes {
    variables: BTreeMap<Rc<str>, Variable>,
    has_forgotten: bool,
    has_loaded_tools: bool,
}

impl Variable {
    fn of(value: &str) -> Self {
        Self { words: Some([value.into()].into()), ..Self::default() }
    }

    fn first(&self) -> Option<&Word> {
        self.words.as_ref()?.first()
    }

    /// What is known of a variable that is one of these two.
    fn or(self, other: Self) -> Self {
        let exported = self.exported || other.exported;
        let words = match (&self.words, &other.words) {
            (ours, theirs) if ours == theirs => return Self { exported, ..self },
            (Some(ours), Some(theirs)) => common_to(ours, theirs),
            _ => vec![Word::unknown()],
        };
        Self { words: Some(words.into()), exported, line: None }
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
            environment: environment.map(exported).collect(),
            doubts: Doubts { complete, ..Doubts::default() },
            ..Self::default()
        }
    }

    fn find(&self, name: &str) -> Option<&Variable> {
        let Doubts { forgotten_at, started_at, .. } = self.doubts;
        let (variable, time) = match self.own.get(name) {
            Some(Entry { variable, time }) => (variable, Some(*time)),
            None => (self.environment.get(name)?, None),
        };
        let is_current = time >= forgotten_at || is_jobs_own(name);
        (is_current && (variable.exported || time >= Some(started_at))).then_some(variable)
    }

    pub fn variable(&self, name: &str) -> Variable {
        match self.find(name) {
            Some(variable) => variable.clone(),
            None if self.doubts.complete && !name.starts_with("SLURM") => Variable::default(),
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
        self.find(name).filter(|variable| variable.exported && variable.line.is_some())?.first()
    }

    pub fn set(&mut self, name: &str, mut words: Vec<Word>, line: Option<usize>) {
        if words.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_VALUE_BYTES {
            words = vec![Word::unknown()];
        }
        let exported = self.is_exported(name);
        self.put(name, Variable { words: Some(words.into()), exported, line });
    }

    pub fn put(&mut self, name: &str, variable: Variable) {
        let name = Rc::<str>::from(name);
        let old = self.own.insert(name.clone(), Entry { variable, time: self.history.len() });
        self.history.push((name, old));
    }

    pub fn export(&mut self, name: &str) {
        self.put(name, Variable { exported: true, ..self.variable(name) });
    }

    pub fn forget(&mut self, name: &str) {
        self.set(name, vec![Word::unknown()], None);
    }

    /// After code that we have not read.
    pub fn forget_all(&mut self) {
        self.doubts.complete = false;
        self.doubts.forgotten_at = Some(self.history.len());
    }

    pub fn load_tools(&mut self) {
        self.doubts.has_loaded_tools = true;
    }

    pub fn has_loaded_tools(&self) -> bool {
        self.doubts.has_loaded_tools
    }

    /// Leaves what a shell started from here begins with.
    pub fn start_child(&mut self) {
        self.doubts.complete = false;
        self.doubts.started_at = self.history.len();
    }

    pub fn mark(&self) -> Mark {
        Mark { time: self.history.len(), doubts: self.doubts }
    }

    pub fn undo(&mut self, mark: Mark) {
        for (name, old) in self.history.drain(mark.time..).rev() {
            match old {
                Some(entry) => self.own.insert(name, entry),
                None => self.own.remove(&name),
            };
        }
        self.doubts = mark.doubts;
    }

    /// Undoes what happened since `mark`, and returns that.
    pub fn take_back(&mut self, mark: Mark) -> Changes {
        let names = self.history[mark.time..].iter().map(|(name, _)| name);
        let changes = Changes {
            variables: names.map(|name| (name.clone(), self.variable(name))).collect(),
            has_forgotten: self.doubts.forgotten_at != mark.doubts.forgotten_at,
            has_loaded_tools: self.doubts.has_loaded_tools,
        };
        self.undo(mark);
        changes
    }

    /// Keeps what holds whichever of two branches ran.
    pub fn apply_either(&mut self, one: &Changes, other: &Changes) {
        let after = |changes: &Changes, name: &str| match changes.variables.get(name) {
            Some(variable) => variable.clone(),
            None if changes.has_forgotten && !is_jobs_own(name) => Variable::of(Word::UNKNOWN),
            None => self.variable(name),
        };
        let others = other.variables.keys().filter(|name| !one.variables.contains_key(*name));
        let names = one.variables.keys().chain(others);
        let merged: Vec<_> =
            names.map(|name| (name, after(one, name).or(after(other, name)))).collect();
        if one.has_forgotten || other.has_forgotten {
            self.forget_all();
        }
        self.doubts.has_loaded_tools |= one.has_loaded_tools || other.has_loaded_tools;
        merged.into_iter().for_each(|(name, variable)| self.put(name, variable));
    }
}

/// Branches add to lists of mounts and of options. What both lists start and end with is still known.
fn common_to(one: &[Word], other: &[Word]) -> Vec<Word> {
    let ([one], [other]) = (one, other) else { return common_ends(one, other, Word::unknown()) };
    let separator = if one.contains(' ') || other.contains(' ') { " " } else { "," };
    let [one, other] = [one, other].map(|list| list.split(separator).collect::<Vec<_>>());
    vec![common_ends(&one, &other, Word::UNKNOWN.as_str()).join(separator).into()]
}

/// What both start with, `gap`, and what both end with.
fn common_ends<T: Clone + PartialEq>(one: &[T], other: &[T], gap: T) -> Vec<T> {
    let is_same = |(a, b): &(&T, &T)| a == b;
    let start = one.iter().zip(other).take_while(is_same).count();
    let end =
        one[start..].iter().rev().zip(other[start..].iter().rev()).take_while(is_same).count();
    let mut items = [&one[..start], std::slice::from_ref(&gap), &one[one.len() - end..]].concat();
    items.dedup_by(|a, b| *a == gap && *b == gap);
    items
}

/// Whether even code that we have not read leaves this variable alone.
fn is_jobs_own(name: &str) -> bool {
    name.starts_with("SLURM") || among(name, "HOME USER PWD SSTAGE_DIR")
}
