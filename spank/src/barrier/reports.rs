//! What the barrier's tasks print, and what the barrier answers on their standard input.
//!
//! This is how a job's nodes find each other: Slurm carries the lines, to and from no one else.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use sstage_base::message::{Problem, listed};
use sstage_base::stored;
use sstage_state::task::{Gathered, LONGEST_VALUE};
use sstage_sys::channel::Channel;

/// A node that is this much later than all others, or has an older sstage, reads for itself.
const WAIT_FOR_NEXT_NODE: Duration = Duration::from_secs(10);

/// The field of a first value that names its node.
const NODE_FIELD: &str = "node";
const MOST_CAUSES: usize = 3;

#[derive(Serialize, Deserialize)]
pub enum Report {
    Value(serde_json::Value),
    Leave,
    Divided(String, u64),
    /// Its cause begins with the node's name.
    Failure(Problem),
}

impl Report {
    /// For the task with this number. False if the barrier could not be told.
    pub fn print(&self, task: u32) -> bool {
        let line = stored::json(&(task, self)) + "\n";
        line.len() <= LONGEST_VALUE
            && io::stdout().write_all(line.as_bytes()).and_then(|()| io::stdout().flush()).is_ok()
    }
}

/// For a task that has printed a value.
pub fn answer() -> Option<Gathered> {
    serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok()
}

/// All that the tasks printed but their values.
#[derive(Default)]
pub struct Reports {
    failures: Vec<Problem>,
    divisions: BTreeMap<String, BTreeSet<u64>>,
    /// What the tasks' own program printed.
    lines: Vec<String>,
}

impl Reports {
    /// Answers each round of values, until the step ends.
    pub fn gather(
        tasks: usize,
        output: UnixStream,
        input: &Channel,
        addresses: impl FnOnce(&[&str]) -> BTreeMap<String, IpAddr>,
    ) -> io::Result<Self> {
        let (mut reports, mut output, mut line) =
            (Self::default(), BufReader::new(output), Vec::new());
        // The tasks that are still to be heard in this round, and those that were.
        let (mut awaited, mut values): (BTreeSet<u32>, _) =
            ((0..tasks as u32).collect(), BTreeMap::new());
        let mut addresses = Some(addresses);
        loop {
            let is_first_round = addresses.is_some();
            let patience = (is_first_round && !values.is_empty()).then_some(WAIT_FOR_NEXT_NODE);
            output.get_ref().set_read_timeout(patience)?;
            match output.read_until(b'\n', &mut line) {
                Ok(0) => return Ok(reports),
                Ok(_) => {
                    if let Some((task, value)) = reports.note(&std::mem::take(&mut line))
                        && awaited.remove(&task)
                    {
                        values.extend(value.map(|value| (task, value)));
                    }
                    if !awaited.is_empty() || values.is_empty() {
                        continue;
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            let silent = std::mem::replace(&mut awaited, values.keys().copied().collect()).len();
            let nodes: Vec<&str> = values
                .values()
                .filter_map(|value: &serde_json::Value| value[NODE_FIELD].as_str())
                .collect();
            let look_up = addresses.take().filter(|_| !nodes.is_empty());
            let addresses = look_up.map(|look_up| look_up(&nodes)).unwrap_or_default();
            let values = std::mem::take(&mut values).into_values().collect();
            input.send(&Gathered { values, silent, addresses });
        }
    }

    /// Returns the task that has spoken, and its value if it sent one.
    fn note(&mut self, line: &[u8]) -> Option<(u32, Option<serde_json::Value>)> {
        let Ok((task, report)) = serde_json::from_slice(line) else {
            self.lines.push(String::from_utf8_lossy(line).trim_end().into());
            return None;
        };
        match report {
            Report::Value(value) => return Some((task, Some(value))),
            Report::Leave => {}
            Report::Divided(source, division) => {
                _ = self.divisions.entry(source).or_default().insert(division)
            }
            Report::Failure(problem) => self.failures.push(problem),
        }
        Some((task, None))
    }

    /// Nodes that staged apart have not compared their shares themselves.
    pub fn do_shares_fit(&self) -> bool {
        self.divisions.values().all(|divisions| divisions.len() == 1)
    }

    /// The nodes whose program printed `word` before their name.
    pub fn nodes_that_said(&self, word: &str) -> Option<String> {
        let names: Vec<_> = self.lines.iter().filter_map(|line| line.strip_prefix(word)).collect();
        (!names.is_empty()).then(|| listed(names))
    }

    /// One for each cause, with the nodes that had it.
    pub fn failures(&self) -> Vec<Problem> {
        let mut causes: Vec<(&str, Vec<&str>, &Problem)> = Vec::new();
        for problem in &self.failures {
            let parts = problem.cause.strip_prefix("node ").and_then(|rest| rest.split_once(": "));
            let (node, cause) =
                parts.map_or((None, &*problem.cause), |(node, cause)| (Some(node), cause));
            match causes.iter_mut().find(|(known, ..)| *known == cause) {
                Some((_, nodes, _)) => nodes.extend(node),
                None => causes.push((cause, node.into_iter().collect(), problem)),
            }
        }
        let name = |(cause, nodes, problem): (&str, Vec<&str>, &Problem)| match nodes.len() {
            0 | 1 => problem.clone(),
            _ => problem.clone().reworded(format!("nodes {}: {cause}", listed(nodes))),
        };
        causes.into_iter().take(MOST_CAUSES).map(name).collect()
    }
}
