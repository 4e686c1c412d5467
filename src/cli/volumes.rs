//! `sstage volumes`: where data can live on this cluster.

use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::Global;
use crate::volume_survey::{self, Sight};
use sstage_base::message::{Result, bytes, shown};
use sstage_base::url::Url;
use sstage_base::{message, stored};
use sstage_site::config::{Config, Volume};
use sstage_site::volume::{Kind, MountTable};

/// The state of a volume that is a URL.
const REMOTE: &str = "remote";

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Call a volume hung if it has not answered in this time
    #[arg(long, value_name = "TIME", default_value = "5s")]
    timeout: humantime::Duration,
}

#[derive(Serialize)]
struct Row {
    #[serde(with = "stored::path")]
    path: PathBuf,
    kind: Kind,
    state: &'static str,
    file_system: Option<String>,
    /// As mounted on this machine.
    read_only: bool,
    read_only_in_jobs: bool,
    size_bytes: Option<u64>,
    used_bytes: Option<u64>,
    description: String,
}

pub fn run(args: Args, global: &Global) -> Result<ExitCode> {
    let config = global.config()?;
    let places = places(&config, &MountTable::read()?);
    let sights =
        volume_survey::look_at(places.iter().map(|place| place.path.as_path()), *args.timeout)?;
    // Read again, as the look may have woken an automounter.
    let mounts = MountTable::read()?;
    let seen = places.into_iter().zip(sights).map(|(place, sight)| place.row(sight, &mounts));
    let rows: Vec<Row> = seen.chain(config.url_volumes.iter().map(Row::of_url)).collect();
    if args.json {
        super::print(&message::json(&rows));
    } else {
        let header = ["PATH", "KIND", "ACCESS", "STATE", "SIZE", "USED", "WHAT BELONGS THERE"];
        super::table::print(header, rows.iter().map(Row::cells));
    }
    Ok(ExitCode::SUCCESS)
}

struct Place {
    path: PathBuf,
    kind: Kind,
    description: Option<String>,
}

fn places(config: &Config, mounts: &MountTable) -> Vec<Place> {
    let mut places: Vec<Place> = if config.volumes.is_empty() {
        let found = volume_survey::worth_listing(mounts).into_iter();
        found
            .map(|(mount, kind)| Place { path: mount.point.clone(), kind, description: None })
            .collect()
    } else {
        let named = config.volumes.iter().map(|volume| Place {
            path: volume.path().into(),
            kind: volume.kind,
            description: volume.description.clone(),
        });
        named.collect()
    };
    let root = config.scratch.root.to_path_buf();
    let staging = "a job's staged data ($SSTAGE_DIR); deleted when the job ends";
    match places.iter_mut().find(|place| place.path == root) {
        Some(place) if place.kind != Kind::Local => {}
        Some(place) => drop(place.description.get_or_insert(staging.into())),
        None => {
            places.push(Place { path: root, kind: Kind::Local, description: Some(staging.into()) })
        }
    }
    places
}

impl Place {
    fn row(self, sight: Sight, mounts: &MountTable) -> Row {
        let (state, real_path, space) = match sight {
            Sight::Seen(seen) if seen.is_mounted(self.kind, mounts) => {
                // A folder of mounts, such as /gcs, would show the root disk's figures.
                let own =
                    |mount: &sstage_site::volume::Mount| mount.point != std::path::Path::new("/");
                let counts = matches!(self.kind, Kind::Local | Kind::Dataset)
                    || mounts.holding(&seen.real_path).is_some_and(own);
                ("mounted", Some(seen.real_path), counts.then_some((seen.size, seen.used)))
            }
            Sight::Failed(problem) if !problem.is(nix::errno::Errno::ENOENT) => {
                ("unreachable", None, None)
            }
            Sight::Seen(_) | Sight::Failed(_) => ("unmounted", None, None),
            Sight::Hung => ("hung", Some(mounts.resolve_local_links(&self.path)), None),
        };
        let mount = real_path.and_then(|path| mounts.holding(&path));
        let read_only = mount.is_some_and(|mount| mount.read_only);
        let usual = || usual_contents(self.kind, mount.is_some_and(|mount| mount.is_ram())).into();
        Row {
            description: self.description.unwrap_or_else(usual),
            path: self.path,
            kind: self.kind,
            state,
            file_system: mount.map(|mount| mount.fs_type.clone()),
            read_only,
            read_only_in_jobs: read_only || self.kind == Kind::Dataset,
            size_bytes: space.map(|(size, _)| size),
            used_bytes: space.map(|(_, used)| used),
        }
    }
}

fn usual_contents(kind: Kind, in_ram: bool) -> &'static str {
    match kind {
        Kind::Pfs => "large files, checkpoints and job output",
        Kind::Sfs => "code, settings and small results",
        Kind::Object => "archives and shards, read or written whole",
        Kind::Dataset => "shared datasets, to stage or read",
        Kind::Local if in_ram => "small temporary files; uses this machine's memory",
        Kind::Local => "temporary files that no other machine needs",
    }
}

impl Row {
    /// It is not asked, as its answer would depend on each user's credentials and network.
    fn of_url(volume: &Volume) -> Self {
        // A volume may be all of an organisation's repositories, which is no whole URL.
        let url = Url::of(volume.path().join("name/name")).ok().flatten();
        let read_only = volume.kind == Kind::Dataset || !url.is_some_and(|url| url.is_writable());
        let usual = || usual_contents(volume.kind, false).into();
        Self {
            path: volume.path().into(),
            kind: volume.kind,
            state: REMOTE,
            file_system: None,
            read_only,
            read_only_in_jobs: read_only,
            size_bytes: None,
            used_bytes: None,
            description: volume.description.clone().unwrap_or_else(usual),
        }
    }

    fn cells(&self) -> [String; 7] {
        let access = match (self.read_only, self.read_only_in_jobs) {
            (true, _) => "read-only",
            (_, true) => "read-only in jobs",
            _ if self.file_system.is_none() && self.state != REMOTE => "-",
            _ => "read-write",
        };
        let size = |count: Option<u64>| count.map_or("-".into(), bytes);
        [
            shown(&self.path).to_string(),
            self.kind.name().into(),
            access.into(),
            self.state.into(),
            size(self.size_bytes),
            size(self.used_bytes),
            shown(&self.description).to_string(),
        ]
    }
}
