//! Chooses how a source is copied or surveyed.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use super::control::Meter;
use super::scan::Root;
use super::write::Writer;
use super::{Control, Hooks, Options, Report, Seen, Source, Totals, archive, glob, tree};
use crate::message::Result;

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
    let unpacked = if source.extract {
        Some(archive::extract(&source.paths(control)?, &writer)?)
    } else {
        tree::copy(&roots(source, control)?, &writer)?;
        None
    };
    writer.finish()?;
    let report = meter.into_report();
    let (files, bytes) = unpacked.unwrap_or((report.files, report.bytes));
    Ok(Report { files, bytes, ..report })
}

/// Visits what [`run`] would read, without opening a file.
pub fn survey(
    source: &Source,
    options: &Options,
    control: &Control,
    visit: &(dyn Fn(&Seen) -> Result<()> + Sync),
) -> Result<Totals> {
    if source.extract {
        return archive::survey(&source.paths(control)?, options, control, visit);
    }
    super::survey::roots(&roots(source, control)?, options, control, visit)
}

impl Source {
    /// `path` is taken as a pattern if it has wildcards and nothing has that very name.
    pub fn named(path: PathBuf, extract: bool) -> Self {
        Self { glob: glob::is_pattern(&path), path, extract }
    }

    pub(super) fn paths(&self, control: &Control) -> Result<Vec<PathBuf>> {
        if self.glob { glob::expand(&self.path, control) } else { Ok(vec![self.path.clone()]) }
    }
}

fn roots(source: &Source, control: &Control) -> Result<Vec<Root>> {
    let paths = source.paths(control)?;
    if source.glob {
        glob::require_distinct_names(&paths)?;
    }
    let root = |path: PathBuf| {
        let name = path.file_name().filter(|_| source.glob).unwrap_or_default().into();
        Root { path, name }
    };
    Ok(paths.into_iter().map(root).collect())
}
