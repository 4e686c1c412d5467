//! Expands a word as the shell would, as far as that is possible without running anything.

use brush_parser::ParserOptions;
use brush_parser::ast::IoHereDocument;
use brush_parser::word::{
    self, Parameter, ParameterExpr, ParameterTestType, SpecialParameter, TildeExpr, WordPiece,
    WordPieceWithSource,
};

use super::flow::Shell;
use super::variables::{ARGUMENTS, MAX_VALUE_BYTES};
use super::{pattern, plain};
use sstage_site::submission::Word;

/// The fields that one word turns into.
#[derive(Default)]
struct Fields {
    done: Vec<Word>,
    open: Option<Word>,
    bytes: usize,
}

impl Fields {
    fn push(&mut self, text: &str) {
        self.bytes += text.len() + 1;
        if self.bytes <= MAX_VALUE_BYTES {
            self.open.get_or_insert_default().push(text);
        }
    }

    /// Adds the result of an expansion, which blanks split unless it is quoted.
    fn push_value(&mut self, text: &str, quoted: bool) {
        if quoted {
            return self.push(text);
        }
        for (index, part) in text.split([' ', '\t', '\n']).enumerate() {
            if index > 0 {
                self.close();
            }
            if !part.is_empty() {
                self.push(part);
            }
        }
    }

    fn close(&mut self) {
        self.done.extend(self.open.take());
    }

    fn finish(mut self) -> Vec<Word> {
        self.close();
        if self.bytes > MAX_VALUE_BYTES { vec![Word::unknown()] } else { self.done }
    }

    fn joined(mut self) -> Word {
        match self.open.take_if(|_| self.done.is_empty() && self.bytes <= MAX_VALUE_BYTES) {
            Some(only) => only,
            None => self.finish().join(" ").into(),
        }
    }
}

impl Shell<'_> {
    pub(super) fn fields(&mut self, word: &str) -> Vec<Word> {
        let mut fields = Fields::default();
        self.add_word(word, false, &mut fields);
        fields.finish()
    }

    /// The word unsplit, as in an assignment.
    pub(super) fn text(&mut self, word: &str) -> Word {
        let mut fields = Fields::default();
        self.add_word(word, true, &mut fields);
        fields.joined()
    }

    pub(super) fn here_document(&mut self, document: &IoHereDocument) -> Word {
        if !document.requires_expansion {
            return document.doc.value.as_str().into();
        }
        let Ok(pieces) = word::parse_heredoc(&document.doc.value, &ParserOptions::default()) else {
            return Word::unknown();
        };
        let mut fields = Fields::default();
        self.add_pieces(&pieces, true, &mut fields);
        fields.joined()
    }

    fn add_word(&mut self, word: &str, whole: bool, fields: &mut Fields) {
        if let Some(parts) = plain::parts(word) {
            for plain::Part { text, variable, is_quoted } in parts {
                for text in [text]
                    .into_iter()
                    .chain(variable.map(|name| self.variables.value(name).as_str()))
                {
                    fields.push_value(text, whole || is_quoted);
                }
            }
            return;
        }
        let options =
            ParserOptions { tilde_expansion_after_colon: whole, ..ParserOptions::default() };
        match word::parse(word, &options) {
            Ok(pieces) => self.add_pieces(&pieces, whole, fields),
            Err(_) => fields.push(Word::UNKNOWN),
        }
    }

    fn add_pieces(&mut self, pieces: &[WordPieceWithSource], quoted: bool, fields: &mut Fields) {
        for WordPieceWithSource { piece, .. } in pieces {
            match piece {
                WordPiece::Text(text) if quoted => fields.push(&text.replace("\\\n", "")),
                WordPiece::Text(text) => match text.split_once('{') {
                    Some((before, _)) => fields.push(&Word::starting_with(before)),
                    None => fields.push_value(text, false),
                },
                WordPiece::SingleQuotedText(text) => fields.push(text),
                WordPiece::AnsiCQuotedText(text) if !text.contains('\\') => fields.push(text),
                WordPiece::EscapeSequence(text) if text == "\\\n" => {}
                WordPiece::EscapeSequence(text) => fields.push(&text[1..]),
                WordPiece::DoubleQuotedSequence(inner) if inner.is_empty() => fields.push(""),
                WordPiece::DoubleQuotedSequence(inner) => self.add_pieces(inner, true, fields),
                WordPiece::TildeExpansion(TildeExpr::Home) => {
                    fields.push(self.variables.value("HOME"))
                }
                WordPiece::ParameterExpansion(expression) => {
                    self.add_parameter(expression, quoted, fields)
                }
                WordPiece::CommandSubstitution(text)
                | WordPiece::BackquotedCommandSubstitution(text) => {
                    let output = self.output_of(text).unwrap_or(Word::unknown());
                    fields.push_value(output.trim_end_matches('\n'), quoted);
                }
                _ => fields.push(Word::UNKNOWN),
            }
        }
    }

    fn add_parameter(&mut self, expression: &ParameterExpr, quoted: bool, fields: &mut Fields) {
        use ParameterExpr::*;
        let words = match expression {
            Parameter { parameter, indirect: false }
            | IndicateErrorIfNullOrUnset { parameter, indirect: false, .. } => {
                self.lookup(parameter)
            }
            UseDefaultValues { parameter, indirect: false, test_type, default_value }
            | AssignDefaultValues { parameter, indirect: false, test_type, default_value } => {
                let default = default_value.as_deref().unwrap_or_default();
                match (self.is_set(parameter, test_type), expression, parameter) {
                    (Some(false), AssignDefaultValues { .. }, word::Parameter::Named(name)) => {
                        let value = self.text(default);
                        self.assign(name, vec![value.clone()]);
                        Some(vec![value])
                    }
                    // `${NAME:-}` may only be there to quiet `set -u`.
                    (Some(false), _, word::Parameter::Named(_))
                        if default.is_empty() && self.variables.has_loaded_tools() =>
                    {
                        self.lookup(parameter)
                    }
                    (Some(false), ..) => return self.add_word(default, quoted, fields),
                    _ => self.lookup(parameter),
                }
            }
            UseAlternativeValue { parameter, indirect: false, test_type, alternative_value } => {
                match (self.is_set(parameter, test_type), alternative_value) {
                    (Some(true), Some(value)) => return self.add_word(value, quoted, fields),
                    (Some(_), _) => Some(vec![Word::default()]),
                    (None, _) => None,
                }
            }
            RemoveSmallestSuffixPattern { parameter, indirect: false, pattern: Some(pattern) } => {
                self.cut(parameter, pattern, true, false)
            }
            RemoveLargestSuffixPattern { parameter, indirect: false, pattern: Some(pattern) } => {
                self.cut(parameter, pattern, true, true)
            }
            RemoveSmallestPrefixPattern { parameter, indirect: false, pattern: Some(pattern) } => {
                self.cut(parameter, pattern, false, false)
            }
            RemoveLargestPrefixPattern { parameter, indirect: false, pattern: Some(pattern) } => {
                self.cut(parameter, pattern, false, true)
            }
            _ => None,
        };
        for (index, word) in words.unwrap_or(vec![Word::unknown()]).iter().enumerate() {
            if index > 0 {
                fields.close();
            }
            fields.push_value(word, quoted);
        }
    }

    fn is_set(&self, parameter: &Parameter, test: &ParameterTestType) -> Option<bool> {
        let Some(words) = self.lookup(parameter) else { return Some(false) };
        let value = Word::from(words.concat());

        (!value.is_all_unknown())
            .then_some(!value.is_empty() || matches!(test, ParameterTestType::Unset))
    }

    /// `None` if it is unset.
    fn lookup(&self, parameter: &Parameter) -> Option<Vec<Word>> {
        let all = |name, joined: bool| {
            let words = self.variables.variable(name).words?;
            Some(if joined { vec![words.join(" ").into()] } else { words.to_vec() })
        };
        let one = |name, index: usize| {
            let words = self.variables.variable(name).words?;
            // An unknown word may stand for any number of them.
            let is_placed = index == 0 || words.iter().take(index).all(Word::is_known);
            Some(vec![if is_placed { words.get(index)?.clone() } else { Word::unknown() }])
        };
        match parameter {
            Parameter::Named(name) => one(name, 0),
            Parameter::Positional(number @ 1..) => one(ARGUMENTS, *number as usize - 1),
            Parameter::NamedWithAllIndices { name, concatenate } => all(name, *concatenate),
            Parameter::Special(SpecialParameter::AllPositionalParameters { concatenate }) => {
                all(ARGUMENTS, *concatenate)
            }
            Parameter::Special(SpecialParameter::PositionalParameterCount) => {
                let words = all(ARGUMENTS, false).filter(|words| words.iter().all(Word::is_known));
                Some(vec![words.map_or(Word::unknown(), |words| words.len().to_string().into())])
            }
            _ => Some(vec![Word::unknown()]),
        }
    }

    /// `${NAME%PATTERN}` and its like.
    fn cut(
        &mut self,
        parameter: &Parameter,
        written: &str,
        at_end: bool,
        longest: bool,
    ) -> Option<Vec<Word>> {
        let [text] = &self.lookup(parameter)?[..] else { return None };
        Some(vec![pattern::cut(written, &self.text(written), text, at_end, longest)?])
    }
}
