//! A copy that is made from a listing and from pieces, whoever reads those. It knows no network.
//!
//! One node makes the listing. Each then cuts it into the same `pieces`, and has an `assembly`
//! that takes them in any order, from the `source` or from another node's `stock`. Last, one node
//! looks for `changes` in each page, and the others adopt its versions.

mod assembly;
mod changes;
mod packed;
mod pieces;
mod source;
mod stock;
mod tar_stream;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::sync::Mutex;

pub use super::listing::{Entry, EntryKind, Listing, PAGE_ENTRIES, Stat};
pub use assembly::{Assembled, Assembly, assemble};
pub use packed::unpack;
pub use pieces::Pieces;
pub use stock::Stock;
pub use tar_stream::write_tar;

use super::control::Meter;
use super::lister::Lister;
use super::listing::MAX_PAGE_BYTES;
use super::{Control, Options, Seen, Source, Totals};
use crate::walk::lock;
use sstage_base::message::{Problem, Result};

/// No page, piece or part of a file is longer.
pub const MAX_BYTES: usize = MAX_PAGE_BYTES + (2 << 20);

/// As [`super::survey`], and writes the listing to `file`. It also gives the warnings of a copy.
pub fn list(
    source: &Source,
    options: &Options,
    control: &Control,
    file: File,
    visit: &(dyn Fn(&Seen) -> Result<()> + Sync),
) -> Result<(Listing, Totals, Vec<Problem>)> {
    let mut listing = Listing::new(file);
    if !source.extract || options.store.is_some() {
        let (lister, meter) = (Lister::new(listing), Meter::new(control, &()));
        let totals = match &options.store {
            Some(store) => {
                super::remote::survey(source, store, (options, &meter), visit, |entry| {
                    lister.add_entry(entry)
                })?
            }
            None => {
                let roots = super::roots::roots(source, options, control)?;
                super::survey::roots(&roots, options, &meter, visit, Some(&lister))?
            }
        };
        return Ok((lister.finish()?, totals, meter.into_report().warnings));
    }
    let archives = Mutex::new(Vec::new());
    let totals = super::survey(source, options, control, &|seen| {
        lock(&archives).push((std::path::PathBuf::from(seen.name), Stat::from(seen.stat)));
        visit(seen)
    })?;
    let mut archives = std::mem::take(&mut *lock(&archives));
    archives.sort_unstable_by(|one, other| one.0.cmp(&other.0));
    let entries: Vec<Entry> = (archives.into_iter().enumerate())
        .map(|(number, (source, stat))| Entry {
            source: source.into(),
            path: number.to_string().into(),
            kind: EntryKind::File,
            stat,
            object: None,
        })
        .collect();
    entries.chunks(PAGE_ENTRIES).try_for_each(|page| listing.add_entries(page))?;
    Ok((listing, totals, Vec::new()))
}
