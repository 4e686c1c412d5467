//! What `$(...)` prints, for the few commands whose output needs no running.

use brush_parser::ast::{self, AndOr, CommandPrefixOrSuffixItem as Item, IoRedirect, Pipeline};

use super::flow::{Shell, is_plain};
use super::parse::parse;
use crate::text::{among, last_name};
use sstage_site::submission::Word;

const KNOWN: &str = "basename cat cd dirname echo id pwd readlink realpath whoami";

impl Shell<'_> {
    pub(super) fn output_of(&mut self, text: &str) -> Option<Word> {
        // Most are other commands, and parsing is slow.
        text.split_whitespace().next().filter(|name| among(name, KNOWN))?;
        let program = parse(text)?;
        let chains = program.complete_commands.iter().flat_map(|list| &list.0);
        let mut pipelines = Vec::new();
        for ast::CompoundListItem(chain, _) in chains {
            pipelines.push(&chain.first);
            for link in &chain.additional {
                let AndOr::And(next) = link else { return None };
                pipelines.push(next);
            }
        }
        let (last, earlier) = pipelines.split_last()?;
        self.subshell(|shell| {
            let is_silent =
                |command: &&Pipeline| shell.printed_by(command).is_some_and(|text| text.is_empty());
            earlier.iter().all(is_silent).then(|| shell.printed_by(last))?
        })
    }

    fn printed_by(&mut self, pipeline: &Pipeline) -> Option<Word> {
        let [ast::Command::Simple(command)] = &pipeline.seq[..] else { return None };
        let (name, mut words) = (&*command.word_or_name.as_ref()?.value, Vec::new());
        let items = command.suffix.as_ref().map_or(&[][..], |items| &items.0);
        for item in items {
            match item {
                Item::IoRedirect(IoRedirect::HereDocument(_, document))
                    if name == "cat" && items.len() == 1 =>
                {
                    return Some(self.here_document(document));
                }
                Item::Word(word) if word.value == "--" && name != "echo" => {}
                Item::Word(word) => words.extend(self.fields(&word.value)),
                Item::IoRedirect(_) if name == "cd" => {}
                _ => return None,
            }
        }
        let is_option = |word: &str| word.starts_with('-');
        let words = words.iter().map(|word| is_plain(word).then_some(word.as_str()));
        match (name, &words.collect::<Option<Vec<_>>>()?[..]) {
            ("pwd", []) => Some(self.variables.value("PWD").clone()),
            ("pwd", ["-P"]) => self.resolved("."),
            ("whoami", []) | ("id", ["-un"]) => Some(self.variables.value("USER").clone()),
            ("realpath", [path] | ["-e" | "-m", path])
            | ("readlink", ["-e" | "-f" | "-m", path])
                if !is_option(path) =>
            {
                self.resolved(path)
            }
            (_, [first, ..]) if first.is_empty() || is_option(first) => None,
            ("echo", words) => Some(words.join(" ").into()),
            ("dirname", [path]) => Some(parent(path).into()),
            ("basename", [path]) => {
                Some(last_name(path)).filter(|name| !name.is_empty()).map(Word::from)
            }
            ("cd", [dir]) => {
                self.change_dir(&Word::from(*dir));
                Some(Word::default())
            }
            _ => None,
        }
    }

    fn resolved(&self, path: &str) -> Option<Word> {
        let path = Some(self.absolute(&path.into())).filter(Word::is_known)?;
        Some(Word::lossy(self.files.real_path(path.as_ref())))
    }
}

fn parent(path: &str) -> &str {
    let parent =
        path.trim_end_matches('/').rsplit_once('/').map(|(dir, _)| dir.trim_end_matches('/'));
    parent.filter(|dir| !dir.is_empty()).unwrap_or(if path.starts_with('/') { "/" } else { "." })
}
