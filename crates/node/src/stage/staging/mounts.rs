//! The sources whose DEST is a mount: images, and those that are copied in the background.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use super::{Route, Staging};
use crate::cache::{self, MakeMountPoints, TREE};
use crate::scratch::MOUNTED;
use crate::stage::cached::{self, Wanted};
use crate::stage::group::Cached;
use crate::stage::image::{Image, Unpack};
use crate::stage::input::Input;
use crate::stage::mounter::{Point, What};
use crate::stage::open::{self, About};
use crate::stage::publish::StagedTree;
use crate::stage::reader::Reader;
use crate::transfer::{State, Summary, Transfer};
use sstage_base::message::{Context, Problem, ProblemKind, Result, counted, shown};
use sstage_base::stored;
use sstage_site::request::{Item, ScratchPath};
use sstage_site::volume::MountTable;
use sstage_sys::{Descriptor, command, path_of};

type Opened = Option<(Descriptor, About)>;

impl Staging<'_> {
    /// `None` for a source that is only copied.
    pub(super) fn open(&mut self, input: &mut Input, mounts: &MountTable) -> Result<Opened> {
        if let Some(why) = obstacle(input, &self.reader.transfer).filter(|_| input.item.background)
        {
            self.wait_after_all(input, why);
        }
        input.format = input.location.format;
        if input.access.is_some() || (!input.item.background && !input.item.mount) {
            return Ok(None);
        }
        let (file, about) = open::open(&mut self.reader, input)?;
        // What comes from other nodes is for FUSE alone. Without that, one more read beats unpacking.
        let has_fuse = about.format.is_some_and(|format| command::exists(format.fuse_program()));
        // Warming gives the kernel its copy, which also serves the jobs that will use FUSE.
        let is_exchanged = has_fuse
            && !input.item.warm
            && self.group.would_exchange(input, &self.reader.transfer, mounts);
        (input.format, input.trusted_image) =
            (about.format, Some(file.clone()).filter(|_| about.is_trusted && !is_exchanged));
        Ok(Some((file, about)))
    }

    fn wait_after_all(&mut self, input: &mut Input, why: Problem) {
        input.item.background = false;
        self.summary.warnings.push(
            why.within(format_args!(
                "the job waited for the copy of {}",
                shown(&*input.item.source)
            )),
        );
    }

    /// The source, mounted to be shown until its copy is whole. `None` if the job gets the copy at once.
    pub(super) fn stand_in(
        &mut self,
        input: &mut Input,
        opened: Opened,
        cached: Cached,
    ) -> Result<Option<Point>> {
        let Some((file, about)) = opened.filter(|_| input.item.background) else { return Ok(None) };
        if let Some(why) = about.differs {
            self.wait_after_all(input, why);
            return Ok(None);
        }
        // One file is checked with one request.
        let is_quick = cached == Cached::SomeVersion && !input.location.is_dir;
        if cached == Cached::ThisVersion
            || (is_quick
                && Wanted::identify(&mut self.reader, input, None)?
                    .is_cached(&self.reader.transfer)?)
        {
            return Ok(None);
        }
        let name = self.next_name();
        let mounted = match about.format {
            Some(format) => Image { file: file.clone(), format }.mount(
                &mut self.reader,
                &name,
                about.is_trusted.then_some(file),
            )?,
            None => Point::mount(
                &mut self.reader.transfer,
                name,
                input.location.is_dir,
                What::Bind { source: file, is_noexec: about.is_noexec },
            ),
        };
        match mounted {
            Err(problem) if problem.has_kind(ProblemKind::Interrupted) => Err(problem),
            mounted => Ok(mounted
                .map_err(|why| {
                    self.wait_after_all(input, why.within("this node cannot mount the source"))
                })
                .ok()),
        }
    }

    /// Leaves the place for `point` in the work directory.
    pub(super) fn mount_point(&mut self, point: Point, input: &Input) -> Result<StagedTree> {
        let (name, dest) = (self.next_name(), input.item.dest.clone());
        let Reader { transfer, user, work_dir, .. } = &mut self.reader;
        transfer.run(user, MakeMountPoints::one(work_dir.clone(), name.clone(), point.is_dir))?;
        self.mounts.push((point, dest.clone()));
        Ok(StagedTree { name, dest, merges: false })
    }

    pub(super) fn show_mounts(&mut self) -> Result<()> {
        let (job_dir, work) = (self.job_dir()?, self.reader.transfer.scratch.work()?);
        for name in self.mounted_dirs.drain(..) {
            // Under this name only the job's end frees it.
            let kept = format!("{MOUNTED}{name}");
            sstage_sys::rename_new(&work, &name, &work, kept).doing("keep a copy")?;
        }
        self.mounts
            .drain(..)
            .try_for_each(|(point, dest)| point.show_at(&mut self.reader.transfer, &job_dir, &dest))
    }

    /// Makes the copy where no path of the user's leads. Says too whether it is the cache's.
    fn copy_apart(&mut self, route: Route, input: &Input) -> Result<(Descriptor, bool)> {
        if let Route::Cached(wanted) = route {
            match cached::version(&mut self.reader, input, wanted)? {
                Ok((version, summary)) => {
                    self.summary.absorb(summary);
                    return Ok((version.tree()?.into(), true));
                }
                Err(why) => self.warn_of_private_copy(input, why),
            }
        }
        let (name, job) = (self.next_name(), &self.record.job);
        let dir = self.reader.transfer.scratch.fresh_work_dir(&name, job.uid, self.record)?;
        let before = self.summary.space;
        let work = self.private_copy(input, dir.clone(), TREE)?;
        self.copy_privately(vec![work])?;
        self.summary.mounted_bytes += (self.summary.space - before).bytes;
        self.mounted_dirs.push(name);
        Ok((cache::handle(&dir, TREE.as_ref()).doing("open the copy")?.into(), false))
    }

    fn read_only(&mut self, copy: Descriptor) -> Result<Point> {
        let (name, is_dir) = (self.next_name(), copy.metadata().doing("open the copy")?.is_dir());
        let is_noexec =
            MountTable::read()?.of_open(&copy).is_none_or(|mount| mount.has_flag("noexec"));
        Point::mount(
            &mut self.reader.transfer,
            name,
            is_dir,
            What::Bind { source: copy, is_noexec },
        )
    }

    /// Copies the image, and mounts that if it can.
    fn mount_copy(&mut self, route: Route, input: &Input) -> Result<(Image, Result<Point>)> {
        let format =
            input.format.ok_or_else(|| Problem::new("internal error: the image was not opened"))?;
        let (mut file, is_cached) = self.copy_apart(route, input)?;
        if is_cached {
            file = self.read_only(file)?.handle()?;
        }
        let read = |_: &Descriptor| {
            File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path_of(&file))
                .map(Descriptor::from)
        };
        let for_kernel =
            input.trusted_image.as_ref().map(read).transpose().doing("open the copy")?;
        let (image, name) = (Image { file, format }, self.next_name());
        let mounted = image.mount(&mut self.reader, &name, for_kernel)?;
        Ok((image, mounted))
    }

    pub(super) fn copy_image(&mut self, route: Route, input: &Input) -> Result<StagedTree> {
        let (dirs, mounted) = (self.mounted_dirs.len(), self.summary.mounted_bytes);
        let (image, why) = match self.mount_copy(route, input)? {
            (_, Ok(point)) => return self.mount_point(point, input),
            (image, Err(why)) => (image, why),
        };
        self.mounted_dirs.truncate(dirs);
        self.summary.mounted_bytes = mounted;
        let (name, source) = (self.next_name(), shown(&*input.item.source));
        let Reader { transfer, user, work_dir, .. } = &mut self.reader;
        let used_before = transfer.reservation.used();
        let unpacked = transfer
            .run(&user.for_programs(), Unpack { image, dir: work_dir.clone(), name: name.clone() });
        unpacked.map_err(|problem| {
            problem.within(format_args!("cannot mount {source} ({why}) or unpack it"))
        })?;
        self.summary.space = self.summary.space + (transfer.reservation.used() - used_before);
        self.summary
            .warnings
            .push(why.within(format_args!("unpacked {source} instead of mounting it")));
        Ok(StagedTree { name, dest: input.item.dest.clone(), merges: false })
    }

    /// What is left to copy once the job runs.
    pub fn items_for_later(&self) -> Vec<Item> {
        self.later.iter().map(|input| input.item.clone()).collect()
    }

    /// For a supervisor that takes over from a killed one.
    pub fn resume(&mut self, items: &[Item]) -> Result<()> {
        let (mounts, job) = (MountTable::read()?, self.reader.transfer.job);
        for item in items.iter().filter(|item| !job.dir.has(switched(&item.dest))) {
            let Reader { transfer, user, .. } = &mut self.reader;
            let source = vec![(item.clone(), None)];
            let mut input = Input::locate(transfer, user, source, &mounts)?.remove(0)?;
            self.open(&mut input, &mounts)?;
            self.later.push(input);
        }
        Ok(())
    }

    /// Copies what is left, and mounts each copy over its source in the places that show one.
    pub fn copy_in_background(&mut self, showing_source: &[ScratchPath]) -> Result<Summary> {
        (self.reader.from_source, self.reader.from_others) = (0, 0);
        let mut inputs = Vec::new();
        for mut input in std::mem::take(&mut self.later) {
            let (_, known) = self.look_in_cache(&mut input, &[])?;
            inputs.push((input, known));
        }
        let (routes, total) = self.plan(inputs)?;
        for (route, input) in routes {
            self.reader.transfer.status.set(State::Copying { done: self.summary.staged, total });
            let (links, dest) = (route.measured().outside_links, input.item.dest.clone());
            if !showing_source.contains(&dest) {
                self.copy_apart(route, &input)?;
                continue;
            }
            let point = match input.item.mount {
                true => self.mount_copy(route, &input)?.1?,
                false => {
                    self.copy_apart(route, &input).and_then(|(copy, _)| self.read_only(copy))?
                }
            };
            if links > 0 {
                let cause = format!(
                    "{dest} has {} out of its source, which led nowhere until now",
                    counted(links, "link")
                );
                self.summary.warnings.push(
                    Problem::new(cause)
                        .hint("if the job needs them at once, leave `background` out"),
                );
            }
            self.mounts.push((point, dest.clone()));
            self.show_mounts()?;
            self.reader.transfer.job.dir.mark(&switched(&dest))?;
        }
        let node = self.node();
        if let Some(verdict) = self.group.own_verdict(&mut self.reader, &node)? {
            self.summary.warnings.extend(verdict.warning);
            self.summary.exchanged = Some(verdict.exchanged);
        }
        Ok(self.take_summary())
    }

    pub fn is_first_node(&self) -> bool {
        let of_job = self.record.job.all_nodes();
        self.group
            .first_node()
            .or(of_job.first().map(String::as_str))
            .is_none_or(|first| first == self.node())
    }
}

/// The name of a mark in the job's state.
fn switched(dest: &ScratchPath) -> String {
    format!("switched-{}", stored::digest(&**dest))
}

/// Why the job must wait for this copy, as far as that shows without opening the source.
fn obstacle(input: &Input, transfer: &Transfer) -> Option<Problem> {
    let item = &input.item;
    let (cause, fix) = if input.access.is_some() {
        (
            "a URL cannot stand in for its copy",
            "leave `background` out; with `cache`, later jobs start at once",
        )
    } else if item.extract {
        (
            "an archive cannot stand in for its members",
            "make an image of it with `sstage pack`, and use mount+background",
        )
    } else if item.glob {
        (
            "a glob cannot stand in for its matches",
            "stage the directory that holds them, or leave `background` out",
        )
    } else if input.location.is_dir && !item.exclude.is_empty() {
        (
            "the source would show what --stage-exclude leaves out",
            "leave out either --stage-exclude or `background`",
        )
    } else if input.location.is_dir && item.follow {
        (
            "the source would show links where `follow` brings their content",
            "leave out either `follow` or `background`",
        )
    } else if item.dest.is_top() {
        ("it lands in the top of scratch", "give it a DEST, as in SRC:DEST:background")
    } else if transfer.scratch.is_ram {
        (
            "scratch is RAM here, so the copy counts as the job's memory",
            "leave `background` out on such nodes",
        )
    } else {
        return None;
    };
    Some(Problem::new(cause).hint(fix))
}
