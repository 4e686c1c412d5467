"""Compares what happened with the promises. Each function yields one line for each breach."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from . import forgeries, site, training
from .campaign import Campaign
from .cluster import NODES, USERS, helpers, on, output, proc, run_on, syslog, text
from .jobs import KEEP, Job, read

# As ss names a process of sstage's.
OUR_PROGRAMS = r'"(sstage|prolog|epilog|exchange|objects|exe)'


def was_warned(job: Job) -> bool:
    """With `enabled = false` a job runs without its data, and is told so."""
    return "sstage is switched off" in job.said()


def honest(campaign: Campaign) -> list[Job]:
    return [
        job
        for job in campaign.jobs
        if job.kind not in forgeries.KINDS and not was_warned(job)
    ]


def may_outlive_job(job: Job) -> bool:
    """Without cgroups, Slurm can miss a container's task, which then reads after the epilog."""
    return "container" in job.traits and bool(job.traits & {"scancel", "requeue"})


def bad_data(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    """A file must be as its source was at some time since the job was submitted."""
    for job in honest(campaign):
        # By run, the files of a `split` source that each node found.
        shares: dict[str, list[list[str]]] = defaultdict(list)
        for note in () if may_outlive_job(job) else job.notes.glob("*.saw"):
            lines = re.findall(r"^(\w{32})  (in.*)$", text(note), re.MULTILINE)
            found, faults = {path: digest for digest, path in lines}, []
            for each in job.inputs[note.name.split(".")[0]]:
                seen[f"inputs read: {each.route}"] += 1
                due = each.files
                if each.route == "split":
                    due = {path: name for path, name in due.items() if path in found}
                    if note.name.startswith("main") and "again" not in note.name:
                        shares[note.name.split(".")[1]].append(list(due))
                for path, name in due.items():
                    digest = found.pop(path, None)
                    until = each.source.history[name].get(digest or "")
                    if until is None:
                        faults.append(f"{path} {'damaged' if digest else 'missing'}")
                    elif until < job.submitted:
                        faults.append(f"{path} stale")
            faults += [f"{path} unasked for" for path in found]
            if faults:
                yield f"job {job.id}, {note.stem}: {faults[0]}, of {len(faults)} such"
        for parts in (p for p in shares.values() if len(p) == job.node_count):
            together = sorted(path for part in parts for path in part)
            if together != sorted(job.inputs["main"][0].files):
                yield f"job {job.id}: the shares do not add up to the source"
        seen["jobs served from the cache"] += bool(
            re.search("reused [1-9]", job.said())
        )
        seen["jobs served by peers"] += "from each other" in job.said()
        for trait in {job.kind, *job.traits} & {"array", "heterogeneous", "container"}:
            seen[f"completed: {trait}"] += job.state == "COMPLETED"
    yield from training.torn_saves(honest(campaign), seen)


def files_off_dest() -> Iterator[Path]:
    """The results that nodes keep, and those that went down with a node."""
    yield from site.DEAD_DISKS.rglob("*")
    for node in NODES:
        for root in site.SCRATCH_ROOTS:
            for source in ("out", "ckpt"):
                yield from on(node, root).glob(f".sstage/kept/*/{source}/**/*")


def lost_results(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    """What a task finished writing must be whole at DEST, or kept on the node."""
    kept = Counter(text(path) for path in files_off_dest() if path.is_file())
    for job in honest(campaign):
        notes = job.notes.glob("*.wrote") if "stage-out" in job.traits else ()
        for note in notes:
            name, content = note.stem, str(note.with_suffix(""))
            step, run, node = name.split(".")
            dest = f"{job.results}/{node}" if job.node_count > 1 else job.results
            whole = content.ljust(40_000)
            if kept[whole] >= 2 and job.kind != "calm":
                seen["results kept on a node or lost with its disk"] += 1
            elif read(f"{dest}/{name}") == read(f"{dest}/more/{name}") == whole:
                seen["results copied out"] += 1
                last = read(f"{dest}/last.{step}").strip()
                # Only a later run may have written that name since, if only in part.
                later = job.notes.glob(f"{step}.*.{node}.saw")
                is_last_run = all(int(n.name.split(".")[1]) <= int(run) for n in later)
                if is_last_run and last != content:
                    yield f"job {job.id}: last.{step} at DEST is not that of {name}"
            else:
                yield f"job {job.id}: the results of {name} are neither at DEST nor kept"
    beside = site.RESULTS.glob("*/run-*.*/**/rank-*")
    shards = {shard.strip() for shard in [*kept, *map(text, beside)]}
    yield from training.lost_saves(honest(campaign), shards)


def lost_saves(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    """The newest must be in place, and the others there or in the trash."""
    runs = [Path(f"/pfs/{user}/runs") for user in USERS]
    anywhere = {text(model) for top in runs for model in top.rglob("model.safetensors")}
    for job in (job for job in campaign.jobs if "prune" in job.traits):
        for step in range(1, 6):
            save = job.saves / f"checkpoint-{step}"
            if len(list(save.glob("*"))) == 3:
                continue
            seen["saves pruned"] += 1
            if step > 5 - KEEP or str(save) not in anywhere:
                yield f"job {job.id}: {save} is gone"


def trespasses(campaign: Campaign) -> Iterator[str]:
    campaign.site.check(campaign.site.guarded)
    for path in campaign.site.touched:
        yield f"{path} was made, removed, changed or read"
    for user in USERS:
        tops = f"/pfs/{user}", str(site.RESULTS / user)
        strange = (
            "(",
            "!",
            "-user",
            user,
            "-o",
            "-name",
            "secret",
            "!",
            "-path",
            "*/private/*",
            ")",
        )
        found = output("find", *tops, "-maxdepth", "8", "!", "-name", "data", *strange)
        yield from (f"{path} is not {user}'s own" for path in found.splitlines())
    for job in campaign.jobs:
        if any(
            site.digest(site.SECRET) in text(note) for note in job.notes.glob("*.saw")
        ):
            yield f"job {job.id} read another user's file"
        for note in job.notes.glob("*.robbed"):
            yield f"job {job.id}: the file of {note.stem} in /tmp was swept while it ran"


def in_scratch(node: str) -> Iterator[Path]:
    expected = {*site.strangers(node), on(node, site.SCRATCH_ROOTS[1])}
    for root in (on(node, root) for root in site.SCRATCH_ROOTS):
        yield from (path for path in root.glob("[!.]*") if path not in expected)
        yield from (path for path in root.glob(".*") if path.name != ".sstage")
        yield from root.glob(".sstage/work/*")
        yield from root.glob(".sstage/trash/*")


def leftover_files(campaign: Campaign) -> Iterator[str]:
    """For when `sstage clean` and `sstage cache clear` have run. Kept results may stay."""
    for node in NODES:
        state = on(node, f"/var/lib/sstage/{node}")
        files = [*in_scratch(node), *state.glob("jobs/*"), *state.glob(".*")]
        files += on(node, "/tmp").glob(".sstage*")
        for root in site.SCRATCH_ROOTS:
            files += on(node, root).glob(".sstage/cache/*/[0-9]*")
        yield from (f"{node}: /{path.relative_to(on(node, '/'))}" for path in files)
    kept = {job for line in syslog() for job in re.findall(r"/kept/(\d+)\.", line)}
    for job in honest(campaign):
        # A copy-out that was killed cannot tidy up, and then the results are kept.
        if "a node died" not in job.traits and str(job.id) not in kept:
            for folder, _, files_there in os.walk(job.results):
                unfinished = (
                    name for name in files_there if name.startswith(".sstage")
                )
                yield from (f"job {job.id}: {folder}/{name}" for name in unfinished)


def leftover_mounts() -> Iterator[str]:
    for node in NODES:
        mounts = text(proc(node) / "mounts").splitlines()
        yield from (f"{node}: {line}" for line in mounts if " /scratch/" in line)


def leftover_listeners() -> Iterator[str]:
    for node in NODES:
        sockets = run_on(node, "ss", "--no-header", "-lnp", "--tcp", "--unix")
        sockets.check_returncode()
        lines = (" ".join(line.split()) for line in sockets.stdout.splitlines())
        yield from (
            f"{node}: {line}" for line in lines if re.search(OUR_PROGRAMS, line)
        )


def leftover_processes() -> Iterator[str]:
    yield from map(str, helpers())
    names = output("ps", "-e", "-o", "comm=").split()
    yield from (name for name in names if name.startswith(("sstage", "squashfuse")))
