//! What a group's copies add up to. Every node has the same outcomes, and so the same verdict.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::transfer::Exchanged;
use sstage_base::message::{Problem, Result, listed};

/// An outcome must fit on one line of the barrier step.
const MOST_MISSED: usize = 3;
const LONGEST_FAULT: usize = 200;

/// A node's value in the second round.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    version: u64,
    from_source: u64,
    from_others: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    silent: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    slow: Vec<String>,
    /// This node's name, and why it read for itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fault: Option<(String, String)>,
}

impl Outcome {
    pub fn of(
        reader: &mut Reader,
        node: &str,
        version: u64,
        name: impl Fn(usize) -> Option<String>,
    ) -> Result<Self> {
        let names = |ranks: &[usize]| {
            ranks.iter().take(MOST_MISSED).filter_map(|rank| name(*rank)).collect()
        };
        let missed = reader.missed()?;
        let (silent, slow) = (names(&missed.silent), names(&missed.slow));
        let short = |problem: &Problem| {
            let ascii = problem
                .cause
                .chars()
                .map(|c| if c.is_ascii_graphic() || c == ' ' { c } else { '?' });
            (node.into(), ascii.take(LONGEST_FAULT).collect())
        };
        let Reader { from_source, from_others, .. } = *reader;
        Ok(Self {
            version,
            from_source,
            from_others,
            silent,
            slow,
            fault: reader.fault.as_ref().map(short),
        })
    }
}

pub struct Verdict {
    pub is_one_version: bool,
    /// Some nodes could not get from the others what those had read.
    pub is_cut_off: bool,
    pub exchanged: Exchanged,
    /// One for all that went wrong.
    pub warning: Option<Problem>,
}

impl Verdict {
    /// `absent` are the nodes that never came to the first round.
    pub fn of(outcomes: &[Outcome], absent: &[String]) -> Self {
        let sum =
            |part: fn(&Outcome) -> u64| outcomes.iter().map(part).fold(0, u64::saturating_add);
        let faults: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.fault.as_ref()).collect();
        let mut named = BTreeSet::<&str>::new();
        let mut causes = Vec::new();
        for (nodes, what) in [
            (
                faults.iter().map(|(node, _)| node.as_str()).collect(),
                format!("read alone ({})", faults.first().map_or("", |fault| &fault.1)),
            ),
            (
                most_named(outcomes.iter().flat_map(|outcome| &outcome.silent)),
                "did not answer the other nodes".into(),
            ),
            (
                most_named(outcomes.iter().flat_map(|outcome| &outcome.slow)),
                "fell behind the other nodes".into(),
            ),
            (
                absent.iter().map(String::as_str).collect(),
                "came late or with an older sstage".into(),
            ),
        ] {
            let new: Vec<&str> =
                nodes.into_iter().filter(|node: &&str| !named.contains(node)).collect();
            named.extend(&new);
            causes.extend((!new.is_empty()).then(|| format!("{} {what}", listed(new))));
        }
        let warning = (!causes.is_empty()).then(|| {
            Problem::new(format!("{}, so the source was read more than once", causes.join("; ")))
                .hint("the data is whole; if this repeats, an admin should run `sstage doctor` there, and open [exchange] ports between the nodes")
        });
        Self {
            is_one_version: outcomes.windows(2).all(|pair| pair[0].version == pair[1].version),
            is_cut_off: !faults.is_empty()
                || outcomes.iter().any(|outcome| !outcome.silent.is_empty()),
            exchanged: Exchanged {
                nodes: outcomes.len(),
                from_source: sum(|one| one.from_source),
                from_others: sum(|one| one.from_others),
            },
            warning,
        }
    }
}

/// A node that is cut off blames some of the others, but most of those blame that one.
fn most_named<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    let mut counts = BTreeMap::<&str, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let most = counts.values().copied().max().unwrap_or(0);
    counts.into_iter().filter(|(_, count)| 2 * count > most).map(|(name, _)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missing(silent: &[&str]) -> Outcome {
        Outcome { silent: silent.iter().map(ToString::to_string).collect(), ..Outcome::default() }
    }

    #[test]
    fn the_node_that_is_cut_off_is_named_and_not_those_that_it_blames() {
        let outcomes =
            [missing(&["n4"]), missing(&["n4"]), missing(&["n4"]), missing(&["n1", "n2", "n3"])];
        let cause = Verdict::of(&outcomes, &[]).warning.unwrap().cause;
        assert_eq!(
            cause,
            "n4 did not answer the other nodes, so the source was read more than once"
        );
    }

    #[test]
    fn a_node_with_a_fault_of_its_own_is_named_once() {
        let killed = Outcome {
            fault: Some(("n2".into(), "killed".into())),
            version: 1,
            ..Outcome::default()
        };
        let verdict = Verdict::of(&[missing(&["n2"]), killed], &["n3".into()]);
        assert!(verdict.is_cut_off && !verdict.is_one_version);
        assert!(verdict.warning.unwrap().cause.starts_with("n2 read alone (killed); n3 came late"));
    }
}
