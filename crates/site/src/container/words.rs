//! Splits shell text into commands and their words. Nothing is expanded, and any text is accepted.

use std::iter::Peekable;
use std::mem::take;
use std::str::Chars;

/// The words have lost their quotes. Comments and redirections are left out.
pub fn commands(text: &str) -> Vec<Vec<String>> {
    let mut splitter = Splitter::default();
    let mut rest = text.chars().peekable();
    while let Some(next) = rest.next() {
        match next {
            '\\' => splitter.word.extend(rest.next().filter(|&escaped| escaped != '\n')),
            '\'' | '"' => quoted(&mut rest, next, &mut splitter.word),
            '#' if splitter.word.is_empty() => while rest.next_if(|&c| c != '\n').is_some() {},
            '$' if rest.next_if_eq(&'(').is_some() => splitter.open_substitution(),
            ')' => splitter.close_substitution(),
            '<' | '>' => {
                let is_here_document = next == '<' && rest.next_if_eq(&'<').is_some();
                if is_here_document && rest.next_if_eq(&'<').is_none() {
                    splitter.here_document = HereDocument::Unnamed;
                }
                while rest.next_if(|c| "&>-".contains(*c)).is_some() {}
                splitter.redirect();
            }
            '\n' => {
                splitter.end_command();
                if let HereDocument::Until(end) = take(&mut splitter.here_document) {
                    splitter.commands.push(vec![here_document(&mut rest, &end)]);
                }
            }
            ';' | '&' | '|' | '(' | '`' => splitter.end_command(),
            _ if next.is_whitespace() => splitter.end_word(),
            _ => splitter.word.push(next),
        }
    }
    splitter.end_command();
    splitter.commands
}

fn quoted(rest: &mut Peekable<Chars>, quote: char, word: &mut String) {
    while let Some(next) = rest.next().filter(|&next| next != quote) {
        match next {
            '\\' if quote == '"' => word.extend(rest.next().filter(|&escaped| escaped != '\n')),
            _ => word.push(next),
        }
    }
}

/// The body may be a script or prose. As one word, its stray quotes cannot swallow what follows.
/// One that never ends is kept too, since its `<<` may have been a shift, as in `$((1 << 20))`.
fn here_document(rest: &mut Peekable<Chars>, end: &str) -> String {
    let mut body = String::new();
    while rest.peek().is_some() {
        let line: String = rest.take_while(|&next| next != '\n').collect();
        if line.trim() == end {
            break;
        }
        body.extend([&line, "\n"]);
    }
    body
}

#[derive(Default)]
enum HereDocument {
    #[default]
    None,
    /// The next word is the one that ends it.
    Unnamed,
    Until(String),
}

#[derive(Default)]
struct Splitter {
    commands: Vec<Vec<String>>,
    command: Vec<String>,
    word: String,
    /// The next word is the file of a redirection.
    is_redirected: bool,
    here_document: HereDocument,
    /// The command and word around each `$(` that is open.
    outer: Vec<(Vec<String>, String)>,
}

impl Splitter {
    fn end_word(&mut self) {
        let word = take(&mut self.word);
        if word.is_empty() {
            return;
        }
        if !take(&mut self.is_redirected) {
            self.command.push(word);
        } else if matches!(self.here_document, HereDocument::Unnamed) {
            self.here_document = HereDocument::Until(word);
        }
    }

    fn end_command(&mut self) {
        self.end_word();
        self.is_redirected = false;
        if !self.command.is_empty() {
            self.commands.push(take(&mut self.command));
        }
    }

    fn redirect(&mut self) {
        // The 2 of `2>log` is no argument.
        if self.word.bytes().all(|byte| byte.is_ascii_digit()) {
            self.word.clear();
        }
        self.end_word();
        self.is_redirected = true;
    }

    fn open_substitution(&mut self) {
        self.outer.push((take(&mut self.command), take(&mut self.word) + "$()"));
    }

    fn close_substitution(&mut self) {
        self.end_command();
        (self.command, self.word) = self.outer.pop().unwrap_or_default();
    }
}
