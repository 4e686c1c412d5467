//! Follows a script's control flow without running any of it.

use std::collections::HashMap;
use std::rc::Rc;

use brush_parser::ast::{
    self, AndOr, CompoundCommand, CompoundList, ExtendedTestExpr, Pipeline, SourceLocation,
};

use super::variables::{ShellVariables, Variable};
use sstage_base::wildcards::has_shell_wildcards;
use sstage_site::submission::Word;

/// Counted as they are followed, so each turn of a loop and each call of a function adds to it.
pub const MAX_COMMANDS: usize = 20_000;
/// How deep functions and `eval` are followed.
const MAX_DEPTH: usize = 8;
/// A loop over more words than this is read once, with its variable unknown.
const MAX_TURNS: usize = 8;

/// One simple command, with its words expanded as far as they can be known.
#[derive(Clone, Copy, Debug)]
pub struct Command<'a> {
    pub line: usize,
    pub words: &'a [Word],
    /// The files that its output is sent to.
    pub redirects: &'a [Word],
    /// It lies in a branch that may not be taken.
    pub is_conditional: bool,
    pub variables: &'a ShellVariables,
}

/// How a command ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ExitStatus {
    Known(bool),
    /// It is not a test such as `grep`, so it is taken to succeed.
    ShouldSucceed,
    Unknown,
}

pub(super) struct Shell<'a> {
    pub variables: Rc<ShellVariables>,
    visit: &'a mut dyn FnMut(Command),
    pub functions: HashMap<String, Rc<CompoundCommand>>,
    /// What `local` hides, until the function returns.
    pub hidden: Vec<(String, Variable)>,
    pub line: usize,
    /// Set by `exit`, `return`, `break` and `continue`.
    pub has_exited: bool,
    /// Inside `eval`, whose text has line numbers of its own.
    pub is_in_eval: bool,
    pub steps: usize,
    is_conditional: bool,
    depth: usize,
}

impl<'a> Shell<'a> {
    pub fn new(variables: ShellVariables, visit: &'a mut dyn FnMut(Command)) -> Self {
        Self {
            variables: Rc::new(variables),
            visit,
            functions: HashMap::new(),
            hidden: Vec::new(),
            line: 0,
            has_exited: false,
            is_in_eval: false,
            steps: 0,
            is_conditional: false,
            depth: 0,
        }
    }

    pub fn edit(&mut self) -> &mut ShellVariables {
        Rc::make_mut(&mut self.variables)
    }

    pub fn assign(&mut self, name: &str, words: Vec<Word>) {
        let line = self.line;
        self.edit().set(name, words, Some(line));
    }

    pub fn record(&mut self, words: &[Word], redirects: &[Word], variables: &ShellVariables) {
        let (line, is_conditional) = (self.line, self.is_conditional);
        (self.visit)(Command { line, words, redirects, is_conditional, variables });
    }

    pub fn program(&mut self, program: &ast::Program) {
        for list in &program.complete_commands {
            self.list(list);
        }
    }

    /// Follows a function's body or `eval`'s text, unless that leads too deep.
    pub fn nested(&mut self, follow: impl FnOnce(&mut Self)) {
        if self.depth == MAX_DEPTH {
            return self.edit().forget_all();
        }
        self.depth += 1;
        follow(self);
        self.depth -= 1;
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
                    self.maybe(|shell| _ = shell.pipeline(next));
                    status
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
        match status {
            ExitStatus::Known(succeeded) => ExitStatus::Known(succeeded != pipeline.bang),
            _ if pipeline.bang => ExitStatus::Unknown,
            _ => status,
        }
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
                if let (Some(span), false) = (compound.location(), self.is_in_eval) {
                    self.line = span.start.line;
                }
                let written: Vec<Word> =
                    redirects.filter_map(|redirect| self.written_by(redirect)).collect();
                if !written.is_empty() {
                    self.record(&[], &written, &self.variables.clone());
                }
                self.compound(compound)
            }
            ast::Command::Function(function) => {
                self.functions
                    .insert(function.fname.value.clone(), Rc::new(function.body.0.clone()));
                ExitStatus::Known(true)
            }
            ast::Command::ExtendedTest(test, _) => {
                let words = match &test.expr {
                    ExtendedTestExpr::UnaryTest(test, word) => {
                        vec![test.to_string().into(), self.text(&word.value)]
                    }
                    ExtendedTestExpr::BinaryTest(test, left, right) => {
                        vec![
                            self.text(&left.value),
                            test.to_string().into(),
                            self.text(&right.value),
                        ]
                    }
                    _ => Vec::new(),
                };
                self.run(&[vec!["test".into()], words].concat(), &[], self.variables.clone())
            }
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
                if self.list(&clause.0) == enters {
                    self.repeatedly(&clause.1.list);
                } else {
                    self.maybe(|shell| shell.repeatedly(&clause.1.list));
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
                let before = self.variables.clone();
                let taken = self.branch(|shell| _ = shell.list(body));
                self.variables = before;
                self.branch(|shell| shell.first_true(others));
                self.edit().merge(&taken);
            }
        }
    }

    fn case(&mut self, clause: &ast::CaseClauseCommand) {
        let value = self.text(&clause.value.value);
        let mut is_decided = value.is_known();
        for item in &clause.cases {
            let patterns: Vec<Word> =
                item.patterns.iter().map(|word| self.text(&word.value)).collect();
            is_decided &= patterns.iter().all(|pattern| pattern == "*" || is_plain(pattern));
            let follow = |shell: &mut Self| item.cmd.iter().for_each(|body| _ = shell.list(body));
            if !is_decided {
                self.maybe(follow);
            } else if patterns.iter().any(|pattern| pattern == "*" || *pattern == value) {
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
            self.edit().forget(&clause.variable_name);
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
        let before = self.variables.clone();
        self.list(body);
        self.has_exited = false;
        self.edit().merge(&before);
    }

    fn maybe(&mut self, follow: impl FnOnce(&mut Self)) {
        let before = self.variables.clone();
        if !Rc::ptr_eq(&self.branch(follow), &before) {
            self.edit().merge(&before);
        }
    }

    /// Follows code that may not run, and returns the variables that it leaves.
    fn branch(&mut self, follow: impl FnOnce(&mut Self)) -> Rc<ShellVariables> {
        let before = (self.is_conditional, self.has_exited);
        self.is_conditional = true;
        follow(self);
        (self.is_conditional, self.has_exited) = before;
        self.variables.clone()
    }

    pub fn subshell(&mut self, follow: impl FnOnce(&mut Self) -> ExitStatus) -> ExitStatus {
        let before = (self.variables.clone(), self.has_exited);
        let status = follow(self);
        (self.variables, self.has_exited) = before;
        status
    }

    pub fn forget_names_in(&mut self, text: &str) {
        let names = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        names.filter(|name| !name.is_empty()).for_each(|name| self.edit().forget(name));
    }
}

/// Whether a word is known, and is no pattern.
pub(super) fn is_plain(word: &Word) -> bool {
    word.is_known() && !has_shell_wildcards(word.as_ref()) && !word.contains('(')
}
