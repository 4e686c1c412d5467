//! `scratch.job_limit`: each job's directories are a project of their own, with a quota.

use nix::errno::Errno;
use nix::sys::statvfs::fstatvfs;

use sstage_base::JobId;
use sstage_base::amount::Space;
use sstage_base::message::{Context, Problem, Result, bytes, shown};
use sstage_site::config::ScratchConfig;
use sstage_site::volume::MountTable;
use sstage_state::{Dir, Record};
use sstage_sys::project;

/// The ids below this are left to the site.
const FIRST_PROJECT: u32 = 1 << 30;
/// Kept results and trash of a job's earlier runs still count against the projects that those had.
const PROJECTS_OF_A_JOB: u32 = 64;

/// What one job may hold below `root`: `job_limit` of the bytes, and the same part of the inodes.
pub fn of(root: &Dir, config: &ScratchConfig) -> Result<Option<Space>> {
    let disk = fstatvfs(root).on("measure", &root.path)?;
    let capacity = disk.blocks() * disk.fragment_size();
    let bytes = config.job_limit.of(capacity);
    let inodes = (disk.files() as f64 * bytes as f64 / capacity.max(1) as f64) as u64;
    Ok((bytes > 0).then_some(Space { bytes, inodes }))
}

/// The device that holds `root`, if a limit can hold there.
pub fn disk_of(root: &Dir) -> Result<String> {
    let (mounts, name) = (MountTable::read()?, shown(&root.path));
    let Some(mount) = mounts.of_open(root).filter(|mount| mount.has_project_quotas) else {
        return Err(Problem::new(format!(
            "job_limit cannot hold, as {name} has no project quotas"
        ))
        .hint("mount XFS or ext4 there with the option prjquota, or set job_limit = \"0\""));
    };
    // Nothing of another project can be renamed into such a directory.
    if project::inherited(root).on("read the project of", &root.path)?.is_some() {
        return Err(Problem::new(format!("job_limit cannot hold, as {name} is a project itself"))
            .hint("clear that with `chattr -P`, or set job_limit = \"0\""));
    }
    Ok(mount.source.clone())
}

/// Finds a project for one run of `job`, and sets its quota. `None` if there is no limit.
pub fn begin(root: &Dir, job: JobId, config: &ScratchConfig) -> Result<Option<u32>> {
    let Some(most) = of(root, config)? else { return Ok(None) };
    let disk = disk_of(root)?;
    let first = FIRST_PROJECT + job.0 % (FIRST_PROJECT / PROJECTS_OF_A_JOB) * PROJECTS_OF_A_JOB;
    for id in first..first + PROJECTS_OF_A_JOB {
        if project::is_unused(&disk, id).on("read a quota of", &disk)? {
            return project::limit(&disk, id, most).on("set a quota on", &disk).map(|()| Some(id));
        }
    }
    Err(Problem::new("job_limit does not hold, as the job's projects are all in use"))
}

/// Counts an empty directory against the job. Only then can what is made in it move to the job's.
pub fn join(dir: &Dir, record: &Record) -> Result<()> {
    record.project.map_or(Ok(()), |id| project::join(dir, id).on("set the project of", &dir.path))
}

/// Copying results out, and fetching kept ones, may need to write beside them.
pub fn lift(root: &Dir, record: &Record) -> Result<()> {
    let Some(id) = record.project.filter(|&id| id >= FIRST_PROJECT) else { return Ok(()) };
    project::limit(&disk_of(root)?, id, Space::default()).on("lift a quota on", &root.path)
}

/// Refuses private copies that cannot fit, before they are made.
pub fn require_room(
    root: &Dir,
    record: &Record,
    config: &ScratchConfig,
    needed: Space,
) -> Result<()> {
    match of(root, config)?.filter(|_| record.project.is_some()) {
        Some(most) if !needed.fits_in(most) => Err(Problem::new(format!(
            "the job stages {} in {} files and directories, and job_limit allows one job {} in {}",
            bytes(needed.bytes),
            needed.inodes,
            bytes(most.bytes),
            most.inodes
        ))
        .hint("stage less, or use the flag `cache`, whose copies do not count")
        .errno(Errno::EFBIG)),
        _ => Ok(()),
    }
}
