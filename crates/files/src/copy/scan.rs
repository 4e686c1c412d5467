//! Decides what belongs to a source, so that a survey and a copy always agree.

use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, readlinkat};
use nix::sys::stat::{FileStat, fstat, fstatat};

use super::control::Meter;
use super::exclude::Selection;
use super::links::LinkRepair;
use super::notices::Notices;
use super::read::Devices;
use super::{Options, identity, links, problems};
use crate::walk::{DirHandle, FileKind, Visitor, Walk, WalkDir, Way};
use sstage_base::message::{Problem, Result, shown};

/// A file or tree to copy. A link here is followed.
#[derive(Default)]
pub struct Root {
    pub path: PathBuf,
    /// Its name inside the destination, or empty if it is the destination itself.
    pub name: OsString,
    /// The matches of a `**` below it. Such a root is the only one.
    pub only: Option<Arc<Selection>>,
}

/// What is done with the entries that belong.
pub trait Action: Sync + Sized {
    /// What it keeps for each directory.
    type Made: Send + Sync;
    type Job: Send;

    /// `None` leaves the directory out.
    fn directory(&self, entry: &SourceEntry<Self>, stat: &FileStat) -> Result<Option<Self::Made>>;
    fn leave(&self, level: &SourceDir<Self::Made>) -> Result<()>;
    /// `stat` is given if the scan needed it anyway.
    fn file(&self, entry: SourceEntry<Self>, stat: Option<FileStat>) -> Result<()>;
    fn link(&self, entry: &SourceEntry<Self>, target: &OsStr) -> Result<()>;
    fn job(&self, entry: SourceEntry<Self>, job: Self::Job) -> Result<()>;
}

/// A directory of the source.
pub struct SourceDir<M> {
    pub made: M,
    /// `None` for the start, which holds the roots.
    pub stat: Option<FileStat>,
    /// The copy's name.
    pub name: OsString,
    /// Levels below a root, or below the last link that was followed.
    depth: usize,
}

pub enum ScanJob<J> {
    /// Visit the roots from this one on.
    Roots(usize),
    Entry(EntryName, J),
}

pub struct Scan<'a, A> {
    action: &'a A,
    roots: &'a [Root],
    options: &'a Options,
    pub meter: &'a Meter<'a>,
    pub devices: Devices,
    saw_python: AtomicBool,
    notices: Notices,
}

#[derive(Clone)]
pub struct EntryName {
    pub source: OsString,
    /// The copy's name, for a root.
    pub renamed: Option<OsString>,
    pub follow: bool,
    /// It is known to be a link, and is followed.
    pub is_link: bool,
}

/// One entry of a source, as a scan hands it to its action.
pub struct SourceEntry<'a, 's, A: Action> {
    pub scan: &'a Scan<'s, A>,
    pub walk: &'a Walk<'a, Scan<'s, A>>,
    pub dir: &'a Arc<WalkDir<SourceDir<A::Made>>>,
    pub name: EntryName,
}

impl<A: Action> SourceEntry<'_, '_, A> {
    /// Empty for a root that is the destination itself.
    pub fn new_name(&self) -> &OsStr {
        self.name.renamed.as_ref().unwrap_or(&self.name.source)
    }

    /// Below the destination name.
    pub fn path(&self) -> PathBuf {
        let above = self.dir.ancestors().map(|dir| dir.note.name.as_os_str());
        let names: Vec<&OsStr> = [self.new_name()].into_iter().chain(above).collect();
        names.into_iter().rev().filter(|name| !name.is_empty()).collect()
    }

    pub fn label(&self) -> PathBuf {
        self.dir.place.label(&self.name.source)
    }

    /// Unlike the label, it is never shortened.
    pub fn source(&self) -> PathBuf {
        let above = self.dir.ancestors().map(|dir| dir.place.name());
        let names: Vec<&OsStr> = [&*self.name.source].into_iter().chain(above).collect();
        names.into_iter().rev().filter(|name| !name.is_empty()).collect()
    }

    /// Where this link leads in the end, as a path below the top.
    fn target_in_tree(&self) -> Option<(PathBuf, FileKind)> {
        let source = self.source();
        let top = source.ancestors().nth(self.path().iter().count())?.canonicalize().ok()?;
        let target = source.canonicalize().ok()?;
        let kind = FileKind::of_mode(nix::sys::stat::stat(&target).ok()?.st_mode);
        Some((target.strip_prefix(top).ok()?.into(), kind))
    }

    /// Makes a call on the source's directory and name, and retries after a transient error.
    pub fn read<T>(&self, call: impl Fn(BorrowedFd, &OsStr) -> nix::Result<T>) -> Result<T> {
        let result = self.dir.place.with(|dir| call(dir, &self.name.source));
        result.map_err(|errno| problems::reading(&self.label(), errno))
    }

    pub fn stat(&self) -> Result<FileStat> {
        let flags = if self.name.follow { AtFlags::empty() } else { AtFlags::AT_SYMLINK_NOFOLLOW };
        self.read(|dir, name| fstatat(dir, name, flags))
    }

    /// Has the next free thread call [`Action::job`] on this entry.
    pub fn share(&self, job: A::Job) {
        self.walk.share(self.dir.hold(), ScanJob::Entry(self.name.clone(), job));
    }

    /// Has [`Action::job`] called on this entry later.
    pub fn defer(&self, job: A::Job) {
        self.walk.defer(self.dir.hold(), ScanJob::Entry(self.name.clone(), job));
    }

    pub fn warn(&self, what: &str, hint: &str) {
        self.scan.meter.warn(Problem::new(format!("{} {what}", shown(&self.label()))).hint(hint));
    }

    /// It warns once in a scan.
    pub fn warn_if_python(&self) {
        let name = &self.name.source;
        if (name == "pyvenv.cfg" || name == "conda-meta")
            && !self.scan.options.confined
            && !self.scan.saw_python.swap(true, Relaxed)
        {
            let place = self.dir.place.label("");
            let cause = "is a Python environment, whose bin/activate and other scripts lead back to the original";
            let hint = "do not activate the copy: put its bin first in PATH, and start programs with `python -m MODULE`";
            self.scan.meter.warn(Problem::new(format!("{} {cause}", shown(&place))).hint(hint));
        }
    }

    /// For a file that is copied. One file alone is always of one version.
    pub fn note_age(&self, stat: &FileStat) {
        if !self.scan.options.confined && !self.new_name().is_empty() {
            self.scan.notices.see_file(stat, || self.label());
        }
    }

    /// For a link that stays one.
    pub fn note_link(&self, target: &OsStr) {
        if self.scan.options.confined {
            return;
        }
        if let Err(problem) = self.read(|dir, name| fstatat(dir, name, AtFlags::empty()))
            && leads_nowhere(&problem)
        {
            let fault = if problem.is(Errno::ELOOP) { "forms a loop" } else { "does not exist" };
            let what = format!("is a link to {}, which {fault}", shown(target));
            self.warn(&what, "it was copied as it is; repair it if it is needed");
        } else if !self.scan.options.follow {
            self.scan.notices.see_link(target.as_ref(), || self.label());
        }
    }
}

/// Walks `roots` in one pool of threads. `made` stands for the directory that holds them.
pub fn run<A: Action>(
    action: &A,
    made: A::Made,
    roots: &[Root],
    options: &Options,
    meter: &Meter,
) -> Result<()> {
    let (devices, saw_python) = Default::default();
    let scan = Scan { action, roots, options, meter, devices, saw_python, notices: Notices::new() };
    let level = SourceDir { made, stat: None, name: OsString::new(), depth: 0 };
    let start = WalkDir::start(DirHandle::working_directory(), level);
    Walk::run(&scan, &meter.control.limiter, &start, ScanJob::Roots(0))?;
    scan.notices.warnings().for_each(|warning| meter.warn(warning));
    Ok(())
}

impl<A: Action> Visitor for Scan<'_, A> {
    type Note = SourceDir<A::Made>;
    type Job = ScanJob<A::Job>;

    fn entry(
        &self,
        walk: &Walk<Self>,
        dir: &Arc<WalkDir<Self::Note>>,
        name: OsString,
        kind: Option<FileKind>,
    ) -> Result<()> {
        let name = EntryName { source: name, renamed: None, follow: false, is_link: false };
        self.visit(SourceEntry { scan: self, walk, dir, name }, kind)
    }

    fn job(&self, walk: &Walk<Self>, dir: &Arc<WalkDir<Self::Note>>, job: Self::Job) -> Result<()> {
        match job {
            ScanJob::Entry(name, job) => {
                self.action.job(SourceEntry { scan: self, walk, dir, name }, job)
            }
            ScanJob::Roots(index) => {
                let Some(root) = self.roots.get(index) else { return Ok(()) };
                if index + 1 < self.roots.len() {
                    walk.defer(dir.hold(), ScanJob::Roots(index + 1));
                }
                let (source, renamed) = (root.path.clone().into(), Some(root.name.clone()));
                let name = EntryName { source, renamed, follow: false, is_link: false };
                self.root(SourceEntry { scan: self, walk, dir, name })
            }
        }
    }

    fn leave(&self, dir: &WalkDir<Self::Note>) -> Result<()> {
        self.action.leave(&dir.note)
    }

    fn unlistable(&self, dir: &WalkDir<Self::Note>, errno: Errno) -> Result<()> {
        Err(problems::reading(&dir.place.label(""), errno))
    }
}

impl<A: Action> Scan<'_, A> {
    fn root(&self, mut entry: SourceEntry<A>) -> Result<()> {
        if self.excludes(&entry, None) {
            return Ok(());
        }
        let mut stat = entry.stat();
        entry.name.follow = true;
        if stat.as_ref().is_ok_and(|stat| FileKind::of_mode(stat.st_mode) == FileKind::Link) {
            (entry.name.is_link, stat) = (true, entry.stat());
        }
        match stat {
            // A dangling link among several roots is one entry like any other.
            Err(problem)
                if entry.name.is_link
                    && !entry.new_name().is_empty()
                    && leads_nowhere(&problem) =>
            {
                (entry.name.follow, entry.name.is_link) = (false, false);
                self.keep_link(&entry, &entry.read(|dir, name| readlinkat(dir, name))?)
            }
            stat => self.visit_by_stat(stat?, entry),
        }
    }

    fn visit(&self, entry: SourceEntry<A>, listed_as: Option<FileKind>) -> Result<()> {
        match listed_as {
            _ if self.excludes(&entry, listed_as) => Ok(()),
            Some(kind) => self.dispatch(entry, kind, None),
            None => self.visit_by_stat(entry.stat()?, entry),
        }
    }

    fn selection(&self) -> Option<&Selection> {
        self.roots.first()?.only.as_deref()
    }

    fn leaves_some_out(&self) -> bool {
        !self.options.exclude.is_empty() || self.selection().is_some()
    }

    fn is_left_out(&self, path: &Path, is_directory: bool) -> bool {
        self.options.exclude.matches(path, is_directory)
            || self.selection().is_some_and(|only| only.passes_over(path))
    }

    fn excludes(&self, entry: &SourceEntry<A>, kind: Option<FileKind>) -> bool {
        self.leaves_some_out()
            && !entry.new_name().is_empty()
            && self.is_left_out(&entry.path(), kind == Some(FileKind::Directory))
    }

    fn is_in_share(&self, entry: &SourceEntry<A>) -> bool {
        self.options.share.as_ref().is_none_or(|share| share.has_file(|| entry.path()))
    }

    /// A link goes where its target does, or it would dangle.
    fn keep_link(&self, entry: &SourceEntry<A>, target: &OsStr) -> Result<()> {
        let is_wanted = match &self.options.share {
            Some(share) if share.is_of_files() && Path::new(target).is_relative() => {
                match entry.target_in_tree() {
                    Some((_, FileKind::Directory)) => true,
                    Some((path, _)) => share.has_file(|| path),
                    None => self.is_in_share(entry),
                }
            }
            _ => self.is_in_share(entry),
        };
        if is_wanted { self.action.link(entry, target) } else { Ok(()) }
    }

    fn visit_by_stat(&self, stat: FileStat, entry: SourceEntry<A>) -> Result<()> {
        match FileKind::of_mode(stat.st_mode) {
            FileKind::Directory if !entry.name.follow => {
                entry.walk.revisit_as_directory(entry.dir, &entry.name.source);
                Ok(())
            }
            kind if self.excludes(&entry, Some(kind)) => Ok(()),
            kind => self.dispatch(entry, kind, Some(stat)),
        }
    }

    fn dispatch(
        &self,
        entry: SourceEntry<A>,
        kind: FileKind,
        stat: Option<FileStat>,
    ) -> Result<()> {
        let special = match kind {
            FileKind::File if !self.is_in_share(&entry) => return Ok(()),
            FileKind::File => return self.action.file(entry, stat),
            FileKind::Directory => return self.directory(&entry),
            FileKind::Link => return self.link(entry),
            FileKind::Socket => "a socket",
            FileKind::Pipe => "a pipe",
            FileKind::Device => "a device",
        };
        if entry.new_name().is_empty() {
            let cause = format!("cannot copy {}: it is {special}", shown(&entry.label()));
            return Err(Problem::new(cause).hint("name a file or a directory"));
        }
        entry.warn(&format!("is {special}, and was left out"), "exclude it to silence this");
        Ok(())
    }

    fn directory(&self, entry: &SourceEntry<A>) -> Result<()> {
        let way = match (entry.name.follow, self.options.confined) {
            (true, _) => Way::Following,
            (false, true) => Way::SameMount,
            (false, false) => Way::Direct,
        };
        let unreadable = |errno| problems::reading(&entry.label(), errno);
        let place = match entry.dir.place.child(&entry.name.source, way) {
            Err(Errno::EXDEV) => {
                entry.warn("is a mount, and was left out", "copy what it holds separately");
                return Ok(());
            }
            opened => opened.map_err(unreadable)?,
        };
        let stat = place.with(|dir| fstat(dir)).map_err(unreadable)?;
        place.with(|dir| Ok(self.devices.of(entry.walk, dir, &stat))).map_err(unreadable)?;
        if let Some(made) = self.action.directory(entry, &stat)? {
            let depth = if entry.name.follow { 0 } else { entry.dir.note.depth + 1 };
            let level = SourceDir { made, stat: Some(stat), name: entry.new_name().into(), depth };
            entry.walk.descend(entry.dir, place, level);
        }
        Ok(())
    }

    /// What the copy of a link points to. `None` if it gets the content.
    fn way_in_copy(&self, link: &SourceEntry<A>, target: &OsStr) -> Result<Option<OsString>> {
        let (Options { doomed, follow, confined, .. }, depth) = (self.options, link.dir.note.depth);
        let is_absolute = Path::new(target).is_absolute();
        let leaves = link.read(|dir, _| Ok(links::leaves_tree(dir, depth, target)))?;
        let out_of_reach = match doomed {
            Some(doomed) => Some(doomed.as_path()).filter(|_| is_absolute || leaves),
            None => Some("/".as_ref()).filter(|_| is_absolute && *follow),
        };
        let repair = |top| link.read(|dir, name| Ok(links::repair(dir, depth, name, top)));
        let way = match out_of_reach.map(repair).transpose()?.flatten() {
            Some(LinkRepair::Content) => return Ok(None),
            Some(LinkRepair::Relative(way)) => way.into_os_string(),
            None if leaves && !confined => return Ok(None),
            None => target.into(),
        };
        if *confined || !self.leaves_some_out() {
            return Ok(Some(way));
        }
        let path = link.path();
        let is_match = self.selection().is_some_and(|only| only.names(&path));
        let is_cut = |step: &Path, is_last: bool| {
            let is_directory = || link.source().is_dir();
            self.is_left_out(step, true)
                && (!is_last || self.is_left_out(step, false) || is_directory())
        };
        Ok((!is_match && !links::passes(&path, way.as_ref(), is_cut)).then_some(way))
    }

    fn link(&self, mut entry: SourceEntry<A>) -> Result<()> {
        let target = entry.read(|dir, name| readlinkat(dir, name))?;
        if let Some(way) = self.way_in_copy(&entry, &target)? {
            return self.keep_link(&entry, &way);
        }
        match entry.read(|dir, name| fstatat(dir, name, AtFlags::empty())) {
            Ok(stat) if self.would_loop(&entry, &stat)? => {
                let what = "is a link to a directory that holds it, and stays a link";
                entry.warn(what, "remove or exclude the link");
                self.keep_link(&entry, &target)
            }
            Ok(stat) => {
                (entry.name.follow, entry.name.is_link) = (true, true);
                self.visit_by_stat(stat, entry)
            }
            Err(problem) if leads_nowhere(&problem) => self.keep_link(&entry, &target),
            Err(problem) => Err(problem),
        }
    }

    fn would_loop(&self, link: &SourceEntry<A>, target: &FileStat) -> Result<bool> {
        let wanted = identity(target);
        let mut entered = link.dir.ancestors().filter_map(|dir| dir.note.stat.as_ref());
        Ok(FileKind::of_mode(target.st_mode) == FileKind::Directory
            && (entered.any(|stat| identity(stat) == wanted)
                || link.read(|dir, _| Ok(links::lies_above(wanted, dir)))?))
    }
}

/// Whether following a link failed because it dangles or loops.
fn leads_nowhere(problem: &Problem) -> bool {
    [Errno::ENOENT, Errno::ENOTDIR, Errno::ELOOP, Errno::ENAMETOOLONG]
        .into_iter()
        .any(|errno| problem.is(errno))
}
