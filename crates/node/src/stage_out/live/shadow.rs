//! Learns what to resume from a bucket. Pruning reads directories, so it is shown one in scratch
//! with the same names, sizes and times. Only the small files that it reads have their content.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::{Target, upload};
use crate::stage_out::bucket::Bucket;
use crate::stage_out::tree::{self, FileInfo};
use sstage_base::message::{Context, Result};
use sstage_base::stored::Bytes;
use sstage_files::copy::side_by_side;
use sstage_files::walk::RequestLimiter;
use sstage_prune::saves::{self, Resumed};

const LARGEST_READ: u64 = 64 << 20;

pub fn resumed(target: &Target, bucket: &Bucket, scratch: &Path) -> Result<Resumed> {
    let mut objects = bucket.beneath(&target.dest)?;
    objects.retain(|(path, _)| !path.as_os_str().as_encoded_bytes().starts_with(b".sstage-"));
    let (mut flagged, all) = (Resumed::default(), objects.clone());
    let paths: HashSet<&Path> = all.iter().map(|(path, _)| &**path).collect();
    objects.retain(|(path, _)| {
        let Some((member, flag)) = flagged_above(target, path, &paths) else { return true };
        let member = Bytes::from(member);
        if flagged.left_out.last() != Some(&member) {
            flagged.unfinished.push(member.clone());
            flagged.left_out.extend([Bytes::from(&flag), member]);
        }
        false
    });
    let top = scratch.join(".sstage-resumed");
    tree::remove(&top)?;
    fs::create_dir(&top).on("make", &top)?;
    side_by_side(&objects, target.threads(), |_, (path, object)| {
        let is_read = object.bytes <= LARGEST_READ && path.file_name().is_some_and(saves::is_read);
        let content = is_read.then(|| target.volume.bytes(&target.at_dest(path))).transpose()?;
        // Staging will refuse a key that is both a file and a prefix, and say why.
        let _ = make(&top.join(path), object, content.flatten());
        Ok(())
    })?;
    let resumed = saves::resumed(&top, &target.patterns, &RequestLimiter::default());
    tree::remove(&top)?;
    let mut resumed = resumed?;
    resumed.unfinished.extend(flagged.unfinished);
    resumed.left_out.extend(flagged.left_out);
    Ok(resumed)
}

/// The directory or file that `path` belongs to, if that is of a save with a flag, and the flag.
fn flagged_above<'p>(
    target: &Target,
    path: &'p Path,
    all: &HashSet<&Path>,
) -> Option<(&'p Path, PathBuf)> {
    path.ancestors().find_map(|member| {
        let flag = upload::flag_over(target, member, member != path)?;
        all.contains(&*flag).then_some((member, flag))
    })
}

fn make(path: &Path, object: &FileInfo, content: Option<Vec<u8>>) -> std::io::Result<()> {
    fs::create_dir_all(tree::parent(path))?;
    fs::write(path, content.as_deref().unwrap_or_default())?;
    let file = File::options().write(true).open(path)?;
    file.set_len(content.map_or(object.bytes, |content| content.len() as u64))?;
    file.set_modified(object.modified)
}
