//! Mounts an image: by the kernel if it is trusted, and else by FUSE, as the user.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::mounter::{Point, What};
use super::reader::Reader;
use sstage_base::amount::Amount;
use sstage_base::message::{Context, Problem, ProblemKind, Result};
use sstage_files::copy::{self, Hooks, Options, Source};
use sstage_site::image::ImageFormat;
use sstage_state::{Dir, Job, noted};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::{self, Program};
use sstage_sys::{Descriptor, Owner, command, path_of};
use sstage_worker::{Work, WorkerContext};

#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    /// A hostile image may take over the program that reads it, so one of the cache's is open on a read-only mount.
    pub file: Descriptor,
    pub format: ImageFormat,
}

impl Image {
    /// `for_kernel` is the same file, open for reading, if it is trusted. The inner error says why
    /// it cannot be mounted.
    pub fn mount(
        &self,
        reader: &mut Reader,
        name: &str,
        for_kernel: Option<Descriptor>,
    ) -> Result<Result<Point>> {
        let settle = |result: Result<Point>| match result {
            Err(problem)
                if problem.has_kind(ProblemKind::Interrupted)
                    || problem.has_kind(ProblemKind::Stalled) =>
            {
                Err(problem)
            }
            result => Ok(result),
        };
        if let Some(file) = for_kernel {
            let point = Point::mount(
                &mut reader.transfer,
                name.into(),
                true,
                What::Image { file, format: self.format },
            );
            match settle(point.and_then(|point| try_out(reader, point)))? {
                Ok(point) => return Ok(Ok(point)),
                Err(problem) => log::warn!("a trusted image goes to FUSE: {problem}"),
            }
        }
        settle(self.by_fuse(reader, name))
    }

    fn by_fuse(&self, reader: &mut Reader, name: &str) -> Result<Point> {
        let (program, package) = (self.format.fuse_program(), self.format.fuse_package());
        if !command::exists(program) {
            return Err(Problem::new(format!("this node has no {program}"))
                .hint(format!("ask an admin to install {package}")));
        }
        let device: Descriptor = File::options()
            .read(true)
            .write(true)
            .open("/dev/fuse")
            .on("open", "/dev/fuse")?
            .into();
        let what =
            What::Fuse { device: device.clone(), uid: reader.user.uid, gid: reader.user.gid };
        let point = Point::mount(&mut reader.transfer, name.into(), true, what)?;
        spawn::detach(&KeepServing(ServeByFuse {
            job: reader.transfer.job.clone(),
            owner: reader.user.for_programs(),
            image: self.clone(),
            device,
        }))?;
        try_out(reader, point)
            .map_err(|problem| problem.within(program).hint("check that the image is whole"))
    }
}

fn try_out(reader: &mut Reader, point: Point) -> Result<Point> {
    reader.transfer.run(&reader.user, Look(point.handle()?)).map(|()| point)
}

/// The user may stop the server. No signal would then end a task whose request it had taken, and
/// Slurm would drain the node.
#[derive(Serialize, Deserialize)]
pub struct KeepServing(ServeByFuse);

impl Program for KeepServing {
    fn main(self, _: Channel) -> Result<()> {
        let server = spawn::Child::start(&self.0)?;
        // Readers hear of the server's death only if no other process holds the device.
        drop(self);
        server.keep_running();
        Ok(())
    }
}

/// It ends when the last mount of the image is gone, or with its job.
#[derive(Serialize, Deserialize)]
pub struct ServeByFuse {
    job: Job,
    owner: Owner,
    image: Image,
    device: Descriptor,
}

impl Program for ServeByFuse {
    fn main(self, _: Channel) -> Result<()> {
        noted::add_this_process(&self.job)?;
        self.owner.assume()?;
        let program = self.image.format.fuse_program();
        // libfuse takes a device that is mounted already in place of a mount point.
        let paths = [command::inherited(&self.image.file)?, command::inherited(&self.device)?];
        Err(command::clean(program).arg("-f").args(paths).stdin(std::process::Stdio::null()).exec())
            .on("run", program)
    }
}

/// Lists the top of a new mount.
#[derive(Serialize, Deserialize)]
pub struct Look(Descriptor);

impl Work for Look {
    type Output = ();

    fn doing(&self) -> String {
        "mounting an image".into()
    }

    fn run(self, _: &WorkerContext) -> Result<()> {
        path_of(&self.0)
            .read_dir()
            .and_then(|mut top| top.next().transpose())
            .map(drop)
            .doing("read the mounted image")
    }
}

/// Makes `name` in `dir` a tree with the image's files.
#[derive(Serialize, Deserialize)]
pub struct Unpack {
    pub image: Image,
    pub dir: Dir,
    pub name: String,
}

impl Work for Unpack {
    type Output = Amount;
    const FILLS_SCRATCH: bool = true;

    fn doing(&self) -> String {
        "unpacking an image".into()
    }

    fn run(self, context: &WorkerContext) -> Result<Amount> {
        let (Self { image, dir, name }, began) = (self, Instant::now());
        // Gids that differ make exec clear the death signal, so it is killed with this group.
        nix::unistd::setsid().doing("make a process group")?;
        // Its files take at least about as much as it does. The rest shows only afterwards.
        let least = image.file.metadata().doing("read the image")?.len();
        context.admit(least, 0)?;
        let (words, said) = (
            image.format.unpack_command(&name),
            command::memory_file().doing("make a file in memory")?,
        );
        let mut unpack = command::clean(&words[0]);
        command::silenced(
            unpack
                .args(&words[1..])
                .arg(command::inherited(&image.file)?)
                .current_dir(path_of(&dir)),
        );
        unpack
            .stdin(std::process::Stdio::null())
            .stderr(said.try_clone().doing("make a file in memory")?);
        let hint = format!("ask an admin to install {}", image.format.fuse_package());
        let mut child =
            unpack.spawn().on("run", &words[0]).map_err(|problem| problem.hint(hint))?;
        while child.try_wait().on("wait for", &words[0])?.is_none() {
            context.note_wait();
            std::thread::sleep(command::poll_interval(began));
        }
        if !child.wait().is_ok_and(|status| status.success()) {
            let said = command::contents(said).unwrap_or_default();
            let cause = String::from_utf8_lossy(&said)
                .trim()
                .lines()
                .next()
                .unwrap_or("it was killed")
                .to_owned();
            return Err(Problem::new(format!("{} failed: {cause}", words[0]))
                .hint("check that the image is whole, and that its files fit scratch"));
        }
        let mut options = Options::default();
        options.confined = true;
        let totals = copy::survey(
            &Source::plain(dir.entry(&name)),
            &options,
            &context.control,
            &|_| Ok(()),
        )?;
        context.admit(totals.disk_bytes.saturating_sub(least), totals.inodes)?;
        Ok(Amount { files: totals.files, bytes: totals.bytes })
    }
}
