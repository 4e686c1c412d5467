//! A fast path for the commonest words: those with only text, double quotes, `$NAME` and `${NAME}`.
//! Without it, the checks of real job scripts take a quarter more instructions.

use crate::text::name_and_rest;

/// Text, and the variable that follows it.
pub struct Part<'a> {
    pub text: &'a str,
    pub variable: Option<&'a str>,
    pub is_quoted: bool,
}

/// `None` for any other word.
pub fn parts(mut word: &str) -> Option<Vec<Part<'_>>> {
    let (mut parts, mut is_quoted) = (Vec::new(), false);
    loop {
        let is_special = |byte| matches!(byte, b'"' | b'$' | b'`' | b'\'' | b'\\' | b'~' | b'{');
        let (text, rest) = word.split_at(word.bytes().position(is_special).unwrap_or(word.len()));
        let mut part = Part { text, variable: None, is_quoted };
        match rest.bytes().next() {
            Some(b'"') => (word, is_quoted) = (&rest[1..], !is_quoted),
            Some(b'$') => {
                let (name, after) = name_and_rest(&rest[1..])?;
                (word, part.variable) = (after, Some(name));
            }
            None if !is_quoted => {
                parts.push(part);
                return Some(parts);
            }
            _ => return None,
        }
        parts.push(part);
    }
}
