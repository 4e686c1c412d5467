"""Compares what happened with the promises. Each function yields one line for each breach."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from . import forgeries, site
from .campaign import Campaign
from .cluster import NODES, USERS, helpers, on, output, proc, syslog, text
from .jobs import KEEP, Job


def was_warned(job: Job) -> bool:
    """With `enabled = false` a job runs without its data, and is told so."""
    return "sstage is switched off" in job.said()


def honest(campaign: Campaign) -> list[Job]:
    return [
        job
        for job in campaign.jobs
        if job.kind not in forgeries.KINDS and not was_warned(job)
    ]


def bad_data(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    """A file must be as its source was at some time since the job was submitted."""
    for job in honest(campaign):
        for note in job.notes.glob("*.saw"):
            lines = re.findall(r"^(\w{32})  (in.*)$", text(note), re.MULTILINE)
            found, faults = {path: digest for digest, path in lines}, []
            for each in job.inputs[note.name.split(".")[0]]:
                seen[f"inputs read: {each.route}"] += 1
                for path, name in each.files.items():
                    digest = found.pop(path, None)
                    until = each.source.history[name].get(digest or "")
                    if until is None:
                        faults.append(f"{path} {'damaged' if digest else 'missing'}")
                    elif until < job.submitted:
                        faults.append(f"{path} stale")
            faults += [f"{path} unasked for" for path in found]
            if faults:
                yield f"job {job.id}, {note.stem}: {faults[0]}, of {len(faults)} such"
        seen["jobs served from the cache"] += bool(
            re.search("reused [1-9]", job.said())
        )


def shelves(job: Job) -> list[Path]:
    kept = (
        on(node, f"{root}/.sstage/kept")
        for node in NODES
        for root in site.SCRATCH_ROOTS
    )
    return [folder for shelf in kept for folder in shelf.glob(f"{job.id}.*")]


def lost_results(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    """What a task finished writing must be whole at DEST, or kept on the node."""
    for job in honest(campaign):
        for note in job.notes.glob("*.wrote") if "stage-out" in job.traits else ():
            name, whole = note.stem, str(note.with_suffix("")).ljust(40_000)

            def holds(folder: Path, name: str = name, whole: str = whole) -> bool:
                return text(folder / name) == text(folder / "more" / name) == whole

            if holds(
                job.results / (name.split(".")[-1] if "two nodes" in job.traits else "")
            ):
                seen["results copied out"] += 1
            elif job.kind != "calm" and any(
                holds(kept / "out") for kept in shelves(job)
            ):
                seen["results kept on the node"] += 1
            else:
                yield f"job {job.id}: the results of {name} are neither at DEST nor kept"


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
    before, now = campaign.site.before, campaign.site.survey()
    for path in sorted(before.keys() | now.keys()):
        if before.get(path) != now.get(path):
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


def in_scratch(campaign: Campaign, node: str) -> Iterator[Path]:
    expected = {*campaign.site.guarded, on(node, site.SCRATCH_ROOTS[1])}
    for root in (on(node, root) for root in site.SCRATCH_ROOTS):
        yield from (path for path in root.glob("[!.]*") if path not in expected)
        yield from (path for path in root.glob(".*") if path.name != ".sstage")
        yield from root.glob(".sstage/work/*")
        yield from root.glob(".sstage/trash/*")


def leftovers(campaign: Campaign) -> Iterator[str]:
    """For when `sstage clean` and `sstage cache clear` have run. Kept results may stay."""
    for node in NODES:
        state = on(node, f"/var/lib/sstage/{node}")
        files = [*in_scratch(campaign, node), *state.glob("jobs/*"), *state.glob(".*")]
        files += on(node, "/tmp").glob(".sstage*")
        for root in site.SCRATCH_ROOTS:
            files += on(node, root).glob(".sstage/cache/*/[0-9]*")
        yield from (f"{node}: /{path.relative_to(on(node, '/'))}" for path in files)
        mounts = text(proc(node) / "mounts").splitlines()
        yield from (
            f"{node}: the mount {line}" for line in mounts if " /scratch/" in line
        )
    yield from (f"the process {process}" for process in helpers())
    names = output("ps", "-e", "-o", "comm=").split()
    yield from ("a task that still waits" for name in names if name == "sstage-wait")
    for job in honest(campaign):
        # A copy-out that was killed cannot tidy up, and then the results are kept.
        if not shelves(job):
            for folder, _, files_there in os.walk(job.results):
                unfinished = (
                    name for name in files_there if name.startswith(".sstage")
                )
                yield from (f"job {job.id}: {folder}/{name}" for name in unfinished)


def needless_failures(campaign: Campaign) -> Iterator[str]:
    for job in campaign.jobs:
        if job.state.startswith("stuck"):
            yield f"job {job.id} was {job.state}"
        elif job.kind == "calm" and job.state != "COMPLETED":
            yield f"job {job.id} is {job.state}, after the faults had stopped"
        elif job.kind == "plain" and job.state == "FAILED" and "sstage" in job.said():
            yield f"job {job.id} asked for nothing, and failed"
    yield from (line for line in syslog() if "internal error" in line)
