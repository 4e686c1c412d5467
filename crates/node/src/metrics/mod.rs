//! A node's figures, in the text format of Prometheus.

mod textfile;

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use crate::cache::Cache;
use crate::clean::Kept;
use crate::counters::{CAUSES, Counters, Phase};
use crate::transfer::CopyDir;
use crate::{Scratch, disk_usage_within};
use sstage_base::message::Result;
use sstage_site::config::Config;
use sstage_site::config::units::Share;
use sstage_state::{Dir, Node};
pub use textfile::{PROGRAMS, keep_textfile_current, write_textfile};

/// For each of the jobs, the kept results and the trash.
const TIME_TO_MEASURE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub struct Metric {
    name: &'static str,
    #[serde(rename = "type")]
    kind: &'static str,
    help: &'static str,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    labels: std::collections::BTreeMap<&'static str, &'static str>,
    value: f64,
}

impl Metric {
    fn new(name: &'static str, help: &'static str) -> Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        Self { name, kind, help, samples: Vec::new() }
    }

    fn with(mut self, labels: &[(&'static str, &'static str)], value: f64) -> Self {
        self.samples.push(Sample { labels: labels.iter().copied().collect(), value });
        self
    }

    fn of(self, value: u64) -> Self {
        self.with(&[], value as f64)
    }

    fn by(self, label: &'static str, values: &[(&'static str, u64)]) -> Self {
        values
            .iter()
            .fold(self, |metric, &(name, value)| metric.with(&[(label, name)], value as f64))
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, kind, help, samples } = self;
        writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        samples.iter().try_for_each(|Sample { labels, value }| {
            let labels: Vec<_> =
                labels.iter().map(|(key, text)| format!("{key}=\"{text}\"")).collect();
            match labels.is_empty() {
                true => writeln!(f, "{name} {value}"),
                false => writeln!(f, "{name}{{{}}} {value}", labels.join(",")),
            }
        })
    }
}

/// For root. A machine where no job has run has only the counters.
pub fn gather(config: &Config) -> Result<Vec<Metric>> {
    let node = Node::existing(config.clone())?;
    let mut metrics = of_counters(&node.as_ref().map(Counters::of).unwrap_or_default());
    metrics.push(
        Metric::new(
            "sstage_pruned_bytes_total",
            "Bytes of checkpoints that were pruned from this machine.",
        )
        .of(sstage_prune::notes::pruned_bytes(&config.prune)),
    );
    let Some(node) = node else { return Ok(metrics) };
    let of_disk =
        |scratch: Scratch| Ok([of_scratch(&node, &scratch)?, of_results(&node, &scratch)?]);
    let of_disk: Result<_> = Scratch::existing(&config.scratch.root, config)
        .and_then(|scratch| scratch.map(of_disk).transpose());
    metrics.push(
        Metric::new("sstage_scratch_usable", "Whether the scratch root is there and safe to use.")
            .of(of_disk.is_ok().into()),
    );
    metrics.extend(of_disk.into_iter().flatten().flatten().flatten());
    Ok(metrics)
}

fn of_counters(counters: &Counters) -> Vec<Metric> {
    let Counters { from_source, from_peers, from_cache, waits, wait_seconds, .. } = *counters;
    let mut failures =
        Metric::new("sstage_failures_total", "Copies into or out of scratch that failed.");
    for phase in [Phase::StageIn, Phase::StageOut] {
        for cause in CAUSES {
            let count = counters.failures(phase, cause) as f64;
            failures = failures.with(&[("phase", phase.name()), ("cause", cause)], count);
        }
    }
    vec![
        Metric::new(
            "sstage_staged_bytes_total",
            "Bytes of finished copies, by where they came from.",
        )
        .by("from", &[("source", from_source), ("peers", from_peers), ("cache", from_cache)]),
        Metric::new("sstage_waits_total", "Copies that a job waited for.").of(waits),
        Metric::new("sstage_wait_seconds_total", "Seconds that jobs waited for their data.")
            .with(&[], wait_seconds),
        failures,
    ]
}

fn of_scratch(node: &Node, scratch: &Scratch) -> Result<Vec<Metric>> {
    let (size, free) = (scratch.capacity()?, scratch.free(Share::Bytes(0))?.bytes);
    let versions = Cache::open(node, scratch)?.versions()?;
    let cache: u64 = versions.iter().map(|version| version.space().bytes).sum();
    let all_in = |dir: Dir| Ok(measure(&dir, dir.names()?));
    let (kept, trash) = (scratch.kept().and_then(all_in)?.0, scratch.trash().and_then(all_in)?.0);
    let running = node.jobs()?.iter().map(|job| job.id.to_string()).collect();
    let (held, work) = (measure(&scratch.root, running), scratch.work().and_then(all_in)?);
    let rest = size.saturating_sub(free).saturating_sub(cache).saturating_sub(kept + trash);
    // With too many files to count in time, the jobs are taken to hold all that nothing else does.
    let jobs = if held.1 && work.1 { held.0 + work.0 } else { rest };
    let uses = [("jobs", jobs), ("cache", cache), ("kept", kept), ("trash", trash)];
    Ok(vec![
        Metric::new("sstage_scratch_size_bytes", "Size of the scratch disk.").of(size),
        Metric::new("sstage_scratch_free_bytes", "Free room on the scratch disk.").of(free),
        Metric::new("sstage_scratch_used_bytes", "Room that is taken on the scratch disk, by use.")
            .by("use", &uses),
    ])
}

/// Says too whether all was counted.
fn measure(parent: &Dir, names: Vec<String>) -> (u64, bool) {
    let began = Instant::now();
    let each = names.iter().map(|name| {
        disk_usage_within(parent, name, TIME_TO_MEASURE.saturating_sub(began.elapsed()))
    });
    each.fold((0, true), |sum, (bytes, is_whole)| (sum.0 + bytes, sum.1 && is_whole))
}

fn of_results(node: &Node, scratch: &Scratch) -> Result<Vec<Metric>> {
    let (jobs, kept) = (node.jobs()?, Kept::waiting_for(0, node, scratch)?);
    let copying = jobs.iter().filter_map(CopyDir::running_stage_out).count() as u64;
    let failing = jobs.iter().filter_map(|job| job.live_failure()).count() as u64;
    let pending = [("copying", copying), ("failing", failing), ("kept", kept.len() as u64)];
    let first_expiry = kept.iter().map(|kept| kept.note.until).min().map(|time| {
        Metric::new(
            "sstage_kept_expiry_timestamp_seconds",
            "When the next kept results are deleted.",
        )
        .of(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs())
    });
    let pending = Metric::new("sstage_results_pending", "Jobs whose results are not home yet.")
        .by("state", &pending);
    Ok([pending].into_iter().chain(first_expiry).collect())
}
