//! Chooses how a source is copied or surveyed.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use super::control::Meter;
use super::roots::{named_roots, roots};
use super::write::Writer;
use super::{Control, Hooks, Options, Report, Seen, Source, Totals, archive, remote, tree};
use sstage_base::message::Result;

/// Makes `parent/name` the copy of `source`. After an error, what was copied so far stays.
///
/// When extracting, `control` and [`Hooks::copied`] follow the archives, as a survey does, and the
/// report counts their members.
pub fn run(
    source: &Source,
    parent: BorrowedFd,
    name: &OsStr,
    options: &Options,
    control: &Control,
    hooks: &dyn Hooks,
) -> Result<Report> {
    let meter = Meter::new(control, hooks);
    let writer = Writer::new(parent, name, options, &meter)?;
    let unpacked = if let Some(store) = &options.store {
        remote::run(source, store, &writer)?
    } else if source.extract {
        let (files, bytes) =
            archive::extract(&source.wanted_paths(options, control)?, None, &writer)?;
        Some(Report { files, bytes, ..Report::default() })
    } else {
        tree::copy(&roots(source, options, control)?, &writer)?;
        None
    };
    writer.finish()?;
    let report = meter.into_report();
    let &Report { files, bytes, packed, .. } = unpacked.as_ref().unwrap_or(&report);
    Ok(Report { files, bytes, packed, ..report })
}

/// As [`run`] for a glob whose `matches` are known. Their last names must differ.
pub fn run_matches(
    matches: Vec<PathBuf>,
    parent: BorrowedFd,
    name: &OsStr,
    options: &Options,
    control: &Control,
    hooks: &dyn Hooks,
) -> Result<Report> {
    let meter = Meter::new(control, hooks);
    let writer = Writer::new(parent, name, options, &meter)?;
    tree::copy(&named_roots(matches)?, &writer)?;
    writer.finish()?;
    Ok(meter.into_report())
}

/// Visits what [`run`] would read, without opening a file.
pub fn survey(
    source: &Source,
    options: &Options,
    control: &Control,
    visit: &(dyn Fn(&Seen) -> Result<()> + Sync),
) -> Result<Totals> {
    let meter = Meter::new(control, &());
    if let Some(store) = &options.store {
        return remote::survey(source, store, (options, &meter), visit, |_| Ok(()));
    } else if source.extract {
        return archive::survey(&source.wanted_paths(options, control)?, options, control, visit);
    }
    super::survey::roots(&roots(source, options, control)?, options, &meter, visit, None)
}
