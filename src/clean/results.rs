//! `--stage-out`: copies results home as the user, and tells them in the job's log when it cannot.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use crate::config::Config;
use crate::config::units::Span;
use crate::copy::{self, Excludes, Options, Source};
use crate::message::{Context, Problem, Result, shown};
use crate::node::{Node, Record};
use crate::request::{Output, TMP_DIR};
use crate::stage::Copied;
use crate::sys::{Owner, Unprivileged, process};
use crate::volume::{MountTable, Volume};

const LOG_PATIENCE: Duration = Duration::from_secs(3);

/// An error means that scratch may hold results which are nowhere else.
pub fn copy_out(node: &Node, record: &Record) -> Result<()> {
    if record.outputs.is_empty() {
        return Ok(());
    }
    let owner = Owner::look_up(record.job.uid, record.job.gid)?;
    let limit = super::deadline::stage_out_limit(&node.config);
    let copy_all = |as_user| -> Vec<Result<Option<Copied>>> {
        record
            .outputs
            .iter()
            .map(|output| copy_one(&node.config, &record.scratch_path(), output, as_user))
            .collect()
    };
    let outcomes = process::as_user(&owner, limit.0, copy_all)
        .map_err(|problem| unfinished(problem, limit))?;
    let (mut first_problem, mut left_out) = (None, Vec::new());
    for (Output { source, dest }, outcome) in record.outputs.iter().zip(outcomes) {
        match outcome {
            Ok(Some(Copied { amount, warnings, .. })) => {
                log::info!("copied {source} out to {}: {amount}", shown(dest));
                left_out.extend(warnings.iter().map(Problem::as_warning));
            }
            // Of several nodes, often only one writes results.
            Ok(None) if record.job.several_nodes => log::info!("there is no {source} to copy out"),
            Ok(None) => drop(first_problem.get_or_insert(Problem::new(format!(
                "the job left no `{source}` in scratch to copy out"
            )))),
            Err(problem) => drop(first_problem.get_or_insert(problem)),
        }
    }
    if !left_out.is_empty() {
        tell_user(record, &left_out.join("\n"));
    }
    first_problem.map_or(Ok(()), Err)
}

fn unfinished(problem: Problem, limit: Span) -> Problem {
    match problem.is(nix::errno::Errno::ETIMEDOUT) {
        true => {
            Problem::new(format!("copying results out took longer than stage_out_timeout, {limit}"))
        }
        false => problem.within("copying results out"),
    }
}

/// `None` if the job made no such source.
fn copy_one(
    config: &Config,
    scratch: &Path,
    output: &Output,
    _: Unprivileged,
) -> Result<Option<Copied>> {
    let source = scratch.join(&*output.source);
    let Some(about) = crate::node::absent_is_none(source.metadata().on("read", &source))? else {
        return Ok(None);
    };
    let mut dest = output.dest.canonicalize().unwrap_or_else(|_| output.dest.clone());
    if !about.is_dir() && dest.is_dir() {
        dest.push(source.file_name().unwrap_or_default());
    }
    let (parent, name) = dest
        .parent()
        .zip(dest.file_name())
        .ok_or_else(|| Problem::new(format!("cannot copy onto {}", shown(&dest))))?;
    fs::create_dir_all(parent).on("make", parent)?;
    let doomed = scratch.canonicalize().on("read", scratch)?;
    if parent.canonicalize().is_ok_and(|parent| parent.join(name).starts_with(&doomed)) {
        return Err(Problem::new(format!(
            "cannot copy results to {}: it is in the job's scratch",
            shown(&dest)
        )));
    }
    let exclude = if output.source.is_top() {
        Excludes::new(&[format!("/{TMP_DIR}")])?
    } else {
        Excludes::default()
    };
    let options = Options {
        exclude,
        merge: true,
        flush: true,
        confined: true,
        doomed: Some(doomed),
        parent_label: parent.into(),
    };
    let control =
        config.volume_of(&dest, &MountTable::read()?).map(Volume::control).unwrap_or_default();
    // O_PATH, as a drop box may be written but not listed.
    let parent = File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_DIRECTORY)
        .open(parent)
        .on("open", parent)?;
    let report = copy::run(&Source::plain(source), parent.as_fd(), name, &options, &control, &())?;
    Ok(Some(report.into()))
}

/// Appends to the job's log, if that is a file which exists and which the user may write.
pub fn tell_user(record: &Record, message: &str) {
    let Some(log) = &record.log else { return };
    let append = |_: Unprivileged| -> Result<()> {
        let mut file = File::options()
            .append(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&log.0)
            .on("open", &log.0)?;
        file.write_all(format!("{message}\n").as_bytes()).on("write", &log.0)
    };
    let told = Owner::look_up(record.job.uid, record.job.gid)
        .and_then(|owner| process::as_user(&owner, LOG_PATIENCE, append)?);
    told.unwrap_or_else(|problem| log::info!("the user was not told in the job's log: {problem}"));
}
