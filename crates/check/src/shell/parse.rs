//! Calls the shell parser, on text that can neither crash it nor keep it busy.

use brush_parser::ast::Program;
use brush_parser::{ParserOptions, Token, parse_tokens, uncached_tokenize_str};

use sstage_site::submission::Word;

/// The parser recurses into brackets, and its time can double with each.
const MAX_NESTING: usize = 12;
/// It recurses into `if`, `elif`, `case` and loops too, but those only use stack.
const MAX_BLOCKS: usize = 300;

pub fn parse(text: &str) -> Option<Program> {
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
pub fn without_placeholders(text: &str) -> String {
    let is_name = |name: &str| {
        let is_inner = |c: char| c.is_alphanumeric() || " _-".contains(c);
        name.starts_with(char::is_alphabetic) && !name.ends_with(' ') && name.chars().all(is_inner)
    };
    let mut parts = text.split('<');
    let mut plain = String::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.split_once('>') {
            Some((name, rest)) if is_name(name) && !plain.ends_with('<') => {
                plain.extend([Word::UNKNOWN.as_str(), rest])
            }
            _ => plain.extend(["<", part]),
        }
    }
    plain
}
