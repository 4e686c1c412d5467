//! Follows a shell script to the commands that it would run. None of it is ever run.

mod plain;
mod simple;
mod variables;
mod walk;
mod words;

use brush_parser::ast::Program;
use brush_parser::{ParserOptions, Token, parse_tokens, uncached_tokenize_str};

use super::text::{UNKNOWN, among, last_name};
use sstage_base::message::{Problem, Result, bytes};
pub use variables::{ARGUMENTS, Variables};

pub const MAX_BYTES: usize = 1 << 20;
/// Counted as they are followed, so each turn of a loop and each call of a function adds to it.
pub const MAX_COMMANDS: usize = 20_000;
/// The parser recurses into brackets, and its time can double with each.
const MAX_NESTING: usize = 12;

/// It recurses into `if`, `elif`, `case` and loops too, but only the stack pays for those.
const MAX_BLOCKS: usize = 300;

const SHELLS: &str = "sh bash dash ksh zsh";

/// One simple command, with its words expanded as far as they can be known.
#[derive(Clone, Copy, Debug)]
pub struct Command<'a> {
    pub line: usize,
    pub words: &'a [String],
    /// The files that its output is sent to.
    pub redirects: &'a [String],
    /// It lies in a branch that may not be taken.
    pub is_conditional: bool,
    pub variables: &'a Variables,
}

/// Visits the commands of `script`. There are none if it is not valid shell, and an error past a limit.
pub fn follow(script: &[u8], variables: Variables, visit: &mut dyn FnMut(Command)) -> Result<()> {
    if script.len() > MAX_BYTES {
        return Err(Problem::new(format!("it is larger than {}", bytes(MAX_BYTES as u64))));
    }
    let text = String::from_utf8_lossy(script);
    let interpreter = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
    if interpreter.is_some_and(|line| !line.split_whitespace().any(is_shell)) {
        return Ok(());
    }
    let mut shell = walk::Shell::new(variables, visit);
    if let Some(program) = parse(&without_placeholders(&text)) {
        shell.program(&program);
    }
    if shell.steps > MAX_COMMANDS {
        return Err(Problem::new(format!("it runs more than {MAX_COMMANDS} commands")));
    }
    Ok(())
}

pub fn is_shell(program: &str) -> bool {
    among(last_name(program), SHELLS)
}

fn parse(text: &str) -> Option<Program> {
    let brackets = text.bytes().map(|byte| (b"({".contains(&byte), b")}".contains(&byte)));
    if depth(brackets) > MAX_NESTING {
        return None;
    }
    let options = ParserOptions::default();
    let mut tokens = uncached_tokenize_str(text, &options.tokenizer_options()).ok()?;
    tokens.iter_mut().for_each(quote_if_long_number);
    let words = tokens.iter().map(Token::to_str);
    let blocks = words.map(|word| {
        (matches!(word, "if" | "elif" | "case" | "do"), matches!(word, "fi" | "esac" | "done"))
    });
    (depth(blocks) <= MAX_BLOCKS).then(|| parse_tokens(&tokens, &options).ok())?
}

/// The parser panics on `echo 20240101120000>stamp`, where it takes the number for a descriptor.
fn quote_if_long_number(token: &mut Token) {
    if let Token::Word(word, _) = token
        && word.len() > 9
        && word.bytes().all(|byte| byte.is_ascii_digit())
    {
        *word = format!("\"{word}\"");
    }
}

/// The deepest level reached by steps that each may open or close one.
fn depth(steps: impl Iterator<Item = (bool, bool)>) -> usize {
    let mut level = 0usize;
    let levels = steps.map(|(opens, closes)| {
        level = (level + usize::from(opens)).saturating_sub(closes.into());
        level
    });
    levels.max().unwrap_or(0)
}

/// A template's unfilled `<account>` would read as two redirections.
fn without_placeholders(text: &str) -> String {
    let is_name = |name: &str| {
        let is_inner = |c: char| c.is_alphanumeric() || " _-".contains(c);
        name.starts_with(char::is_alphabetic) && !name.ends_with(' ') && name.chars().all(is_inner)
    };
    let mut parts = text.split('<');
    let mut plain = String::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.split_once('>') {
            Some((name, rest)) if is_name(name) && !plain.ends_with('<') => {
                plain.extend([UNKNOWN, rest])
            }
            _ => plain.extend(["<", part]),
        }
    }
    plain
}

#[cfg(test)]
mod tests;
