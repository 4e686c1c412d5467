//! Cuts an option's value into entries, and an entry into fields.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use sstage_base::url::scheme_of;

pub fn entries(value: &[u8], are_globs: bool) -> Vec<&[u8]> {
    let mut entries = split(value, b',', are_globs);
    if entries.len() > 1 && entries.last().is_some_and(|last| last.is_empty()) {
        entries.pop();
    }
    entries
}

/// The colon of a scheme separates nothing, nor does that of a port.
pub fn fields(entry: &[u8]) -> Vec<OsString> {
    let (mut fields, mut rest) = (Vec::new(), entry);
    loop {
        let start = after_host(rest).unwrap_or(0);
        let length = start + split(&rest[start..], b':', false)[0].len();
        fields.push(unescape(&rest[..length]));
        match rest.get(length + 1..) {
            Some(more) => rest = more,
            None => return fields,
        }
    }
}

/// If `text` begins with a URL, how much of it is its scheme, and its host if that has a port.
fn after_host(text: &[u8]) -> Option<usize> {
    let scheme = scheme_of(text)?;
    let (start, is_web) = (scheme.len() + 3, scheme.to_ascii_lowercase().starts_with(b"http"));
    let authority =
        &text[start..start + text[start..].iter().position(|byte| *byte == b'/').unwrap_or(0)];
    let port = authority.rsplit(|byte| *byte == b':').next().unwrap_or_default();
    // A password is refused later, and must not be taken for a DEST and shown.
    let has_port =
        (!port.is_empty() && port.iter().all(u8::is_ascii_digit)) || authority.ends_with(b"]");
    Some(if (is_web && has_port) || authority.contains(&b'@') {
        start + authority.len()
    } else {
        start
    })
}

fn split(text: &[u8], separator: u8, braces_protect: bool) -> Vec<&[u8]> {
    let (mut escaped, mut depth) = (false, 0usize);
    let separates = |&byte: &u8| {
        match byte {
            _ if std::mem::take(&mut escaped) => {}
            b'\\' => escaped = true,
            b'{' if braces_protect => depth += 1,
            b'}' => depth = depth.saturating_sub(1),
            _ => return byte == separator && depth == 0,
        }
        false
    };
    text.split(separates).collect()
}

/// `text` as one field of an entry. The colons of a URL's scheme and port need no backslash.
pub fn escape(text: impl AsRef<OsStr>) -> OsString {
    let text = text.as_ref().as_bytes();
    let (start, rest) = text.split_at(after_host(text).unwrap_or(0));
    let mut field = start.to_vec();
    for &byte in rest {
        field.extend(b",:\\".contains(&byte).then_some(b'\\'));
        field.push(byte);
    }
    OsString::from_vec(field)
}

pub fn unescape(mut text: &[u8]) -> OsString {
    let mut plain = Vec::new();
    while let [b'\\', byte @ (b',' | b':' | b'\\'), rest @ ..] | [byte, rest @ ..] = text {
        plain.push(*byte);
        text = rest;
    }
    OsString::from_vec(plain)
}
