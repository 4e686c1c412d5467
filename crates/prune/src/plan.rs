//! Decides what goes. It sees plain values only, and keeps whatever it is unsure of.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::num::{NonZeroU32, NonZeroU64};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::contents::{Evidence, is_temporary};
use super::layouts::Quirk;
use super::name;
use super::pointer::PointerRole;
use super::references::References;
use super::run::{Obstacle, Pointer, RunDir, Save};
use super::verdict::{Reason, RunPlan, Verdict};
use sstage_base::message::shown;
use sstage_site::config::SavePattern;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeepRules {
    pub keep: NonZeroU32,
    pub every: Option<NonZeroU64>,
    pub patterns: Vec<SavePattern>,
    /// Also prune series whose framework chooses its survivors by a metric.
    pub ranked: bool,
    pub min_age: Duration,
    pub retire_after: Option<Duration>,
}

impl KeepRules {
    pub fn keeping(keep: NonZeroU32) -> Self {
        let (every, patterns, min_age) = (None, Vec::new(), Duration::ZERO);
        Self { keep, every, patterns, ranked: false, min_age, retire_after: None }
    }
}

pub fn plan(run: &RunDir, references: &References, rules: &KeepRules, now: SystemTime) -> RunPlan {
    let stopped =
        run.fault.clone().or_else(|| references.fault_beside(run)).or_else(|| bad_pointer(run));
    let age = |time| now.duration_since(time).unwrap_or_default();
    let recent = age(run.touched) < rules.min_age;
    let retire = rules.retire_after.filter(|&after| {
        age(run.touched.max(run.changed)) >= after
            && run.self_contained
            && run.saves.iter().any(|save| save.evidence != Evidence::Unfinished)
            && !recent
            && stopped.is_none()
            && references.pin_on(&run.path).is_none()
            && references.pointer_from_outside(run).is_none()
    });
    let mut plan = RunPlan { path: run.path.clone(), stopped, retire: false, saves: Vec::new() };
    if let (Some(after), Some(name)) = (retire, run.path.file_name()) {
        let reason = Reason::Untouched(humantime::format_duration(after).to_string());
        let whole = verdict(name, reason, run.touched);
        let (bytes, disk_bytes) = (Some(run.bytes), Some(run.disk_bytes));
        plan.saves.push(Verdict { bytes, disk_bytes, members: vec![name.into()], ..whole });
        return RunPlan { retire: true, ..plan };
    }
    for series in run.saves.chunk_by(|a, b| a.series == b.series) {
        for (save, reason) in series.iter().zip(decide(series, run, references, rules)) {
            let (bytes, members) = (Some(save.bytes), save.members.clone());
            plan.saves.push(Verdict {
                bytes,
                disk_bytes: Some(save.disk_bytes),
                members,
                ..verdict(&save.name, reason, save.modified)
            });
        }
    }
    plan.saves.extend(run.others.iter().map(|name| {
        let reason = match name.as_bytes() {
            name if is_temporary(name) => Reason::Unfinished,
            name if name::is_special(name) => Reason::Special,
            _ => Reason::Unknown,
        };
        verdict(name, reason, run.touched)
    }));
    if plan.stopped.is_some() {
        plan.spare(&Reason::Stopped, |_| true);
    }
    plan.spare(&Reason::Recent, |_| recent);
    plan
}

fn verdict(name: &OsStr, reason: Reason, modified: SystemTime) -> Verdict {
    let (fate, members, modified) = (reason.fate(), Vec::new(), super::seconds(modified));
    Verdict { name: name.into(), bytes: None, disk_bytes: None, fate, reason, members, modified }
}

fn bad_pointer(run: &RunDir) -> Option<String> {
    let dangles = |pointer: &&Pointer| {
        let last = pointer.text.file_name().filter(|&last| Some(last) != pointer.file.file_name());
        matches!(pointer.role, PointerRole::Tracker | PointerRole::Target)
            && pointer.resolved.is_none()
            && !run.saves.iter().any(|save| save.is_named_by(&pointer.text))
            && !run.others.iter().any(|name| Some(&**name) == last)
    };
    if let Some(Pointer { file, text, .. }) = run.pointers.iter().find(dangles) {
        return Some(format!("{} names {}, which is not there", shown(file), shown(text)));
    }
    let needs_tracker = |save: &Save| save.layout.quirk == Some(Quirk::NeedsTracker);
    let tracked = run.pointers.iter().any(|pointer| pointer.role == PointerRole::Tracker);
    (run.saves.iter().any(needs_tracker) && !tracked)
        .then(|| "latest_checkpointed_iteration.txt is missing".into())
}

/// A reason for each save of one series, which is ordered by number.
fn decide(
    series: &[Save],
    run: &RunDir,
    references: &References,
    rules: &KeepRules,
) -> Vec<Reason> {
    let mut by_time: Vec<usize> = (0..series.len()).collect();
    by_time.sort_by_key(|&index| series[index].modified);
    let mut reasons = doubts(series, &by_time, run, rules);
    let whole = |index: &usize| reasons[*index].is_none();
    let newest_by_number: Vec<usize> = (0..series.len()).rev().filter(whole).collect();
    let newest_by_time: Vec<usize> = by_time.into_iter().rev().filter(whole).collect();
    let orders = [&newest_by_number, &newest_by_time];

    let [numbered, timed] =
        orders.map(|order| &order[..order.len().min(rules.keep.get() as usize)]);
    for &index in numbered {
        reasons[index] = Some(Reason::NewestByNumber);
    }
    for &index in timed {
        let both = reasons[index].is_some();
        reasons[index] = Some(if both { Reason::Newest } else { Reason::NewestByTime });
    }
    let last_is_doubtful = series[0].layout.quirk == Some(Quirk::SeedAndFinal);
    for order in orders {
        let mut candidates = order.iter().skip(last_is_doubtful.into());
        if let Some(&index) = candidates.find(|&&index| series[index].resumes) {
            reasons[index].get_or_insert(Reason::Resumes);
        }
    }
    for (metric, index) in extremes(series, &newest_by_number) {
        reasons[index].get_or_insert_with(|| Reason::Best(metric.into()));
    }
    let reasons = series
        .iter()
        .zip(reasons)
        .map(|(save, reason)| reason.or_else(|| protection(save, run, references, rules)));
    reasons.map(|reason| reason.unwrap_or(Reason::Superseded(rules.keep.get()))).collect()
}

/// Why each save may not be whole. Such a save stays, and does not count toward KEEP.
fn doubts(
    series: &[Save],
    by_time: &[usize],
    run: &RunDir,
    rules: &KeepRules,
) -> Vec<Option<Reason>> {
    let trackers = run.pointers.iter().filter(|pointer| pointer.role == PointerRole::Tracker);
    let tracked = trackers
        .flat_map(|tracker| series.iter().filter(|save| save.is_named_by(&tracker.text)))
        .map(|save| save.number)
        .min();
    let needs_tracker = series[0].layout.quirk == Some(Quirk::NeedsTracker);
    let mut doubts = vec![None; series.len()];
    // Sorted sizes so far: of saves that hold weights alone, and of those that can resume.
    let mut sizes: [Vec<u64>; 2] = Default::default();
    for &index in by_time {
        let save = &series[index];
        // Without a marker, weights alone may be a save whose optimizer is yet to come.
        let earlier = &mut sizes[usize::from(save.resumes || save.evidence == Evidence::Unmarked)];
        doubts[index] = if save.obstacle == Some(Obstacle::NotOwned) {
            Some(Reason::NotOwned)
        } else if save.obstacle == Some(Obstacle::Unread) {
            Some(Reason::Unread)
        } else if save.evidence == Evidence::Unfinished {
            Some(Reason::Unfinished)
        } else if tracked.map_or(needs_tracker, |number| save.number > number) {
            Some(Reason::AboveTracker)
        } else {
            let strict = rules.keep.get() == 1 && Some(&index) == by_time.last();
            let short = is_short(save, earlier, strict);
            earlier.insert(earlier.partition_point(|&size| size <= save.bytes), save.bytes);
            short.then_some(Reason::Short)
        };
    }
    doubts
}

/// Whether `save` is suspiciously small. A full disk cuts saves short, and a copy that was killed
/// may have written the marker before the weights.
fn is_short(save: &Save, earlier: &[u64], strict: bool) -> bool {
    const SMALL_FILES: u64 = 64 << 10;
    let Some(&largest) = earlier.last() else { return false };
    let usual = earlier[earlier.len() / 2];
    save.bytes
        < match save.evidence {
            Evidence::Marked => usual.saturating_sub(SMALL_FILES.max(usual / 10)),
            _ if strict => largest,
            _ => largest - largest / 100,
        }
}

/// Nothing on disk says whether a metric should be high or low, so both ends count as best.
fn extremes<'a>(series: &'a [Save], newest_first: &[usize]) -> Vec<(&'a str, usize)> {
    let mut metrics: BTreeMap<&str, Vec<(f64, usize)>> = BTreeMap::new();
    for &index in newest_first {
        for (metric, score) in &series[index].scores {
            metrics.entry(metric).or_default().push((*score, index));
        }
    }
    let ends = metrics.into_iter().flat_map(|(metric, mut scores)| {
        scores.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (low, high) = (scores[0].0, scores[scores.len() - 1].0);
        // Names round their metrics, so any of those that tie may be the best.
        scores.retain(|&(score, _)| low != high && (score == low || score == high));
        scores.into_iter().map(move |(_, index)| (metric, index))
    });
    ends.collect()
}

/// The reason, if there is one, to keep a save that newer ones have replaced.
fn protection(
    save: &Save,
    run: &RunDir,
    references: &References,
    rules: &KeepRules,
) -> Option<Reason> {
    let near = |file: &Path| file.strip_prefix(&run.path).unwrap_or(file).into();
    let named = |listed: bool| {
        let mut pointers =
            run.pointers.iter().filter(|p| (p.role == PointerRole::Listed) == listed);
        pointers.find(|pointer| save.is_named_by(&pointer.text)).map(|pointer| &*pointer.file)
    };
    if let Some(pin) = save.names().find_map(|name| references.pin_on(&run.path.join(name))) {
        return Some(Reason::Pinned(near(pin)));
    }
    if let Some(file) = named(false).or_else(|| references.pointer_to(run, save)) {
        return Some(Reason::Pointer(near(file)));
    }
    if let Some(every) = rules.every.filter(|&every| save.number.1 % every == 0) {
        return Some(Reason::Milestone(every.get()));
    }
    match save.layout.quirk {
        _ if save.obstacle == Some(Obstacle::HardLinked) => Some(Reason::HardLinked),
        Some(Quirk::Ranked) if !rules.ranked => Some(Reason::Ranked),
        Some(Quirk::OnlyListed) if named(true).is_none() => Some(Reason::Unlisted),
        Some(Quirk::SeedAndFinal) if save.number.1 == 0 => Some(Reason::Seed),
        _ if save.exported => Some(Reason::Export),
        _ => name::is_special(save.name.as_bytes()).then_some(Reason::Special),
    }
}

#[cfg(test)]
mod tests;
