//! One simple command: its assignments, its redirections, and the builtins that change the shell.

use std::rc::Rc;

use brush_parser::ast::{
    self, Assignment, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item,
    IoFileRedirectKind, IoFileRedirectTarget, IoRedirect, SimpleCommand,
};

use super::flow::{ExitStatus, Shell, is_plain};
use super::parse::parse;
use super::variables::{ARGUMENTS, ShellVariables, Variable};
use crate::text::{absolute, among, last_name};
use sstage_site::submission::Word;

const DECLARING: &str = "export readonly declare typeset local";
/// Commands that are run for their exit status.
const TESTS: &str = "cmp command diff grep hash ls mountpoint pgrep read stat type which";
/// Files that scripts source for tools, and not for the job's own settings.
const TOOL_SETUP: &str = "activate conda.sh mamba.sh .bashrc .bash_profile .profile profile \
    modules.sh lmod.sh setup-env.sh setvars.sh";

impl Shell<'_> {
    pub(super) fn simple(&mut self, command: &SimpleCommand) -> ExitStatus {
        let prefix = command.prefix.as_ref().map_or(&[][..], |items| &items.0);
        let suffix = command.suffix.as_ref().map_or(&[][..], |items| &items.0);
        let mut words = command.word_or_name.as_ref().map_or(Vec::new(), |name| {
            self.move_to(name);
            self.fields(&name.value)
        });
        if words.first().is_some_and(|name| among(name, DECLARING)) {
            self.declare(&words[0], suffix);
            return ExitStatus::ShouldSucceed;
        }
        let (mut redirects, mut input) = (Vec::new(), None);
        let prefix_redirects = prefix.iter().filter(|item| matches!(item, Item::IoRedirect(_)));
        for item in prefix_redirects.chain(suffix) {
            match item {
                Item::Word(word) | Item::AssignmentWord(_, word) => {
                    words.extend(self.fields(&word.value))
                }
                Item::IoRedirect(IoRedirect::HereDocument(_, document)) => input = Some(document),
                Item::IoRedirect(redirect) => redirects.extend(self.written_by(redirect)),
                Item::ProcessSubstitution(..) => words.push(Word::unknown()),
            }
        }
        if let (Some(document), [read, .., delimiter, name]) = (input, &words[..])
            && (read.as_str(), delimiter.as_str()) == ("read", "")
        {
            let text = self.here_document(document);
            self.assign(name, vec![text.trim().into()]);
            return ExitStatus::Unknown;
        }
        // Assignments before a command last only for that command.
        let before = (!words.is_empty()).then(|| self.variables.clone());
        for item in prefix {
            if let Item::AssignmentWord(assignment, word) = item {
                if command.word_or_name.is_none() {
                    self.move_to(word);
                }
                let name = self.assignment(assignment);
                if !words.is_empty() {
                    self.edit().export(name);
                }
            }
        }
        let during = self.variables.clone();
        self.variables = before.unwrap_or_else(|| during.clone());
        self.run(&words, &redirects, during)
    }

    pub(super) fn run(
        &mut self,
        words: &[Word],
        redirects: &[Word],
        during: Rc<ShellVariables>,
    ) -> ExitStatus {
        let function = words.first().and_then(|name| self.functions.get(name.as_str())).cloned();
        if function.is_some() || words.is_empty() {
            if !redirects.is_empty() {
                self.record(&[], redirects, &during);
            }
            let Some(body) = function else { return ExitStatus::ShouldSucceed };
            let outer_locals = self.hidden.len();
            self.variables = during;
            self.hide(ARGUMENTS);
            self.assign(ARGUMENTS, words[1..].into());
            self.nested(|shell| _ = shell.compound(&body));
            for (name, variable) in self.hidden.split_off(outer_locals).into_iter().rev() {
                self.edit().put(&name, variable);
            }
            self.has_exited = false;
            return ExitStatus::Unknown;
        }
        self.record(words, redirects, &during);
        // While it is shared, a builtin's change would copy it.
        drop(during);
        self.builtin(words)
    }

    fn builtin(&mut self, words: &[Word]) -> ExitStatus {
        match &words.iter().map(Word::as_str).collect::<Vec<_>>()[..] {
            ["true" | ":", ..] => return ExitStatus::Known(true),
            ["false", ..] => return ExitStatus::Known(false),
            ["test", question @ ..] | ["[", question @ .., "]"] => return test(question),
            ["exit" | "return" | "break" | "continue", ..] => self.has_exited = true,
            ["cd" | "pushd", dir] if !dir.starts_with(['-', '+']) && !dir.contains('*') => {
                let dir = absolute(self.variables.value("PWD"), &words[1]);
                self.assign("PWD", vec![dir]);
            }
            ["cd" | "pushd" | "popd", ..] => self.edit().forget("PWD"),
            ["unset", names @ ..] => {
                names.iter().for_each(|name| self.edit().put(name, Variable::default()))
            }
            ["shift", ..] => self.edit().forget(ARGUMENTS),
            ["set", rest @ ..] if rest.contains(&"--") => self.edit().forget(ARGUMENTS),
            ["read" | "mapfile" | "readarray" | "getopts" | "let", names @ ..] => {
                self.forget_names_in(&names.join(" "));
                return ExitStatus::Unknown;
            }
            ["printf", "-v", name, ..] => self.edit().forget(name),
            ["source" | ".", file, ..] if !among(last_name(file), TOOL_SETUP) => {
                self.edit().forget_all()
            }
            ["source" | "." | "module" | "ml", ..] => self.edit().has_loaded_tools = true,
            ["eval", text @ ..] => self.eval(&text.join(" ").into()),
            [name, ..] if among(name, TESTS) || !words[0].is_known() => return ExitStatus::Unknown,
            _ => {}
        }
        ExitStatus::ShouldSucceed
    }

    fn eval(&mut self, text: &Word) {
        let Some(program) = parse(text).filter(|_| !text.starts_unknown()) else {
            return self.edit().forget_all();
        };
        let was_in_eval = std::mem::replace(&mut self.is_in_eval, true);
        self.nested(|shell| shell.program(&program));
        self.is_in_eval = was_in_eval;
    }

    fn declare(&mut self, builtin: &str, items: &[Item]) {
        let mut exports = builtin == "export";
        for item in items {
            let name = match item {
                Item::Word(flags) if flags.value.starts_with('-') => {
                    exports |= flags.value.contains('x');
                    continue;
                }
                Item::Word(word) => self.text(&word.value),
                Item::AssignmentWord(assignment, _) => name_of(assignment).into(),
                _ => continue,
            };
            let (name, value) =
                name.split_once('=').map_or((&*name, None), |(name, value)| (name, Some(value)));
            if !Word::from(name).is_known() {
                return self.edit().forget_all();
            }
            if builtin == "local" {
                self.hide(name);
            }
            match (item, value) {
                (Item::AssignmentWord(assignment, _), _) => _ = self.assignment(assignment),
                (_, Some(value)) => self.assign(name, vec![value.into()]),
                _ if builtin == "local" => self.edit().forget(name),
                _ => {}
            }
            if exports {
                self.edit().export(name);
            }
        }
    }

    fn hide(&mut self, name: &str) {
        self.hidden.push((name.into(), self.variables.variable(name)));
    }

    fn assignment<'a>(&mut self, assignment: &'a Assignment) -> &'a str {
        let name = name_of(assignment);
        let old = assignment.append.then(|| self.variables.variable(name).words).flatten();
        let mut words = old.map_or(Vec::new(), |words| words.to_vec());
        match (&assignment.name, &assignment.value) {
            (AssignmentName::VariableName(_), AssignmentValue::Scalar(word)) => {
                let text = self.text(&word.value);
                words.resize(words.len().max(1), Word::default());
                words[0].push(&text);
            }
            (_, AssignmentValue::Array(items)) if items.iter().all(|(key, _)| key.is_none()) => {
                words.extend(items.iter().flat_map(|(_, word)| self.fields(&word.value)));
            }
            _ => words = vec![Word::unknown()],
        }
        self.assign(name, words);
        name
    }

    /// The file that a redirection writes to.
    pub(super) fn written_by(&mut self, redirect: &IoRedirect) -> Option<Word> {
        use IoFileRedirectKind::{Append, Clobber, Write};
        match redirect {
            IoRedirect::File(_, Write | Append | Clobber, IoFileRedirectTarget::Filename(word))
            | IoRedirect::OutputAndError(word, _) => Some(self.text(&word.value)),
            _ => None,
        }
    }

    fn move_to(&mut self, word: &ast::Word) {
        if let (Some(span), false) = (&word.loc, self.is_in_eval) {
            self.line = span.start.line;
        }
    }
}

fn name_of(assignment: &Assignment) -> &str {
    let (AssignmentName::VariableName(name) | AssignmentName::ArrayElementName(name, _)) =
        &assignment.name;
    name
}

/// Only comparisons of known text have an answer: the node's files may differ from ours.
fn test(question: &[&str]) -> ExitStatus {
    match question {
        _ if !question.iter().all(|word| is_plain(&Word::from(*word)) && !word.contains('%')) => {
            ExitStatus::Unknown
        }
        ["-z", text] => ExitStatus::Known(text.is_empty()),
        ["-n", text] => ExitStatus::Known(!text.is_empty()),
        [left, "=" | "==", right] => ExitStatus::Known(left == right),
        [left, "!=", right] => ExitStatus::Known(left != right),
        _ => ExitStatus::Unknown,
    }
}
