//! Staging by way of the cache: find the version that matches the source now, or make it.

use std::os::fd::AsFd;

use nix::errno::Errno;

use super::Summary;
use super::plan::{Plan, Survey};
use super::supervisor::Copied;
use super::watch::{Errand, Watch};
use crate::cache::{self, About, Cache, Contents, Fingerprint, Key, Reuse, Version, View};
use sstage_base::amount::Space;
use sstage_base::message::{Problem, Result};
use sstage_base::stored::Bytes;
use sstage_files::copy;
use sstage_site::request::Item;
use sstage_site::volume::Kind;
use sstage_state::Dir;
use sstage_sys::Owner;

/// A source as the job's user sees it now.
pub struct Wanted {
    pub survey: Survey,
    /// What a version must have been made from.
    fingerprint: Fingerprint,
    /// Who may own the version, the shared account first.
    keepers: Vec<Keeper>,
}

struct Keeper {
    owner: Owner,
    key: Key,
    is_shared: bool,
}

/// Why `item` cannot be served from the cache, if so.
pub fn obstacle(watch: &Watch, item: &Item, neighbours: &[Item]) -> Result<Option<Problem>> {
    // A mount would hide the other's files, or refuse them.
    let shares_dest = |other: &Item| match item.dest.is_top() {
        true => other.dest.is_top() || other.dest.components().count() > 1,
        false => other.dest.starts_with(&*item.dest),
    };
    Ok(if watch.node.config.cache.max_size.of(watch.scratch.capacity()?) == 0 {
        Some(Problem::new("the cache is off on this node"))
    } else if neighbours.iter().any(shares_dest) {
        Some(
            Problem::new("another source may land in its DEST")
                .hint("give it a DEST of its own, as in SRC:DEST"),
        )
    } else {
        cache::try_mounting(watch.node, watch.scratch)
            .err()
            .map(|problem| problem.within("this node cannot show the cache read-only"))
    })
}

impl Wanted {
    pub fn identify<'a>(watch: &mut Watch<'a>, plan: &Plan<'a>, user: &Owner) -> Result<Self> {
        let stamp =
            plan.location.stamp.filter(|_| plan.volume.is_some_and(|volume| volume.immutable));
        let keeper = |owner: Owner, is_shared: bool| {
            // With no walk to check each file, other groups must mean another entry.
            let groups = stamp.map(|_| &owner.groups[..]);
            Keeper {
                key: Key::new(&owner, groups, is_shared, &plan.location.real, &plan.item),
                owner,
                is_shared,
            }
        };
        let account = watch.node.config.cache.account.as_deref();
        let account = account
            .filter(|_| plan.volume.is_some_and(|volume| volume.kind == Kind::Dataset))
            .and_then(shared_account);
        let mut keepers: Vec<Keeper> =
            account.map(|account| keeper(account, true)).into_iter().collect();
        keepers.push(keeper(user.clone(), false));

        if let Some(stamp) = stamp {
            let cache = Cache::open(watch.node, watch.scratch)?;
            for (index, keeper) in keepers.iter().enumerate() {
                if let Some((_, Contents { amount, room, .. })) =
                    cache.take(&keeper.key, stamp, watch.job)?
                {
                    let survey = Survey { amount, room, ..Survey::default() };
                    return Ok(Self {
                        survey,
                        fingerprint: stamp,
                        keepers: keepers.split_off(index),
                    });
                }
            }
        }
        let survey = plan.survey(watch, user, true)?;
        keepers.retain(|keeper| survey.is_public || !keeper.is_shared);
        Ok(Self { survey, fingerprint: stamp.unwrap_or(survey.fingerprint), keepers })
    }
}

fn shared_account(name: &str) -> Option<Owner> {
    let unprivileged = |account: Owner| match account.uid.is_root()
        || account.groups.iter().any(|gid| gid.as_raw() == 0)
    {
        true => Err(Problem::new(format!("{name} has root's uid or group"))),
        false => Ok(account),
    };
    Owner::named(name)
        .and_then(unprivileged)
        .inspect_err(|problem| log::warn!("cache.account is not used: {problem}"))
        .ok()
}

/// Leaves the places where the version will be mounted at `work/name`. The inner error says why a
/// private copy must be made after all.
pub fn serve<'a>(
    watch: &mut Watch<'a>,
    plan: &Plan<'a>,
    user: &Owner,
    wanted: Wanted,
    work: &Dir,
    name: &str,
) -> Result<Result<Summary>> {
    let mut found = None;
    for keeper in &wanted.keepers {
        found = obtain(watch, plan, &wanted, keeper)?;
        watch.claim.fills = None;
        if found.is_some() {
            break;
        }
    }
    let Some((version, mut summary)) = found else {
        return Ok(Err(Problem::new("the job that is copying it into the cache is suspended")));
    };
    let tree = version.tree()?;
    let errand = Errand {
        owner: user,
        doing: "preparing scratch",
        descriptors: &[tree.as_fd(), work.as_fd()],
    };
    let spread = plan.item.dest.is_top();
    let made: Result<Vec<Bytes>> = watch.run(&errand, |desk| {
        cache::make_mount_points(tree.as_fd(), work, name, spread, desk.as_user)
    })?;
    Ok(made.map(|parts| {
        summary.views.push(View { version: version.id, dest: plan.item.dest.clone(), parts });
        summary
    }))
}

/// `None` if the shared account does not see what the user sees, or the entry's maker is frozen.
fn obtain<'a>(
    watch: &mut Watch<'a>,
    plan: &Plan<'a>,
    wanted: &Wanted,
    keeper: &Keeper,
) -> Result<Option<(Version, Summary)>> {
    let cache = Cache::open(watch.node, watch.scratch)?;
    let mut turn = None;
    loop {
        if let Some((version, Contents { amount, room, warnings, .. })) =
            cache.take(&keeper.key, wanted.fingerprint, watch.job)?
        {
            watch.limits.check(watch.claim.promised + room)?;
            watch.limits.held = watch.limits.held + room;
            return Ok(Some((
                version,
                Summary {
                    staged: amount,
                    reused_bytes: amount.bytes,
                    room,
                    warnings,
                    ..Summary::default()
                },
            )));
        }
        if turn.is_some() {
            break;
        }
        turn = cache.try_turn(&keeper.key)?;
        if turn.is_none() {
            if watch
                .others
                .iter()
                .any(|other| other.fills.as_ref() == Some(&keeper.key) && other.is_frozen())
            {
                return Ok(None);
            }
            watch.claim.sizing = false;
            watch.pause("another job that copies the same source")?;
        }
    }
    watch.claim.fills = Some(keeper.key.clone());
    if keeper.is_shared {
        match plan.survey(watch, &keeper.owner, true) {
            Ok(survey) if survey.fingerprint == wanted.survey.fingerprint => {}
            Err(problem) if problem.is(Errno::ECANCELED) => return Err(problem),
            _ => return Ok(None),
        }
    }
    let (promised, used) = (watch.claim.promised, watch.used);
    let earlier = cache.reusable(&keeper.key)?;
    let filled = match fill(watch, plan, wanted, keeper, &cache, &earlier) {
        // The old versions may be what fills the disk.
        Err(problem) if problem.is(Errno::ENOSPC) && !earlier.is_empty() => {
            cache.drop_unused(&keeper.key, None)?;
            (watch.claim.promised, watch.claim.written, watch.used) = (promised, used, used);
            fill(watch, plan, wanted, keeper, &cache, &[])
        }
        filled => filled,
    };
    match &filled {
        Ok((version, _)) => cache.drop_unused(&keeper.key, Some(&version.id))?,
        // Another job can carry on from there.
        Err(problem) if problem.is(Errno::ECANCELED) => {}
        Err(_) => cache.drop_unfinished(&keeper.key)?,
    }
    filled.map(Some)
}

fn fill<'a>(
    watch: &mut Watch<'a>,
    plan: &Plan<'a>,
    wanted: &Wanted,
    keeper: &Keeper,
    cache: &Cache,
    earlier: &[Version],
) -> Result<(Version, Summary)> {
    // What an update needs shows only as it goes, and an archive is always unpacked whole.
    let earlier = if plan.item.extract { &[] } else { earlier };
    watch.reserve(if earlier.is_empty() { wanted.survey.room } else { Space::default() })?;
    let about = About::unfinished(
        &plan.location.real,
        &keeper.owner,
        keeper.is_shared,
        wanted.survey.room,
    )?;
    let mut version = cache.begin(&keeper.key, about, &keeper.owner)?;
    let data = version.data()?;
    let bases = earlier.iter().map(Version::data).collect::<Result<Vec<Dir>>>()?;
    let descriptors: Vec<_> = bases.iter().chain([&data]).map(AsFd::as_fd).collect();
    let errand = Errand { owner: &keeper.owner, doing: &plan.reading(), descriptors: &descriptors };
    let used_before = watch.used;
    let Copied { amount, reused_bytes, warnings } = watch.reading(plan.volume, |watch| {
        watch.run(&errand, |desk| {
            let source = plan.source(true);
            let reuse = Reuse::new(&data, &bases, desk)?;
            copy::run(
                &source,
                data.as_fd(),
                cache::TREE.as_ref(),
                &plan.options()?,
                &desk.control,
                &reuse,
            )
            .map(Copied::from)
        })
    })?;
    let room = if plan.item.extract { watch.used - used_before } else { wanted.survey.room };
    cache.finish(
        &mut version,
        Contents { fingerprint: wanted.fingerprint, amount, room, warnings: warnings.clone() },
        watch.job,
    )?;
    Ok((version, Summary { staged: amount, reused_bytes, room, warnings, ..Summary::default() }))
}
