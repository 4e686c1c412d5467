//! The manual quotes messages that the programs still print, and its links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

const SOURCES: [&str; 7] = ["crates", "epilog", "exchange", "objects", "prolog", "spank", "src"];

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dir.read_dir().unwrap().map(|entry| entry.unwrap().path())
}

fn has_ending(file: &Path, ending: &str) -> bool {
    file.extension().is_some_and(|own| own == ending)
}

/// The code in or beneath `path`, without tests and comments, which may still hold an old wording.
fn code(path: &Path) -> String {
    if path.file_stem().is_some_and(|name| name == "tests") {
        String::new()
    } else if path.is_dir() {
        entries(path).map(|entry| code(&entry)).collect()
    } else if has_ending(path, "rs") {
        let text = read(path);
        let lines = text.lines().take_while(|line| *line != "mod tests {").map(str::trim_start);
        let lines: Vec<&str> = lines.filter(|line| !line.starts_with("//")).collect();
        lines.join("\n").replace("\\\n", "")
    } else {
        String::new()
    }
}

/// Each line of a page, with the language of the fenced block that it is in.
fn lines_of(page: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    let mut block = None;
    page.lines().filter_map(move |line| {
        let Some(language) = line.trim_start().strip_prefix("```") else {
            return Some((line, block));
        };
        block = block.xor(Some(language));
        None
    })
}

/// The parts of a message between its `<placeholders>`, and the marks at which messages are joined.
fn fixed_pieces(message: &str) -> impl Iterator<Item = &str> {
    let fixed = message.split(['<', '>']).step_by(2);
    let pieces = fixed.flat_map(|text| text.split([':', ';', ',', '[', ']']));
    pieces.map(str::trim).filter(|piece| !piece.is_empty())
}

/// Whether `code` has `piece` in one string, or in a format string and what is filled into it.
fn can_print(code: &str, piece: &str) -> bool {
    let is_joined_at = |(space, _)| {
        let (head, tail) = (&piece[..space], &piece[space + 1..]);
        let has = |text: String| code.contains(&text);
        has(format!("{head} {{")) && has(format!("\"{tail}"))
            || has(format!("{head}\"")) && has(format!("}} {tail}"))
            || has(format!("{head} {{")) && has(format!("}} {tail}"))
    };
    code.contains(piece) || piece.match_indices(' ').any(is_joined_at)
}

/// The names by which links reach a page's headings, as GitHub makes them.
fn anchors(page: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for (line, _) in lines_of(page).filter(|(line, block)| block.is_none() && line.starts_with('#'))
    {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        let name = title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "");
        let numbered = (1..).map(|number| format!("{name}-{number}"));
        let free = [name.clone()].into_iter().chain(numbered).find(|name| !anchors.contains(name));
        anchors.extend(free);
    }
    anchors
}

fn relative_links(page: &str) -> Vec<String> {
    let prose = lines_of(page).filter(|(_, block)| block.is_none()).map(|(line, _)| line);
    let prose = prose.collect::<Vec<_>>().join("\n");
    // Inline code may run over a line's end, but not over a paragraph's.
    let outside_code = prose.split("\n\n").flat_map(|text| text.split('`').step_by(2));
    let targets = outside_code.flat_map(|text| text.split("](").skip(1));
    let targets = targets.filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).map(Into::into).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let file = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    file.exists() && (anchor.is_empty() || anchors(&read(&file)).iter().any(|own| own == anchor))
}

/// A message is a line of a `text` block, or the code that begins a row of a table.
#[test]
fn every_message_on_the_troubleshooting_page_is_in_the_sources() {
    let code: String = SOURCES.iter().map(|dir| code(&in_checkout(dir))).collect();
    let page = read(&in_checkout("docs/troubleshooting.md"));
    let messages = lines_of(&page).filter_map(|(line, block)| match block {
        Some("text") => Some(line),
        _ => line.strip_prefix("| `")?.split('`').next(),
    });
    let pieces: Vec<&str> = messages.flat_map(fixed_pieces).collect();
    assert!(pieces.len() > 100);
    let gone: Vec<_> = pieces.into_iter().filter(|piece| !can_print(&code, piece)).collect();
    assert!(gone.is_empty(), "docs/troubleshooting.md quotes what no program prints: {gone:#?}");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let docs = entries(&in_checkout("docs")).filter(|file| has_ending(file, "md"));
    let (mut followed, mut broken) = (0, Vec::new());
    for page in docs.chain(["README.md", "CONTRIBUTING.md"].map(in_checkout)) {
        for link in relative_links(&read(&page)) {
            followed += 1;
            if !leads_somewhere(&page, &link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(followed > 100);
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}
