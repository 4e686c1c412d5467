//! Chooses how a source is copied or surveyed.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;

use super::control::Meter;
use super::scan::Root;
use super::write::Writer;
use super::{Control, Hooks, Options, Report, Seen, Source, Totals, tree};
use crate::message::{Problem, Result};

/// Makes `parent/name` the copy of `source`. After an error, what was copied so far stays.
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
    tree::copy(&roots(source)?, &writer)?;
    writer.finish()?;
    Ok(meter.into_report())
}

/// Visits what [`run`] would copy, without opening a file.
pub fn survey(
    source: &Source,
    options: &Options,
    control: &Control,
    visit: &(dyn Fn(&Seen) -> Result<()> + Sync),
) -> Result<Totals> {
    super::survey::roots(&roots(source)?, options, control, visit)
}

fn roots(source: &Source) -> Result<Vec<Root>> {
    if source.glob || source.extract {
        return Err(Problem::new("globs and archives are not supported"));
    }
    Ok(vec![Root { path: source.path.clone(), name: Default::default() }])
}
