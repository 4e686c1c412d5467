//! Words of only text, double quotes, `$NAME` and `${NAME}`. Nearly all are such, and the parser's
//! grammar for words takes longer over them than over the rest of a script.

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

/// Splits what follows a `$`.
fn name_and_rest(text: &str) -> Option<(&str, &str)> {
    let (text, close) = text.strip_prefix('{').map_or((text, ""), |inner| (inner, "}"));
    let length = text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    let (name, rest) = text.split_at(length.count());
    name.bytes().next().filter(|first| !first.is_ascii_digit())?;
    Some((name, rest.strip_prefix(close)?))
}
