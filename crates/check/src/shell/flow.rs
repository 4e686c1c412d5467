//! Follows a script's control flow without running any of it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use brush_parser::ast::{self, AndOr, CompoundCommand, CompoundList, Pipeline, SourceLocation};

use super::pattern;
use super::variables::{Changes, ShellVariables, Variable};
use crate::text::absolute;
use sstage_base::wildcards::has_shell_wildcards;
use sstage_site::submission::Word;

/// Counted as they are followed, so each turn of a loop and each call of a function adds to it.
pub const MAX_COMMANDS: usize = 20_000;
/// How deep functions and `eval` are followed.
const MAX_DEPTH: usize = 8;
/// A loop over more words than this is read once, with its variable unknown.
const MAX_TURNS: usize = 8;

/// One simple command, with its words expanded as far as they can be known.
#[derive(Debug)]
pub struct Command<'a> {
    pub line: usize,
    pub words: &'a [Word],
    /// The files that its output is sent to.
    pub redirects: &'a [Word],
    /// It lies in a branch that may not be taken.
    pub is_conditional: bool,
    /// Whoever changes them must undo that.
    pub variables: &'a mut ShellVariables,
}

/// What a script needs to know of the files that its job will see.
pub trait Files {
    /// The text of a file to `source`, if the nodes have the same and it is no longer than `most`.
    fn text(&self, path: &Path, most: usize) -> Option<Vec<u8>>;
    fn real_path(&self, path: &Path) -> PathBuf;
}

/// How a command ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ExitStatus {
    Known(bool),
    /// It is not a test such as `grep`, so it is taken to succeed.
    ShouldSucceed,
    Unknown,
}

impl ExitStatus {
    pub fn negated(self) -> Self {
        match self {
            Self::Known(succeeded) => Self::Known(!succeeded),
            _ => Self::Unknown,
        }
    }
}

pub(super) struct Function {
    pub body: CompoundCommand,
    pub has_other_lines: bool,
}

pub(super) struct Shell<'a> {
    pub variables: &'a mut ShellVariables,
    pub files: &'a dyn Files,
    visit: &'a mut dyn FnMut(Command),
    pub functions: HashMap<String, Rc<Function>>,
    /// What `local` hides, until the function returns.
    pub hidden: Vec<(String, Variable)>,
    /// The files that it has sent output to, which no longer hold what they do now.
    pub written: HashSet<PathBuf>,
    pub sourced_bytes: usize,
    pub line: usize,
    /// Set by `exit`, `return`, `break` and `continue`.
    pub has_exited: bool,
    /// Inside `eval` or a sourced file, whose text has line numbers of its own.
    pub has_other_lines: bool,
    pub steps: usize,
    is_conditional: bool,
    depth: usize,
}

impl<'a> Shell<'a> {
    pub fn new(
        variables: &'a mut ShellVariables,
        files: &'a dyn Files,
        visit: &'a mut dyn FnMut(Command),
    ) -> Self {
        Self {
            variables,
            files,
            visit,
            functions: HashMap::new(),
            hidden: Vec::new(),
            written: HashSet::new(),
            sourced_bytes: 0,
            line: 0,
            has_exited: false,
            has_other_lines: false,
            steps: 0,
            is_conditional: false,
            depth: 0,
        }
    }

    pub fn assign(&mut self, name: &str, words: Vec<Word>) {
        self.variables.set(name, words, Some(self.line));
    }

    pub fn absolute(&self, path: &Word) -> Word {
        absolute(self.variables.value("PWD"), path)
    }

    /// As in the shell, `..` drops the name before it, even if that is a link.
    pub fn change_dir(&mut self, dir: &Word) {
        let (written, mut dir) = (self.absolute(dir), PathBuf::new());
        for name in Path::new(&written) {
            if name == ".." && written.is_known() {
                dir.pop();
            } else {
                dir.push(name);
            }
        }
        self.assign("PWD", vec![Word::lossy(dir)]);
    }

    pub fn record(&mut self, words: &[Word], redirects: &[Word]) {
        for path in redirects {
            self.written.insert(self.absolute(path).as_str().into());
        }
        let (line, is_conditional) = (self.line, self.is_conditional);
        (self.visit)(Command { line, words, redirects, is_conditional, variables: self.variables });
    }

    pub fn program(&mut self, program: &ast::Program) {
        for list in &program.complete_commands {
            self.list(list);
        }
    }

    /// Follows a function's body, a sourced file or `eval`'s text, unless that leads too deep.
    pub fn nested(&mut self, has_other_lines: bool, follow: impl FnOnce(&mut Self)) {
        if self.depth == MAX_DEPTH {
            return self.variables.forget_all();
        }
        let before = std::mem::replace(&mut self.has_other_lines, has_other_lines);
        self.depth += 1;
        follow(self);
        self.depth -= 1;
        self.has_other_lines = before;
    }

    fn list(&mut self, list: &CompoundList) -> ExitStatus {
        let mut status = ExitStatus::Unknown;
        for ast::CompoundListItem(chain, separator) in &list.0 {
            status = match separator {
                ast::SeparatorOperator::Async => self.subshell(|shell| shell.chain(chain)),
                ast::SeparatorOperator::Sequence => self.chain(chain),
            };
        }
        status
    }

    fn chain(&mut self, chain: &ast::AndOrList) -> ExitStatus {
        let mut status = self.pipeline(&chain.first);
        for link in &chain.additional {
            status = match (link, status) {
                (AndOr::And(_), ExitStatus::Known(false))
                | (AndOr::Or(_), ExitStatus::Known(true)) => status,
                (AndOr::And(next), ExitStatus::Known(true))
                | (AndOr::Or(next), ExitStatus::Known(false)) => self.pipeline(next),
                (AndOr::And(next), ExitStatus::ShouldSucceed) => match self.pipeline(next) {
                    ExitStatus::Known(true) => status,
                    other => other,
                },
                (AndOr::And(next) | AndOr::Or(next), _) => {
                    let mut second = ExitStatus::Unknown;
                    self.maybe(|shell| second = shell.pipeline(next));
                    let decides = ExitStatus::Known(matches!(link, AndOr::Or(_)));
                    if second == decides { second } else { status }
                }
            };
        }
        status
    }

    fn pipeline(&mut self, pipeline: &Pipeline) -> ExitStatus {
        let status = match &pipeline.seq[..] {
            [only] => self.command(only),
            several => several
                .iter()
                .fold(ExitStatus::Unknown, |_, part| self.subshell(|shell| shell.command(part))),
        };
        if pipeline.bang { status.negated() } else { status }
    }

    fn command(&mut self, command: &ast::Command) -> ExitStatus {
        self.steps += 1;
        if self.has_exited || self.steps > MAX_COMMANDS {
            return ExitStatus::Unknown;
        }
        match command {
            ast::Command::Simple(simple) => self.simple(simple),
            ast::Command::Compound(compound, redirects) => {
                let redirects = redirects.iter().flat_map(|list| &list.0);
                if let (Some(span), false) = (compound.location(), self.has_other_lines) {
                    self.line = span.start.line;
                }
                let written: Vec<Word> =
                    redirects.filter_map(|redirect| self.written_by(redirect)).collect();
                if !written.is_empty() {
                    self.record(&[], &written);
                }
                self.compound(compound)
            }
            ast::Command::Function(function) => {
                let (body, has_other_lines) = (function.body.0.clone(), self.has_other_lines);
                let name = function.fname.value.clone();
                self.functions.insert(name, Rc::new(Function { body, has_other_lines }));
                ExitStatus::Known(true)
            }
            ast::Command::ExtendedTest(test, _) => self.extended_test(&test.expr),
        }
    }

    pub fn compound(&mut self, compound: &CompoundCommand) -> ExitStatus {
        match compound {
            CompoundCommand::BraceGroup(group) => return self.list(&group.list),
            CompoundCommand::Subshell(group) => {
                return self.subshell(|shell| shell.list(&group.list));
            }
            CompoundCommand::IfClause(clause) => {
                let others = clause
                    .elses
                    .iter()
                    .flatten()
                    .map(|other| (other.condition.as_ref(), &other.body));
                let arms: Vec<_> =
                    [(Some(&clause.condition), &clause.then)].into_iter().chain(others).collect();
                self.first_true(&arms);
            }
            CompoundCommand::CaseClause(clause) => self.case(clause),
            CompoundCommand::ForClause(clause) => self.each(clause),
            CompoundCommand::ArithmeticForClause(clause) => {
                clause.initializer.iter().for_each(|start| self.forget_names_in(&start.value));
                self.repeatedly(&clause.body.list);
            }
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                let enters = ExitStatus::Known(matches!(compound, CompoundCommand::WhileClause(_)));
                match self.list(&clause.0) {
                    status if status == enters => self.repeatedly(&clause.1.list),
                    ExitStatus::Known(_) => {}
                    _ => self.maybe(|shell| shell.repeatedly(&clause.1.list)),
                }
            }
            CompoundCommand::Arithmetic(command) => self.forget_names_in(&command.expr.value),
            CompoundCommand::Coprocess(_) => {}
        }
        ExitStatus::Unknown
    }

    /// The arms of an `if`.
    fn first_true(&mut self, arms: &[(Option<&CompoundList>, &CompoundList)]) {
        let [(condition, body), others @ ..] = arms else { return };
        match condition.map_or(ExitStatus::Known(true), |condition| self.list(condition)) {
            ExitStatus::Known(true) => _ = self.list(body),
            ExitStatus::Known(false) => self.first_true(others),
            _ => {
                let taken = self.branch(|shell| _ = shell.list(body));
                let passed = self.branch(|shell| shell.first_true(others));
                self.variables.apply_either(&taken, &passed);
            }
        }
    }

    fn case(&mut self, clause: &ast::CaseClauseCommand) {
        let value = self.text(&clause.value.value);
        let mut is_decided = true;
        for item in &clause.cases {
            let mut is_match = false;
            for word in &item.patterns {
                let answer = pattern::matches(&word.value, &self.text(&word.value), &value);
                is_decided &= answer.is_some();
                is_match |= answer == Some(true);
            }
            let follow = |shell: &mut Self| item.cmd.iter().for_each(|body| _ = shell.list(body));
            if !is_decided {
                self.maybe(follow);
            } else if is_match {
                return follow(self);
            }
        }
    }

    fn each(&mut self, clause: &ast::ForClauseCommand) {
        let values: Vec<Word> = match &clause.values {
            Some(words) => words.iter().flat_map(|word| self.fields(&word.value)).collect(),
            None => vec![Word::unknown()],
        };
        if values.len() > MAX_TURNS || !values.iter().all(is_plain) {
            self.variables.forget(&clause.variable_name);
            return self.repeatedly(&clause.body.list);
        }
        for value in values {
            self.assign(&clause.variable_name, vec![value]);
            self.list(&clause.body.list);
            self.has_exited = false;
        }
    }

    /// A loop's first turn. What it changes is unknown afterwards.
    fn repeatedly(&mut self, body: &CompoundList) {
        let mark = self.variables.mark();
        self.list(body);
        self.has_exited = false;
        let changes = self.variables.take_back(mark);
        self.variables.apply_either(&changes, &Changes::default());
    }

    fn maybe(&mut self, follow: impl FnOnce(&mut Self)) {
        let changes = self.branch(follow);
        self.variables.apply_either(&changes, &Changes::default());
    }

    /// Follows code that may not run, and takes back what it did to the variables.
    fn branch(&mut self, follow: impl FnOnce(&mut Self)) -> Changes {
        let (mark, before) = (self.variables.mark(), (self.is_conditional, self.has_exited));
        self.is_conditional = true;
        follow(self);
        (self.is_conditional, self.has_exited) = before;
        self.variables.take_back(mark)
    }

    pub fn subshell<T>(&mut self, follow: impl FnOnce(&mut Self) -> T) -> T {
        let (mark, has_exited) = (self.variables.mark(), self.has_exited);
        let outcome = follow(self);
        self.variables.undo(mark);
        self.has_exited = has_exited;
        outcome
    }

    pub fn forget_names_in(&mut self, text: &str) {
        let names = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        names.filter(|name| !name.is_empty()).for_each(|name| self.variables.forget(name));
    }
}

/// Whether a word is known, and is no pattern.
pub(super) fn is_plain(word: &Word) -> bool {
    word.is_known() && !has_shell_wildcards(word.as_ref()) && !word.contains('(')
}
