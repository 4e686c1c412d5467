//! What `sstage fetch` and `sstage sync` print.

use std::ffi::OsStr;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

use sstage_base::amount::Amount;
use sstage_base::message::{self, Problem, Result, shown};
use sstage_node::clean::Fetched;

/// One run's results on one node.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub node: String,
    copied: Vec<Copied>,
    warnings: Vec<Problem>,
    /// With none, the results are home.
    error: Option<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Copied {
    source: String,
    dest: String,
    #[serde(flatten)]
    amount: Amount,
}

impl Row {
    pub fn new(node: &OsStr, fetched: Result<Fetched>) -> Self {
        let Fetched { copied, warnings, failure } = fetched.unwrap_or_else(|problem| Fetched {
            copied: Vec::new(),
            warnings: Vec::new(),
            failure: Some(problem),
        });
        let copied = copied.into_iter().map(|(output, amount)| Copied {
            source: output.source.to_string(),
            dest: shown(&output.dest).to_string(),
            amount,
        });
        Self { node: shown(node).to_string(), copied: copied.collect(), warnings, error: failure }
    }
}

pub fn report(rows: &[Row], as_json: bool, verb: &str) -> ExitCode {
    if as_json {
        super::print(&message::json(&rows));
    }
    for Row { node, copied, warnings, error } in rows {
        for Copied { source, dest, amount } in copied.iter().filter(|_| !as_json) {
            super::print(
                &shown(&format!("{verb} `{source}` from {node} to {dest}: {amount}")).to_string(),
            );
        }
        warnings.iter().for_each(|warning| eprintln!("{}", warning.as_warning()));
        error.iter().for_each(|error| eprintln!("{}", error.as_error()));
    }
    if rows.iter().all(|row| row.error.is_none()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
