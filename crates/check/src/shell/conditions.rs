//! `test`, `[` and `[[`. Only questions about known text have an answer: the node's files may differ from ours.

use brush_parser::ast::ExtendedTestExpr;

use super::flow::{ExitStatus, Shell, is_plain};
use super::pattern;
use sstage_site::submission::Word;

pub fn test(question: &[&str]) -> ExitStatus {
    answer(question).map_or(ExitStatus::Unknown, ExitStatus::Known)
}

fn answer(question: &[&str]) -> Option<bool> {
    let is_empty = |text: &str| (!Word::from(text).is_all_unknown()).then_some(text.is_empty());
    let is_fixed = |text: &str| is_plain(&Word::from(text)) && !text.contains('%');
    match *question {
        [] => Some(false),
        [text] | ["-n", text] => is_empty(text).map(|is_empty| !is_empty),
        ["-z", text] => is_empty(text),
        ["!", ref rest @ ..] if rest.len() <= 3 => answer(rest).map(|is_true| !is_true),
        [left, _, right] if !is_fixed(left) || !is_fixed(right) => None,
        [left, "=" | "==", right] => Some(left == right),
        [left, "!=", right] => Some(left != right),
        // It fails with a complaint.
        ["", "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge", _] => Some(false),
        [left, comparison, right] => {
            let order = left.parse::<i64>().ok()?.cmp(&right.parse().ok()?);
            match comparison {
                "-eq" => Some(order.is_eq()),
                "-ne" => Some(order.is_ne()),
                "-lt" => Some(order.is_lt()),
                "-le" => Some(order.is_le()),
                "-gt" => Some(order.is_gt()),
                "-ge" => Some(order.is_ge()),
                _ => None,
            }
        }
        _ => None,
    }
}

impl Shell<'_> {
    pub(super) fn extended_test(&mut self, question: &ExtendedTestExpr) -> ExitStatus {
        use ExtendedTestExpr::*;
        match question {
            Parenthesized(inner) => self.extended_test(inner),
            Not(inner) => self.extended_test(inner).negated(),
            And(left, right) | Or(left, right) => {
                let decides = ExitStatus::Known(matches!(question, Or(..)));
                match (self.extended_test(left), self.extended_test(right)) {
                    (left, right) if left == decides || right == decides => decides,
                    (left, right) if left == right => left,
                    _ => ExitStatus::Unknown,
                }
            }
            UnaryTest(name, word) => {
                let words = ["test".into(), name.to_string().into(), self.text(&word.value)];
                self.record(&words, &[]);
                test(&[&words[1], &words[2]])
            }
            BinaryTest(name, left, written) => {
                let (left, right) = (self.text(&left.value), self.text(&written.value));
                let is_match = pattern::matches(&written.value, &right, &left)
                    .map_or(ExitStatus::Unknown, ExitStatus::Known);
                match &*name.to_string() {
                    "==" => is_match,
                    "!=" => is_match.negated(),
                    name => test(&[if left.is_empty() { "0" } else { &left }, name, &right]),
                }
            }
        }
    }
}
