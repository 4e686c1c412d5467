//! The patterns of `case`, `[[` and `${NAME%PATTERN}`, where `*` is their only wildcard.

use sstage_site::submission::Word;

/// Cutting a value tries each of its lengths.
const MAX_CUT_BYTES: usize = 1024;

/// Whether `text` matches the pattern that was `written`, and has `expanded` to this.
pub fn matches(written: &str, expanded: &Word, text: &Word) -> Option<bool> {
    is_fixed(text).then_some(fits(&between_stars(written, expanded)?, text))
}

/// `text` without the shortest or longest start or end that matches.
pub fn cut(
    written: &str,
    expanded: &Word,
    text: &Word,
    at_end: bool,
    longest: bool,
) -> Option<Word> {
    let parts = between_stars(written, expanded)?;
    if !is_fixed(text) || text.len() > MAX_CUT_BYTES {
        return None;
    }
    let splits = (0..=text.len()).filter_map(|at| text.split_at_checked(at));
    let mut rests = splits
        .map(|(start, end)| if at_end { (end, start) } else { (start, end) })
        .filter_map(|(gone, rest)| fits(&parts, gone).then_some(rest));
    let rest = if at_end == longest { rests.next() } else { rests.next_back() };
    Some(rest.unwrap_or(text).into())
}

fn is_fixed(text: &Word) -> bool {
    text.is_known() && !text.contains(Word::JOB_ID.as_str())
}

/// `None` if it has another wildcard, or a `*` that may be quoted.
fn between_stars<'a>(written: &str, expanded: &'a Word) -> Option<Vec<&'a str>> {
    let unquoted = written.split(['"', '\'']).step_by(2);
    let stars: usize = unquoted.map(|text| text.matches('*').count()).sum();
    let parts: Vec<&str> = expanded.split('*').collect();
    let is_simple =
        is_fixed(expanded) && !expanded.contains(['?', '[', '(']) && !written.contains('\\');
    (is_simple && parts.len() == stars + 1).then_some(parts)
}

fn fits(parts: &[&str], text: &str) -> bool {
    let [first, inner @ .., last] = parts else { return parts == [text] };
    let rest = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    rest.and_then(|rest| inner.iter().try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}
