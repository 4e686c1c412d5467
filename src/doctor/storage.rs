//! The scratch root, the volumes, and the accounts that the config names.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Group, User, geteuid};
use serde::{Deserialize, Serialize};

use super::slurm::Role;
use super::{Finding, Health, Site};
use crate::volume_survey::{self, Probe, Sight};
use sstage_base::message::{Problem, Result, bytes, shown};
use sstage_node::clean::what_fills;
use sstage_node::{Scratch, job_limit};
use sstage_site::config::Config;
use sstage_site::volume::{Kind, Mount, MountTable, Volume, isolate_mounts};
use sstage_state::{Dir, Node};

const SEE_DMESG: &str = "see dmesg for disk errors, and mount it again";

pub fn check(site: &Site) -> Result<Vec<Finding>> {
    let is_needed = |volume: &&Volume| volume.kind != Kind::Local || site.is(Role::Worker);
    let volumes: Vec<&Volume> = site.config.volumes.iter().filter(is_needed).collect();
    let root = site.is(Role::Worker).then_some(&*site.config.scratch.root);
    let paths = root.into_iter().chain(volumes.iter().map(|volume| volume.path()));
    let mut sights = volume_survey::look_at(paths, site.timeout)?.into_iter();
    let mounts = MountTable::read()?;

    let mut findings = Vec::new();
    if let Some(sight) = root.and_then(|_| sights.next()) {
        findings.push(scratch(site, &sight, &mounts));
        findings.extend(matches!(sight, Sight::Seen(_)).then(|| job_limit(site)).flatten());
        findings.extend(cache_account(site));
        findings.extend(textfile(site));
        findings.extend(mounts.visible().find(|mount| mount.needs_kerberos).map(kerberos));
    }
    for (volume, sight) in volumes.into_iter().zip(sights) {
        let mut finding = mounted(volume, &sight, &mounts);
        // A controller needs a volume only to prune there.
        if finding.status == Health::Fault && site.roles == [Role::Controller] {
            finding.status = Health::Warning;
        }
        let is_usable_dataset = finding.status == Health::Ok && volume.kind == Kind::Dataset;
        findings.push(finding);
        if is_usable_dataset && site.is(Role::Worker) {
            findings.push(dataset(site, volume, &mounts));
        }
    }
    Ok(findings)
}

fn scratch(site: &Site, sight: &Sight, mounts: &MountTable) -> Finding {
    const CHECK: &str = "scratch";
    let path = &site.config.scratch.root;
    let root = shown(path);
    let (seen, is_ram) = match (sight, Scratch::inspect(path, &site.config)) {
        (_, Err(problem)) => return Finding::of_problem(CHECK, problem),
        (Sight::Seen(seen), Ok(is_ram)) => (seen, is_ram),
        (Sight::Failed(problem), _) => return Finding::of_problem(CHECK, problem.clone()),
        (Sight::Hung, _) => {
            return Finding::fault(CHECK, format!("{root} does not answer"), SEE_DMESG);
        }
    };
    let (free, reserve) = (seen.available, site.config.scratch.reserve.of(seen.size));
    if mounts.holding(&seen.real_path).is_some_and(|mount| mount.read_only) {
        Finding::fault(CHECK, format!("{root} is read-only"), SEE_DMESG)
    } else if free <= reserve {
        let node =
            Node::existing(site.config.clone()).ok().flatten().filter(|_| geteuid().is_root());
        let holders = node.and_then(|node| what_fills(&node)).map(|holders| format!("; {holders}"));
        let (free, reserve, holders) = (bytes(free), bytes(reserve), holders.unwrap_or_default());
        let cause = format!("{root} has {free} free, within the reserve of {reserve}{holders}");
        Finding::fault(
            CHECK,
            cause,
            "see `sstage status`, run `sstage clean`, or lower [scratch] reserve",
        )
    } else {
        let medium = if is_ram { "in memory" } else { "a local disk" };
        Finding::ok(
            CHECK,
            format!("{root} is {medium}, with {} free of {}", bytes(free), bytes(seen.size)),
        )
    }
}

fn job_limit(site: &Site) -> Option<Finding> {
    let root = Dir::open(&site.config.scratch.root).ok()?;
    let most = job_limit::of(&root, &site.config.scratch).ok()??;
    Some(match job_limit::disk_of(&root) {
        Ok(_) => Finding::ok(
            "job-limit",
            format!("project quotas hold each job to {}", bytes(most.bytes)),
        ),
        Err(problem) => Finding::of_problem("job-limit", problem),
    })
}

fn textfile(site: &Site) -> Option<Finding> {
    let path = site.config.metrics.textfile.as_ref()?;
    let name = shown(&**path);
    Some(if !path.parent().is_some_and(Path::is_dir) {
        Finding::fault(
            "metrics",
            format!("the directory of {name} is missing"),
            "make it, or mend [metrics] textfile",
        )
    } else if path.extension().is_none_or(|ending| ending != "prom") {
        Finding::warning(
            "metrics",
            format!("node_exporter will pass over {name}"),
            "end its name with .prom",
        )
    } else {
        Finding::ok("metrics", format!("they go to {name}"))
    })
}

fn cache_account(site: &Site) -> Option<Finding> {
    let name = site.config.cache.account.as_ref()?;
    let cause = match User::from_name(name) {
        Ok(Some(user)) if !user.uid.is_root() => return None,
        Ok(Some(_)) => format!("[cache] account {name} is root"),
        _ => format!("[cache] account {name} is not known on this node"),
    };
    Some(Finding::fault("cache", cause, "name an unprivileged account, made with useradd --system"))
}

fn kerberos(mount: &Mount) -> Finding {
    Finding::warning(
        "kerberos",
        format!(
            "{} needs Kerberos, so copies need the user's ticket on this node",
            shown(&mount.point)
        ),
        "have tickets forwarded, and kept until the epilog has run, or give jobs a volume without Kerberos",
    )
}

fn mounted(volume: &Volume, sight: &Sight, mounts: &MountTable) -> Finding {
    const CHECK: &str = "volume";
    let path = shown(volume.path());
    let mount_it = format!("mount {path}, or remove its [[volume]] from the config");
    match sight {
        Sight::Hung => {
            Finding::fault(CHECK, format!("{path} is hung"), "check its servers and the network")
        }
        Sight::Failed(problem) if problem.is(Errno::EACCES) => {
            Finding::warning(CHECK, &problem.cause, "run this as a user who may enter it")
        }
        Sight::Failed(problem) => Finding::fault(CHECK, &problem.cause, mount_it),
        Sight::Seen(seen) if seen.is_mounted(volume.kind, mounts) => {
            Finding::ok(CHECK, format!("{path} ({}) is mounted", volume.kind.name()))
        }
        Sight::Seen(seen) if seen.is_empty => {
            Finding::fault(CHECK, format!("{path} is an empty mount point"), mount_it)
        }
        Sight::Seen(_) => {
            let cause = format!("{path} is not mounted: its files are on this machine's root disk");
            Finding::fault(CHECK, cause, mount_it)
        }
    }
}

fn dataset(site: &Site, volume: &Volume, mounts: &MountTable) -> Finding {
    const CHECK: &str = "dataset";
    let path = shown(volume.path());
    let is_unknown = |group: &&String| !matches!(Group::from_name(group), Ok(Some(_)));
    if let Some(group) = volume.writers.iter().find(is_unknown) {
        let cause =
            format!("{path} names the writers `{group}`, and this node knows no such group");
        return Finding::fault(CHECK, cause, "mend `writers` in the config, or add the group");
    }
    let real_path = mounts.resolve_local_links(volume.path());
    let mut parts = mounts.visible().filter(|mount| mount.point.starts_with(&real_path));
    if mounts.holding(&real_path).is_some_and(|mount| mount.read_only)
        && parts.all(|part| part.read_only)
    {
        return Finding::ok(CHECK, format!("{path} is mounted read-only"));
    }
    if !geteuid().is_root() {
        let cause = format!("only root can try making {path} read-only");
        return Finding::warning(CHECK, cause, "run this as root");
    }
    match try_read_only(volume, site) {
        Ok(()) => Finding::ok(CHECK, format!("{path} can be made read-only for jobs")),
        Err(problem) => Finding::fault(
            CHECK,
            problem.cause,
            format!("let slurmd make mount namespaces (CAP_SYS_ADMIN), or mount {path} read-only"),
        ),
    }
}

/// Does what a task's start does, in a child whose mounts end with it.
fn try_read_only(volume: &Volume, site: &Site) -> Result<()> {
    let hung = || Err(Problem::new(format!("mounting {} hangs", shown(volume.path()))));
    let probe = Protect { config: site.config.clone(), volume: volume.path().into() };
    probe.start(site.timeout)?.answer().unwrap_or_else(hung)
}

/// Makes one dataset read-only for everyone, in a mount namespace of its own.
#[derive(Serialize, Deserialize)]
pub struct Protect {
    #[serde(with = "sstage_site::config::as_text")]
    config: Config,
    volume: sstage_base::stored::Bytes,
}

impl Probe for Protect {
    type Answer = ();

    fn look(mut self) -> Result<()> {
        self.config.volumes.retain(|volume| *volume.path() == *self.volume);
        isolate_mounts()?;
        self.config.protect_datasets(&[]).into_iter().next().map_or(Ok(()), Err)
    }
}

pub fn is_readable_by_all(file: &Path) -> bool {
    file.metadata().is_ok_and(|about| about.mode() & 0o004 != 0)
}
