"""Runs the campaign inside the cluster, and prints its counts."""

import argparse
import os
import re
import sys
import tarfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from . import audit, failures, forgeries, jobs, site, training
from .campaign import Campaign
from .cluster import LOGS, NODES, SLOWDOWN, USERS, helpers, run_on, syslog, within
from .faults import FAULTS

JOBS_PER_FAULT = 2
# Of each 50 submissions.
KINDS = [
    "time-out",
    *forgeries.KINDS,
    "heterogeneous",
    *["array", "plain", "training"] * 3,
]
KINDS += [*["several nodes"] * 6, *["ordinary"] * 29]
# A run with fewer jobs that completed has tested little but refusals.
MIN_COMPLETED = 0.25
MUST_SEE = [
    "results copied out",
    "results kept on a node or lost with its disk",
    "saves pruned",
    "saves resumed",
    "jobs served from the cache",
    "jobs served by peers",
    *(f"completed: {kind}" for kind in ("array", "heterogeneous")),
    *(["completed: container"] if "container" in jobs.CHANCES else []),
    *(f"inputs read: {route}" for route in jobs.ROUTES + jobs.SHARED_ROUTES),
]


def storm(campaign: Campaign, count: int) -> None:
    """Goes on past `count` jobs, for a while, if a fault has yet to hit."""
    random, kinds = campaign.random("order"), list(KINDS)
    deck: list[str] = []
    lasting: dict[str, Future[None]] = {}

    def throw(name: str) -> None:
        campaign.thrown[name] += 1
        own = campaign.random(f"{name} {campaign.thrown[name]}")
        began = time.monotonic()
        campaign.hits[name] += FAULTS[name][1](campaign, own)
        campaign.faults.append((name, began, time.monotonic()))

    def is_free(name: str) -> bool:
        earlier = lasting.get(FAULTS[name][0])
        # Raises what the earlier fault raised.
        return earlier is None or (earlier.done() and earlier.result() is None)

    with ThreadPoolExecutor(len(FAULTS)) as pool:
        for turn in range(2 * count + 600):
            number, is_overtime = campaign.next_number, len(campaign.jobs) >= count
            missed = [name for name in FAULTS if not campaign.hits[name]]
            if is_overtime and not missed:
                break
            if turn % JOBS_PER_FAULT == 0 and turn > 5:
                if is_overtime or not any(map(is_free, deck)):
                    names = (
                        missed if is_overtime else [n for n in FAULTS if n not in deck]
                    )
                    deck = ([] if is_overtime else deck) + random.sample(
                        names, len(names)
                    )
                if name := next(filter(is_free, deck), None):
                    deck.remove(name)
                    lasting[FAULTS[name][0]] = pool.submit(throw, name)
            if turn % len(kinds) == 0 and turn:
                random.shuffle(kinds)
            kind, own = kinds[turn % len(kinds)], campaign.random(str(number))
            campaign.await_room()
            if kind == "training":
                campaign.submit(training.plan(campaign.jobs, own, number))
            else:
                campaign.submit(jobs.plan(campaign.site, own, number, kind))
            if turn % (100 // SLOWDOWN) == 0 and turn:
                print(f"{len(campaign.jobs)} jobs submitted")
    for fault in lasting.values():
        fault.result()
    campaign.await_all()
    # In a short run, faults may have ended every job of a rare kind, or kept no result.
    for kind, end in (("time-out", "TIMEOUT"), ("heterogeneous", "COMPLETED")):
        if all((job.kind, job.state) != (kind, end) for job in audit.honest(campaign)):
            campaign.submit(
                jobs.plan(campaign.site, random, campaign.next_number, kind)
            )
    campaign.submit(jobs.blocked(campaign.next_number, random.choice(USERS)))
    campaign.await_all()


def calm(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    """A last job for each user on each node and each training run, then an admin's clean-up. Yields what stays."""
    for node in NODES:
        for user in USERS:
            random = campaign.random(f"calm {node} {user}")
            campaign.submit(
                jobs.calm(campaign.site, random, campaign.next_number, user, node)
            )
    for dest, run in training.by_dest(campaign.jobs).items():
        number, random = campaign.next_number, campaign.random(f"calm {dest}")
        campaign.submit(training.resume(run[0].user, dest, random, number, "calm"))
    campaign.await_all()
    within(60, lambda: not any(helpers()))
    undisturbed = {str(job.id) for job in campaign.jobs if job.kind == "calm"}
    seen["jobs after the faults"] = len(undisturbed)
    for node in NODES:
        for path in audit.in_scratch(node):
            seen["directories left for sstage clean"] += 1
            if path.name in undisturbed:
                yield f"job {path.name} left its scratch on {node}, with no fault to blame"
    for root in site.SCRATCH_ROOTS:
        site.configure(site.config(root=root))
        for node in NODES:
            for command in (["clean"], ["cache", "clear"]):
                ran = run_on(node, "sstage", *command)
                if ran.returncode:
                    yield f"{node}: sstage {' '.join(command)} failed: {ran.stderr}"
    within(60, lambda: not any(helpers()))
    yield from audit.leftover_files(campaign)


def count_faults_in_jobs(campaign: Campaign) -> None:
    for job in campaign.jobs:
        if job.kind == "time-out":
            campaign.thrown[job.kind] += 1
            campaign.hits[job.kind] += job.state == "TIMEOUT"
        elif job.kind in forgeries.KINDS:
            campaign.thrown[f"forged: {job.kind}"] += 1
            campaign.hits[f"forged: {job.kind}"] += (job.notes / "log").exists()


def gaps(campaign: Campaign, count: int, seen: Counter[str]) -> Iterator[str]:
    names = [*FAULTS, "time-out", *(f"forged: {kind}" for kind in forgeries.KINDS)]
    yield from (f"never hit: {name}" for name in names if not campaign.hits[name])
    yield from (f"no {name}" for name in MUST_SEE if not seen[name])
    if len(campaign.jobs) < count or seen["jobs after the faults"] < len(NODES) * len(
        USERS
    ):
        yield "too many jobs were refused"
    if sum(job.state == "COMPLETED" for job in campaign.jobs) < MIN_COMPLETED * len(
        campaign.jobs
    ):
        yield "too few jobs completed"


def explain(campaign: Campaign, breach: str) -> None:
    print(f"       {breach.splitlines()[0]}")
    for job in (
        job
        for job in campaign.jobs
        if re.search(rf"(job |scratch/|jobs/){job.id}\b", breach)
    ):
        logged = [line for line in syslog() if f" job={job.id} " in line]
        logged = [line for line in logged if " evicted " not in line]
        met = {
            n
            for n, began, ended in campaign.faults
            if began < job.ended and job.submitted < ended
        }
        for line in [
            f"notes/{job.number} {job.kind} {job.state} {job.traits} {job.nodes}",
            " ".join(job.options),
            f"met: {', '.join(sorted(met))}",
            *job.said().splitlines(),
            *logged,
        ]:
            print(f"         | {line[:500]}")


def main(count: int, seed: int) -> bool:
    began, campaign, seen = time.monotonic(), Campaign(seed), Counter[str]()
    storm(campaign, count)
    count_faults_in_jobs(campaign)
    leftovers = list(calm(campaign, seen))
    breaches = {
        "drained nodes": campaign.drains,
        "tasks that saw partial or stale data": list(audit.bad_data(campaign, seen)),
        "results lost or stale": [
            *audit.lost_results(campaign, seen),
            *audit.lost_saves(campaign, seen),
        ],
        "files touched outside the job's own": list(audit.trespasses(campaign)),
        "leftover files": leftovers,
        "leftover mounts": list(audit.leftover_mounts()),
        "leftover listeners": list(audit.leftover_listeners()),
        "leftover processes": list(audit.leftover_processes()),
        "panics, stuck jobs and needless failures": list(
            failures.needless(campaign, seen)
        ),
        "gaps that make the run vacuous": list(gaps(campaign, count, seen)),
    }

    print(
        f"\nSeed {seed}: {len(campaign.jobs)} jobs in {time.monotonic() - began:.0f} s"
    )
    states = Counter(job.state for job in campaign.jobs).most_common()
    for name, number in [
        *states,
        ("refused by sbatch", len(campaign.refused)),
        *sorted(seen.items()),
    ]:
        print(f"{number:6} {name}")
    print("\nthrown    hit")
    for name, thrown in sorted(campaign.thrown.items()):
        print(f"{thrown:6} {campaign.hits[name]:6} {name}")
    print("\nThese must be 0:")
    for name, lines in breaches.items():
        print(f"{len(lines):6} {name}")
        for line in lines[:12]:
            explain(campaign, line)
    is_clean = not any(breaches.values())
    print("All counts are 0." if is_clean else "A promise was broken.")
    return is_clean


parser = argparse.ArgumentParser(prog="soak")
for flag in ("--jobs", "--seed", "--logs-fd"):
    parser.add_argument(flag, type=int, required=True)
arguments = parser.parse_args()
try:
    sys.exit(0 if main(arguments.jobs, arguments.seed) else 1)
finally:
    with (
        os.fdopen(arguments.logs_fd, "wb") as logs,
        tarfile.open(fileobj=logs, mode="w|gz") as tar,
    ):
        tar.add(LOGS, "logs")
        tar.add(site.NOTES, "notes")
