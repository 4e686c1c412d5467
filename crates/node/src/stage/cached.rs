//! Staging by way of the cache: find the version that matches the source now, or make it.

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::input::{Copied, Input, Measurement};
use crate::cache::{
    self, About, Cache, Contents, Fingerprint, Key, MakeMountPoints, MountPoints, Reuse, Version,
    View,
};
use crate::transfer::{Summary, Transfer};
use sstage_base::amount::Space;
use sstage_base::message::{Problem, ProblemKind, Result};
use sstage_site::request::Item;
use sstage_state::Dir;
use sstage_sys::Owner;
use sstage_worker::{Work, WorkerContext};

/// A source as the job's user sees it now.
pub struct Wanted {
    pub measured: Measurement,
    /// What a version must have been made from.
    fingerprint: Fingerprint,
    /// Who may own the version, the shared account first.
    owners: Vec<CacheOwner>,
}

struct CacheOwner {
    user: Owner,
    key: Key,
    is_shared: bool,
}

/// Why `item` cannot be served from the cache, if so.
pub fn obstacle(transfer: &Transfer, item: &Item, neighbours: &[Item]) -> Result<Option<Problem>> {
    // A mount would hide the other's files, or refuse them.
    let shares_dest = |other: &Item| match item.dest.is_top() {
        true => other.dest.is_top() || other.dest.components().count() > 1,
        false => other.dest.starts_with(&*item.dest),
    };
    Ok(if transfer.node.config.cache.max_size.of(transfer.scratch.capacity()?) == 0 {
        Some(Problem::new("the cache is off on this node"))
    } else if neighbours.iter().any(shares_dest) {
        Some(
            Problem::new("another source may land in its DEST")
                .hint("give it a DEST of its own, as in SRC:DEST"),
        )
    } else {
        cache::try_mounting(transfer.node, transfer.scratch)
            .err()
            .map(|problem| problem.within("this node cannot show the cache read-only"))
    })
}

impl Wanted {
    pub fn identify(transfer: &mut Transfer, input: &Input, user: &Owner) -> Result<Self> {
        let stamp = input.location.stamp.filter(|_| input.is_immutable);
        let owner = |user: Owner, is_shared: bool| {
            // With no walk to check each file, other groups must mean another entry.
            let groups = stamp.map(|_| &user.groups[..]);
            CacheOwner {
                key: Key::new(&user, groups, is_shared, &input.location.real, &input.item),
                user,
                is_shared,
            }
        };
        let account = transfer.node.config.cache.account.as_deref();
        let account = account.filter(|_| input.is_dataset).and_then(shared_account);
        let mut owners: Vec<CacheOwner> =
            account.map(|account| owner(account, true)).into_iter().collect();
        owners.push(owner(user.clone(), false));

        if let Some(stamp) = stamp {
            let cache = Cache::open(transfer.node, transfer.scratch)?;
            for (index, owner) in owners.iter().enumerate() {
                if let Some((_, Contents { amount, space, .. })) =
                    cache.take(&owner.key, stamp, transfer.job)?
                {
                    let measured = Measurement { amount, space, ..Measurement::default() };
                    return Ok(Self {
                        measured,
                        fingerprint: stamp,
                        owners: owners.split_off(index),
                    });
                }
            }
        }
        let measured = input.measure(transfer, user, true)?;
        owners.retain(|owner| measured.is_public || !owner.is_shared);
        Ok(Self { measured, fingerprint: stamp.unwrap_or(measured.fingerprint), owners })
    }
}

fn shared_account(name: &str) -> Option<Owner> {
    let unprivileged = |account: Owner| match account.uid == 0 || account.groups.contains(&0) {
        true => Err(Problem::new(format!("{name} has root's uid or group"))),
        false => Ok(account),
    };
    Owner::named(name)
        .and_then(unprivileged)
        .inspect_err(|problem| log::warn!("cache.account is not used: {problem}"))
        .ok()
}

pub enum Served {
    FromCache(Summary),
    NeedsPrivateCopy(Problem),
}

/// Leaves the places where the version will be mounted at `work/name`.
pub fn serve(
    transfer: &mut Transfer,
    input: &Input,
    user: &Owner,
    wanted: Wanted,
    work: &Dir,
    name: &str,
) -> Result<Served> {
    let mut found = None;
    for owner in &wanted.owners {
        found = obtain(transfer, input, &wanted, owner)?;
        transfer.set_filling(None);
        if found.is_some() {
            break;
        }
    }
    let Some((version, mut summary)) = found else {
        return Ok(Served::NeedsPrivateCopy(Problem::new(
            "the job that is copying it into the cache is suspended",
        )));
    };
    let (tree, dest) = (version.tree()?.into(), input.item.dest.clone());
    let work = MakeMountPoints {
        tree,
        work_dir: work.clone(),
        name: name.into(),
        for_each_entry: dest.is_top(),
    };
    Ok(match transfer.run(user, work)? {
        MountPoints::Made(parts) => {
            summary.views.push(View { version: version.id, dest, parts });
            Served::FromCache(summary)
        }
        MountPoints::TooMany(problem) => Served::NeedsPrivateCopy(problem),
    })
}

/// `None` if the shared account does not see what the user sees, or the entry's maker is frozen.
fn obtain(
    transfer: &mut Transfer,
    input: &Input,
    wanted: &Wanted,
    owner: &CacheOwner,
) -> Result<Option<(Version, Summary)>> {
    let cache = Cache::open(transfer.node, transfer.scratch)?;
    let mut fill_lock = None;
    loop {
        if let Some((version, Contents { amount, space, warnings, .. })) =
            cache.take(&owner.key, wanted.fingerprint, transfer.job)?
        {
            transfer.reservation.add_cached(space)?;
            return Ok(Some((
                version,
                Summary {
                    staged: amount,
                    reused_bytes: amount.bytes,
                    space,
                    warnings,
                    ..Summary::default()
                },
            )));
        }
        if fill_lock.is_some() {
            break;
        }
        fill_lock = cache.try_fill_lock(&owner.key)?;
        if fill_lock.is_none() {
            if transfer.is_filler_frozen(&owner.key) {
                return Ok(None);
            }
            transfer.reservation.end_sizing();
            transfer.pause("another job that copies the same source")?;
        }
    }
    transfer.set_filling(Some(owner.key.clone()));
    if owner.is_shared {
        match input.measure(transfer, &owner.user, true) {
            Ok(measured) if measured.fingerprint == wanted.measured.fingerprint => {}
            Err(problem) if problem.has_kind(ProblemKind::Interrupted) => return Err(problem),
            _ => return Ok(None),
        }
    }
    let before = transfer.reservation.snapshot();
    let earlier = cache.reusable(&owner.key)?;
    let filled = match fill(transfer, input, wanted, owner, &cache, &earlier) {
        // The old versions may be what fills the disk.
        Err(problem) if problem.is(Errno::ENOSPC) && !earlier.is_empty() => {
            cache.drop_unused(&owner.key, None)?;
            transfer.reservation.roll_back(before);
            fill(transfer, input, wanted, owner, &cache, &[])
        }
        filled => filled,
    };
    match &filled {
        Ok((version, _)) => cache.drop_unused(&owner.key, Some(&version.id))?,
        // Another job can carry on from there.
        Err(problem) if problem.has_kind(ProblemKind::Interrupted) => {}
        Err(_) => cache.drop_unfinished(&owner.key)?,
    }
    filled.map(Some)
}

fn fill(
    transfer: &mut Transfer,
    input: &Input,
    wanted: &Wanted,
    owner: &CacheOwner,
    cache: &Cache,
    earlier: &[Version],
) -> Result<(Version, Summary)> {
    // What an update needs shows only as it goes, and an archive is always unpacked whole.
    let earlier = if input.item.extract { &[] } else { earlier };
    transfer.reserve(if earlier.is_empty() { wanted.measured.space } else { Space::default() })?;
    let about = About::unfinished(
        &input.location.real,
        &owner.user,
        owner.is_shared,
        wanted.measured.space,
    )?;
    let mut version = cache.begin(&owner.key, about, &owner.user)?;
    let work = FillCache {
        input: input.clone(),
        data: version.data()?,
        earlier: earlier.iter().map(Version::data).collect::<Result<_>>()?,
    };
    let used_before = transfer.reservation.used();
    let Copied { amount, reused_bytes, warnings } = transfer.run(&owner.user, work)?;
    let space = if input.item.extract {
        transfer.reservation.used() - used_before
    } else {
        wanted.measured.space
    };
    cache.finish(
        &mut version,
        Contents { fingerprint: wanted.fingerprint, amount, space, warnings: warnings.clone() },
        transfer.job,
    )?;
    Ok((version, Summary { staged: amount, reused_bytes, space, warnings, ..Summary::default() }))
}

/// Copies the source into a new version, linking what `earlier` ones already have.
#[derive(Serialize, Deserialize)]
pub struct FillCache {
    input: Input,
    data: Dir,
    earlier: Vec<Dir>,
}

impl Work for FillCache {
    type Output = Copied;
    const FILLS_SCRATCH: bool = true;

    fn doing(&self) -> String {
        self.input.reading()
    }

    fn run(self, context: &WorkerContext) -> Result<Copied> {
        let reuse = Reuse::new(&self.data, &self.earlier, self.input.location.stable, context)?;
        self.input.copy(true, &self.data, cache::TREE, context, &reuse)
    }
}
