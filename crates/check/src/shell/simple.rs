//! One simple command: its assignments, its redirections, and the builtins that change the shell.

use std::path::Path;

use brush_parser::ast::{
    self, Assignment, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item,
    IoFileRedirectKind, IoFileRedirectTarget, IoRedirect, SimpleCommand,
};

use super::conditions::test;
use super::flow::{ExitStatus, Function, Shell};
use super::parse::parse;
use super::variables::{ARGUMENTS, Variable};
use crate::text::{among, last_name};
use sstage_site::submission::Word;

const DECLARING: &str = "export readonly declare typeset local";
/// Commands that are run for their exit status.
const TESTS: &str = "cmp command diff grep hash ls mountpoint pgrep read stat type which";
/// Files that scripts source for tools, and not for the job's own settings.
const TOOL_SETUP: &str = "activate conda.sh mamba.sh .bashrc .bash_profile .profile profile \
    modules.sh lmod.sh setup-env.sh setvars.sh";
const SYSTEM_DIRS: [&str; 3] = ["/etc/", "/opt/", "/usr/"];
/// How much is read of all the files that a script sources.
const MAX_SOURCED_BYTES: usize = 256 << 10;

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
        if words.first().is_some_and(|name| name == "eval") && suffix.iter().any(is_conda_hook) {
            self.variables.load_tools();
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
        let before = self.variables.mark();
        for item in prefix {
            if let Item::AssignmentWord(assignment, word) = item {
                if command.word_or_name.is_none() {
                    self.move_to(word);
                }
                let name = self.assignment(assignment);
                if !words.is_empty() {
                    self.variables.export(name);
                }
            }
        }
        let function = words.first().and_then(|name| self.functions.get(name.as_str())).cloned();
        if function.is_none() && !words.is_empty() {
            self.record(&words, &redirects);
            self.variables.undo(before);
            return self.builtin(&words);
        }
        if !redirects.is_empty() {
            self.record(&[], &redirects);
        }
        function.map_or(ExitStatus::ShouldSucceed, |function| self.call(&function, &words[1..]))
    }

    fn call(&mut self, function: &Function, arguments: &[Word]) -> ExitStatus {
        let outer_locals = self.hidden.len();
        self.hide(ARGUMENTS);
        self.assign(ARGUMENTS, arguments.into());
        self.nested(function.has_other_lines, |shell| _ = shell.compound(&function.body));
        for (name, variable) in self.hidden.split_off(outer_locals).into_iter().rev() {
            self.variables.put(&name, variable);
        }
        self.has_exited = false;
        ExitStatus::Unknown
    }

    fn builtin(&mut self, words: &[Word]) -> ExitStatus {
        match &words.iter().map(Word::as_str).collect::<Vec<_>>()[..] {
            ["true" | ":", ..] => return ExitStatus::Known(true),
            ["false", ..] => return ExitStatus::Known(false),
            ["test", question @ ..] | ["[", question @ .., "]"] => return test(question),
            ["exit" | "return" | "break" | "continue", ..] => self.has_exited = true,
            ["cd" | "pushd", dir] if !dir.starts_with(['-', '+']) && !dir.contains('*') => {
                self.change_dir(&words[1]);
            }
            ["cd" | "pushd" | "popd", ..] => self.variables.forget("PWD"),
            ["unset", names @ ..] => {
                names.iter().for_each(|name| self.variables.put(name, Variable::default()))
            }
            ["shift"] => self.shift("1"),
            ["shift", count] => self.shift(count),
            ["set", rest @ ..] if rest.contains(&"--") => self.variables.forget(ARGUMENTS),
            ["read" | "mapfile" | "readarray" | "getopts" | "let", names @ ..] => {
                self.forget_names_in(&names.join(" "));
                return ExitStatus::Unknown;
            }
            ["printf", "-v", name, ..] => self.variables.forget(name),
            ["source" | ".", file, ..] if !among(last_name(file), TOOL_SETUP) => {
                self.source(&words[1..])
            }
            ["source" | "." | "module" | "ml", ..] => self.variables.load_tools(),
            ["eval", text @ ..] => self.eval(&text.join(" ").into()),
            [name, ..] if among(name, TESTS) || !words[0].is_known() => return ExitStatus::Unknown,
            _ => {}
        }
        ExitStatus::ShouldSucceed
    }

    fn eval(&mut self, text: &Word) {
        let Some(program) = parse(text).filter(|_| !text.starts_unknown()) else {
            return self.variables.forget_all();
        };
        self.nested(true, |shell| shell.program(&program));
    }

    fn source(&mut self, words: &[Word]) {
        let path = self.absolute(&words[0]);
        // With arguments of its own it would need a `$1` of its own.
        let is_readable =
            words.len() == 1 && path.is_literal() && !self.written.contains(Path::new(&path));
        let most = MAX_SOURCED_BYTES - self.sourced_bytes;
        let text = is_readable.then(|| self.files.text(path.as_ref(), most)).flatten();
        self.sourced_bytes += text.as_ref().map_or(0, Vec::len);
        let Some(program) = text.and_then(|text| parse(&String::from_utf8_lossy(&text))) else {
            // The system's own files hold none of the job's settings.
            return match SYSTEM_DIRS.iter().any(|dir| path.starts_with(dir)) {
                true => self.variables.load_tools(),
                false => self.variables.forget_all(),
            };
        };
        self.nested(true, |shell| shell.program(&program));
        self.has_exited = false;
    }

    fn shift(&mut self, count: &str) {
        let arguments = self.variables.variable(ARGUMENTS).words.unwrap_or_default();
        match count.parse().ok().and_then(|count| arguments.split_at_checked(count)) {
            Some((gone, rest)) if gone.iter().all(Word::is_known) => {
                self.assign(ARGUMENTS, rest.into())
            }
            _ => self.variables.forget(ARGUMENTS),
        }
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
                return self.variables.forget_all();
            }
            if builtin == "local" {
                self.hide(name);
            }
            match (item, value) {
                (Item::AssignmentWord(assignment, _), _) => _ = self.assignment(assignment),
                (_, Some(value)) => self.assign(name, vec![value.into()]),
                _ if builtin == "local" => self.variables.forget(name),
                _ => {}
            }
            if exports {
                self.variables.export(name);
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
        if let (Some(span), false) = (&word.loc, self.has_other_lines) {
            self.line = span.start.line;
        }
    }
}

fn name_of(assignment: &Assignment) -> &str {
    let (AssignmentName::VariableName(name) | AssignmentName::ArrayElementName(name, _)) =
        &assignment.name;
    name
}

/// The argument of `eval "$(conda shell.bash hook)"`.
fn is_conda_hook(item: &Item) -> bool {
    matches!(item, Item::Word(word) if word.value.contains(" shell") && word.value.contains("hook"))
}
