//! Links among kept results, which still name the place that the job's directory had.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::RunInfo;
use super::paths::{open_parent, real_path};
use sstage_base::message::{Context, Result};
use sstage_files::copy::{self, Control, Options, Source};
use sstage_files::remove::unseal;
use sstage_files::walk::lock;
use sstage_sys::Unprivileged;

/// Aims the links that lead into `former` at `kept`. One that leads to staged data
/// which has been freed is aimed at that data's source.
pub fn mend_links(run: &RunInfo, former: &Path, kept: &Path, _: Unprivileged) -> Result<()> {
    let (links, real_kept) = (Mutex::new(Vec::new()), real_path(kept));
    let mut options = Options::default();
    options.confined = true;
    copy::survey(&Source::plain(kept), &options, &Control::default(), &|seen| {
        if seen.stat.st_mode & libc::S_IFMT == libc::S_IFLNK {
            lock(&links).push(kept.join(seen.path));
        }
        Ok(())
    })?;
    let formers = [former.to_owned(), real_path(former)];
    let at_source = |target: &Path| {
        let below = real_path(target).strip_prefix(&real_kept).ok()?.to_owned();
        run.staged.iter().filter(|staged| !staged.shares_place).find_map(|staged| {
            let rest = below.strip_prefix(&*staged.place).ok()?;
            Some(Path::new(&*staged.source).iter().chain(rest).collect::<PathBuf>())
        })
    };
    for link in lock(&links).iter() {
        let old = link.read_link().on("read", link)?;
        let moved =
            formers.iter().find_map(|former| Some(kept.join(old.strip_prefix(former).ok()?)));
        let target = moved.clone().unwrap_or_else(|| link.with_file_name(&old));
        let is_gone = target.symlink_metadata().is_err();
        if let Some(new) = is_gone.then(|| at_source(&target)).flatten().or(moved) {
            replace(link, &new)?;
        }
    }
    Ok(())
}

fn replace(link: &Path, target: &Path) -> Result<()> {
    let (dir, temporary) = (link.with_file_name(""), link.with_file_name(".sstage-link"));
    let mode = unseal(open_parent(&dir)?.as_fd(), ".".as_ref());
    let _ = fs::remove_file(&temporary);
    let replaced = symlink(target, &temporary).and_then(|()| fs::rename(&temporary, link));
    let _ = mode.map(|mode| fs::set_permissions(&dir, mode));
    replaced.on("mend the link", link)
}
