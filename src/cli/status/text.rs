//! The status in words.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::node::{CopyRow, JobRow, KeptRow, Listing, Size};
use super::queue::QueuedJob;
use crate::cli::on_nodes;
use sstage_base::amount::Amount;
use sstage_base::message::{bytes, counted, shown};
use sstage_slurm::host_list::compress;

/// A job on more nodes is only summed up.
const MOST_NODES_SHOWN: usize = 4;

pub fn of_node(Listing { jobs, kept }: &Listing) -> String {
    let mut lines = Vec::new();
    for row @ JobRow { job, user, scratch, ending, size, .. } in jobs {
        let ending = if *ending { ", ending" } else { "" };
        let scratch =
            scratch.as_ref().map_or("no scratch".into(), |path| format!("{path} holds {size}"));
        lines.push(format!("job {job} ({user}{ending}): {scratch}"));
        lines.extend(indented(details(row)));
    }
    lines.extend(kept.iter().flat_map(kept_lines));
    if lines.is_empty() { "No job holds anything on this node.".into() } else { joined(lines) }
}

pub fn of_job(job: &QueuedJob, shows_all: bool) -> String {
    let rows: Vec<&JobRow> = job.answers.iter().flat_map(|answer| &answer.listing.jobs).collect();
    let mut lines = if rows.len() > 1 { summary(&rows) } else { Vec::new() };
    if shows_all || rows.len() <= MOST_NODES_SHOWN {
        for row in &rows {
            lines.push(format!("{} holds {}", row.node, row.size));
            lines.extend(indented(details(row)));
        }
    } else {
        lines.extend(alike(&rows));
    }
    let empty = job
        .answers
        .iter()
        .filter(|answer| answer.listing.jobs.is_empty() && answer.listing.kept.is_empty());
    let empty: Vec<_> = empty.map(|answer| &answer.node).collect();
    if !empty.is_empty() {
        let what = if job.has_ended { "no results are kept" } else { "the job holds nothing" };
        lines.push(format!("{what} on {}", compress(&empty)));
    }
    for kept in job.answers.iter().flat_map(|answer| &answer.listing.kept) {
        lines.push(format!("on {}:", kept.node));
        lines.extend(indented(kept_lines(kept)));
    }
    for problem in
        on_nodes::by_problem(job.unanswered.iter().map(|silent| (&*silent.node, &silent.error)))
    {
        lines.push(problem.to_string());
        lines.extend(problem.hint.map(|hint| format!("  hint: {hint}")));
    }
    joined([heading(job)].into_iter().chain(indented(lines)).collect())
}

fn heading(QueuedJob { label, name, state, reason, nodes, .. }: &QueuedJob) -> String {
    let rest = match state.as_str() {
        "" => return format!("job {label}: Slurm has forgotten it"),
        "PENDING" => format!(" ({reason})"),
        "COMPLETING" => {
            format!(" on {nodes}, where its results are being copied out or its scratch freed")
        }
        _ if nodes.is_empty() => String::new(),
        _ => format!(" on {nodes}"),
    };
    format!("job {label} ({name}): {}{rest}", state.to_lowercase())
}

fn details(row: &JobRow) -> Vec<String> {
    let copies = row.copies.iter().filter(|copy| !copy.sources.is_empty());
    let copies = copies.map(|copy| format!("{}: {copy}", copy.sources.join(", ")));
    copies.chain(row.results.as_ref().map(|results| results.detail.clone())).collect()
}

fn unfinished(row: &JobRow) -> impl Iterator<Item = &CopyRow> {
    row.copies
        .iter()
        .filter(|copy| !["ready", "failed"].contains(&&*copy.state) && !copy.sources.is_empty())
}

fn summary(rows: &[&JobRow]) -> Vec<String> {
    let held = rows.iter().fold(Size::default(), |sum, row| Size {
        disk_bytes: sum.disk_bytes.saturating_add(row.size.disk_bytes),
        at_least: sum.at_least || row.size.at_least,
    });
    let mut lines = vec![format!("{} hold {held} in all", counted(rows.len() as u64, "node"))];
    let busy = || rows.iter().flat_map(|row| unfinished(row).map(move |copy| (&row.node, copy)));
    // A copy that has yet to show progress is behind all that have.
    let lag = |(_, copy): &(_, &CopyRow)| {
        (copy.seconds_left.unwrap_or(u64::MAX), copy.waiting_for.is_none())
    };
    let Some((node, slowest)) = busy().max_by_key(lag) else { return lines };
    let copies = || rows.iter().flat_map(|row| &row.copies);
    let sum = |amounts: &mut dyn Iterator<Item = Amount>| {
        bytes(amounts.fold(Amount::default(), |a, b| a + b).bytes)
    };
    let (done, total) = (
        sum(&mut copies().map(|copy| copy.done)),
        sum(&mut copies().filter_map(|copy| copy.total)),
    );
    let rate =
        bytes(busy().filter_map(|(_, copy)| copy.bytes_a_second).fold(0, u64::saturating_add));
    let count = rows.iter().filter(|row| unfinished(row).next().is_some()).count();
    lines.push(format!("still staging on {count} of them: {done} of {total}, {rate}/s"));
    lines.push(format!("the slowest is {node}: {slowest}"));
    lines
}

/// What the nodes wait for, their failures and their results, each once with the nodes that have it.
fn alike(rows: &[&JobRow]) -> Vec<String> {
    let mut groups: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for row in rows {
        let copies = row.copies.iter().filter(|copy| !copy.sources.is_empty()).map(|copy| {
            match &*copy.state {
                "waiting" | "failed" => copy.detail.clone(),
                "ready" => format!("staged {}", copy.sources.join(", ")),
                state => state.into(),
            }
        });
        let results = row.results.iter().map(|results| match &*results.state {
            "copying-out" => "copying results out".into(),
            _ => results.detail.replace(&format!("/{}", row.node), "/NODE"),
        });
        copies.chain(results).for_each(|line| groups.entry(line).or_default().push(&row.node));
    }
    groups.into_iter().map(|(line, nodes)| format!("{}: {line}", compress(&nodes))).collect()
}

fn kept_lines(KeptRow { path, user, size, until, reason, hint, .. }: &KeptRow) -> Vec<String> {
    let more =
        [reason.clone()].into_iter().chain(hint.as_ref().map(|hint| format!("hint: {hint}")));
    let first = format!("kept results: {path} ({user}, {size}), until {until}");
    [first].into_iter().chain(indented(more.collect())).collect()
}

fn indented(lines: Vec<String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("  {line}"))
}

/// Another node's answer is its user's text.
fn joined(lines: Vec<String>) -> String {
    lines.iter().map(|line| shown(line).to_string()).collect::<Vec<_>>().join("\n")
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.at_least { "at least " } else { "" }, bytes(self.disk_bytes))
    }
}

impl fmt::Display for CopyRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)?;
        match (&self.waiting_for, self.total, self.bytes_a_second) {
            (Some(_), Some(total), _) => {
                write!(f, ", at {} of {}", bytes(self.done.bytes), bytes(total.bytes))?
            }
            (None, _, Some(rate)) => write!(f, ", {}/s", bytes(rate))?,
            _ => {}
        }
        if let Some(left @ 1..) = self.seconds_left {
            write!(f, ", about {} left", humantime::format_duration(Duration::from_secs(left)))?;
        }
        if self.background && self.state != "ready" {
            f.write_str(", in the background")?;
        }
        Ok(())
    }
}
