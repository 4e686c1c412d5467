//! Staging by way of the cache: find the version that matches the source now, or make it.

use nix::errno::Errno;

use super::group::Cached;
use super::input::{Copied, CopyIn, Input, Measurement};
use super::reader::Reader;
use crate::cache::{
    self, About, Cache, Contents, Fingerprint, Key, MakeMountPoints, MountPoints, Spare, Version,
    View,
};
use crate::transfer::{Summary, Transfer};
use sstage_base::amount::Space;
use sstage_base::message::{Context, Problem, ProblemKind, Result, shown};
use sstage_site::request::Item;
use sstage_sys::{Descriptor, Owner, command};

/// A source as the job's user sees it now.
pub struct Wanted {
    pub measured: Measurement,
    /// Another node may have made the measurement.
    is_listed: bool,
    /// What a version must have been made from.
    fingerprint: Fingerprint,
    /// Who may own the version, the shared account first.
    owners: Vec<CacheOwner>,
    /// What this node's own survey saw in each directory, if an update has use for that.
    dir_sums: Option<Descriptor>,
}

struct CacheOwner {
    user: Owner,
    key: Key,
    is_shared: bool,
}

/// Why `item` cannot be served from the cache, if so.
pub fn obstacle(transfer: &Transfer, item: &Item, neighbours: &[&Item]) -> Result<Option<Problem>> {
    // A mount would hide the other's files, or refuse them.
    let shares_dest = |other: &&Item| match item.dest.is_top() {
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
    /// What the cache has of the source, as far as that shows without a walk.
    pub fn look_up(reader: &Reader, input: &Input) -> Result<(Cached, Option<Self>)> {
        let Reader { transfer, user, .. } = reader;
        let (cache, mut owners) =
            (Cache::open(transfer.node, transfer.scratch)?, owners(transfer, input, user));
        let Some(stamp) = input.immutable_stamp() else {
            let has_any = owners.iter().any(|owner| !cache.fingerprints(&owner.key).is_empty());
            return Ok((if has_any { Cached::SomeVersion } else { Cached::Nothing }, None));
        };
        for (index, owner) in owners.iter().enumerate() {
            if let Some((_, Contents { amount, space, .. })) =
                cache.take(&owner.key, stamp, transfer.job)?
            {
                let measured = Measurement { amount, space, ..Measurement::default() };
                let wanted = Self {
                    measured,
                    is_listed: false,
                    fingerprint: stamp,
                    owners: owners.split_off(index),
                    dir_sums: None,
                };
                return Ok((Cached::ThisVersion, Some(wanted)));
            }
        }
        Ok((Cached::Nothing, None))
    }

    /// Whether the cache has the version, as of now.
    pub fn is_cached(&self, transfer: &Transfer) -> Result<bool> {
        let cache = Cache::open(transfer.node, transfer.scratch)?;
        Ok(self
            .owners
            .iter()
            .any(|owner| cache.fingerprints(&owner.key).contains(&self.fingerprint)))
    }

    /// `listed` is what another node may have found. The user could have forged that, so it is
    /// believed only for their own entries. Those of the shared account are all users' then.
    pub fn identify(
        reader: &mut Reader,
        input: &Input,
        listed: Option<Measurement>,
    ) -> Result<Self> {
        let Reader { transfer, user, .. } = reader;
        let (cache, mut owners) =
            (Cache::open(transfer.node, transfer.scratch)?, owners(transfer, input, user));
        let fingerprint_of =
            |measured: &Measurement| input.immutable_stamp().unwrap_or(measured.fingerprint);
        if let Some(measured) = listed {
            let fingerprint = fingerprint_of(&measured);
            if is_account(transfer, user) {
                owners.retain(|owner| measured.is_public || !owner.is_shared);
                return Ok(Self { measured, is_listed: true, fingerprint, owners, dir_sums: None });
            }
            let holder =
                owners.iter().rfind(|owner| cache.fingerprints(&owner.key).contains(&fingerprint));
            if !holder.is_some_and(|holder| holder.is_shared) {
                owners.retain(|owner| !owner.is_shared);
                return Ok(Self { measured, is_listed: true, fingerprint, owners, dir_sums: None });
            }
        }
        // Nodes compare a common source by a sum over its files, which a move would leave out.
        let may_move = !(input.is_common() || input.item.extract || input.access.is_some())
            && owners.iter().any(|owner| !cache.fingerprints(&owner.key).is_empty());
        let (measured, dir_sums) = survey(transfer, input, user, may_move)?;
        owners.retain(|owner| measured.is_public || !owner.is_shared);
        Ok(Self {
            measured,
            is_listed: false,
            fingerprint: fingerprint_of(&measured),
            owners,
            dir_sums,
        })
    }
}

/// With `may_move`, it also gives the sums by which directories are moved from an earlier version.
fn survey(
    transfer: &mut Transfer,
    input: &Input,
    user: &Owner,
    may_move: bool,
) -> Result<(Measurement, Option<Descriptor>)> {
    let dir_sums = may_move.then(command::memory_file).transpose();
    let dir_sums = dir_sums.doing("make a file in memory")?.map(Descriptor::from);
    let input = Input { dir_sums, ..input.clone() };
    Ok((input.measure(transfer, user, true)?, input.dir_sums))
}

fn owners(transfer: &Transfer, input: &Input, user: &Owner) -> Vec<CacheOwner> {
    let owner = |user: Owner, is_shared: bool| {
        // With no walk to check each file, other groups must mean another entry.
        let groups = input.immutable_stamp().map(|_| &user.groups[..]);
        let key = Key::new(
            &user,
            groups,
            is_shared,
            &input.location.real,
            &input.item,
            input.trusted_image.is_some(),
        );
        CacheOwner { key, user, is_shared }
    };
    // A share is the user's own work, and an absolute link may lead to what only the account reads.
    let is_own = input.item.split.is_some() || input.item.follow || input.access.is_some();
    let may_be_shared = input.is_dataset && !is_own;
    let account = transfer.node.config.cache.account.as_deref().filter(|_| may_be_shared);
    let usable = |name| shared_account(name).inspect_err(|problem| log::warn!("{problem}")).ok();
    let shared = account.and_then(usable).map(|account| owner(account, true));
    shared.into_iter().chain([owner(user.clone(), false)]).collect()
}

pub fn shared_account(name: &str) -> Result<Owner> {
    let unprivileged = |account: Owner| match account.uid == 0 || account.groups.contains(&0) {
        true => Err(Problem::new(format!("{name} has root's uid or group"))),
        false => Ok(account),
    };
    Owner::named(name)
        .and_then(unprivileged)
        .map_err(|problem| problem.within("cache.account is not used"))
}

/// Whether the copy is made as the shared account, as when root warms the cache.
fn is_account(transfer: &Transfer, user: &Owner) -> bool {
    let account = transfer.node.config.cache.account.as_deref();
    account.is_some_and(|name| shared_account(name).is_ok_and(|account| account.uid == user.uid))
}

/// Leaves the version in the cache, and shows it nowhere.
pub fn warm(reader: &mut Reader, input: &Input, wanted: Wanted) -> Result<Summary> {
    let (transfer, source) = (&reader.transfer, shown(&*input.item.source));
    if is_account(transfer, &reader.user) && !wanted.owners.iter().any(|owner| owner.is_shared) {
        return Err(Problem::new(format!("users cannot share a cached copy of {source}")).hint(
            "put it on a dataset volume and let everyone read all of it, or have each user warm it",
        ));
    }
    let cache = Cache::open(transfer.node, transfer.scratch)?;
    cache.require_room(&format!("{source} takes"), wanted.measured.space.bytes)?;
    version(reader, input, wanted)?.map(|(_, summary)| summary)
}

pub enum Served {
    FromCache(Summary),
    NeedsPrivateCopy(Problem),
}

/// The inner error says why a private copy is needed.
pub fn version(
    reader: &mut Reader,
    input: &Input,
    wanted: Wanted,
) -> Result<Result<(Version, Summary)>> {
    for owner in &wanted.owners {
        let found = obtain(reader, input, &wanted, owner)?;
        reader.transfer.set_filling(None);
        if let Some((version, summary)) = found {
            reader.serve(input, &version.tree()?.into())?;
            return Ok(Ok((version, summary)));
        }
    }
    Ok(Err(Problem::new("the job that is copying it into the cache is suspended")))
}

/// Leaves the places where the version will be mounted at `name` in the work directory.
pub fn serve(reader: &mut Reader, input: &Input, wanted: Wanted, name: &str) -> Result<Served> {
    let (version, mut summary) = match version(reader, input, wanted)? {
        Ok(found) => found,
        Err(why) => return Ok(Served::NeedsPrivateCopy(why)),
    };
    let (tree, dest) = (version.tree()?, input.item.dest.clone());
    let work = MakeMountPoints {
        is_dir: tree.metadata().doing("open the cache")?.is_dir(),
        entries_of: dest.is_top().then(|| tree.into()),
        work_dir: reader.work_dir.clone(),
        name: name.into(),
    };
    Ok(match reader.transfer.run(&reader.user, work)? {
        MountPoints::Made(parts) => {
            summary.views.push(View { version: version.id, dest, parts });
            Served::FromCache(summary)
        }
        MountPoints::TooMany(problem) => Served::NeedsPrivateCopy(problem),
    })
}

/// `None` if the shared account does not see what the user sees, or the entry's maker is frozen.
fn obtain(
    reader: &mut Reader,
    input: &Input,
    wanted: &Wanted,
    owner: &CacheOwner,
) -> Result<Option<(Version, Summary)>> {
    let cache = Cache::open(reader.transfer.node, reader.transfer.scratch)?;
    let (mut fill_lock, mut has_waited) = (None, false);
    loop {
        let transfer = &mut reader.transfer;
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
        fill_lock = cache.try_fill_lock(&owner.key, transfer.job)?;
        if fill_lock.is_none() {
            if transfer.is_filler_frozen(&owner.key) {
                return Ok(None);
            }
            transfer.reservation.end_sizing();
            transfer.pause("another job that copies the same source")?;
            if !std::mem::replace(&mut has_waited, true) {
                reader.let_others_go_on()?;
            }
        }
    }
    let transfer = &mut reader.transfer;
    transfer.set_filling(Some(owner.key.clone()));
    let mut dir_sums = wanted.dir_sums.clone();
    if owner.is_shared && owner.user.uid != reader.user.uid {
        match survey(transfer, input, &owner.user, dir_sums.is_some()) {
            // What all users get rests on the account's own sums, and not on those of one user.
            Ok((measured, own)) if measured.fingerprint == wanted.measured.fingerprint => {
                dir_sums = own;
            }
            Err(problem) if problem.has_kind(ProblemKind::Interrupted) => return Err(problem),
            _ => return Ok(None),
        }
    }
    let before = transfer.reservation.snapshot();
    let mut earlier = cache.reusable(&owner.key)?;
    let spare = dir_sums.and_then(|surveyed| {
        let withdrawn = cache.withdraw(&owner.key).inspect_err(|problem| log::warn!("{problem}"));
        Some(Spare { data: withdrawn.ok()??, surveyed })
    });
    let mut has_moved_files = spare.is_some();
    let filled = match fill(reader, input, wanted, owner, &cache, (&earlier, spare)) {
        // The old versions may be what fills the disk.
        Err(problem) if problem.is(Errno::ENOSPC) && !earlier.is_empty() => {
            cache.drop_unused(&owner.key, None, reader.transfer.job)?;
            reader.transfer.reservation.roll_back(before);
            has_moved_files = false;
            earlier.clear();
            fill(reader, input, wanted, owner, &cache, (&[], None))
        }
        filled => filled,
    };
    match &filled {
        Ok((version, _)) => {
            cache.drop_unused(&owner.key, Some(&version.id), reader.transfer.job)?
        }
        // Another job can carry on from there.
        Err(problem) if has_moved_files || problem.has_kind(ProblemKind::Interrupted) => {}
        Err(_) => cache.drop_unfinished(&owner.key, &earlier)?,
    }
    filled.map(Some)
}

fn fill(
    reader: &mut Reader,
    input: &Input,
    wanted: &Wanted,
    owner: &CacheOwner,
    cache: &Cache,
    (earlier, spare): (&[Version], Option<Spare>),
) -> Result<(Version, Summary)> {
    // What an update needs shows only as it goes, and an archive is always unpacked whole.
    let earlier = if input.item.extract { &[] } else { earlier };
    let overlaps = reader.overlaps(input, owner.user.uid, Some(&owner.key))?;
    let may_link = overlaps.iter().any(|overlap| overlap.may_link);
    reader.transfer.reserve(if earlier.is_empty() && !may_link {
        wanted.measured.space
    } else {
        Space::default()
    })?;
    let about = About::unfinished(
        &input.location.real,
        &owner.user,
        owner.is_shared,
        Space {
            bytes: wanted.measured.space.bytes.min(reader.transfer.scratch.capacity()?),
            ..wanted.measured.space
        },
    )?;
    let mut version = cache.begin(&owner.key, about, &owner.user)?;
    let work = CopyIn {
        input: input.clone(),
        dir: version.data()?,
        name: cache::TREE.into(),
        earlier: Some(earlier.iter().map(Version::data).collect::<Result<_>>()?),
        spare,
        overlaps,
    };
    let account = owner.is_shared.then_some(&owner.user);
    let (mut copied, used) = reader.copy(vec![work], account)?;
    let Copied { amount, reused_bytes, linked, warnings, .. } = copied.remove(0);
    let space =
        if input.item.extract || wanted.is_listed { used + linked } else { wanted.measured.space };
    cache.finish(
        &mut version,
        Contents { fingerprint: wanted.fingerprint, amount, space, warnings: warnings.clone() },
        reader.transfer.job,
    )?;
    if may_link {
        // That touches them, so that a part is evicted before the whole that it is quickly made of.
        reader.overlaps(input, owner.user.uid, Some(&owner.key))?;
    }
    Ok((version, Summary { staged: amount, reused_bytes, space, warnings, ..Summary::default() }))
}
